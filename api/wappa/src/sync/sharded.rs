//! A read-write lock whose readers share no cache line.
//!
//! A reader locks the shard of its own CPU or thread; a writer locks every shard, in order.

use alloc::boxed::Box;

use super::{RawRwLock, ReadGuard, RwLock};
use lock_api::RawRwLock as _;

const MAX_SHARDS: usize = 16;

#[repr(align(64))]
#[derive(Default)]
struct Shard(RwLock<()>);

impl Shard {
    fn raw(&self) -> &RawRwLock {
        // SAFETY: only `ShardedWriteGuard` unlocks through this, and only shards that it locked itself.
        unsafe { self.0.raw() }
    }
}

/// A lock for many readers at little cost, and a rare writer. It guards no data of its own.
pub struct ShardedLock {
    /// A power of two of them.
    shards: Box<[Shard]>,
}

/// A [`ShardedLock`] held for writing.
pub struct ShardedWriteGuard<'a> {
    shards: &'a [Shard],
    /// Invariant: so many shards are locked exclusively, on this guard's behalf.
    held: usize,
}

impl Default for ShardedLock {
    fn default() -> ShardedLock {
        let count = crate::sys::cpu_slots().next_power_of_two().min(MAX_SHARDS);
        ShardedLock { shards: (0..count).map(|_| Shard::default()).collect() }
    }
}

impl ShardedLock {
    /// Locks it for reading, which must not nest.
    #[inline]
    pub fn read(&self) -> ReadGuard<'_, ()> {
        self.shards[super::lane() & (self.shards.len() - 1)].0.read()
    }

    /// Waits for all readers, and keeps new ones out.
    pub fn write(&self) -> ShardedWriteGuard<'_> {
        self.shards.iter().for_each(|shard| shard.raw().lock_exclusive());
        ShardedWriteGuard { shards: &self.shards, held: self.shards.len() }
    }

    pub(crate) fn try_write(&self) -> Option<ShardedWriteGuard<'_>> {
        let held = self.shards.iter().take_while(|shard| shard.raw().try_lock_exclusive()).count();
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
