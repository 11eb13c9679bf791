//! The state of the whole process, and the events that concern all of it.
//!
//! Each call that uses the library's state holds the process's lock, shared. Whoever holds it
//! exclusively has the library to itself: to fork, to read the mount table, or to let go of it all.
//!
//! There are three degrees of giving way to the kernel, and each includes the one before:
//! [`disconnect`] until the next path, [`end`] the direct path, and [`intercept::stop`].

use std::collections::BTreeSet;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{RwLock, RwLockReadGuard, RwLockWriteGuard};

use crate::intercept::{self, Call};
use crate::mounts::Mounts;
use crate::{Result, locked, only_if};

pub struct Process {
    pub mounts: Mounts,
    /// The device and number of each file that the process has ever taken a POSIX lock on. Closing
    /// any descriptor of a file drops those locks, so the kernel must have them all.
    pub locked_files: BTreeSet<(u64, u64)>,
    /// With AIO or io_uring, descriptors reach the kernel in memory, where the library does not look.
    pub has_async_io: bool,
}

static PROCESS: RwLock<Process> = RwLock::new(Process {
    mounts: Mounts::new(),
    locked_files: BTreeSet::new(),
    has_async_io: false,
});

/// It changes under the lock.
static HAS_ENDED: AtomicBool = AtomicBool::new(false);

#[inline]
fn unless_ended<Guard>(lock: impl FnOnce() -> Guard) -> Result<Guard> {
    only_if(!HAS_ENDED.load(Relaxed))?;
    let guard = lock();
    only_if(!HAS_ENDED.load(Relaxed)).map(|()| guard)
}

#[inline]
pub fn shared() -> Result<RwLockReadGuard<'static, Process>> {
    unless_ended(|| locked(PROCESS.read()))
}

pub fn exclusive() -> Result<RwLockWriteGuard<'static, Process>> {
    unless_ended(|| locked(PROCESS.write()))
}

/// Like [`shared`], with the mounts as they are now.
#[inline]
pub fn with_current_mounts() -> Result<RwLockReadGuard<'static, Process>> {
    let process = shared()?;
    if !process.mounts.have_changed() {
        return Ok(process);
    }
    drop(process);
    exclusive()?.mounts.refresh();
    shared()
}

/// Leaves everything to the kernel from now on. The server would go on believing in the ids, root
/// and limits that the process connected with.
pub fn end() {
    if let Ok(mut process) = exclusive() {
        process.let_go();
        HAS_ENDED.store(true, Relaxed);
    }
}

/// Leaves the kernel with just the descriptors that the program believes it to have, until the next
/// path.
#[cold]
pub fn disconnect() {
    if let Ok(mut process) = exclusive() {
        process.let_go();
    }
}

pub fn note_async_io() {
    if shared().is_ok_and(|process| !process.has_async_io)
        && let Ok(mut process) = exclusive()
    {
        process.let_go();
        process.has_async_io = true;
    }
}

/// Returns the child's id, or zero in the child.
pub fn fork(call: Call) -> Result<usize> {
    let mut process = locked(PROCESS.write());
    if !process.promote_where(|_, _| true) {
        process.let_go();
    }
    let child = intercept::fork(call)?;
    if child == 0 {
        // A file that could not be promoted is the parent's to close.
        process.forget_descriptors(std::mem::forget);
        process.mounts.abandon();
        process.locked_files.clear();
        drop(process);
        intercept::resume_in_child();
    }
    Ok(child)
}

impl Process {
    /// Closes the library's own descriptors, and promotes every placeholder. In this order, a
    /// promotion finds a free number.
    pub fn let_go(&mut self) {
        self.mounts.forget();
        self.promote_where(|_, _| true);
        self.forget_descriptors(drop);
    }
}
