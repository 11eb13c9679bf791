//! Commits as soon as changes pause, on a mount to which the kernel does not pass `sync`.
//!
//! A program that has called `sync` is then safe one pause and one commit later, and not only after
//! the file system's own interval.

use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use wappa::sync::{Condvar, Mutex, MutexGuard};

/// Longer than the gaps between a busy program's calls.
const PAUSE: Duration = Duration::from_millis(1);

#[derive(Default)]
pub struct IdleCommit {
    changes: AtomicU64,
    /// The changes and `fsync`s under way, which another commit would only delay.
    busy: AtomicUsize,
    is_asleep: AtomicBool,
    is_closed: Mutex<bool>,
    woken: Condvar,
}

impl IdleCommit {
    #[inline]
    pub fn while_changing<T>(&self, change: impl FnOnce() -> T) -> T {
        self.while_busy(|| {
            let outcome = change();
            self.changes.fetch_add(1, SeqCst);
            if self.is_asleep.load(SeqCst) {
                let _lock = self.is_closed.lock();
                self.woken.notify_one();
            }
            outcome
        })
    }

    #[inline]
    pub fn while_busy<T>(&self, work: impl FnOnce() -> T) -> T {
        self.busy.fetch_add(1, SeqCst);
        let outcome = work();
        self.busy.fetch_sub(1, SeqCst);
        outcome
    }

    /// Runs until `close`. The first commit is for what an earlier server may have left.
    pub fn run(&self, commit: impl Fn()) {
        let mut is_closed = self.is_closed.lock();
        while !*is_closed {
            let seen = self.changes.load(SeqCst);
            self.woken.wait_for(&mut is_closed, PAUSE);
            if *is_closed || self.changes.load(SeqCst) != seen || self.busy.load(SeqCst) > 0 {
                continue;
            }
            MutexGuard::unlocked(&mut is_closed, &commit);
            self.is_asleep.store(true, SeqCst);
            while !*is_closed && self.changes.load(SeqCst) == seen {
                self.woken.wait(&mut is_closed);
            }
            self.is_asleep.store(false, SeqCst);
        }
    }

    pub fn close(&self) {
        *self.is_closed.lock() = true;
        self.woken.notify_one();
    }
}
