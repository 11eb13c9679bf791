//! Copying a keyspace, in time that follows the tree's height.
//!
//! The source falls into pieces: clean nodes that lie wholly in it, and the items of the other
//! leaves, which are changed or lie at its two ends. Each piece is appended to the copy in a step of
//! its own.

use core::ops::ControlFlow::Break;

use wappa::{Context, Errno, Result};

use super::unshare::Needs;
use crate::engine::Engine;
use crate::numbers::BlockNumber;
use crate::shares::Unshared;
use crate::tree::{MAX_ROOT_LEVEL, Relink, Step};
use crate::{Key, Keyspace, Need, Store, Transaction, Tree};

/// With more changed nodes than this, a checkpoint comes first, so that they can be shared.
const MAX_COPIED_NODES: u32 = 32;

impl Store {
    /// Whether a [`copy`](Self::copy) can go to the keyspace. That is so for one that was never used,
    /// and for most that were erased.
    pub fn is_vacant(&self, keyspace: Keyspace) -> Result<bool> {
        let keys = keyspace.keys();
        let leaf = self.engine.reach(keys.start, |step| step.level == 0)?;
        let first = self.scan(Tree::Durable, keys.start..=keys.end, |_, _| Break(()))?;
        Ok(leaf.bounds.contains(keys.end) && first.is_none())
    }

    /// Gives a vacant keyspace the durable items of another, and makes that durable. The two then
    /// share nodes and blocks. Nobody may change either meanwhile, and both lie before the
    /// [`Schema::shares_object`](crate::Schema::shares_object).
    ///
    /// Each of the two that is [writable](crate::Schema::read_only_bits) gets room set aside for nodes of
    /// its own. So a removal or an upkeep in either needs no more space than it did before.
    ///
    /// A failure or a crash may leave a part of the copy, which the caller must then erase.
    pub fn copy(&self, cx: &Context, from: Keyspace, to: Keyspace) -> Result<()> {
        let engine = &*self.engine;
        engine.check_can_copy()?;
        let limit = engine.shares_object().map(|object| *object.keys().start());
        if from == to || !self.is_vacant(to)? || Some(from.keys().end.max(to.keys().end)) >= limit {
            return Err(Errno::EINVAL);
        }
        engine.checkpoint_if(|| {
            engine.trees.header(&engine.pages.shared()).writable.get() > MAX_COPIED_NODES
        })?;
        Copier { engine, cx, from, to, last_node: BlockNumber::NONE }
            .run(&mut engine.shares.lock())?;
        Ok(engine.checkpoint()?)
    }
}

struct Copier<'a> {
    engine: &'a Engine,
    cx: &'a Context<'a>,
    from: Keyspace,
    to: Keyspace,
    last_node: BlockNumber,
}

impl Copier<'_> {
    #[inline(never)]
    fn run(&mut self, unshared: &mut Unshared) -> Result<()> {
        let (engine, keys) = (self.engine, self.from.keys());
        engine.put_anchor(Some(self.cx), Need::Growth)?;
        engine.count_missing_allowances(self.cx)?;
        engine.grant_allowances(self.cx, self.from, self.to)?;
        let mut next = keys.start;
        while next < keys.end {
            let is_whole = |step: &Step| {
                let is_within = step.bounds.high.is_some_and(|high| high <= keys.end);
                step.keyspace.is_some()
                    || step.child.is_on_disk() && step.bounds.low == next && is_within
            };
            let step = engine.reach(next, is_whole)?;
            let end = self.from.bound(step.bounds.high, self.from);
            // A marked node covers its neighbour's keys too once that has been removed.
            let is_covered = step.keyspace.is_some_and(|keyspace| {
                keyspace != self.from || step.child.block() == self.last_node
            });
            if is_covered || self.append(unshared, next, end, is_whole(&step).then_some(&step))? {
                next = end;
            }
        }
        Ok(())
    }

    /// Appends the node, or else the items, from `first` to `end`. Returns false if the tree has
    /// changed meanwhile.
    #[inline(never)]
    fn append(
        &mut self,
        unshared: &mut Unshared,
        first: Key,
        end: Key,
        node: Option<&Step>,
    ) -> Result<bool> {
        let (engine, cx) = (self.engine, Some(self.cx));
        if engine.levels_now() >= MAX_ROOT_LEVEL {
            return Err(Errno::ENOSPC);
        }
        let to = self.to.key(first)..self.to.bound(Some(end), self.from);
        engine.unshare_path(cx, unshared, to.start, Needs::exactly(Need::Growth))?;
        let transaction = match node {
            Some(&Step { child: node, level, .. }) => {
                let graft = Relink::Graft { from: first, node, level, to };
                let mut transaction = Transaction::unlogged(Need::Growth, Some(graft));
                transaction.share(node.run());
                transaction
            }
            None => self.items(first, end)?,
        };
        let is_done = engine.recount(cx, unshared, &transaction)?.is_some();
        if let Some(step) = node.filter(|_| is_done) {
            self.last_node = step.child.block();
        }
        Ok(is_done)
    }

    fn items(&self, first: Key, end: Key) -> Result<Transaction> {
        let mut transaction = Transaction::unlogged(Need::Growth, None);
        self.engine.for_each_item(first..end, |key, value, run| {
            transaction.put(Tree::Durable, self.to.key(key), value);
            run.inspect(|&run| transaction.share(run));
        })?;
        Ok(transaction)
    }
}
