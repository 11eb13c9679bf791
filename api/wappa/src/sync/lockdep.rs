//! The locks for a kernel with lockdep, which the builder selects with `--cfg wappa_lockdep`.
//!
//! They are the usual locks, and also tell the host when they are taken and released. A lock's
//! class is the type that it guards. A lock of `()` has none, since unrelated locks would share it.

use core::any::type_name;
use core::marker::PhantomData;

use super::{mutex::RawMutex, rwlock::RawRwLock};

/// Mutual exclusion.
pub type Mutex<T> = lock_api::Mutex<Tracked<RawMutex, T>, T>;
/// A held [`Mutex`].
pub type MutexGuard<'a, T> = lock_api::MutexGuard<'a, Tracked<RawMutex, T>, T>;
/// Many readers or one writer.
pub type RwLock<T> = lock_api::RwLock<Tracked<RawRwLock, T>, T>;
/// An [`RwLock`] held for reading.
pub type ReadGuard<'a, T> = lock_api::RwLockReadGuard<'a, Tracked<RawRwLock, T>, T>;
/// An [`RwLock`] held for writing.
pub type WriteGuard<'a, T> = lock_api::RwLockWriteGuard<'a, Tracked<RawRwLock, T>, T>;

unsafe extern "C" {
    fn wappa_lock_acquire(lock: usize, class: *const u8, len: usize, shared: bool, tried: bool);
    safe fn wappa_lock_release(lock: usize);
}

/// How a lock is taken.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Access {
    Shared,
    Exclusive,
}

/// Call it before waiting for the lock, or after `tried` has taken it without waiting.
pub(super) fn acquire<L>(lock: &L, class: &str, access: Access, tried: bool) {
    let (lock, shared) = (core::ptr::from_ref(lock).addr(), access == Access::Shared);
    // SAFETY: the host only reads the name, and copies it if it needs it later.
    unsafe { wappa_lock_acquire(lock, class.as_ptr(), class.len(), shared, tried) }
}

/// The raw lock `R`, which guards a `T`.
#[repr(transparent)]
pub struct Tracked<R, T: ?Sized>(R, PhantomData<fn(&T)>);

impl<R, T: ?Sized> Tracked<R, T> {
    fn acquire(&self, access: Access, tried: bool) {
        if type_name::<T>() != type_name::<()>() {
            acquire(self, type_name::<T>(), access, tried);
        }
    }

    fn tried(&self, access: Access, is_taken: bool) -> bool {
        if is_taken {
            self.acquire(access, true);
        }
        is_taken
    }

    fn release(&self) {
        wappa_lock_release(core::ptr::from_ref(self).addr());
    }
}

// SAFETY: each method does to the raw lock what its name says.
unsafe impl<T: ?Sized> lock_api::RawMutex for Tracked<RawMutex, T> {
    const INIT: Self = Tracked(RawMutex::INIT, PhantomData);
    type GuardMarker = lock_api::GuardNoSend;

    fn lock(&self) {
        self.acquire(Access::Exclusive, false);
        self.0.lock();
    }

    fn try_lock(&self) -> bool {
        self.tried(Access::Exclusive, self.0.try_lock())
    }

    fn is_locked(&self) -> bool {
        self.0.is_locked()
    }

    unsafe fn unlock(&self) {
        self.release();
        // SAFETY: the caller holds the lock.
        unsafe { self.0.unlock() }
    }
}

// SAFETY: as above.
unsafe impl<T: ?Sized> lock_api::RawRwLock for Tracked<RawRwLock, T> {
    const INIT: Self = Tracked(RawRwLock::INIT, PhantomData);
    type GuardMarker = lock_api::GuardNoSend;

    fn lock_shared(&self) {
        self.acquire(Access::Shared, false);
        self.0.lock_shared();
    }

    fn try_lock_shared(&self) -> bool {
        self.tried(Access::Shared, self.0.try_lock_shared())
    }

    unsafe fn unlock_shared(&self) {
        self.release();
        // SAFETY: the caller holds the lock for reading.
        unsafe { self.0.unlock_shared() }
    }

    fn lock_exclusive(&self) {
        self.acquire(Access::Exclusive, false);
        self.0.lock_exclusive();
    }

    fn try_lock_exclusive(&self) -> bool {
        self.tried(Access::Exclusive, self.0.try_lock_exclusive())
    }

    unsafe fn unlock_exclusive(&self) {
        self.release();
        // SAFETY: the caller holds the lock for writing.
        unsafe { self.0.unlock_exclusive() }
    }
}
