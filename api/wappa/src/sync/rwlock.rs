//! The word behind [`RwLock`](super::RwLock).
//!
//! It holds the number of readers or `WRITER`, and `SLEEPERS` if anyone waits. `SLEEPERS` is set
//! only while the lock is held, and the last holder clears it and wakes them all. Zero is free.

use core::sync::atomic::{
    AtomicU32,
    Ordering::{Acquire, Relaxed, Release},
};

use crate::sys;

const WRITER: u32 = 1 << 30;
const SLEEPERS: u32 = 1 << 31;

#[repr(transparent)]
pub struct RawRwLock(AtomicU32);

impl RawRwLock {
    #[cold]
    #[inline(never)]
    fn lock_slowly(&self, try_lock: fn(&Self) -> bool) {
        while !super::spin_until(|| try_lock(self)) {
            let mark = |state| (state != 0).then_some(state | SLEEPERS);
            if let Ok(state) = self.0.fetch_update(Relaxed, Relaxed, mark) {
                sys::wait(&self.0, state | SLEEPERS, sys::FOR_A_LOCK);
            }
        }
    }
}

// SAFETY: a writer enters only from zero, and a reader only while `WRITER` is clear.
unsafe impl lock_api::RawRwLock for RawRwLock {
    const INIT: RawRwLock = RawRwLock(AtomicU32::new(0));
    type GuardMarker = lock_api::GuardNoSend;

    #[inline]
    fn lock_shared(&self) {
        sys::before_locking();
        if !self.try_lock_shared() {
            self.lock_slowly(Self::try_lock_shared);
        }
    }

    #[inline]
    fn try_lock_shared(&self) -> bool {
        let enter = |state| (state < WRITER - 1).then(|| state + 1);
        self.0.fetch_update(Acquire, Relaxed, enter).is_ok()
    }

    #[inline]
    unsafe fn unlock_shared(&self) {
        const LAST: u32 = SLEEPERS | 1;
        let leave = |state| Some(if state == LAST { 0 } else { state - 1 });
        if self.0.fetch_update(Release, Relaxed, leave) == Ok(LAST) {
            sys::wake_all(&self.0);
        }
    }

    #[inline]
    fn lock_exclusive(&self) {
        sys::before_locking();
        if !self.try_lock_exclusive() {
            self.lock_slowly(Self::try_lock_exclusive);
        }
    }

    #[inline]
    fn try_lock_exclusive(&self) -> bool {
        self.0.load(Relaxed) == 0 && self.0.compare_exchange(0, WRITER, Acquire, Relaxed).is_ok()
    }

    #[inline]
    unsafe fn unlock_exclusive(&self) {
        if self.0.swap(0, Release) & SLEEPERS != 0 {
            sys::wake_all(&self.0);
        }
    }
}
