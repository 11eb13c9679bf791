//! The calls that take a path.

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use rustix::fs::{AtFlags, Mode, OFlags, StatxFlags};
use wappa::{Attr, Errno};
use wappa_ring::{Answer, Entry, Error, Examined, Place, Request, Result};

use super::blocks::Blocks;
use super::channel::Channel;
use super::file::File;
use super::image::{ImageRules, Images};
use super::names::Names;

/// The flags of an open that a parked handle can serve.
const PLAIN: OFlags = OFlags::CLOEXEC
    .union(OFlags::LARGEFILE)
    .union(OFlags::NOCTTY)
    .union(OFlags::NOFOLLOW)
    .union(OFlags::NONBLOCK);

/// A connection to one mount, for all the threads of a process.
pub struct Client {
    pub(super) channel: Channel,
    pub(super) root: PathBuf,
    pub(super) names: Names,
    pub(super) blocks: Blocks,
    pub(super) images: Images,
    /// A bit for each write cache that a file has.
    pub(super) busy_caches: AtomicU32,
    device: u64,
    last_handle: AtomicU32,
}

pub(super) fn unexpected<T>(_: Answer) -> Result<T> {
    Err(Errno::EPROTO.into())
}

impl Client {
    /// Fails unless this is the root of a direct mount, and its server has room.
    pub fn connect(root: &Path) -> io::Result<Arc<Client>> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let dir = rustix::fs::open(root, flags, Mode::empty())?;
        let quick = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
        let found = rustix::fs::statx(&dir, "", quick, StatxFlags::empty())?;
        Ok(Arc::new(Client {
            channel: Channel::connect(&dir)?,
            root: std::path::absolute(root)?,
            names: Names::default(),
            blocks: Blocks::default(),
            images: Images::default(),
            busy_caches: 0.into(),
            device: rustix::fs::makedev(found.stx_dev_major, found.stx_dev_minor),
            last_handle: 0.into(),
        }))
    }

    /// Lets files be read from the volume's image with no request, if this process may open that.
    ///
    /// The image is then open and mapped for as long as such a file is open, and holds every user's
    /// data. So the caller must close the files before it gives up privileges.
    pub fn read_from_image(&self, rules: ImageRules) {
        self.images.allow(rules);
    }

    /// The descriptors of the connection.
    pub fn descriptors(&self) -> [RawFd; 2] {
        [&self.channel.socket, &self.channel.wakeup].map(AsRawFd::as_raw_fd)
    }

    /// Closes the client's descriptors, in the child of a fork.
    ///
    /// # Safety
    ///
    /// No call is under way, and neither the client nor a file of it is used or dropped again.
    pub unsafe fn abandon(&self) {
        // SAFETY: they are the client's, and the caller promises that it is done with them.
        self.descriptors().into_iter().for_each(|fd| unsafe { rustix::io::close(fd) });
    }

    /// The mount's `st_dev`.
    pub fn device(&self) -> u64 {
        self.device
    }

    /// Like `lstat`.
    pub fn stat(&self, at: Place) -> Result<Attr> {
        let found = match self.names.get(&self.channel, &at) {
            Some((known, _)) => known,
            None => {
                let (found, lease) = match self.call(&Request::Stat(at))? {
                    Answer::Found(attr, lease) => (Some(attr), lease),
                    Answer::Absent(lease) => (None, lease),
                    other => return unexpected(other),
                };
                self.names.put(&at, found, lease);
                if found.is_some() && lease.is_some() {
                    self.stat_ahead(at);
                }
                found
            }
        };
        found.ok_or(Errno::ENOENT.into())
    }

    /// A program that examines some names of a directory is likely to go on with the others.
    fn stat_ahead(&self, at: Place) {
        let start = at.path.iter().rposition(|&byte| byte == b'/').map_or(0, |slash| slash + 1);
        let dir = Place { path: &at.path[..start], ..at };
        let Some(position) = self.names.note_miss(&dir) else { return };
        let mut slot = self.channel.claim_slot();
        let answer = slot.call(&self.channel.home(), &Request::Examine { at: dir, position });
        let Ok(Answer::Examined { len, next }) = answer else { return };
        let (mut rest, mut path) = (&*slot.data(len as usize), dir.path.to_vec());
        while let Ok((Examined { name, attr, lease }, after)) = postcard::take_from_bytes(rest) {
            path.truncate(start);
            path.extend_from_slice(name);
            self.names.put(&Place { path: &path, ..at }, Some(attr), Some(lease));
            rest = after;
        }
        self.names.note_fetched(&dir, next);
    }

    /// Like `access`, by the effective ids.
    pub fn access(&self, at: Place, rwx: u32) -> Result<()> {
        match self.names.get(&self.channel, &at) {
            Some((None, _)) => Err(Errno::ENOENT.into()),
            _ => self.call(&Request::Access { at, rwx }).map(drop),
        }
    }

    /// Opens a regular file, or with `O_DIRECTORY` a directory, which can only be examined and reopened.
    pub fn open(self: &Arc<Self>, at: Place, flags: i32, mode: u32, umask: u32) -> Result<File> {
        let how = OFlags::from_bits_retain(flags.cast_unsigned());
        if PLAIN.contains(how)
            && let Some((known, lease)) = self.names.get(&self.channel, &at)
        {
            let attr = known.ok_or(Errno::ENOENT)?;
            if let Some(handle) = self.names.unpark(&self.channel, attr.ino, lease) {
                return Ok(File::new(self.clone(), handle, how, attr, Some(lease), true));
            }
        }
        let handle = self.last_handle.fetch_add(1, Relaxed).wrapping_add(1);
        let (mode, umask) = (mode as u16, umask as u16);
        match self.call(&Request::Open { at, handle, flags: how.bits(), mode, umask })? {
            Answer::Opened { attr, lease, may_park } => {
                self.names.put(&at, Some(attr), lease);
                let may_park = may_park && PLAIN.contains(how);
                Ok(File::new(self.clone(), handle, how, attr, lease, may_park))
            }
            Answer::Absent(lease) => {
                self.names.put(&at, None, lease);
                Err(Errno::ENOENT.into())
            }
            other => unexpected(other),
        }
    }

    /// Makes a directory.
    pub fn mkdir(&self, at: Place, mode: u32, umask: u32) -> Result<()> {
        self.call(&Request::Mkdir { at, mode: mode as u16, umask: umask as u16 }).map(drop)
    }

    /// Removes a name, which must not be a directory's.
    pub fn unlink(&self, at: Place) -> Result<()> {
        self.call(&Request::Unlink(at)).map(drop)
    }

    /// Renames anything but a directory.
    pub fn rename(&self, from: Place, to: Place, no_replace: bool) -> Result<()> {
        self.call(&Request::Rename { from, to, no_replace }).map(drop)
    }

    /// Lists a part of a directory. Returns its inode number, and whether that part is the last.
    pub fn list(
        &self,
        at: Place,
        position: u64,
        each: &mut dyn FnMut(Entry),
    ) -> Result<(u64, bool)> {
        let mut slot = self.channel.claim_slot();
        let answer = slot.call(&self.channel.home(), &Request::List { at, position })?;
        let Answer::Listed { dir, len, is_last } = answer else { return unexpected(answer) };
        let mut rest = &*slot.data(len as usize);
        while !rest.is_empty() {
            let entry;
            (entry, rest) =
                postcard::take_from_bytes(rest).map_err(|_| Error::Os(Errno::EPROTO))?;
            each(entry);
        }
        Ok((dir, is_last))
    }

    pub(super) fn call(&self, request: &Request) -> Result<Answer> {
        self.channel.claim_slot().call(&self.channel.home(), request)
    }
}
