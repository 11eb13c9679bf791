//! Backing files, between which and the program the kernel moves data with no request.
//!
//! All who have an inode open must use the same backing file, or all none. So the first open
//! decides. The kernel's id for the file outlives a server, and is kept in the op log.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::io::Errno;
use rustix::ioctl::{Opcode, opcode};
use rustix::thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities};
use wappa::sync::Mutex;
use wappa::{BackingFile, Ino, Result};
use wappa_oplog::Table;

use crate::abi::BackingMap;
use crate::{Connection, Session};

const TABLE: usize = 36;
const BACKING_OPEN: Opcode = opcode::write::<BackingMap>(229, 1);
const BACKING_CLOSE: Opcode = opcode::write::<u32>(229, 2);

pub struct Passthrough {
    /// The id of each open inode's backing file, unless the connection has no passthrough.
    ids: Option<Mutex<Table<1>>>,
    /// The kernel takes backing files only from an administrator.
    is_refused: AtomicBool,
}

impl Passthrough {
    pub fn new(connection: &Connection) -> Passthrough {
        let ids = connection.settings.has_passthrough().then(|| connection.log.table(TABLE).into());
        Passthrough { ids, is_refused: false.into() }
    }

    /// Runs `add`, which enters an open file, and returns its result with the backing file's id.
    #[inline]
    pub fn open(
        &self,
        session: &Session,
        (ino, uid): (Ino, u32),
        ask: impl FnOnce() -> Option<BackingFile>,
        add: impl FnOnce() -> Result<u64>,
    ) -> Result<(u64, Option<i32>)> {
        let Some(ids) = &self.ids else { return Ok((add()?, None)) };
        let is_open = || session.core.open_files.is_open(ino);
        let file = (!self.is_refused.load(Relaxed) && !is_open()).then(ask).flatten();
        let mut ids = ids.lock();
        if !is_open() {
            // A server may have died between its last close and this removal.
            unregister(&session.connection.device, &mut ids, ino);
            match file.map(|file| register(&session.connection.device, &file, uid)) {
                Some(Ok(id)) => _ = ids.insert(ino.0, [id.unsigned_abs().into()]),
                Some(Err(Errno::PERM)) => self.is_refused.store(true, Relaxed),
                Some(Err(error)) => log::debug!("the kernel refused a backing file: {error}"),
                None => {}
            }
        }
        Ok((add()?, ids.get(ino.0).map(|[id]| id as i32)))
    }

    /// Hears that one of an inode's files has been closed.
    #[inline]
    pub fn close(&self, session: &Session, ino: Ino) {
        if let Some(mut ids) = self.ids.as_ref().map(Mutex::lock)
            && !session.core.open_files.is_open(ino)
        {
            unregister(&session.connection.device, &mut ids, ino);
        }
    }
}

/// The kernel will write the file with the rights that this thread has now. A user's write must take
/// a setuid bit even if that was set behind the mount, where the kernel's own check misses it.
fn register(device: &OwnedFd, file: &BackingFile, uid: u32) -> Result<i32, Errno> {
    let map = BackingMap { fd: file.as_fd().as_raw_fd(), ..BackingMap::default() };
    if uid == 0 {
        return ioctl(device, BACKING_OPEN, &map);
    }
    let own = capabilities(None)?;
    set_capabilities(
        None,
        CapabilitySets { effective: own.effective - CapabilitySet::FSETID, ..own },
    )?;
    let id = ioctl(device, BACKING_OPEN, &map);
    set_capabilities(None, own).and(id)
}

/// The entry goes first, since the kernel gives an id out again.
fn unregister(device: &OwnedFd, ids: &mut Table<1>, ino: Ino) {
    if let Some([id]) = ids.get(ino.0) {
        ids.remove(ino.0);
        let _ = ioctl(device, BACKING_CLOSE, &(id as u32));
    }
}

#[expect(unsafe_code, reason = "no library has these two commands")]
fn ioctl<T>(device: &OwnedFd, command: Opcode, argument: &T) -> Result<i32, Errno> {
    // SAFETY: both commands only read their argument, whose type their opcode is made from.
    match unsafe { libc::ioctl(device.as_raw_fd(), command.into(), std::ptr::from_ref(argument)) } {
        -1 => Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)),
        result => Ok(result),
    }
}
