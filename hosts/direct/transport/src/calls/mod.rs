//! What each request means.
//!
//! Nothing has been checked when one arrives. Whatever the permissions refuse is declined, not
//! failed: the kernel may know of a capability, and has the right error if not.

mod attributes;
mod copying;
mod directories;
mod fetches;
mod files;
mod image;
mod located;
mod names;
mod opening;
mod reading;
mod walk;

use std::sync::Arc;

use rustix::mount::MountFlags;
use std::sync::atomic::Ordering::SeqCst;

use wappa::posix::Rules;
use wappa::{Access, Attr, Context, Errno, Features, FileSystem, Ino, InodeFlags, Span};
use wappa_core::{Core, Reference, Request};
use wappa_ring::{Answer, DATA_BYTES, Error, Lease, REQUEST_BYTES, Request as RingRequest, Result};

pub use self::fetches::Fetches;
use crate::Transport;
use crate::client::{Client, Ticket};
use crate::manager;
use crate::options::Leases;
use crate::origin::{Origin, kind_of};

/// On such a mount the kernel makes all changes.
const STRICT: MountFlags =
    MountFlags::RDONLY.union(MountFlags::SYNCHRONOUS).union(MountFlags::DIRSYNC);

/// What a thread keeps from one request to the next.
#[derive(Default)]
pub struct Scratch {
    /// The file system never sees memory that a client can change.
    buffer: Vec<u8>,
    /// Only a worker has them.
    pub fetches: Option<Fetches>,
}

impl Scratch {
    fn buffer(&mut self, len: u32) -> Result<&mut [u8]> {
        let len = len as usize;
        require(len <= DATA_BYTES)?;
        self.buffer.resize(len.max(self.buffer.len()), 0);
        Ok(&mut self.buffer[..len])
    }
}

/// How far a thread has got with a request. All but the first are for workers only.
pub enum Served<T = Result<()>> {
    Answered(T),
    /// It is on the worker's device queue.
    Queued,
    /// Nothing has been done, and a blocking thread has to serve it.
    WouldWait,
}

impl<T> Served<T> {
    fn map<U>(self, change: impl FnOnce(T) -> U) -> Served<U> {
        match self {
            Served::Answered(answer) => Served::Answered(change(answer)),
            Served::Queued => Served::Queued,
            Served::WouldWait => Served::WouldWait,
        }
    }
}

/// One request being served.
struct Call<'a> {
    transport: &'a Transport,
    client: &'a Arc<Client>,
    ticket: Ticket,
    request: Request<'a>,
    fs: &'a dyn FileSystem,
    cx: &'a Context<'a>,
    /// The lease table's clock before anything was read.
    since: u64,
    /// On the directories of its paths that are not remembered.
    pins: Vec<Reference<'a>>,
}

#[inline]
fn require(condition: bool) -> Result<()> {
    if condition { Ok(()) } else { Err(Error::Declined) }
}

impl Transport {
    pub(crate) fn serve(
        &self,
        core: &Core,
        client: &Arc<Client>,
        ticket: Ticket,
        submitted: Result<RingRequest>,
        scratch: &mut Scratch,
    ) -> Served {
        let mut outcome = Served::Queued;
        let serve = |submitted: RingRequest| {
            Origin::of(client, Some(ticket)).serve(core, kind_of(&submitted), |request| {
                let (fs, cx, since, pins) = (request.fs, request.cx, self.leases.now(), Vec::new());
                let mut call =
                    Call { transport: self, client, ticket, request, fs, cx, since, pins };
                let served = match call.run(submitted, scratch) {
                    Ok(served) => served.map(Ok),
                    Err(error) => Served::Answered(Err(error)),
                };
                outcome = served.map(|answer| {
                    client.answer(ticket, &answer);
                    answer.map(drop)
                });
            })
        };
        let error = match submitted.map(serve) {
            Ok(Ok(())) => return outcome,
            // If it were declined, it would kill as many servers again through the kernel.
            Ok(Err(Errno::EIO)) => Errno::EIO.into(),
            _ => Error::Declined,
        };
        client.answer(ticket, &Err(error));
        Served::Answered(Err(error))
    }

    /// Serves whatever is in the slot by now.
    pub(crate) fn serve_slot(
        &self,
        core: &Core,
        client: &Arc<Client>,
        ticket: Ticket,
        scratch: &mut Scratch,
    ) -> Served {
        let mut copy = [0; REQUEST_BYTES];
        let submitted = RingRequest::decode(client.ring.read_request(ticket.slot, &mut copy));
        self.serve(core, client, ticket, submitted, scratch)
    }
}

impl Call<'_> {
    fn run(&mut self, submitted: RingRequest, scratch: &mut Scratch) -> Result<Served<Answer>> {
        let done = |()| Answer::Done;
        let answer = match submitted {
            RingRequest::Stat(at) => self.stat(at),
            RingRequest::Access { at, rwx } => self.access(at, rwx).map(done),
            RingRequest::Open { at, handle, flags, mode, umask } => {
                self.open(at, handle, flags, mode, umask)
            }
            RingRequest::Mkdir { at, mode, umask } => self.mkdir(at, mode, umask).map(done),
            RingRequest::Unlink(at) => self.unlink(at).map(done),
            RingRequest::Rename { from, to, no_replace } => {
                self.rename(from, to, no_replace).map(done)
            }
            RingRequest::List { at, position } => self.list(at, position, scratch),

            RingRequest::Read { handle, offset, len } => {
                return self.with_file(handle, |call, file| call.read(file, offset, len, scratch));
            }
            RingRequest::Write { handle, offset, len, cache } => {
                let may_wait = scratch.fetches.is_none();
                let buffer = scratch.buffer(len)?;
                return self.with_file(handle, |call, file| {
                    call.write(file, offset, buffer, cache, may_wait)
                });
            }
            RingRequest::StatFile { handle } => {
                self.with_file(handle, |call, file| call.stat_file(file))
            }
            RingRequest::SetLen { handle, len } => {
                self.with_file(handle, |call, file| call.set_len(file, len)).map(done)
            }
            RingRequest::Allocate { handle, offset, len, keep_size } => self
                .with_file(handle, |call, file| call.allocate(file, offset, len, keep_size))
                .map(done),
            RingRequest::Sync { handle, data_only } => {
                self.with_file(handle, |call, file| call.sync(file, data_only)).map(done)
            }
            RingRequest::Locate { handle } => {
                self.with_file(handle, |call, dir| call.locate_directory(dir))
            }
            RingRequest::Examine { at, position } => self.examine_entries(at, position, scratch),
            RingRequest::NameImage => self.name_image(scratch),
            RingRequest::Map { handle, window } => {
                self.with_file(handle, |call, file| call.map_window(file, window, scratch))
            }
            RingRequest::SetAttr { handle, change } => {
                self.with_file(handle, |call, file| call.set_attr(file, change)).map(done)
            }
            RingRequest::GetXattr { handle, name } => {
                self.with_file(handle, |call, file| call.get_xattr(file, name))
            }
            RingRequest::ListXattrs { handle } => {
                self.with_file(handle, |call, file| call.list_xattrs(file))
            }
            RingRequest::SetXattr { handle, name, len, mode } => {
                let value = scratch.buffer(len)?;
                self.with_file(handle, |call, file| call.set_xattr(file, name, value, mode))
                    .map(done)
            }
            RingRequest::Copy { from, source, to, target, len } => {
                require(from != to)?;
                self.with_file(from, |call, from| {
                    let source = (&**from, Span::new(source, len));
                    call.with_file(to, |call, to| call.copy(source, (to, target), scratch))
                })
            }
            RingRequest::Close { handle } => self.close(handle).map(done),
        };
        answer.map(Served::Answered)
    }

    fn rules(&self, features: Features) -> Rules<'_> {
        Rules { fs: self.fs, features, cx: self.cx }
    }

    fn check_access(&self, inode: &Attr, wanted: Access) -> Result<()> {
        require(self.request.rules().permits(inode, wanted)?)?;
        Ok(self.request.check_access(inode.ino, wanted)?)
    }

    /// Whether this transport may change the inode or, in a directory, its names.
    #[inline]
    fn check_change(&self, inode: &Attr) -> Result<()> {
        let special =
            InodeFlags::IMMUTABLE | InodeFlags::APPEND | InodeFlags::SYNC | InodeFlags::DIRSYNC;
        require(
            self.client.peer.may_write
                && !self.request.core.policy.flags.intersects(STRICT)
                && !inode.flags.intersects(special)
                && !self.transport.watches.has(inode.ino),
        )
    }

    /// Declines what would be an event for a watcher of the inode or of its directory.
    #[inline]
    fn check_unwatched(&self, ino: Ino) -> Result<()> {
        let watches = &self.transport.watches;
        let is_unwatched =
            || !watches.has(ino) && self.fs.parent(self.cx, ino).is_ok_and(|dir| !watches.has(dir));
        require(!watches.has_any() || is_unwatched())
    }

    /// Whether what the file system says stays true until a host changes it.
    #[inline]
    fn is_steady(&self) -> bool {
        let config = &self.request.core.config;
        config.attr_lifetime.is_none()
            && config.entry_lifetime.is_none()
            && !self.transport.paths.is_stale()
    }

    /// On what this request has read of an inode.
    #[inline]
    fn lease(&self, ino: Ino) -> Option<Lease> {
        self.is_steady().then(|| self.grant(ino))?
    }

    /// The same for a name and its attributes, which may also be believed for their lifetime.
    #[inline]
    fn name_lease(&self, ino: Ino) -> Option<Lease> {
        if self.is_steady() {
            return self.grant(ino);
        }
        let is_possible = manager::lease_term(&self.request.core.config).is_some()
            && !self.transport.paths.is_stale();
        let lease = is_possible.then(|| self.grant(ino))??;
        self.transport.has_expiring_leases.store(true, SeqCst);
        Some(lease)
    }

    #[inline]
    fn grant(&self, ino: Ino) -> Option<Lease> {
        let is_possible = self.transport.setup.options.leases >= Leases::Read;
        // A writer that has closed the file since has changed its version.
        (is_possible && !self.request.core.open_files.has_writers(ino))
            .then(|| self.transport.leases.grant(ino, self.since))?
            // The file system may have removed a directory since the caller looked.
            .filter(|_| !self.transport.paths.is_stale())
    }
}
