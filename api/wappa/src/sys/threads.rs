//! Threads in an ordinary process.

use alloc::boxed::Box;
use core::sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed};
use core::time::Duration;

use rustix::thread::futex;
use rustix::time::Timespec;

use super::pause;
use crate::{Errno, Result};

#[inline]
pub(crate) fn before_locking() {}

pub(crate) fn wait(word: &AtomicU32, expected: u32, timeout: Option<Duration>) {
    let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    // Every error is an early return, which callers allow for.
    let _ = futex::wait(word, futex::Flags::PRIVATE, expected, timeout.as_ref());
}

pub(crate) fn idle(word: &AtomicU32, expected: u32, timeout: Option<Duration>) {
    pause::end_step();
    wait(word, expected, timeout);
    pause::begin_step();
}

pub(crate) fn wake_one(word: &AtomicU32) {
    wake(word, 1);
}

pub(crate) fn wake_all(word: &AtomicU32) {
    wake(word, i32::MAX as u32);
}

fn wake(word: &AtomicU32, count: u32) {
    // It fails only for a bad address, and this one is a reference.
    let _ = futex::wake(word, futex::Flags::PRIVATE, count);
}

pub(crate) struct Thread(std::thread::JoinHandle<()>);

impl Thread {
    pub fn spawn(name: &str, run: Box<dyn FnOnce() + Send>) -> Result<Thread> {
        let builder = std::thread::Builder::new().name(name.replace('\0', ""));
        let run = || {
            pause::begin_step();
            run();
            pause::end_step();
        };
        builder.spawn(run).map(Thread).map_err(|_| Errno::EAGAIN)
    }

    pub fn join(self) {
        // A takeover that fails drops workers which were paused before their first step.
        if !pause::all_are_paused()
            && let Err(panic) = self.0.join()
            && !std::thread::panicking()
        {
            std::panic::resume_unwind(panic);
        }
    }
}

#[inline]
pub(crate) fn cpu_slot() -> usize {
    static THREADS: AtomicUsize = AtomicUsize::new(0);
    std::thread_local!(static SLOT: usize = THREADS.fetch_add(1, Relaxed));
    SLOT.with(|cpu_slot| *cpu_slot)
}

/// Slots belong to threads here, so there are more of them than processors.
pub(crate) fn cpu_slots() -> usize {
    let processors = rustix::thread::sched_getaffinity(None).map_or(1, |set| set.count());
    4 * processors as usize
}
