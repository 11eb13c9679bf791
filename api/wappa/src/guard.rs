//! Checksums for the small state that decides what is written, and where.
//!
//! Safe Rust makes no stray write, but a library or the hardware can. In a server that can be
//! recovered, a crash is better than writing damaged state to the disk. So there a guarded value is
//! verified whenever it is used, and a mismatch is a panic. In the kernel these types are the bare
//! values.
//!
//! The checksum covers what the value's [`Hash`] covers. Keep that small, and give a large part a
//! guard of its own.

use core::fmt;
use core::hash::{Hash, Hasher};
use core::ops::{Deref, DerefMut};
use core::sync::atomic::{AtomicU32, Ordering};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::sync::{Mutex, MutexGuard};
use crate::sys::Seal;

/// Whether this build can verify anything. A cross-check that is put under it is free in the kernel.
pub const VERIFIES: bool = cfg!(not(target_os = "none"));

/// A value that is verified at each dereference.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Guarded<T> {
    value: T,
    seal: Seal,
}

impl<T: Hash> Guarded<T> {
    /// Guards `value` from now on.
    #[inline(always)]
    pub fn new(value: T) -> Guarded<T> {
        Guarded { seal: Seal::of(&value), value }
    }

    /// Verifies the value and changes it.
    #[inline(always)]
    pub fn change<R>(&mut self, change: impl FnOnce(&mut T) -> R) -> R {
        self.seal.verify(&self.value);
        let result = change(&mut self.value);
        self.seal = Seal::of(&self.value);
        result
    }

    /// The value without a check, for a use that a later check covers, such as sorting.
    #[doc(hidden)]
    #[inline(always)]
    pub fn unverified(&self) -> &T {
        &self.value
    }

    /// Verifies the value and gives it up.
    #[inline(always)]
    pub fn into_inner(self) -> T {
        self.seal.verify(&self.value);
        self.value
    }
}

impl<T: Hash> Deref for Guarded<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        self.seal.verify(&self.value);
        &self.value
    }
}

/// Within another guarded value, this one shows only its checksum.
impl<T> Hash for Guarded<T> {
    #[inline]
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.seal.hash(hasher);
    }
}

impl<T: fmt::Debug> fmt::Debug for Guarded<T> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.value.fmt(f)
    }
}

impl<T: Hash + Serialize> Serialize for Guarded<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        T::serialize(self, serializer)
    }
}

impl<'de, T: Hash + Deserialize<'de>> Deserialize<'de> for Guarded<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        T::deserialize(deserializer).map(Guarded::new)
    }
}

/// A [`Mutex`] whose value is verified when it is locked, and again before it is changed.
pub struct GuardedMutex<T>(Mutex<Guarded<T>>);

impl<T: Hash> GuardedMutex<T> {
    /// Guards `value` from now on.
    #[inline(always)]
    pub fn new(value: T) -> GuardedMutex<T> {
        GuardedMutex(Mutex::new(Guarded::new(value)))
    }

    /// Waits for the lock.
    #[inline(always)]
    pub fn lock(&self) -> Locked<'_, T> {
        let held = self.0.lock();
        held.seal.verify(&held.value);
        Locked(held)
    }

    /// Whether anyone holds it at this moment.
    #[inline(always)]
    pub fn is_locked(&self) -> bool {
        self.0.is_locked()
    }
}

impl<T: Hash + Default> Default for GuardedMutex<T> {
    #[inline(always)]
    fn default() -> GuardedMutex<T> {
        GuardedMutex::new(T::default())
    }
}

/// A held [`GuardedMutex`]. From its first change until it is dropped, the value is unguarded.
pub struct Locked<'a, T: Hash>(MutexGuard<'a, Guarded<T>>);

impl<T: Hash> Deref for Locked<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.0.value
    }
}

impl<T: Hash> DerefMut for Locked<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        let Guarded { value, seal } = &mut *self.0;
        core::mem::replace(seal, Seal::OPEN).verify(value);
        value
    }
}

impl<T: Hash> Drop for Locked<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.0.seal == Seal::OPEN {
            self.0.seal = Seal::of(&self.0.value);
        }
    }
}

/// An atomic `bool` whose two values a stray write is unlikely to leave.
#[doc(hidden)]
pub struct Flag(AtomicU32);

impl Flag {
    const VALUES: [u32; 2] = [0x35c9_a61e, 0xd27b_4893];

    pub fn new(value: bool) -> Flag {
        Flag(Flag::VALUES[usize::from(value)].into())
    }

    #[inline]
    pub fn load(&self, order: Ordering) -> bool {
        let value = self.0.load(order);
        assert!(Flag::VALUES.contains(&value), "a stray write has changed a flag");
        value == Flag::VALUES[1]
    }

    pub fn store(&self, value: bool, order: Ordering) {
        self.0.store(Flag::VALUES[usize::from(value)], order);
    }
}

#[cfg(test)]
mod tests {
    use alloc::{vec, vec::Vec};

    use super::*;
    use crate::host::verify_memory;

    fn list() -> GuardedMutex<Vec<u32>> {
        verify_memory(true);
        let list = GuardedMutex::new(vec![1, 2]);
        list.lock().push(3);
        list
    }

    #[test]
    fn proper_changes_pass() {
        assert_eq!(*list().lock(), [1, 2, 3]);
        let mut number = Guarded::new(1);
        number.change(|number| *number += 1);
        assert_eq!(number.into_inner(), 2);
    }

    #[test]
    #[should_panic(expected = "stray write")]
    fn a_stray_write_is_found_by_the_next_holder() {
        let list = list();
        list.0.lock().value[2] = 0;
        list.lock();
    }

    #[test]
    #[should_panic(expected = "stray write")]
    fn a_change_does_not_cover_up_a_stray_write() {
        let list = list();
        let mut held = list.lock();
        held.0.value.swap(0, 1);
        held.push(4);
    }

    #[test]
    #[should_panic(expected = "stray write")]
    fn zeros_are_no_value() {
        let _ = *Guarded { value: 0u64, seal: Seal(0) };
    }
}
