//! Counting the items of one kind, such as a file system's inodes, for `statfs`.
//!
//! Each checkpoint records the count, and replaying the log brings it up to date. An earlier release
//! leaves it as it is, so the superblock also says for which transaction it holds. Nothing but
//! `statfs` depends on it. An item in a leaf that several keyspaces share counts once.

use alloc::boxed::Box;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use serde::{Deserialize, Serialize};
use wappa::{Failure, Handover, Result, State, Takeover};
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::engine::{CacheAligned, Engine};
use crate::numbers::TransactionNumber;
use crate::transaction::Edit;
use crate::tree::{Editor, Node};
use crate::walk::WalkEvent;
use crate::{Key, Store, Tree};

const SHARDS: usize = 8;

/// The count in the superblock.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Recorded {
    /// The last object whose items count, shifted by 8 bits, and their kind. Zero if none do.
    rule: U64,
    count: U64,
    sequence: TransactionNumber,
}

fn rule(counted: Option<Key>) -> u64 {
    counted.map_or(0, |last| last.object() << 8 | u64::from(last.kind()))
}

impl Recorded {
    /// For a store that has no items yet.
    pub fn new(counted: Option<Key>) -> Recorded {
        Recorded { rule: rule(counted).into(), ..Recorded::default() }
    }
}

#[derive(Serialize, Deserialize)]
struct Saved {
    rule: u64,
    count: u64,
}

impl State for Saved {
    const NAME: &str = "wappa-store-census";
    const VERSION: u32 = 1;
}

pub(crate) struct Census {
    /// Zero while the count is unknown.
    rule: AtomicU64,
    /// The count is their sum, which wraps around. Each thread changes one of them.
    shards: [CacheAligned<AtomicU64>; SHARDS],
}

impl Census {
    /// The count as of the checkpoint whose last transaction is `sequence`.
    #[inline(never)]
    pub fn new(recorded: Recorded, sequence: TransactionNumber) -> Box<Census> {
        let shards = core::array::from_fn(|_| CacheAligned(0.into()));
        let census = Box::new(Census { rule: 0.into(), shards });
        if recorded.sequence == sequence {
            census.set(recorded.rule.get(), recorded.count.get());
        }
        census
    }

    #[inline]
    fn counts(&self, tree: Tree, key: Key) -> bool {
        let rule = self.rule.load(Relaxed);
        key.kind() == rule as u8 && key.object() <= rule >> 8 && rule != 0 && tree == Tree::Durable
    }

    /// Notes that an edit has changed the number of items in its leaf from `old` to `new`.
    #[inline]
    pub fn note(&self, tree: Tree, key: Key, old: usize, new: usize) {
        if old != new && self.counts(tree, key) {
            let change = (new as u64).wrapping_sub(old as u64);
            self.shards[wappa::sync::lane() % SHARDS].fetch_add(change, Relaxed);
        }
    }

    /// Notes an edit that `editor` is about to make.
    #[inline]
    pub fn note_ahead(&self, editor: &mut Editor, &Edit { tree, key, value }: &Edit) {
        if self.counts(tree, key) {
            let is_there = editor.leaf(tree, key).is_some_and(|leaf| leaf.search(key).is_ok());
            self.note(tree, key, is_there.into(), value.is_some().into());
        }
    }

    /// Notes that a node now exists twice.
    pub fn note_copy(&self, node: &Node) {
        let items = if node.level() == 0 { node.len() } else { 0 };
        (0..items).for_each(|index| self.note(Tree::Durable, node.key(index), 0, 1));
    }

    /// For a checkpoint. The caller holds the exclusive view.
    pub fn record(&self, sequence: TransactionNumber) -> Recorded {
        match self.rule.load(Relaxed) {
            0 => Recorded::default(),
            rule => Recorded { rule: rule.into(), count: self.sum().into(), sequence },
        }
    }

    pub fn hand_over(&self, handover: &mut Handover) -> Result<(), Failure> {
        match self.rule.load(Relaxed) {
            0 => Ok(()),
            rule => handover.offer(&Saved { rule, count: self.sum() }),
        }
    }

    pub fn take_over(&self, takeover: &Takeover) -> Result<(), Failure> {
        let saved = takeover.has::<Saved>().then(|| takeover.get::<Saved>()).transpose()?;
        let (rule, count) = saved.map_or((0, 0), |it| (it.rule, it.count));
        self.set(rule, count);
        Ok(())
    }

    fn sum(&self) -> u64 {
        self.shards.iter().fold(0, |sum, shard| sum.wrapping_add(shard.load(Relaxed)))
    }

    fn set(&self, rule: u64, count: u64) {
        self.shards[0].fetch_add(count.wrapping_sub(self.sum()), Relaxed);
        self.rule.store(rule, Relaxed);
    }
}

impl Engine {
    /// Counts the items if their number is unknown and the tree has at most a few hundred nodes. No
    /// transaction may run meanwhile.
    pub fn count_if_small(&self, counted: Option<Key>) {
        let is_small = self.levels(&self.pages.shared(), Tree::Durable) <= 2;
        if is_small && self.census.rule.load(Relaxed) != rule(counted) {
            // Whoever needs a damaged node gets its error.
            let _ = self.count(counted);
        }
    }

    fn count(&self, counted: Option<Key>) -> Result<()> {
        self.census.set(0, 0);
        let (Some(last), mut count) = (counted, 0) else { return Ok(()) };
        let mut outcome = Ok(());
        self.walk(&mut |event| match event {
            WalkEvent::Item { key, is_owner: true, .. } => {
                count += u64::from(key.kind() == last.kind() && key.object() <= last.object());
            }
            WalkEvent::Damage(_, damage) => outcome = Err(damage),
            _ => {}
        })?;
        outcome?;
        self.census.set(rule(counted), count);
        Ok(())
    }
}

impl Store {
    /// The number of the items that [`Schema::counted`](crate::Schema::counted) names. It is unknown
    /// for a large store that a release without this count has changed.
    pub fn count(&self) -> Option<u64> {
        let census = &self.engine.census;
        // The shards are not read at one instant, so the sum may be a little below zero.
        (census.rule.load(Relaxed) != 0).then(|| (census.sum() as i64).max(0) as u64)
    }

    /// Counts those items anew, and records the result. No transaction may run meanwhile.
    pub fn count_again(&self) -> Result<()> {
        self.engine.count(self.schema.counted)?;
        Ok(self.engine.checkpoint()?)
    }
}
