//! The locks and the store's group commit under loom, which also tries what a weakly ordered
//! processor allows. Neither shuttle nor an emulator does that.
//!
//! Their source files are compiled unchanged. This crate stands in for `core` and `wappa`, and so
//! gives them loom's atomics.

#![expect(clippy::unwrap_used, reason = "it is a test")]

extern crate self as core;
extern crate self as wappa;

#[path = "../../api/wappa/src/sync/condvar.rs"]
#[expect(dead_code, reason = "the group commit uses a part of it")]
mod condvar;
#[path = "../../fs/store/src/log/group.rs"]
mod group;
#[path = "../../api/wappa/src/sync/mutex.rs"]
mod mutex;
#[path = "../../api/wappa/src/sync/rwlock.rs"]
mod rwlock;
#[path = "word.rs"]
mod sys;

use std::sync::Arc;
use std::time;

use loom::cell::UnsafeCell;

use crate::sync::{Mutex, MutexGuard};

mod sync {
    pub use crate::condvar::Condvar;

    pub type Mutex<T> = lock_api::Mutex<crate::mutex::RawMutex, T>;
    pub type MutexGuard<'a, T> = lock_api::MutexGuard<'a, crate::mutex::RawMutex, T>;

    pub mod atomic {
        pub use loom::sync::atomic::{AtomicU64, Ordering};

        pub use crate::sys::AtomicU32;
    }
}

mod guard {
    pub struct Guarded<T>(T);

    impl<T> Guarded<T> {
        pub fn new(value: T) -> Guarded<T> {
            Guarded(value)
        }

        pub fn change(&mut self, change: impl FnOnce(&mut T)) {
            change(&mut self.0);
        }
    }

    impl<T> std::ops::Deref for Guarded<T> {
        type Target = T;

        fn deref(&self) -> &T {
            &self.0
        }
    }
}

mod error {
    pub type Result<T> = std::result::Result<T, ()>;
}

mod memory {
    pub fn verify(what: &str, holds: impl FnOnce() -> bool) {
        assert!(holds(), "{what} is wrong");
    }
}

fn spin_until(mut succeeds: impl FnMut() -> bool) -> bool {
    succeeds()
}

/// A number for which loom reports any two accesses that are not ordered.
#[derive(Default)]
struct Plain(UnsafeCell<u32>);

impl Plain {
    fn get(&self) -> u32 {
        // SAFETY: loom panics first if another thread may be writing.
        self.0.with(|value| unsafe { *value })
    }

    fn set(&self, new: u32) {
        // SAFETY: loom panics first if another thread may be using it.
        self.0.with_mut(|value| unsafe { *value = new });
    }
}

/// Runs each of `threads` on a new `T`, in every order with at most two preemptions.
fn check<T: Default + 'static>(threads: &'static [fn(&T)]) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(2);
    model.check(move || {
        sys::fill_pool();
        let shared = Arc::new(T::default());
        let spawn = |&run: &fn(&T)| {
            let shared = shared.clone();
            loom::thread::spawn(move || run(&shared))
        };
        Vec::from_iter(threads.iter().map(spawn)).into_iter().for_each(|it| it.join().unwrap());
    });
}

fn increment(number: &Mutex<Plain>) {
    let number = number.lock();
    number.set(number.get() + 1);
}

#[test]
fn a_mutex_orders_its_holders_and_wakes_every_waiter() {
    check(&[increment, increment, increment]);
}

#[test]
#[should_panic(expected = "Causality violation")]
fn a_mutex_with_relaxed_atomics_is_caught() {
    sys::IS_RELAXED.set(true);
    check(&[increment, increment]);
}

#[test]
fn a_read_write_lock_orders_its_writers_with_everyone() {
    type Lock = lock_api::RwLock<rwlock::RawRwLock, Plain>;
    fn read(number: &Lock) {
        number.read().get();
    }
    fn write(number: &Lock) {
        number.write().set(1);
    }
    check(&[read, read, write]);
    check(&[read, write, write]);
}

#[derive(Default)]
struct Log {
    commits: group::GroupCommit,
    applied: Mutex<u32>,
    /// Loom does not see it, so it orders nothing.
    durable: std::cell::Cell<u32>,
}

fn apply_and_sync(log: &Log) {
    let own = {
        let mut applied = log.applied.lock();
        *applied += 1;
        *applied
    };
    let lead = || {
        let (number, applied) = (log.commits.begin(), *log.applied.lock());
        log.durable.set(applied);
        Ok(Some(number))
    };
    log.commits.join(lead).unwrap();
    assert!(log.durable.get() >= own, "a sync has returned before its commit");
}

#[test]
fn a_group_commit_covers_all_that_its_callers_have_applied() {
    check(&[apply_and_sync, apply_and_sync, apply_and_sync]);
}
