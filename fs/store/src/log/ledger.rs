//! Keeps a transaction out of the log if the space map could not take its claims and releases.
//!
//! The map meets them only at the next checkpoint. By then they would be durable, and the volume
//! would need a repair. Between two checkpoints a block is claimed at most once and released at
//! most once, since a released one is not free before the next.
//!
//! The ledger has shards, among which the device's blocks are dealt in stripes. A run is entered in
//! every shard that it touches, so two runs that overlap meet in at least one.

use alloc::{boxed::Box, collections::BTreeMap};

use arrayvec::ArrayVec;
use wappa::guard::Guarded;
use wappa::pages::{PageId, View};
use wappa::sync::Mutex;
use wappa::{Errno, Result, log};

use crate::engine::{CacheAligned, Engine};
use crate::space::bitmap;
use crate::transaction::SpaceChange;
use crate::{Run, Transaction, memory};

const SHARDS: usize = 16;
const STRIPE_BLOCKS: u64 = 1024;

/// What transactions have claimed and released since the last checkpoint or upgrade. The shards are
/// locked in order.
pub(crate) struct Ledger(Box<[CacheAligned<Mutex<Shard>>]>);

impl Default for Ledger {
    fn default() -> Ledger {
        Ledger((0..SHARDS).map(|_| CacheAligned(Mutex::default())).collect())
    }
}

impl Ledger {
    pub fn clear(&self) {
        self.0.iter().for_each(|shard| *shard.lock() = Shard::default());
    }

    /// Comes before a group is opened or closed, under the same exclusive view.
    pub fn forget_bitmaps(&self) {
        self.0.iter().for_each(|shard| shard.lock().bitmap = None);
    }
}

#[derive(Default)]
struct Shard {
    claimed: Runs,
    released: Runs,
    /// The group of the last release, and its bitmap if it is open. That saves locking `space`.
    bitmap: Option<Guarded<(u64, Option<PageId>)>>,
}

/// A bit for each shard that `run` touches.
fn shards_of(run: Run) -> u16 {
    let stripes = run.start / STRIPE_BLOCKS..run.end().div_ceil(STRIPE_BLOCKS);
    stripes.take(SHARDS).fold(0, |shards, stripe| shards | 1 << (stripe % SHARDS as u64))
}

/// The ends of runs by their starts, each with the sum of the two. A stray write must not get a
/// transaction refused.
#[derive(Default)]
struct Runs(BTreeMap<u64, [u64; 2]>);

impl Runs {
    fn overlaps(&self, run: Run) -> bool {
        self.0.range(..run.end()).next_back().is_some_and(|(start, &[end, sum])| {
            memory::verify("the ledger", || start.wrapping_add(end) == sum);
            end > run.first().get()
        })
    }

    fn add(&mut self, run: Run) {
        let (start, end) = (run.first().get(), run.end());
        match self.0.range_mut(..start).next_back() {
            Some((_, before)) if before[0] == start => {
                *before = before.map(|it| it.wrapping_add(end - start))
            }
            _ => _ = self.0.insert(start, [end, start + end]),
        }
    }
}

impl Engine {
    /// Enters all of the transaction's space changes, or none. After this it must not fail.
    /// One that is being replayed is not checked, since it is durable already.
    ///
    /// # Panics
    ///
    /// If a block is claimed twice, which takes a bug. Damaged items can cause a wrong release.
    #[inline(never)]
    pub fn enter_in_ledger(
        &self,
        view: &View,
        transaction: &Transaction,
        is_new: bool,
    ) -> Result<()> {
        let changes = || transaction.claims_and_releases().map(|it| (it, shards_of(it.run())));
        let mut unlocked = changes().fold(0, |all, (_, shards)| all | shards);
        let mut locked = ArrayVec::<_, SHARDS>::new();
        while unlocked != 0 {
            let index = unlocked.trailing_zeros() as usize;
            locked.push((1 << index, self.ledger.0[index].lock()));
            unlocked &= unlocked - 1;
        }
        for (change, shards) in changes().take_while(|_| is_new) {
            for (_, shard) in locked.iter_mut().filter(|(bit, _)| shards & bit != 0) {
                self.check_space_change(view, shard, change)?;
            }
        }
        for (change, shards) in changes() {
            for (_, shard) in locked.iter_mut().filter(|(bit, _)| shards & bit != 0) {
                match change {
                    SpaceChange::Claim(run) => shard.claimed.add(run),
                    SpaceChange::Release(run) => shard.released.add(run),
                }
            }
        }
        Ok(())
    }

    fn check_space_change(&self, view: &View, shard: &mut Shard, it: SpaceChange) -> Result<()> {
        let run @ Run { start, len } = it.run();
        if matches!(it, SpaceChange::Claim(_)) {
            assert!(!shard.claimed.overlaps(run), "{len} blocks at {start} are claimed twice");
        } else if shard.released.overlaps(run) || self.has_free_in(view, shard, run) {
            log::error!("some of {len} blocks at {start} are freed twice; unmount and run fsck");
            return Err(Errno::EUCLEAN);
        }
        Ok(())
    }

    /// Whether some of `run` is known to be free. Nothing is read for this.
    fn has_free_in(&self, view: &View, shard: &mut Shard, run: Run) -> bool {
        let group = run.group();
        shard.bitmap.take_if(|known| known.0 != group);
        let find = || Guarded::new((group, self.space.lock().bitmap_of(group)));
        let (_, page) = **shard.bitmap.get_or_insert_with(find);
        page.is_some_and(|it| bitmap::find(&view.read(it), run.bits(), false) < run.bits().end)
    }
}
