//! The back end in user space, where a thread stands for a CPU.

use alloc::rc::Rc;
use core::cell::RefCell;
use core::sync::atomic::{AtomicU32, Ordering::Acquire, Ordering::Relaxed};

/// Is told of each step at which a call depends on other CPUs, so that it can record or replay
/// their order.
pub trait Observer {
    /// The policy is about to take a lock. When this returns, the lock must be free.
    fn acquiring(&self);

    /// The policy has read `value` from a gauge. Returns what it is to see.
    fn read(&self, value: u64) -> u64;
}

static THREADS: AtomicU32 = AtomicU32::new(0);

std::thread_local! {
    static NUMBER: u32 = THREADS.fetch_add(1, Relaxed) + 1;
    static OBSERVER: RefCell<Option<Rc<dyn Observer>>> = const { RefCell::new(None) };
}

/// Sets or clears this thread's observer, and returns the previous one.
pub fn set_observer(observer: Option<Rc<dyn Observer>>) -> Option<Rc<dyn Observer>> {
    OBSERVER.replace(observer)
}

fn observer() -> Option<Rc<dyn Observer>> {
    OBSERVER.with_borrow(Clone::clone)
}

/// Takes the lock, or returns false if that would deadlock.
pub fn acquire(holder: &AtomicU32) -> bool {
    let is_ordered = observer().inspect(|observer| observer.acquiring()).is_some();
    let me = NUMBER.with(|number| *number);
    loop {
        match holder.compare_exchange(0, me, Acquire, Relaxed) {
            Ok(_) => return true,
            Err(other) if other == me || is_ordered => return false,
            Err(_) => std::thread::yield_now(),
        }
    }
}

/// Passes a gauge's reading through this thread's observer, if there is one.
pub fn observe(value: u64) -> u64 {
    observer().map_or(value, |observer| observer.read(value))
}
