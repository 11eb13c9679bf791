//! The state of the whole process, and the events that concern all of it.
//!
//! Each call that uses the library's state holds the process's lock, shared. Whoever holds it
//! exclusively has the library to itself: to fork, to read the mount table, or to let go of it all.

use std::cell::UnsafeCell;
use std::collections::BTreeSet;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::sync::{MutexGuard, OnceLock, RwLock, RwLockReadGuard, RwLockWriteGuard};

use crate::mounts::Mounts;
use crate::own::Hidden;
use crate::thread::Thread;
use crate::{Result, heap, locked, only_if, streams};

pub struct Process {
    pub mounts: Mounts,
    /// What each placeholder is a duplicate of.
    pub inert: OnceLock<Hidden>,
    /// The device and number of each file that the process has ever taken a POSIX lock on. Closing
    /// any descriptor of a file drops those locks, so the kernel must have them all.
    pub locked_files: BTreeSet<(u64, u64)>,
}

static PROCESS: RwLock<Process> = RwLock::new(Process {
    mounts: Mounts::new(),
    inert: OnceLock::new(),
    locked_files: BTreeSet::new(),
});

/// False before the constructor and after [`end`], when no lock is taken.
static IS_RUNNING: AtomicBool = AtomicBool::new(false);

pub fn start() {
    IS_RUNNING.store(handle_forks(), Release);
}

/// Sets our handlers, once and before any others. They are then the innermost, so no other handler
/// waits for a thread that waits for our lock.
pub fn handle_forks() -> bool {
    static ARE_SET: AtomicBool = AtomicBool::new(false);
    if !ARE_SET.swap(true, Relaxed) {
        // SAFETY: The handlers may run at any fork, and this library is never unloaded.
        let status =
            unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
        ARE_SET.store(status == 0, Relaxed);
    }
    ARE_SET.load(Relaxed)
}

fn if_running<Guard>(lock: impl FnOnce() -> Guard) -> Result<Guard> {
    only_if(IS_RUNNING.load(Acquire))?;
    let guard = lock();
    only_if(IS_RUNNING.load(Acquire)).map(|()| guard)
}

pub fn shared() -> Result<RwLockReadGuard<'static, Process>> {
    if_running(|| locked(PROCESS.read()))
}

pub fn exclusive() -> Result<RwLockWriteGuard<'static, Process>> {
    if_running(|| locked(PROCESS.write()))
}

/// Like [`shared`], with the mounts as they are now.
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
        streams::anchor_all(&process);
        process.let_go();
        IS_RUNNING.store(false, Release);
    }
}

impl Process {
    /// Promotes every placeholder and closes the library's own descriptors. It connects anew later.
    pub fn let_go(&mut self) {
        self.promote_all();
        self.forget_descriptors(drop);
        self.mounts.forget();
        self.inert.take();
    }
}

/// The locks that are held across a fork, so that the child finds none held by another thread.
struct Fork {
    /// The thread that holds them, or null.
    thread: AtomicPtr<Thread>,
    guards: UnsafeCell<Option<ForkGuards>>,
}

type ForkGuards = (RwLockWriteGuard<'static, Process>, MutexGuard<'static, dlmalloc::Dlmalloc>);

// SAFETY: Only the thread that holds the process's lock exclusively touches the guards.
unsafe impl Sync for Fork {}

static FORK: Fork =
    Fork { thread: AtomicPtr::new(std::ptr::null_mut()), guards: UnsafeCell::new(None) };

extern "C" fn before_fork() {
    let thread = Thread::current();
    // The handler of a fault may fork from inside. That child stays inside, and uses the kernel.
    if !thread.is_inside() {
        thread.enter();
        if !lock_for_fork() {
            thread.leave();
        }
    }
}

extern "C" fn in_parent() {
    if unlock_after_fork(false) {
        Thread::current().leave();
    }
}

extern "C" fn in_child() {
    if unlock_after_fork(true) {
        Thread::current().leave();
    }
}

/// Returns false if there is nothing to lock.
pub fn lock_for_fork() -> bool {
    let Ok(process) = exclusive() else { return false };
    process.promote_all();
    // SAFETY: This thread holds the lock.
    unsafe { *FORK.guards.get() = Some((process, heap::lock())) };
    FORK.thread.store(std::ptr::from_ref(Thread::current()).cast_mut(), Relaxed);
    true
}

/// Returns false if this thread has locked nothing.
pub fn unlock_after_fork(is_child: bool) -> bool {
    if !std::ptr::eq(FORK.thread.load(Relaxed), Thread::current()) {
        return false;
    }
    FORK.thread.store(std::ptr::null_mut(), Relaxed);
    // SAFETY: This thread holds the lock, as it has said itself.
    let Some((mut process, heap)) = (unsafe { (*FORK.guards.get()).take() }) else { return false };
    drop(heap);
    if is_child {
        // A file that could not be promoted is the parent's to close.
        process.forget_descriptors(std::mem::forget);
        process.mounts.abandon();
        process.locked_files.clear();
    }
    true
}
