//! Free space that a CPU holds, so that threads which write need not share `space`.
//!
//! Once threads meet at that lock, each gets a *pool*: a reservation to hand out, and a run of placed
//! blocks. A pool is a small share of what is available. Whoever needs exact counts, or finds too little
//! space, takes all pools back first. Only a batch that is being placed at that moment is out of reach.

use alloc::boxed::Box;
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

use wappa::Result;
use wappa::guard::{GuardedMutex, Locked};
use wappa::pages::View;

use super::{Need, Space, Stream};
use crate::engine::{CacheAligned, Engine};
use crate::layout::Run;
use crate::numbers::BlockNumber;

const POOLS: usize = 16;
/// A pool takes this many blocks at once, or a part of those available if that is less.
const MAX_BATCH: u64 = 1024;
const PARTS: u64 = 8 * POOLS as u64;
/// With less than this, a pool would not save enough.
const MIN_BATCH: u64 = 8;

#[derive(Default, Hash)]
struct Pool {
    /// What it took when it was last filled, or zero if it has been taken back since.
    batch: u64,
    reserved: u64,
    placed: Option<Run>,
}

impl Pool {
    /// Exchanges up to `wanted` placed blocks for the caller's reservation of them.
    fn place(&mut self, wanted: u64, goal: Option<BlockNumber>) -> Option<Run> {
        let all = self.placed.filter(|all| wanted < self.batch || goal == Some(all.first()))?;
        let run = Run::new(all.start, wanted.clamp(1, all.len.into()) as u32);
        self.placed = (run != all).then(|| Run::new(run.end(), all.len - run.len));
        self.reserved += u64::from(run.len);
        Some(run)
    }
}

/// A pool's lock is taken after that of `space`.
pub(crate) struct Pools {
    pools: Box<[CacheAligned<GuardedMutex<Pool>>]>,
    /// Whether threads have met since the pools were last taken back.
    is_contended: AtomicBool,
}

impl Default for Pools {
    fn default() -> Pools {
        let pools = (0..POOLS).map(|_| CacheAligned(GuardedMutex::default())).collect();
        Pools { pools, is_contended: false.into() }
    }
}

impl Pools {
    fn own(&self) -> Locked<'_, Pool> {
        self.pools[wappa::sync::lane() % POOLS].lock()
    }
}

impl Space {
    /// Gives the pool a reservation of one batch, and returns its size, if there is plenty of space.
    fn fill(&mut self, pool: &mut Pool) -> Option<u64> {
        let batch = MAX_BATCH.min(self.available(Need::Growth) / PARTS);
        (batch >= MIN_BATCH).then(|| {
            self.reserved = self.reserved - pool.reserved + batch;
            (pool.batch, pool.reserved, self.has_pools) = (batch, batch, true);
            batch
        })
    }

    fn take_back_run(&mut self, view: &View, run: Run) {
        self.unplace(view, run);
        self.unreserve(run.len.into());
        self.cursors[Stream::Data as usize].rewind(run.first());
    }
}

impl Engine {
    /// Locks `space`, with all the pools' blocks in it.
    #[inline]
    pub fn all_space(&self, view: &View) -> Locked<'_, Space> {
        let mut space = self.space.lock();
        if space.has_pools {
            self.take_pools_back(view, &mut space);
        }
        space
    }

    #[cold]
    fn take_pools_back(&self, view: &View, space: &mut Space) {
        self.pools.is_contended.store(false, Relaxed);
        space.has_pools = false;
        for pool in &self.pools.pools {
            let Pool { reserved, placed, .. } = core::mem::take(&mut *pool.lock());
            space.unreserve(reserved);
            placed.into_iter().for_each(|run| space.take_back_run(view, run));
        }
    }

    #[inline]
    fn uses_pools(&self) -> bool {
        let is_contended = self.pools.is_contended.load(Relaxed);
        if !is_contended && self.space.is_locked() {
            self.pools.is_contended.store(true, Relaxed);
        }
        is_contended
    }

    /// Whether some space is available, even without the pools' blocks and the released ones.
    pub fn has_plenty(&self) -> bool {
        self.space.lock().available(Need::Growth) > 0
    }

    /// Reserves all of `blocks`, for nodes.
    #[inline]
    pub fn reserve_nodes(&self, view: &View, blocks: u64, need: Need) -> Result<u64> {
        let reserved = self.space.lock().reserve(blocks, blocks, need);
        reserved.or_else(|_| self.all_space(view).reserve(blocks, blocks, need))
    }

    /// Reserves from one to `wanted` blocks, for data.
    #[inline]
    pub fn reserve_data(&self, wanted: u64, need: Need) -> Result<u64> {
        let uses_pools = self.uses_pools();
        if uses_pools {
            let mut pool = self.pools.own();
            if (1..=pool.reserved).contains(&wanted) {
                pool.reserved -= wanted;
                return Ok(wanted);
            }
        }
        let mut space = self.space.lock();
        if space.has_pools && space.available(need) <= wanted {
            drop(space);
            return self.all_space(&self.pages.shared()).reserve(1, wanted, need);
        }
        let reserved = space.reserve(1, wanted, need)?;
        if uses_pools {
            space.fill(&mut self.pools.own());
        }
        Ok(reserved)
    }

    #[inline]
    pub fn unreserve_data(&self, blocks: u64) {
        if self.uses_pools() {
            let mut pool = self.pools.own();
            if pool.reserved + blocks <= 2 * pool.batch {
                pool.reserved += blocks;
                return;
            }
        }
        self.space.lock().unreserve(blocks);
    }

    /// Turns up to `wanted` reserved blocks into a run. One that is too long for a pool starts at
    /// `goal` if that is free.
    #[inline]
    pub fn place_data(&self, wanted: u64, goal: Option<BlockNumber>) -> Result<Run> {
        if self.uses_pools()
            && let Some(run) = self.place_from_pool(wanted, goal)
        {
            return Ok(run);
        }
        Ok(self.place(Stream::Data, wanted, goal)?)
    }

    #[inline(never)]
    fn place_from_pool(&self, wanted: u64, goal: Option<BlockNumber>) -> Option<Run> {
        if let Some(run) = self.pools.own().place(wanted, goal) {
            return Some(run);
        }
        let batch = {
            let (mut space, mut pool) = (self.space.lock(), self.pools.own());
            let batch = space.fill(&mut pool).filter(|&batch| wanted < batch)?;
            space.reserve(batch, batch, Need::Growth).ok()?
        };
        // This may read the map, so no lock is held.
        let placed = self.place(Stream::Data, batch, goal).ok();
        let view = self.pages.shared();
        let (mut space, mut pool) = (self.space.lock(), self.pools.own());
        space.unreserve(batch - placed.map_or(0, |run| run.len.into()));
        // Meanwhile another thread may have filled this pool, or taken it back.
        pool.placed.replace(placed?).into_iter().for_each(|run| space.take_back_run(&view, run));
        (pool.batch, space.has_pools) = (batch, true);
        pool.place(wanted, goal)
    }
}
