//! An atomic word of loom's, with a futex.
//!
//! A lock is made by a `const fn`, which loom's types lack. So a word takes its model from a pool
//! when it is first used.

use std::cell::{Cell, RefCell};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{self, Relaxed};
use std::time::Duration;

use loom::sync::{Condvar, Mutex};

const POOL_WORDS: usize = 4;

#[derive(Default)]
struct Model {
    value: loom::sync::atomic::AtomicU32,
    queue: Mutex<()>,
    woken: Condvar,
}

// All of loom's threads share one real thread, and so these.
thread_local! {
    static POOL: RefCell<Vec<Model>> = RefCell::default();
    /// A planted fault, which makes every access relaxed.
    pub static IS_RELAXED: Cell<bool> = const { Cell::new(false) };
}

/// Comes first in each of loom's runs.
pub fn fill_pool() {
    POOL.set((0..POOL_WORDS).map(|_| Model::default()).collect());
}

fn planted(order: Ordering) -> Ordering {
    if IS_RELAXED.get() { Relaxed } else { order }
}

#[derive(Default)]
pub struct AtomicU32(OnceLock<Model>);

impl AtomicU32 {
    pub const fn new(value: u32) -> AtomicU32 {
        assert!(value == 0);
        AtomicU32(OnceLock::new())
    }

    fn model(&self) -> &Model {
        self.0.get_or_init(|| POOL.with_borrow_mut(Vec::pop).expect("the pool is too small"))
    }

    pub fn load(&self, order: Ordering) -> u32 {
        self.model().value.load(planted(order))
    }

    pub fn swap(&self, new: u32, order: Ordering) -> u32 {
        self.model().value.swap(new, planted(order))
    }

    pub fn fetch_add(&self, amount: u32, order: Ordering) -> u32 {
        self.model().value.fetch_add(amount, planted(order))
    }

    pub fn fetch_sub(&self, amount: u32, order: Ordering) -> u32 {
        self.model().value.fetch_sub(amount, planted(order))
    }

    pub fn compare_exchange(
        &self,
        old: u32,
        new: u32,
        success: Ordering,
        failure: Ordering,
    ) -> Result<u32, u32> {
        self.model().value.compare_exchange(old, new, planted(success), failure)
    }

    pub fn fetch_update(
        &self,
        success: Ordering,
        failure: Ordering,
        change: impl FnMut(u32) -> Option<u32>,
    ) -> Result<u32, u32> {
        self.model().value.fetch_update(planted(success), failure, change)
    }
}

pub const FOR_A_LOCK: Option<Duration> = None;

pub fn before_locking() {}

/// It has no timeout, so that a lost wake-up is a deadlock.
pub fn wait(word: &AtomicU32, expected: u32, _: Option<Duration>) {
    let queue = word.model().queue.lock().unwrap();
    if word.load(Relaxed) == expected {
        drop(word.model().woken.wait(queue));
    }
}

pub fn wake_one(word: &AtomicU32) {
    let _queue = word.model().queue.lock().unwrap();
    word.model().woken.notify_one();
}

pub fn wake_all(word: &AtomicU32) {
    let _queue = word.model().queue.lock().unwrap();
    word.model().woken.notify_all();
}
