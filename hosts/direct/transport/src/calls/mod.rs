//! What each request means.
//!
//! Nothing has been checked when one arrives. Whatever the permissions refuse is declined, not
//! failed: the kernel may know of a capability, and has the right error if not.

mod directories;
mod fetches;
mod files;
mod names;
mod opening;
mod reading;
mod walk;

use std::sync::Arc;

use wappa::posix::Rules;
use wappa::{Access, Attr, Context, Features, FileSystem, Ino, InodeFlags};
use wappa_fuse::{Pin, Session, Visit, opcodes};
use wappa_ring::{Answer, DATA_BYTES, Error, Lease, REQUEST_BYTES, Request, Result};

pub use self::fetches::Fetches;
use crate::Door;
use crate::client::{Client, Ticket};
use crate::options::Leases;
use crate::turns::Held;

/// What a thread keeps from one request to the next.
#[derive(Default)]
pub struct Desk {
    /// The file system never sees memory that a client can change.
    buffer: Vec<u8>,
    /// Only a worker has them.
    pub fetches: Option<Fetches>,
}

impl Desk {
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
    /// It is on the desk's device queue.
    Queued,
    /// Nothing has been done, and a waiter has to serve it.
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
    door: &'a Door,
    client: &'a Arc<Client>,
    ticket: Ticket,
    visit: Visit<'a>,
    fs: &'a dyn FileSystem,
    cx: &'a Context<'a>,
    /// The board's clock before anything was read.
    since: u64,
    /// On the directories of its paths that are not remembered.
    pins: Vec<Pin<'a>>,
    /// Until it is answered, so that a successor finds the names as it has left them.
    held: Held<'a>,
}

#[inline]
fn require(condition: bool) -> Result<()> {
    if condition { Ok(()) } else { Err(Error::Declined) }
}

/// The kernel's request that is most like it.
fn opcode(request: &Request) -> u32 {
    match request {
        Request::Stat(_) | Request::Access { .. } => opcodes::LOOKUP,
        Request::Open { .. } => opcodes::OPEN,
        Request::Mkdir { .. } => opcodes::MKDIR,
        Request::Unlink(_) => opcodes::UNLINK,
        Request::Rename { .. } => opcodes::RENAME,
        Request::List { .. } => opcodes::READDIR,
        Request::Read { .. } => opcodes::READ,
        Request::Write { .. } => opcodes::WRITE,
        Request::StatFile { .. } | Request::Locate { .. } => opcodes::GETATTR,
        Request::SetLen { .. } => opcodes::SETATTR,
        Request::Allocate { .. } => opcodes::FALLOCATE,
        Request::Sync { .. } => opcodes::FSYNC,
        Request::Close { .. } => opcodes::RELEASE,
    }
}

impl Door {
    pub(crate) fn serve(
        &self,
        session: &Session,
        client: &Arc<Client>,
        ticket: Ticket,
        request: Result<Request>,
        desk: &mut Desk,
    ) -> Served {
        let mut outcome = Served::Queued;
        let serve = |request: Request| {
            session.visit(client.visitor(Some(ticket), opcode(&request)), |visit| {
                let (fs, cx, since) = (visit.fs(), visit.cx(), self.turns.board.now());
                let (pins, held) = Default::default();
                let mut call =
                    Call { door: self, client, ticket, visit, fs, cx, since, pins, held };
                let served = match call.run(request, desk) {
                    Ok(served) => served.map(Ok),
                    Err(error) => Served::Answered(Err(error)),
                };
                outcome = served.map(|answer| {
                    client.answer(ticket, &answer);
                    answer.map(drop)
                });
            })
        };
        if request.is_ok_and(serve) {
            return outcome;
        }
        client.answer(ticket, &Err(Error::Declined));
        Served::Answered(Err(Error::Declined))
    }

    /// Serves whatever is in the slot by now.
    pub(crate) fn serve_slot(
        &self,
        session: &Session,
        client: &Arc<Client>,
        ticket: Ticket,
        desk: &mut Desk,
    ) -> Served {
        let mut copy = [0; REQUEST_BYTES];
        let request = Request::decode(client.ring.read_request(ticket.slot, &mut copy));
        self.serve(session, client, ticket, request, desk)
    }
}

impl Call<'_> {
    fn run(&mut self, request: Request, desk: &mut Desk) -> Result<Served<Answer>> {
        let done = |()| Answer::Done;
        let answer = match request {
            Request::Stat(at) => self.stat(at),
            Request::Access { at, rwx } => self.access(at, rwx).map(done),
            Request::Open { at, handle, flags, mode, umask } => {
                self.open(at, handle, flags, mode, umask)
            }
            Request::Mkdir { at, mode, umask } => self.mkdir(at, mode, umask).map(done),
            Request::Unlink(at) => self.unlink(at).map(done),
            Request::Rename { from, to, no_replace } => self.rename(from, to, no_replace).map(done),
            Request::List { at, position } => self.list(at, position, desk),

            Request::Read { handle, offset, len } => {
                return self.with_file(handle, |call, file| call.read(file, offset, len, desk));
            }
            Request::Write { handle, offset, len, cache } => {
                let may_wait = desk.fetches.is_none();
                let buffer = desk.buffer(len)?;
                return self.with_file(handle, |call, file| {
                    call.write(file, offset, buffer, cache, may_wait)
                });
            }
            Request::StatFile { handle } => {
                self.with_file(handle, |call, file| call.stat_file(file))
            }
            Request::SetLen { handle, len } => {
                self.with_file(handle, |call, file| call.set_len(file, len)).map(done)
            }
            Request::Allocate { handle, offset, len, keep_size } => self
                .with_file(handle, |call, file| call.allocate(file, offset, len, keep_size))
                .map(done),
            Request::Sync { handle, data_only } => {
                self.with_file(handle, |call, file| call.sync(file, data_only)).map(done)
            }
            Request::Locate { handle } => {
                self.with_file(handle, |call, dir| call.locate_directory(dir))
            }
            Request::Close { handle } => self.close(handle).map(done),
        };
        answer.map(Served::Answered)
    }

    fn rules(&self, features: Features) -> Rules<'_> {
        Rules { fs: self.fs, features, cx: self.cx }
    }

    fn has(&self, feature: Features) -> bool {
        self.visit.config().features.contains(feature)
    }

    fn check_access(&self, inode: &Attr, wanted: Access) -> Result<()> {
        require(self.rules(self.visit.config().features).permits(inode, wanted)?)?;
        if self.has(Features::ACCESS) {
            self.fs.access(self.cx, inode.ino, wanted)?;
        }
        Ok(())
    }

    /// Whether this door may change the inode or, in a directory, its names.
    #[inline]
    fn check_change(&self, inode: &Attr) -> Result<()> {
        let special =
            InodeFlags::IMMUTABLE | InodeFlags::APPEND | InodeFlags::SYNC | InodeFlags::DIRSYNC;
        require(
            self.client.peer.may_write
                && !self.visit.is_strict()
                && !inode.flags.intersects(special)
                && !self.door.watches.has(inode.ino),
        )
    }

    /// Declines what would be an event for a watcher of the inode or of its directory.
    #[inline]
    fn check_unwatched(&self, ino: Ino) -> Result<()> {
        let watches = &self.door.watches;
        let is_unwatched =
            || !watches.has(ino) && self.fs.parent(self.cx, ino).is_ok_and(|dir| !watches.has(dir));
        require(!watches.has_any() || is_unwatched())
    }

    /// Whether what the file system says stays true until a host changes it.
    #[inline]
    fn is_steady(&self) -> bool {
        let config = self.visit.config();
        config.attr_lifetime.is_none()
            && config.entry_lifetime.is_none()
            && !self.door.paths.is_stale()
    }

    /// On what this request has read of an inode.
    #[inline]
    fn lease(&self, ino: Ino) -> Option<Lease> {
        let is_possible = self.door.setup.options.leases >= Leases::Read && self.is_steady();
        // A writer that has closed the file since has changed its version.
        (is_possible && !self.visit.kernel_writes(ino))
            .then(|| self.door.turns.board.grant(ino, self.since))?
    }
}
