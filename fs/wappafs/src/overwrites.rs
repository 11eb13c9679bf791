//! Overwrites in place, after which a power cut can leave a block and its checksum of different ages.
//!
//! So before the first overwrite in a [`Region`], an item called a *write intent* is made durable
//! for it. Later overwrites there cost no transaction. The [sweeper](crate::sweeper) removes the
//! intent once the region is idle.
//!
//! An intent that a crash has left makes its region *doubtful*: a mismatch there proves no damage,
//! until the sweeper has computed the checksums again.

use alloc::collections::btree_map::{BTreeMap, Entry};
use alloc::{boxed::Box, vec::Vec};
use core::ops::Range;
use core::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};
use wappa::guard::Guarded;
use wappa::sync::{Mutex, MutexGuard};
use wappa::{Checksum, Context, Errno, Ino, Result, Span, log};
use wappa_store::{Key, Need, Transaction, Tree};

use crate::checksums::block_name;
use crate::data::touched;
use crate::format::{BLOCK_BYTES, MAX_FILE_BLOCKS, MAX_INO, Region};
use crate::volume::Volume;

const SHARDS: u64 = 61;

/// What this mount knows of a write intent that it relies on.
#[derive(Clone, Default, Hash, Serialize, Deserialize)]
pub(crate) struct Intent {
    is_durable: bool,
    /// Whether there was an overwrite since the sweeper last came by.
    pub is_recent: bool,
    pub is_doubtful: bool,
    /// A bit for each block of the region that is being overwritten. A completion that fails leaves
    /// its bits set.
    in_flight: Vec<u128>,
}

impl Intent {
    pub fn is_busy(&self) -> bool {
        self.in_flight.iter().any(|&word| word != 0)
    }

    fn is_in_flight(&self, block: u64) -> bool {
        let word = self.in_flight.get(block as usize / 128 % 32);
        word.is_some_and(|word| word >> (block % 128) & 1 == 1)
    }

    fn set_in_flight(&mut self, blocks: Range<u64>, value: bool) {
        self.in_flight.resize(32, 0);
        for block in blocks {
            let differs = self.is_in_flight(block) != value;
            self.in_flight[block as usize / 128 % 32] ^= u128::from(differs) << (block % 128);
        }
    }
}

pub(crate) type Shard = BTreeMap<Key, Guarded<Intent>>;

/// The intents in use, by key. A shard's lock is taken after an inode's, and is held while an
/// intent's item is put or deleted.
pub(crate) struct Intents(Box<[Mutex<Shard>]>);

impl Intents {
    pub fn new() -> Intents {
        Intents((0..SHARDS).map(|_| Mutex::default()).collect())
    }

    pub fn lock(&self, region: Region) -> MutexGuard<'_, Shard> {
        self.0[((region.ino().0 + region.0.index()) % SHARDS) as usize].lock()
    }

    pub fn save(&self) -> Vec<(u128, Intent)> {
        let mut all = Vec::new();
        for shard in &self.0 {
            all.extend(shard.lock().iter().map(|(key, it)| (key.bits(), Intent::clone(it))));
        }
        all
    }

    pub fn restore(&self, saved: Vec<(u128, Intent)>) {
        for (key, intent) in saved {
            let key = Key::from_bits(key);
            self.lock(Region(key)).insert(key, Guarded::new(intent));
        }
    }
}

/// Each region that `blocks` touch, with its part of them.
fn by_region(ino: Ino, mut blocks: Range<u64>) -> impl Iterator<Item = (Region, Range<u64>)> {
    core::iter::from_fn(move || {
        let region = Region::of(ino, blocks.start);
        let part = blocks.start..blocks.end.min(region.blocks().end);
        blocks.start = part.end;
        (!part.is_empty()).then_some((region, part))
    })
}

impl Volume {
    /// Serves `overwrite`.
    pub(crate) fn begin_overwrite(&self, cx: &Context, ino: Ino, span: Span) -> Result<()> {
        let blocks = touched(span);
        if !self.has_checksums() || ino.0 > MAX_INO || blocks.end > MAX_FILE_BLOCKS {
            return Ok(());
        }
        self.store.check_writable()?;
        self.commit_intents(cx, ino, blocks.clone())
            .inspect_err(|_| self.end_overwrite(ino, blocks))
    }

    /// Makes it safe to overwrite `blocks`. A device that fails here costs only this write.
    fn commit_intents(&self, cx: &Context, ino: Ino, blocks: Range<u64>) -> Result<()> {
        for (region, part) in by_region(ino, blocks.clone()) {
            if !self.intend(cx, region, part)? {
                self.store.try_sync()?;
                if let Some(intent) = self.intents.lock(region).get_mut(&region.0) {
                    intent.change(|it| it.is_durable = true);
                }
            }
        }
        self.store
            .prepare_overwrite(block_name(ino, blocks.start)..=block_name(ino, blocks.end - 1))
    }

    /// Notes an overwrite of `blocks`, and returns whether its region's intent is durable.
    fn intend(&self, cx: &Context, region: Region, blocks: Range<u64>) -> Result<bool> {
        let mut shard = self.intents.lock(region);
        let intent = match shard.entry(region.0) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let is_doubtful = self.has_intent(region)?;
                if !is_doubtful {
                    let mut transaction = Transaction::new(Need::Upkeep);
                    transaction.put(Tree::Durable, region.0, &[]);
                    self.store.apply(cx, &transaction)?;
                }
                let intent = Intent { is_doubtful, ..Intent::default() };
                let intent = entry.insert(Guarded::new(intent));
                self.sweeper.resume();
                intent
            }
        };
        Ok(intent.change(|it| {
            it.set_in_flight(blocks, true);
            it.is_recent = true;
            it.is_durable
        }))
    }

    fn has_intent(&self, region: Region) -> Result<bool> {
        Ok(self.store.get(Tree::Durable, region.0, |_| ())?.is_some())
    }

    /// Notes that the checksums of `blocks` are up to date again.
    pub(crate) fn end_overwrite(&self, ino: Ino, blocks: Range<u64>) {
        for (region, part) in by_region(ino, blocks) {
            if let Some(intent) = self.intents.lock(region).get_mut(&region.0) {
                intent.change(|it| it.set_in_flight(part, false));
            }
        }
    }

    /// Hears that a write to `blocks` has failed. Nobody knows what the overwritten ones hold. The
    /// caller holds the inode's lock.
    #[cold]
    pub(crate) fn fail_overwrite(&self, cx: &Context, ino: Ino, blocks: Range<u64>) -> Result<()> {
        if self.is_overwriting(ino, blocks.clone()) {
            self.drop_checksums(cx, ino, blocks.clone())?;
            self.end_overwrite(ino, blocks);
        }
        Ok(())
    }

    /// Whether an overwrite is in flight in `blocks`. None ends while the inode is locked.
    pub(crate) fn is_overwriting(&self, ino: Ino, blocks: Range<u64>) -> bool {
        by_region(ino, blocks).any(|(region, mut part)| {
            let shard = self.intents.lock(region);
            let intent = shard.get(&region.0).map(|it| &**it);
            intent.is_some_and(|it| part.any(|block| it.is_in_flight(block)))
        })
    }

    pub(crate) fn is_doubtful(&self, region: Region) -> Result<bool> {
        let shard = self.intents.lock(region);
        shard.get(&region.0).map_or_else(|| self.has_intent(region), |it| Ok(it.is_doubtful))
    }

    /// Serves `mismatch`.
    #[cold]
    pub(crate) fn judge_mismatch(&self, ino: Ino, offset: u64, found: Checksum) -> Result<()> {
        let (block, mut stored) = (offset / BLOCK_BYTES, [Checksum::default()]);
        let is_excused = {
            let _lock = self.locks.read(ino);
            // The sweeper corrects the checksums first, and only then ends the doubt.
            let is_doubtful = self.is_doubtful(Region::of(ino, block))?;
            self.read_checksums(ino, offset, &mut stored)?;
            is_doubtful || stored == [found] || self.is_overwriting(ino, block..block + 1)
        };
        if is_excused {
            return Ok(());
        }
        self.checksum_errors.fetch_add(1, Relaxed);
        let file = self.describe_file(ino);
        log::error!("{file} is damaged at byte {offset}; `wappa scrub` lists all damaged files");
        Err(Errno::EIO)
    }
}
