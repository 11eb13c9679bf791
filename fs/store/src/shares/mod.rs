//! Blocks with several owners.
//!
//! Only those have a count, so a volume that shares no block pays nothing. The counts are items, but
//! the log does not have them: it says that a block gains or loses an owner, and a replay counts again.

mod items;
mod recount;

use alloc::{boxed::Box, collections::BTreeMap};
use core::ops::ControlFlow::Break;
use core::ops::RangeInclusive;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use wappa::guard::{Flag, Guarded};
use wappa::sync::{RwLock, WriteGuard};
use wappa::{Context, Errno, Result, log};

use self::items::between;
pub(crate) use self::items::{Allowance, Count, Item, SharesObject, Tally};
use crate::engine::Engine;
use crate::keyspaces::Needs;
use crate::numbers::BlockNumber;
use crate::{Key, Keyspace, Need, Run, Schema, Store, Transaction, Tree};

/// Whether the start of a run may be overwritten.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Sharing {
    /// The blocks have another owner, or would have one again after a power cut.
    pub is_shared: bool,
    /// For how many blocks that is the answer. It may be so for more.
    pub len: u32,
}

type RunOf = fn(Key, &[u8]) -> Option<Run>;

pub(crate) struct Shares {
    object: Guarded<Option<SharesObject>>,
    run_of: Guarded<RunOf>,
    read_only_bits: Guarded<u64>,
    /// False during a salvage, which counts all owners anew at its end.
    is_counting: Flag,
    /// False once it is known that the object has no items.
    may_be_in_use: Flag,
    is_in_use: Flag,
    /// Whether this instance has put the marker, by which its successors know.
    has_marked: Flag,
    /// Its lock is held from reading counts until they are changed.
    unshared: RwLock<Unshared>,
}

/// The blocks that lost their last other owner in a transaction which may not be durable. A new
/// instance starts with none, since it commits before its first overwrite.
#[derive(Default)]
pub(crate) struct Unshared {
    /// Each run with that transaction's number, by its end. They do not overlap.
    runs: BTreeMap<u64, Guarded<(Run, u64)>>,
    /// The runs up to this transaction have been dropped.
    pruned: u64,
    /// Whether an erasure has taken an owner from a node, and no checkpoint is known to have that.
    pub has_removed_nodes: bool,
}

impl Unshared {
    fn add(&mut self, runs: &[Run], sequence: u64, durable: u64) {
        if durable > self.pruned {
            self.runs.retain(|_, it| it.1 > durable);
            self.pruned = durable;
        }
        for run in runs {
            let (mut start, mut end) = (run.start, run.end());
            while let Some((&last, other)) =
                self.runs.range(start + 1..).next().filter(|(_, other)| other.0.start < end)
            {
                (start, end) = (start.min(other.0.start), end.max(last));
                self.runs.remove(&last);
            }
            self.runs.extend(between(start, end).map(|run| (end, Guarded::new((run, sequence)))));
        }
    }

    /// The first run that overlaps `run`.
    fn first_in(&self, run: Run, durable: u64) -> Option<Run> {
        let later = self.runs.range(run.start + 1..).map(|(_, it)| **it);
        later.take_while(|it| it.0.start < run.end()).find(|it| it.1 > durable).map(|it| it.0)
    }
}

impl Sharing {
    /// The answer for `run`, given the first shared blocks that end after its start.
    fn of(run: Run, shared: Option<Run>) -> Sharing {
        let is_shared = shared.is_some_and(|it| it.start <= run.start);
        let change = shared.map_or(u64::MAX, |it| if is_shared { it.end() } else { it.start });
        Sharing { is_shared, len: (change.min(run.end()) - run.start) as u32 }
    }
}

impl Shares {
    #[inline(never)]
    pub fn new(schema: &Schema) -> Box<Shares> {
        Box::new(Shares {
            object: Guarded::new(schema.shares_object.map(SharesObject)),
            run_of: Guarded::new(schema.run_of),
            read_only_bits: Guarded::new(schema.read_only_bits),
            is_counting: Flag::new(true),
            may_be_in_use: Flag::new(schema.shares_object.is_some()),
            is_in_use: Flag::new(false),
            has_marked: Flag::new(false),
            unshared: RwLock::default(),
        })
    }

    pub fn run_of(&self, key: Key, value: &[u8]) -> Option<Run> {
        (*self.run_of)(key, value)
    }

    pub fn is_read_only(&self, keyspace: Keyspace) -> bool {
        keyspace.first_object() & *self.read_only_bits != 0
    }

    pub fn is_counting(&self) -> bool {
        self.is_counting.load(Relaxed)
    }

    pub fn stop_counting(&self) {
        self.is_counting.store(false, Relaxed);
    }

    /// Keeps all others from changing a count or a mark.
    pub fn lock(&self) -> WriteGuard<'_, Unshared> {
        self.unshared.write()
    }
}

impl Store {
    /// Whether the volume has had a shared block since it was mounted. If not, nobody need ask for
    /// [`sharing`](Self::sharing).
    #[inline]
    pub fn has_shared(&self) -> Result<bool> {
        self.engine.has_shared()
    }

    /// Whether the start of `run`, which the item under `key` holds, is shared. The caller keeps it
    /// from being shared anew.
    pub fn sharing(&self, key: Key, run: Run) -> Result<Sharing> {
        let engine = &*self.engine;
        loop {
            let (counted, unshared) = {
                let unshared = engine.shares.unshared.read();
                if engine.is_in_shared_node(key)? {
                    return Ok(Sharing::of(run, Some(run)));
                }
                let counted = engine.first_count(run.start)?.map(|it| it.run);
                (counted, unshared.first_in(run, engine.durable.load(SeqCst)))
            };
            // A full volume has no room for the copy that would save this commit.
            if unshared.is_none() || !self.is_full() || self.try_sync().is_err() {
                return Ok(Sharing::of(run, counted.into_iter().chain(unshared).min()));
            }
        }
    }
}

impl Engine {
    /// A release that knows nothing of sharing can open a volume of version 1.
    pub fn shares_object(&self) -> Option<SharesObject> {
        self.shares.object.filter(|_| self.lists_data.load(Relaxed))
    }

    #[inline]
    fn has_shared(&self) -> Result<bool> {
        match self.shares.is_in_use.load(Relaxed) {
            false if self.shares.may_be_in_use.load(SeqCst) => self.find_use(),
            false => Ok(self.shares.is_in_use.load(SeqCst)),
            true => Ok(true),
        }
    }

    #[inline]
    pub fn may_change_counts(&self, transaction: &Transaction) -> Result<bool> {
        let Transaction { has_shares, has_releases, .. } = *transaction;
        Ok((has_shares || has_releases)
            && self.shares.is_counting()
            && (has_shares || self.has_shared()?))
    }

    /// Like [`apply_edits`](Self::apply_edits), for a transaction that may share blocks, or release
    /// shared ones.
    #[inline(never)]
    pub fn apply_counting(&self, cx: Option<&Context>, transaction: &Transaction) -> Result<bool> {
        if !transaction.has_shares {
            // Unsharing the transaction's leaves would give its blocks counts.
            let _unchanged = self.shares.unshared.read();
            if !self.releases_counted(transaction)? {
                return self.apply_edits(cx, transaction);
            }
        }
        let has_deferred = self.recount(cx, &mut self.shares.lock(), transaction)?;
        if has_deferred == Some(true) {
            self.release_deferred(cx);
        }
        Ok(has_deferred.is_some())
    }

    /// Counts the deferred releases. Those that fail keep their blocks until the next attempt.
    pub fn release_deferred(&self, cx: Option<&Context>) {
        let warn = |errno: &Errno| log::warn!("cannot free shared blocks yet ({errno})");
        while self.release_first(cx, &mut self.shares.lock()).inspect_err(warn) == Ok(true) {}
    }

    /// Comes before the first node is shared.
    pub fn put_anchor(&self, cx: Option<&Context>, need: Need) -> Result<()> {
        let object = self.shares_object().ok_or(Errno::EOPNOTSUPP)?;
        let mut transaction = Transaction::unlogged(need, None);
        transaction.put(Tree::Durable, object.marker(), &[]);
        while !self.apply_edits(cx, &transaction)? {
            self.unshare_all(cx, &mut transaction.keys(), Needs::of(&transaction))?;
        }
        Ok(())
    }

    /// Unsharing a node changes counts, so it cannot be done for the sake of one.
    #[cold]
    pub fn check_may_unshare(&self, key: Key) -> Result<()> {
        let is_count = self.shares_object().is_none_or(|object| object.keys().contains(&key));
        if is_count && self.shares.is_counting() { Err(malformed(key)) } else { Ok(()) }
    }

    fn is_counted(&self, run: Run) -> Result<bool> {
        Ok(self.first_count(run.start)?.is_some_and(|count| count.run.start < run.end()))
    }

    /// How many owners a used block has.
    pub fn owners(&self, block: BlockNumber) -> Result<u32> {
        let count = self.first_count(block.get())?.filter(|count| count.run.first() <= block);
        Ok(count.map_or(1, |count| count.owners))
    }

    #[cold]
    fn find_use(&self) -> Result<bool> {
        let (_unchanged, mut is_in_use) = (self.shares.unshared.read(), false);
        if let Some(object) = *self.shares.object {
            for (tree, keys) in [(Tree::Durable, object.owners()), (Tree::Scratch, object.keys())] {
                self.scan(tree, keys, &mut |_, _| {
                    is_in_use = true;
                    Break(())
                })?;
            }
        }
        self.shares.is_in_use.store(is_in_use, SeqCst);
        self.shares.may_be_in_use.store(is_in_use, SeqCst);
        Ok(is_in_use)
    }

    fn releases_counted(&self, transaction: &Transaction) -> Result<bool> {
        transaction.releases().try_fold(false, |is_any, run| Ok(is_any || self.is_counted(run)?))
    }

    /// The first count that ends after `block`.
    fn first_count(&self, block: u64) -> Result<Option<Count>> {
        let Some(object) = self.shares_object() else { return Ok(None) };
        match self.first_item(object.counts_from(block))? {
            Some((_, Item::Count(count))) => Ok(Some(count)),
            other => other.map_or(Ok(None), |(key, _)| Err(malformed(key))),
        }
    }

    fn first_item(&self, keys: RangeInclusive<Key>) -> Result<Option<(Key, Item)>> {
        let mut first = None;
        self.scan(Tree::Durable, keys, &mut |key, value| {
            first = Some(Item::decode(self.layout(), key, value).map(|it| (key, it)).ok_or(key));
            Break(())
        })?;
        first.transpose().map_err(malformed)
    }
}

#[cold]
pub(crate) fn malformed(key: Key) -> Errno {
    log::error!("item {key:?} is malformed; unmount and run fsck");
    Errno::EUCLEAN
}
