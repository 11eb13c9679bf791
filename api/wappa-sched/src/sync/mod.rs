//! Primitives for state that CPUs share. All of them may be used under the run-queue lock, and are
//! recorded for replay.

mod lock;
mod tables;

use core::sync::atomic::{AtomicU64, Ordering::SeqCst};

pub use self::lock::{SpinGuard, SpinLock};
pub use self::tables::{PerCpu, TaskMap};
use crate::sys;

/// A number that is read without a lock, such as the length of another CPU's queue.
///
/// Unlike a plain atomic, it adds each value that is read to a recording. All accesses are
/// sequentially consistent. So if two CPUs each set one gauge and then read the other's, at least
/// one of them sees the new value.
#[derive(Debug, Default)]
pub struct Gauge(AtomicU64);

impl Gauge {
    /// A gauge that shows `value`.
    pub const fn new(value: u64) -> Gauge {
        Gauge(AtomicU64::new(value))
    }

    /// Reads it.
    #[inline]
    pub fn get(&self) -> u64 {
        sys::observe(self.0.load(SeqCst))
    }

    /// Replaces the value.
    #[inline]
    pub fn set(&self, value: u64) {
        self.0.store(value, SeqCst);
    }

    /// Adds to the value in one step, wrapping round.
    #[inline]
    pub fn add(&self, change: i64) {
        self.0.fetch_add(change as u64, SeqCst);
    }
}
