//! The spin lock.

use core::cell::UnsafeCell;
use core::marker::PhantomData;
use core::ops::{Deref, DerefMut};
use core::sync::atomic::{AtomicU32, Ordering::Release};

use crate::sys;

/// A spin lock, for critical sections of a few hundred instructions. A deadlock is detected, and
/// causes a panic.
#[derive(Default)]
pub struct SpinLock<T> {
    /// Zero, or the number by which `sys` knows the holder. Only the holder touches `value`.
    holder: AtomicU32,
    value: UnsafeCell<T>,
}

// SAFETY: one thread at a time gets at the value, so that only has to be `Send`.
unsafe impl<T: Send> Sync for SpinLock<T> {}

impl<T> SpinLock<T> {
    /// An unlocked lock around `value`.
    pub const fn new(value: T) -> SpinLock<T> {
        SpinLock { holder: AtomicU32::new(0), value: UnsafeCell::new(value) }
    }

    /// Waits for the lock.
    #[inline]
    #[track_caller]
    pub fn lock(&self) -> SpinGuard<'_, T> {
        assert!(sys::acquire(&self.holder), "deadlock: this lock will never be released");
        SpinGuard { lock: self, access: PhantomData }
    }

    /// The value, which needs no locking while nothing else can reach it.
    pub fn get_mut(&mut self) -> &mut T {
        self.value.get_mut()
    }
}

/// Holds a [`SpinLock`] until it is dropped.
pub struct SpinGuard<'a, T> {
    lock: &'a SpinLock<T>,
    /// Makes the guard neither `Send` nor `Sync`, so that it stays on its CPU.
    access: PhantomData<*mut T>,
}

impl<T> Deref for SpinGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: this guard is the holder.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for SpinGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this guard is the holder, and is borrowed exclusively.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T> Drop for SpinGuard<'_, T> {
    fn drop(&mut self) {
        self.lock.holder.store(0, Release);
    }
}
