//! Giving a keyspace its own copy of a node, before an item below it changes.

use alloc::vec::Vec;

use wappa::{Context, Result};

use crate::engine::Engine;
use crate::shares::Unshared;
use crate::tree::{Node, Relink};
use crate::{Key, Keyspace, Need, Run, Store, Transaction};

/// What unsharing needs space for.
#[derive(Clone, Copy)]
pub(crate) struct Needs {
    /// If the node has no other owner, and its block is released.
    alone: Need,
    /// If the copy takes space for good.
    shared: Need,
}

impl Needs {
    pub fn exactly(need: Need) -> Needs {
        Needs { alone: need, shared: need }
    }

    /// The allowances leave room for this. Should they not, the last blocks stay for an erasure.
    pub fn of(transaction: &Transaction) -> Needs {
        match transaction.need {
            Need::Removal => Needs { alone: Need::Removal, shared: Need::Upkeep },
            need => Needs::exactly(need),
        }
    }
}

impl Store {
    /// Gives each key's leaf to its keyspace alone, as a change would, but with this `need`.
    #[inline]
    pub fn unshare(
        &self,
        cx: &Context,
        keys: impl IntoIterator<Item = Key>,
        need: Need,
    ) -> Result<()> {
        match self.has_shared()? {
            true => self.engine.unshare_all(Some(cx), &mut keys.into_iter(), Needs::exactly(need)),
            false => Ok(()),
        }
    }
}

impl Engine {
    #[inline(never)]
    pub fn unshare_all(
        &self,
        cx: Option<&Context>,
        keys: &mut dyn Iterator<Item = Key>,
        needs: Needs,
    ) -> Result<()> {
        for key in keys {
            if self.marked(key)?.is_some() {
                self.unshare_path(cx, &mut self.shares.lock(), key, needs)?;
            }
        }
        Ok(())
    }

    pub(super) fn unshare_path(
        &self,
        cx: Option<&Context>,
        unshared: &mut Unshared,
        key: Key,
        needs: Needs,
    ) -> Result<()> {
        // A replay would find the nodes still shared, and need room for counts that this run does not.
        if unshared.has_removed_nodes
            && self.all_space(&self.pages.shared()).usage(0).available == 0
        {
            self.checkpoint()?;
            unshared.has_removed_nodes = false;
        }
        while self.unshare_highest(cx, unshared, key, needs)? {}
        Ok(())
    }

    /// Unshares the highest marked node on the way to `key`, and returns whether there was one.
    #[inline(never)]
    pub fn unshare_highest(
        &self,
        cx: Option<&Context>,
        unshared: &mut Unshared,
        key: Key,
        needs: Needs,
    ) -> Result<bool> {
        let Some(step) = self.marked(key)? else { return Ok(false) };
        let is_copy = self.shares.is_counting() && self.owners(step.child.block())? > 1;
        let need = if is_copy { needs.shared } else { needs.alone };
        let mut transaction = Transaction::unlogged(need, Some(Relink::Unshare { key, is_copy }));
        if !self.shares.is_counting() {
            return self.apply_edits(cx, &transaction).map(|_| true);
        }
        if is_copy {
            let runs = self.with_node(key, step.level, |node| self.runs_held_by(node))??;
            runs.into_iter().for_each(|run| transaction.share(run));
        }
        transaction.release(step.child.run());
        let own = step.keyspace.unwrap_or(Keyspace::of(key.object()));
        let is_allowed_for = self.use_allowance(&mut transaction, own)?;
        if self.recount(cx, unshared, &transaction)?.is_some() && is_allowed_for {
            let space = &mut *self.space.lock();
            space.allowances = space.allowances.saturating_sub(1);
        }
        Ok(true)
    }

    /// The blocks of a node's children or items. Neighbours are joined, so that they need one count.
    fn runs_held_by(&self, node: &Node) -> Result<Vec<Run>> {
        let mut runs = Vec::new();
        for index in 0..node.len() {
            let run = match node.level() {
                0 => self.run_of(node.key(index), node.value(index))?,
                _ => Some(node.child(index).run()),
            };
            // Sorting would take much of the kernel's stack.
            run.inspect(|run| runs.insert(runs.partition_point(|other| other < run), *run));
        }
        runs.dedup_by(|next, run| {
            let follows = run.end() == next.start;
            run.len += if follows { next.len } else { 0 };
            follows
        });
        Ok(runs)
    }
}
