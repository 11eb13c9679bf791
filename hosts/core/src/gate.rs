//! Lets threads in to read and serve requests, and keeps them out during an upgrade.
//!
//! Unread requests wait in the kernel. But a request that has been read may need later ones to be
//! served before it can end, and for as long as one does, the gate lets threads in although closed.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use wappa::sync::{Condvar, Mutex};

/// Counts the threads that are serving requests, and can keep new ones out.
#[derive(Default)]
pub struct Gate {
    closed: AtomicBool,
    inside: AtomicUsize,
    /// How many of those need others to come in.
    holding_open: AtomicUsize,
    lock: Mutex<()>,
    changed: Condvar,
}

impl Gate {
    /// Runs `work` where an upgrade waits for it, once none is under way.
    #[inline]
    pub fn inside<T>(&self, work: impl FnOnce() -> T) -> T {
        self.enter();
        let result = work();
        self.leave();
        result
    }

    /// Waits until the gate is open, and goes in.
    #[inline]
    pub fn enter(&self) {
        loop {
            self.inside.fetch_add(1, SeqCst);
            if self.admits() {
                return;
            }
            self.leave();
            let mut lock = self.lock.lock();
            while !self.admits() {
                self.changed.wait(&mut lock);
            }
        }
    }

    /// Ends what [`enter`](Self::enter) began.
    #[inline]
    pub fn leave(&self) {
        if self.inside.fetch_sub(1, SeqCst) == 1 && self.closed.load(SeqCst) {
            self.announce();
        }
    }

    /// Runs `wait`, which may not return until other requests have been served.
    pub fn hold_open<T>(&self, wait: impl FnOnce() -> T) -> T {
        self.holding_open.fetch_add(1, SeqCst);
        self.announce();
        let result = wait();
        self.holding_open.fetch_sub(1, SeqCst);
        result
    }

    /// Returns whether everyone has left in time. It stays closed either way.
    pub fn close(&self, timeout: Duration) -> bool {
        let (started, mut lock) = (Instant::now(), self.lock.lock());
        self.closed.store(true, SeqCst);
        while self.inside.load(SeqCst) > 0 {
            let Some(rest) = timeout.checked_sub(started.elapsed()) else { return false };
            self.changed.wait_for(&mut lock, rest);
        }
        true
    }

    /// Closes it without waiting.
    pub fn shut(&self) {
        self.closed.store(true, SeqCst);
    }

    /// Lets threads in again.
    pub fn open(&self) {
        self.closed.store(false, SeqCst);
        self.announce();
    }

    #[inline]
    fn admits(&self) -> bool {
        !self.closed.load(SeqCst) || self.holding_open.load(SeqCst) > 0
    }

    fn announce(&self) {
        let _lock = self.lock.lock();
        self.changed.notify_all();
    }
}
