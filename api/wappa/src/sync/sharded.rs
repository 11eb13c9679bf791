//! A read-write lock whose readers share no cache line.
//!
//! A reader locks the shard of its own CPU or thread; a writer locks every shard, in order.

use alloc::boxed::Box;

use lock_api::RawRwLock;

#[cfg(wappa_lockdep)]
use super::lockdep::{self, Access};
use super::{ReadGuard, RwLock};

const MAX_SHARDS: usize = 16;

#[repr(align(64))]
#[derive(Default)]
struct Shard(RwLock<()>);

impl Shard {
    fn raw(&self) -> &impl RawRwLock {
        // SAFETY: only `ShardedWriteGuard` unlocks through this, and only shards that it locked itself.
        unsafe { self.0.raw() }
    }
}

/// A lock for many readers at little cost, and a rare writer. It guards no data of its own.
pub struct ShardedLock {
    /// A power of two of them.
    shards: Box<[Shard]>,
    /// For lockdep, the file in which it was made.
    #[cfg(wappa_lockdep)]
    class: &'static str,
}

/// A [`ShardedLock`] held for writing.
pub struct ShardedWriteGuard<'a> {
    shards: &'a [Shard],
    /// Invariant: so many shards are locked exclusively, on this guard's behalf.
    held: usize,
}

impl Default for ShardedLock {
    #[cfg_attr(wappa_lockdep, track_caller)]
    fn default() -> ShardedLock {
        let count = crate::sys::cpu_slots().next_power_of_two().min(MAX_SHARDS);
        ShardedLock {
            shards: (0..count).map(|_| Shard::default()).collect(),
            #[cfg(wappa_lockdep)]
            class: core::panic::Location::caller().file(),
        }
    }
}

impl ShardedLock {
    /// Locks it for reading, which must not nest.
    #[inline]
    pub fn read(&self) -> ReadGuard<'_, ()> {
        let shard = &self.shards[super::lane() & (self.shards.len() - 1)];
        #[cfg(wappa_lockdep)]
        lockdep::acquire(shard.raw(), self.class, Access::Shared, false);
        shard.0.read()
    }

    /// Waits for all readers, and keeps new ones out.
    pub fn write(&self) -> ShardedWriteGuard<'_> {
        #[cfg(wappa_lockdep)]
        lockdep::acquire(self.shards[0].raw(), self.class, Access::Exclusive, false);
        self.shards.iter().for_each(|shard| shard.raw().lock_exclusive());
        ShardedWriteGuard { shards: &self.shards, held: self.shards.len() }
    }

    pub(crate) fn try_write(&self) -> Option<ShardedWriteGuard<'_>> {
        let held = self.shards.iter().take_while(|shard| shard.raw().try_lock_exclusive()).count();
        #[cfg(wappa_lockdep)]
        if held > 0 {
            lockdep::acquire(self.shards[0].raw(), self.class, Access::Exclusive, true);
        }
        let writer = ShardedWriteGuard { shards: &self.shards, held };
        (held == self.shards.len()).then_some(writer)
    }
}

impl Drop for ShardedWriteGuard<'_> {
    fn drop(&mut self) {
        for shard in self.shards[..self.held].iter().rev() {
            // SAFETY: by the invariant, this guard holds the shard.
            unsafe { shard.raw().unlock_exclusive() };
        }
    }
}
