//! Blocks with several owners.
//!
//! Only those have a count, so a volume that shares no block pays nothing. The counts are
//! ordinary items: a transaction's shares and releases become changes of them before it is applied,
//! and the log, recovery and the space map know nothing of sharing.
//!
//! One release may span thousands of counts, and has to work on a full volume. So a transaction
//! changes only a few, and leaves the rest as *deferred* releases for the transactions after it.

mod items;
mod recount;

use alloc::{collections::BTreeMap, vec::Vec};
use core::ops::ControlFlow::{Break, Continue};
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use wappa::guard::{Flag, Guarded};
use wappa::sync::RwLock;
use wappa::{Context, Errno, Result, log};

use self::items::between;
pub(crate) use self::items::{Count, Item, SharesObject, Tally};
use self::recount::Recount;
use crate::engine::Engine;
use crate::{Key, Need, Run, Schema, Store, Transaction, Tree};

/// How many counts the releases of one transaction change. Each may lie in a leaf of its own.
const MAX_RELEASED_COUNTS: usize = 24;

/// Whether the start of a run may be overwritten.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Sharing {
    /// The blocks have another owner, or would have one again after a power cut.
    pub is_shared: bool,
    /// For how many blocks that is the answer. It may be so for more.
    pub len: u32,
}

pub(crate) struct Shares {
    object: Guarded<Option<SharesObject>>,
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
struct Unshared {
    /// Each run with that transaction's number, by its end. They do not overlap.
    runs: BTreeMap<u64, Guarded<(Run, u64)>>,
    /// The runs up to this transaction have been dropped.
    pruned: u64,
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
    pub fn new(schema: &Schema) -> Shares {
        Shares {
            object: Guarded::new(schema.shares_object.map(SharesObject)),
            may_be_in_use: Flag::new(schema.shares_object.is_some()),
            is_in_use: Flag::new(false),
            has_marked: Flag::new(false),
            unshared: RwLock::default(),
        }
    }

    pub fn object(&self) -> Option<SharesObject> {
        *self.object
    }
}

impl Engine {
    /// A release that knows nothing of sharing can open a volume of version 1.
    pub fn can_share(&self) -> bool {
        self.lists_data.load(Relaxed)
    }
}

impl Store {
    /// Whether the volume has had a shared block since it was mounted. If not, nobody need ask for
    /// [`sharing`](Self::sharing).
    #[inline]
    pub fn has_shared(&self) -> Result<bool> {
        match self.shares.is_in_use.load(Relaxed) {
            false if self.shares.may_be_in_use.load(SeqCst) => self.find_use(),
            false => Ok(self.shares.is_in_use.load(SeqCst)),
            true => Ok(true),
        }
    }

    /// Whether the start of `run` is shared. The caller owns it, and keeps it from being shared anew.
    pub fn sharing(&self, run: Run) -> Result<Sharing> {
        let (counted, unshared) = {
            let unshared = self.shares.unshared.read();
            let durable = self.engine.durable.load(SeqCst);
            (self.first_count(run.start)?.map(|it| it.run), unshared.first_in(run, durable))
        };
        // A full volume has no room for the copy that would save this commit.
        if unshared.is_some() && self.usage().available == 0 && self.try_sync().is_ok() {
            return self.sharing(run);
        }
        Ok(Sharing::of(run, counted.into_iter().chain(unshared).min()))
    }

    /// Applies a transaction that may share blocks, or release shared ones.
    #[inline(never)]
    pub(crate) fn apply_counting(&self, cx: &Context, transaction: &Transaction) -> Result<()> {
        if transaction.shared.is_empty() && !self.releases_shared(transaction)? {
            return self.engine.apply(Some(cx), transaction);
        }
        let has_deferred = self.recount(cx, &mut self.shares.unshared.write(), transaction)?;
        if has_deferred {
            self.release_deferred(cx);
        }
        Ok(())
    }

    /// Counts the deferred releases. Those that fail keep their blocks until the next attempt.
    pub(crate) fn release_deferred(&self, cx: &Context) {
        let step = |object: SharesObject| {
            let mut unshared = self.shares.unshared.write();
            let first = self.scan(Tree::Durable, object.deferred(), |key, value| {
                Break((key, Item::decode(self.engine.layout(), key, value)))
            })?;
            let Some((key, item)) = first else { return Ok(false) };
            let Some(Item::Deferred(run)) = item else { return Err(malformed(key)) };
            let mut transaction = Transaction::new(Need::Removal);
            transaction.delete(Tree::Durable, key);
            transaction.release(run);
            self.recount(cx, &mut unshared, &transaction).map(|_| true)
        };
        let Some(object) = self.shares.object().filter(|_| self.engine.can_share()) else { return };
        let warn = |errno: &Errno| log::warn!("cannot free shared blocks yet ({errno})");
        while step(object).inspect_err(warn) == Ok(true) {}
    }

    #[cold]
    fn find_use(&self) -> Result<bool> {
        let (_unchanged, mut is_in_use) = (self.shares.unshared.read(), false);
        for (object, tree) in self
            .shares
            .object()
            .into_iter()
            .flat_map(|it| [(it, Tree::Durable), (it, Tree::Scratch)])
        {
            is_in_use |= self.scan(tree, object.keys(), |_, _| Break(()))?.is_some();
        }
        self.shares.is_in_use.store(is_in_use, SeqCst);
        self.shares.may_be_in_use.store(is_in_use, SeqCst);
        Ok(is_in_use)
    }

    fn releases_shared(&self, transaction: &Transaction) -> Result<bool> {
        let _unchanged = self.shares.unshared.read();
        for run in transaction.releases() {
            if self.first_count(run.start)?.is_some_and(|count| count.run.start < run.end()) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Applies the transaction with the counts that it changes, and returns whether it has deferred
    /// a release.
    fn recount(&self, cx: &Context, unshared: &mut Unshared, asked: &Transaction) -> Result<bool> {
        let object = self.shares.object().filter(|_| self.engine.can_share());
        let object = object.ok_or(Errno::EOPNOTSUPP)?;
        let (mut transaction, mut recount) = (asked.without_owner_changes(), Recount::default());
        for &run in &asked.shared {
            if !self.holds(run) {
                return Err(Errno::EINVAL);
            }
            self.load_counts(object, run, usize::MAX, &mut recount)?;
        }
        let most = recount.stored.len() + MAX_RELEASED_COUNTS;
        let (mut released, mut deferred) = (Vec::new(), Vec::new());
        for run in asked.releases() {
            let end = self.load_counts(object, run, most, &mut recount)?;
            released.extend(between(run.start, end));
            deferred.extend(between(end, run.end()));
        }
        recount.plan(object, &mut transaction, &asked.shared, &released)?;
        self.defer(object, &mut transaction, &deferred)?;
        if !self.shares.has_marked.load(Relaxed) {
            object.put_marker(&mut transaction);
        }
        self.engine.check_transaction(&transaction)?;
        self.engine.apply(Some(cx), &transaction)?;
        self.shares.has_marked.store(true, Relaxed);
        self.shares.is_in_use.store(true, SeqCst);
        if !recount.unshared.is_empty() {
            unshared.add(&recount.unshared, self.sequence(), self.engine.durable.load(SeqCst));
        }
        Ok(!deferred.is_empty())
    }

    /// Loads the counts that overlap `run`, until `recount` has `most`. Returns the block up to
    /// which that is all of them.
    fn load_counts(
        &self,
        object: SharesObject,
        run: Run,
        most: usize,
        recount: &mut Recount,
    ) -> Result<u64> {
        let end =
            self.scan(
                Tree::Durable,
                object.counts_from(run.start),
                |key, value| match Item::decode(self.engine.layout(), key, value) {
                    Some(Item::Count(count)) if count.run.start >= run.end() => {
                        Break(Ok(run.end()))
                    }
                    Some(Item::Count(count)) if recount.stored.len() >= most => {
                        Break(Ok(count.run.start.max(run.start)))
                    }
                    Some(Item::Count(count)) => {
                        recount.stored.insert(count.last(), count);
                        Continue(())
                    }
                    _ => Break(Err(key)),
                },
            )?;
        end.unwrap_or(Ok(run.end())).map_err(malformed)
    }

    fn defer(
        &self,
        object: SharesObject,
        transaction: &mut Transaction,
        runs: &[Run],
    ) -> Result<()> {
        let mut next = 0;
        if !runs.is_empty() {
            self.scan(Tree::Durable, object.deferred(), |key, _| {
                next = key.index() + 1;
                Continue::<()>(())
            })?;
        }
        (next..).zip(runs).for_each(|(index, &run)| object.put_deferred(transaction, index, run));
        Ok(())
    }

    /// The first count that ends after `block`.
    fn first_count(&self, block: u64) -> Result<Option<Count>> {
        let Some(object) = self.shares.object() else { return Ok(None) };
        let first = self.scan(Tree::Durable, object.counts_from(block), |key, value| {
            match Item::decode(self.engine.layout(), key, value) {
                Some(Item::Count(count)) => Break(Ok(count)),
                _ => Break(Err(key)),
            }
        })?;
        first.transpose().map_err(malformed)
    }
}

#[cold]
fn malformed(key: Key) -> Errno {
    log::error!("item {key:?} is malformed; unmount and run fsck");
    Errno::EUCLEAN
}
