//! Threads for tests under shuttle, which runs them one at a time in the orders that it chooses.
//!
//! The locks stay the real ones. Only their sleeping and waking go through shuttle, and it may
//! switch threads before each is taken. A timeout never expires.

use alloc::{boxed::Box, vec::Vec};
use core::cell::RefCell;
use core::sync::atomic::{AtomicU32, Ordering::SeqCst};
use core::time::Duration;

use shuttle::thread;

use crate::Result;

std::thread_local! {
    /// All of shuttle's threads share one real thread, and so this list.
    static SLEEPERS: RefCell<Vec<(*const AtomicU32, thread::Thread)>> = RefCell::default();
}

pub(crate) use wait as idle;

pub(crate) fn before_locking() {
    thread::sleep(Duration::ZERO);
}

pub(crate) fn wait(word: &AtomicU32, expected: u32, _: Option<Duration>) {
    let me = thread::current();
    if word.load(SeqCst) == expected {
        SLEEPERS.with_borrow_mut(|sleepers| sleepers.push((word, me.clone())));
        thread::park();
        SLEEPERS.with_borrow_mut(|sleepers| sleepers.retain(|(_, other)| other.id() != me.id()));
    }
}

pub(crate) fn wake_one(word: &AtomicU32) {
    wake(word, 1);
}

pub(crate) fn wake_all(word: &AtomicU32) {
    wake(word, usize::MAX);
}

fn wake(word: &AtomicU32, count: usize) {
    let woken: Vec<_> = SLEEPERS.with_borrow_mut(|sleepers| {
        sleepers.extract_if(.., |(awaited, _)| core::ptr::eq(*awaited, word)).take(count).collect()
    });
    woken.iter().for_each(|(_, sleeper)| sleeper.unpark());
}

pub(crate) struct Thread(thread::JoinHandle<()>);

impl Thread {
    pub fn spawn(_: &str, run: Box<dyn FnOnce() + Send>) -> Result<Thread> {
        Ok(Thread(thread::spawn(run)))
    }

    pub fn join(self) {
        // shuttle itself fails the test when a thread panics.
        let _ = self.0.join();
    }
}

pub(crate) fn cpu_slot() -> usize {
    shuttle::current::me().into()
}

pub(crate) fn cpu_slots() -> usize {
    2
}
