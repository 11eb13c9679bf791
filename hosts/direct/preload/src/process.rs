//! The state of the whole process, and the events that concern all of it.
//!
//! Each call that uses the library's state holds the process's lock shared. The lock is taken
//! exclusively to fork, to read the mount table, and to release everything.
//!
//! The library can give way to the kernel in three degrees, each of which includes the one before.
//! [`disconnect`] drops the connections until the program next uses a path. [`end`] gives up the
//! direct path for good. [`intercept::stop`] also stops intercepting calls.

use std::collections::BTreeSet;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{RwLock, RwLockReadGuard, RwLockWriteGuard};

use crate::intercept::{self, Call};
use crate::mounts::Mounts;
use crate::{Result, locked, only_if};

pub struct Process {
    pub mounts: Mounts,
    /// The device and inode number of each file on which the process has ever taken a POSIX lock.
    /// Closing any descriptor of a file drops those locks, so all its descriptors must be the
    /// kernel's.
    pub locked_files: BTreeSet<(u64, u64)>,
    /// Whether the process uses AIO or io_uring. They pass descriptors to the kernel in memory that
    /// the library does not see, so no placeholders may be made.
    pub has_async_io: bool,
}

static PROCESS: RwLock<Process> = RwLock::new(Process {
    mounts: Mounts::new(),
    locked_files: BTreeSet::new(),
    has_async_io: false,
});

/// Written only under the exclusive lock.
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

/// Leaves all calls to the kernel from now on. It is called before the process changes its ids,
/// root or limits, since the server would keep using those that it connected with.
pub fn end() {
    if let Ok(mut process) = exclusive() {
        process.release_descriptors();
        HAS_ENDED.store(true, Relaxed);
    }
}

/// Promotes all placeholders and closes the library's own descriptors, so that the kernel has just
/// the descriptors that the program expects. The library connects again at the next path.
#[cold]
pub fn disconnect() {
    if let Ok(mut process) = exclusive() {
        process.release_descriptors();
    }
}

pub fn note_async_io() {
    if shared().is_ok_and(|process| !process.has_async_io)
        && let Ok(mut process) = exclusive()
    {
        process.release_descriptors();
        process.has_async_io = true;
    }
}

/// Returns the child's id, or zero in the child.
pub fn fork(call: Call) -> Result<usize> {
    let mut process = locked(PROCESS.write());
    if !process.promote_where(|_, _| true) {
        process.release_descriptors();
    }
    let child = intercept::fork(call)?;
    if child == 0 {
        // A file that could not be promoted is the parent's to close.
        process.forget_descriptors(|mut open| {
            open.file.close_image();
            std::mem::forget(open);
        });
        process.mounts.abandon();
        process.locked_files.clear();
        drop(process);
        intercept::resume_in_child();
    }
    Ok(child)
}

impl Process {
    /// Closes the library's own descriptors, and then promotes every placeholder. In that order,
    /// the promotions have free descriptors to work with.
    pub fn release_descriptors(&mut self) {
        self.mounts.forget();
        self.promote_where(|_, _| true);
        self.forget_descriptors(drop);
    }
}
