//! The word behind [`Mutex`](super::Mutex).

use core::sync::atomic::{
    AtomicU32,
    Ordering::{Acquire, Relaxed, Release},
};

use lock_api::RawMutex as _;

use crate::sys;

const FREE: u32 = 0;
const HELD: u32 = 1;
const CONTENDED: u32 = 2;

pub struct RawMutex(AtomicU32);

impl RawMutex {
    #[cold]
    #[inline(never)]
    fn lock_slowly(&self) {
        if super::spin_until(|| self.0.load(Relaxed) == FREE && self.try_lock()) {
            return;
        }
        while self.0.swap(CONTENDED, Acquire) != FREE {
            sys::wait(&self.0, CONTENDED, sys::FOR_A_LOCK);
        }
    }
}

// SAFETY: only a change away from `FREE` takes the lock, and only `unlock` restores `FREE`.
unsafe impl lock_api::RawMutex for RawMutex {
    const INIT: RawMutex = RawMutex(AtomicU32::new(FREE));
    type GuardMarker = lock_api::GuardNoSend;

    #[inline]
    fn lock(&self) {
        sys::before_locking();
        if !self.try_lock() {
            self.lock_slowly();
        }
    }

    #[inline]
    fn try_lock(&self) -> bool {
        self.0.compare_exchange(FREE, HELD, Acquire, Relaxed).is_ok()
    }

    #[inline]
    fn is_locked(&self) -> bool {
        self.0.load(Relaxed) != FREE
    }

    #[inline]
    unsafe fn unlock(&self) {
        if self.0.swap(FREE, Release) == CONTENDED {
            sys::wake_one(&self.0);
        }
    }
}
