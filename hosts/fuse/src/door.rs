//! Lets threads in to read and serve requests, and keeps them out during an upgrade.
//!
//! Unread requests wait in the kernel. But a request that has been read may need later ones to be
//! served before it can end, and for as long as one does, the door lets threads in although closed.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use wappa::sync::{Condvar, Mutex};

#[derive(Default)]
pub struct Door {
    closed: AtomicBool,
    inside: AtomicUsize,
    /// How many of those need others to come in.
    holding_open: AtomicUsize,
    lock: Mutex<()>,
    changed: Condvar,
}

impl Door {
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

    pub fn leave(&self) {
        if self.inside.fetch_sub(1, SeqCst) == 1 && self.closed.load(SeqCst) {
            self.announce();
        }
    }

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

    pub fn open(&self) {
        self.closed.store(false, SeqCst);
        self.announce();
    }

    fn admits(&self) -> bool {
        !self.closed.load(SeqCst) || self.holding_open.load(SeqCst) > 0
    }

    fn announce(&self) {
        let _lock = self.lock.lock();
        self.changed.notify_all();
    }
}
