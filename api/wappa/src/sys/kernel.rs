//! The back end inside the kernel, over the services of `wappa.ko`.
//!
//! `hosts/kernel/module/abi.h` declares them. Each acts on the mount whose call the thread is in,
//! and Rust runs nowhere else.

use alloc::boxed::Box;
use core::ffi::{c_long, c_void};
use core::ptr::NonNull;
use core::sync::atomic::AtomicU32;
use core::time::Duration;

use crate::{Errno, Result};

type Run = Box<dyn FnOnce() + Send>;

unsafe extern "C" {
    /// It never returns. Saying so would make the kernel's object checker object.
    fn wappa_escape();
    safe fn wappa_wait(word: &AtomicU32, expected: u32, timeout_ns: u64) -> bool;
    fn wappa_idle(word: &AtomicU32, expected: u32, timeout_ns: u64) -> bool;
    safe fn wappa_wake(word: &AtomicU32, all: bool);
    fn wappa_spawn(
        name: *const u8,
        len: usize,
        run: unsafe extern "C" fn(*mut c_void) -> c_long,
        argument: *mut c_void,
    ) -> Option<NonNull<c_void>>;
    fn wappa_join(worker: NonNull<c_void>);
    safe fn wappa_monotonic_ns() -> u64;
    safe fn wappa_realtime_ns() -> i64;
    safe fn wappa_random() -> u64;
    safe fn wappa_cpu() -> u32;
    safe fn wappa_cpus() -> u32;
    safe fn wappa_has_crc_instruction() -> bool;
}

pub(super) fn nanos(timeout: Option<Duration>) -> u64 {
    timeout.and_then(|timeout| timeout.as_nanos().try_into().ok()).unwrap_or(u64::MAX)
}

pub(super) fn escape_unless(serving: bool) {
    if !serving {
        // SAFETY: the mount has failed, so the host frees what the skipped destructors own, and
        // nothing that they guard is used again.
        unsafe { wappa_escape() }
    }
}

#[inline]
pub(crate) fn before_locking() {}

pub(crate) fn wait(word: &AtomicU32, expected: u32, timeout: Option<Duration>) {
    escape_unless(wappa_wait(word, expected, nanos(timeout)));
}

pub(crate) fn idle(word: &AtomicU32, expected: u32, timeout: Option<Duration>) {
    // SAFETY: only a worker's loop calls this, and a mount's memory outlasts its workers.
    escape_unless(unsafe { wappa_idle(word, expected, nanos(timeout)) });
}

pub(crate) fn wake_one(word: &AtomicU32) {
    wappa_wake(word, false);
}

pub(crate) fn wake_all(word: &AtomicU32) {
    wappa_wake(word, true);
}

/// Invariant: the host's handle to a worker that has not been joined.
pub(crate) struct Thread(NonNull<c_void>);

// SAFETY: any thread of the mount may join a worker.
unsafe impl Send for Thread {}
// SAFETY: a shared reference allows nothing.
unsafe impl Sync for Thread {}

impl Thread {
    pub fn spawn(name: &str, run: Run) -> Result<Thread> {
        unsafe extern "C" fn start(run: *mut c_void) -> c_long {
            // SAFETY: this is the box from below, which the host passes on once.
            let run = unsafe { Box::from_raw(run.cast::<Run>()) };
            run();
            0
        }
        let run = Box::into_raw(Box::new(run));
        // SAFETY: the host copies the name, and `start` fits its argument.
        let worker = unsafe { wappa_spawn(name.as_ptr(), name.len(), start, run.cast()) };
        worker.map(Thread).ok_or_else(|| {
            // SAFETY: no thread has started, so the box is still ours.
            drop(unsafe { Box::from_raw(run) });
            Errno::EAGAIN
        })
    }

    pub fn join(self) {
        // SAFETY: by the invariant, and this consumes the handle.
        unsafe { wappa_join(self.0) }
    }
}

pub(crate) fn monotonic_ns() -> u64 {
    wappa_monotonic_ns()
}

pub(crate) fn realtime_ns() -> i64 {
    wappa_realtime_ns()
}

pub(crate) fn random() -> u64 {
    wappa_random()
}

#[inline]
pub(crate) fn cpu_slot() -> usize {
    wappa_cpu() as usize
}

pub(crate) fn cpu_slots() -> usize {
    wappa_cpus() as usize
}

pub(crate) fn has_crc_instruction() -> bool {
    wappa_has_crc_instruction()
}
