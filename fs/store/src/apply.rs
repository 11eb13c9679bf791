//! Applying a transaction.
//!
//! First everything that can fail is done: nodes are loaded, and memory, log and disk space are
//! reserved. Then the transaction gets its number and the trees change, which cannot fail.
//!
//! Most transactions only touch leaves that are writable and have room. They run side by side under
//! shared views, with those leaves latched. The others take the exclusive view.

use alloc::vec::Vec;
use core::sync::atomic::Ordering::Relaxed;

use arrayvec::ArrayVec;
use wappa::pages::{Exclusive, PageId, PageMut, View};
use wappa::{Context, Errno, Result};

use crate::engine::Engine;
use crate::keyspaces::Needs;
use crate::log::Pending;
use crate::transaction::{Edit, SpaceChange};
use crate::tree::{CAPACITY, Editor, Node, Obstacle, Relink, SLOT_BYTES, Step};
use crate::{Key, Need, Run, Transaction, Tree};

/// A transaction with more edits than this takes the exclusive view.
const MAX_SHARED_EDITS: usize = 8;
/// Other threads may take the space that a checkpoint frees, so retrying needs a bound.
const MAX_SPACE_RETRIES: u32 = 4;

/// What must happen before a transaction can be applied.
enum Blocker {
    NeedsExclusive,
    Absent(Key),
    /// A key lies below a marked node, or the tree has changed since the transaction was planned.
    Outdated,
    CommitDue,
    CheckpointDue,
    Failed(Errno),
}

impl From<Errno> for Blocker {
    fn from(errno: Errno) -> Blocker {
        Blocker::Failed(errno)
    }
}

/// The keys of leaves that deletions left sparse or empty.
type Sparse = Vec<(Tree, Key)>;

/// A bound on the nodes that a change can add to one tree or make writable.
#[derive(Clone, Copy, Default)]
struct NodeEstimate {
    leaves: usize,
    puts: usize,
    bytes: usize,
}

impl NodeEstimate {
    fn nodes(self, levels: usize) -> usize {
        // A split leaves a quarter free on both sides, and an item can count towards two splits.
        let splits = self.puts.min(self.leaves + 2 * self.bytes / (CAPACITY / 4));
        let branch_splits = splits.min(self.leaves + splits / 16) * levels;
        self.leaves * levels + splits + branch_splits
    }
}

impl Engine {
    pub fn check_transaction(&self, transaction: &Transaction) -> Result<()> {
        let mut runs =
            transaction.claims_and_releases().map(SpaceChange::run).chain(transaction.shares());
        if transaction.is_oversized() {
            Err(Errno::E2BIG)
        } else if runs.all(|run| self.layout().holds(run)) {
            Ok(())
        } else {
            Err(Errno::EINVAL)
        }
    }

    /// With no context, the transaction is being replayed, and nothing may be written.
    pub fn apply(&self, cx: Option<&Context>, transaction: &Transaction) -> Result<()> {
        loop {
            let is_applied = match self.may_change_counts(transaction)? {
                true => self.apply_counting(cx, transaction)?,
                false => self.apply_edits(cx, transaction)?,
            };
            if is_applied {
                return Ok(());
            }
            self.unshare_all(cx, &mut transaction.keys(), Needs::of(transaction))?;
        }
    }

    /// Applies the transaction as it is, and returns true, unless it is outdated or one of its keys
    /// lies below a marked node.
    pub fn apply_edits(&self, cx: Option<&Context>, transaction: &Transaction) -> Result<bool> {
        let mut sparse = Sparse::new();
        let is_applied = transaction.relink().is_none()
            && self.apply_shared(cx, transaction, &mut sparse).is_ok()
            || self.apply_slowly(cx, transaction, &mut sparse)?;
        for (tree, key) in sparse {
            // The transaction is applied, and a leaf that stays sparse only wastes a little space.
            let _ = self.rebalance(tree, key);
        }
        Ok(is_applied)
    }

    /// Tries `attempt` again after a checkpoint, if it lacks space that one would free.
    pub fn reclaiming<T>(&self, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
        for _ in 0..MAX_SPACE_RETRIES {
            let (has_released, has_view) =
                (self.pending.lock().may_have_released(), self.disk.view.is_open());
            match attempt() {
                Err(Errno::ENOSPC) if has_view => self.give_up_view(),
                Err(Errno::ENOSPC) if self.is_grouping.load(Relaxed) => break,
                Err(Errno::ENOSPC) if has_released && self.state.needs_writing()? => {
                    self.checkpoint()?
                }
                result => return result,
            }
        }
        attempt()
    }

    #[inline(never)]
    fn apply_slowly(
        &self,
        cx: Option<&Context>,
        transaction: &Transaction,
        sparse: &mut Sparse,
    ) -> Result<bool> {
        let mut loads = self.loads();
        self.reclaiming(|| {
            loop {
                match self.apply_exclusive(cx, transaction, sparse) {
                    Ok(()) => return Ok(true),
                    Err(Blocker::Outdated) => return Ok(false),
                    Err(Blocker::NeedsExclusive) => {}
                    Err(Blocker::Absent(key)) => self.load(key, &mut loads)?,
                    Err(Blocker::CommitDue) => self.commit()?,
                    Err(Blocker::CheckpointDue) => {
                        self.checkpoint_if(|| self.evaluate(Engine::is_throttled))?
                    }
                    Err(Blocker::Failed(errno)) => return Err(errno),
                }
            }
        })
    }

    #[inline(never)]
    fn apply_shared(
        &self,
        cx: Option<&Context>,
        transaction: &Transaction,
        sparse: &mut Sparse,
    ) -> Result<(), Blocker> {
        let view = self.pages.shared();
        // Each edit's leaf; and the distinct leaves in order, with the most that they can grow.
        let mut targets = ArrayVec::<PageId, MAX_SHARED_EDITS>::new();
        let mut leaves = ArrayVec::<(PageId, u32), MAX_SHARED_EDITS>::new();
        for Edit { tree, key, value } in transaction.edits() {
            let leaf = self.trees.leaf(&view, tree, key).ok_or(Blocker::NeedsExclusive)?;
            targets.try_push(leaf).map_err(|_| Blocker::NeedsExclusive)?;
            let index = leaves.iter().take_while(|(other, _)| *other < leaf).count();
            if leaves.get(index).is_none_or(|(other, _)| *other != leaf) {
                leaves.insert(index, (leaf, 0));
            }
            leaves[index].1 += value.map_or(0, |value| SLOT_BYTES + value.len()) as u32;
        }

        let epoch = self.trees.epoch(&view);
        let mut latched = ArrayVec::<PageMut, MAX_SHARED_EDITS>::new();
        for &(leaf, most) in &leaves {
            let page = view.write(leaf);
            let node = Node::of(&page);
            let fits = most as usize <= node.room()
                || growth(node, leaf, transaction, &targets) <= node.room();
            if node.epoch < epoch || !fits {
                return Err(Blocker::NeedsExclusive);
            }
            latched.push(page);
        }

        self.note_scratch(transaction);
        if transaction.is_durable() && !self.enqueue_in_lane(&view, cx, transaction)? {
            let mut pending = self.all_pending(&view);
            self.admit(&pending, cx, transaction)?;
            if !pending.has_room(transaction) {
                return Err(Blocker::NeedsExclusive);
            }
            self.enqueue(&view, &mut pending, cx, transaction)?;
        }
        for (edit, target) in transaction.edits().zip(&targets) {
            let index = leaves.iter().take_while(|(leaf, _)| leaf < target).count();
            let node = Node::of_mut(&mut latched[index]);
            let items = node.len();
            match edit.value {
                Some(value) => node.put(edit.key, value),
                None => {
                    if delete(node, edit.key) && self.levels(&view, edit.tree) > 1 {
                        sparse.push((edit.tree, edit.key));
                    }
                }
            }
            self.census.note(edit.tree, edit.key, items, node.len());
        }
        Ok(())
    }

    #[inline(never)]
    fn apply_exclusive(
        &self,
        cx: Option<&Context>,
        transaction: &Transaction,
        sparse: &mut Sparse,
    ) -> Result<(), Blocker> {
        let mut view = self.pages.exclusive();
        let nodes = self.worst_case(&view, transaction)?;
        self.note_scratch(transaction);
        let mut pending = self.all_pending(&view);
        let is_durable = transaction.is_durable();
        if is_durable {
            self.admit(&pending, cx, transaction)?;
            if cx.is_some() && self.is_throttled(&view, &pending) {
                return Err(Blocker::CheckpointDue);
            }
        }
        self.reshape(&mut view, &mut pending, transaction, nodes, |editor, pending| {
            if is_durable {
                self.enqueue(editor.view(), pending, cx, transaction)?;
            }
            transaction.relink().inspect(|relink| self.relink(editor, relink));
            for edit in transaction.edits() {
                self.census.note_ahead(editor, &edit);
                if let Some(value) = edit.value {
                    editor.put(edit.tree, edit.key, value);
                } else if editor
                    .leaf(edit.tree, edit.key)
                    .is_some_and(|leaf| delete(leaf, edit.key))
                {
                    sparse.push((edit.tree, edit.key));
                }
            }
            Ok::<_, Errno>(())
        })??;
        if self.needs_checkpoint(&view, &pending) {
            self.doorbell.ring();
        }
        Ok(())
    }

    #[inline(never)]
    fn relink(&self, editor: &mut Editor, relink: &Relink) {
        if let Relink::Unshare { key, is_copy: true } = *relink
            && let Some(page) = self.trees.first_marked(editor.view(), key).child.resident()
        {
            self.census.note_copy(Node::of(&editor.view().read(page)));
        }
        editor.relink(relink);
    }

    /// How many nodes the transaction can need in each tree.
    fn worst_case(&self, view: &View, transaction: &Transaction) -> Result<[usize; 2], Blocker> {
        let mut estimates = [NodeEstimate::default(); 2];
        let mut recent = [None; 2];
        for Edit { tree, key, value } in transaction.edits() {
            let step = self.trees.descend(view, tree, key, |_| ());
            if step.keyspace.is_some() {
                self.check_may_unshare(key)?;
                return Err(Blocker::Outdated);
            }
            let leaf = step.child.resident().ok_or(Blocker::Absent(key))?;
            let estimate = &mut estimates[tree as usize];
            if !recent.contains(&Some(leaf)) {
                recent = [Some(leaf), recent[0]];
                estimate.leaves += 1;
            }
            if let Some(value) = value {
                estimate.puts += 1;
                estimate.bytes += SLOT_BYTES + value.len();
            }
        }
        let mut levels = [Tree::Durable, Tree::Scratch].map(|tree| self.levels(view, tree));
        let mut relinked = 0;
        if let Some(relink) = transaction.relink() {
            relink.check(*self.trees, view).map_err(|obstacle| match obstacle {
                Obstacle::Absent(key) => Blocker::Absent(key),
                Obstacle::Outdated => Blocker::Outdated,
            })?;
            relinked = relink.nodes(levels[0]);
            // The edits come after it, and it may raise the root.
            levels[0] += 1;
        }
        Ok([relinked + estimates[0].nodes(levels[0]), estimates[1].nodes(levels[1])])
    }

    /// The caller holds a view until it has made the change.
    #[inline]
    fn note_scratch(&self, transaction: &Transaction) {
        if transaction.changes_scratch() && !self.has_scratch.load(Relaxed) {
            self.has_scratch.store(true, Relaxed);
        }
    }

    pub fn levels(&self, view: &View, tree: Tree) -> usize {
        self.trees.root(view, tree).level.get() as usize + 1
    }

    /// Merges or removes the sparse nodes on the way to `key`.
    #[cold]
    pub fn rebalance(&self, tree: Tree, key: Key) -> Result<()> {
        if self.touches_boundary(&self.pages.shared(), tree, key) {
            return Ok(());
        }
        let mut view = self.pages.exclusive();
        let mut pending = self.all_pending(&view);
        self.rebalance_in(&mut view, &mut pending, tree, key)
    }

    pub fn rebalance_in(
        &self,
        view: &mut Exclusive,
        pending: &mut Pending,
        tree: Tree,
        key: Key,
    ) -> Result<()> {
        let levels = self.levels(view, tree);
        let is_kept = self.touches_boundary(view, tree, key);
        if is_kept || levels == 1 || !self.trees.is_changeable(view, tree, key) {
            return Ok(());
        }
        // The path, a neighbour and a former root at each level, and a new root.
        let mut nodes = [0; 2];
        nodes[tree as usize] = 3 * levels + 1;
        let nothing = Transaction::new(Need::Removal);
        self.reshape(view, pending, &nothing, nodes, |editor, _| editor.rebalance(tree, key))
    }

    /// Cuts out the node on the way to `key` that cannot be loaded, with all below it.
    pub fn replace_damaged(&self, key: Key) -> Result<()> {
        let mut loads = self.loads();
        loads.pin();
        while self.trees.leaf(&self.pages.shared(), Tree::Durable, key).is_none()
            && self.load(key, &mut loads).is_ok()
        {}
        let is_above = |step: Step| step.keyspace.is_some() && step.child.resident().is_some();
        while is_above(self.first_marked(key)) {
            self.unshare_highest(
                None,
                &mut self.shares.lock(),
                key,
                Needs::exactly(Need::Recovery),
            )?;
        }
        let mut view = self.pages.exclusive();
        let nodes = [self.levels(&view, Tree::Durable), 0];
        let (mut pending, nothing) = (self.all_pending(&view), Transaction::new(Need::Recovery));
        self.reshape(&mut view, &mut pending, &nothing, nodes, |editor, _| {
            editor.replace_absent(key)
        })
    }

    fn first_marked(&self, key: Key) -> Step {
        self.trees.first_marked(&self.pages.shared(), key)
    }

    /// Reserves pages and blocks for a change that touches at most this many nodes of each tree,
    /// makes the change, and gives back the blocks that it did not need.
    pub fn reshape<T>(
        &self,
        view: &mut Exclusive,
        pending: &mut Pending,
        transaction: &Transaction,
        [durable, scratch]: [usize; 2],
        change: impl FnOnce(&mut Editor, &mut Pending) -> T,
    ) -> Result<T> {
        pending.make_room(view, transaction, durable)?;
        view.reserve(durable + scratch)?;
        let reserved = self.reserve_nodes(view, durable as u64, transaction.need)?;
        let writable = |view: &View| u64::from(self.trees.header(view).writable.get());
        let before = writable(view);

        let mut editor = Editor::new(view, *self.trees);
        let outcome = change(&mut editor, pending);
        for block in editor.released {
            pending.add_space_change(view, SpaceChange::Release(Run::at(block, 1)));
        }

        self.space.lock().unreserve(reserved + before - writable(view));
        self.bound_cache(view);
        Ok(outcome)
    }

    /// Checks that the store may write, and that the next commit has room for the transaction.
    #[inline]
    fn admit(
        &self,
        pending: &Pending,
        cx: Option<&Context>,
        transaction: &Transaction,
    ) -> Result<(), Blocker> {
        if cx.is_some() {
            self.state.check_writable()?;
        }
        if pending.record_bytes_with(transaction) > self.layout().max_payload_bytes() {
            return Err(Blocker::CommitDue);
        }
        Ok(())
    }

    /// Gives the transaction its number and queues its record, unless the space map could not take it.
    /// From then on it cannot fail.
    #[inline]
    fn enqueue(
        &self,
        view: &View,
        pending: &mut Pending,
        cx: Option<&Context>,
        transaction: &Transaction,
    ) -> Result<()> {
        if transaction.space_changes > 0 {
            self.enter_in_ledger(view, transaction, cx.is_some())?;
        }
        self.notifying_worker(pending, |it| it.add(view, cx, self.journal.as_ref(), transaction));
        if !transaction.expected.is_empty() {
            let is_listed = self.lists_data.load(Relaxed) && self.expect(&transaction.expected);
            pending.after_data |= !is_listed;
        }
        Ok(())
    }
}

/// How much the edits that go to `leaf` can make it grow. `targets` has each edit's leaf.
#[cold]
fn growth(node: &Node, leaf: PageId, transaction: &Transaction, targets: &[PageId]) -> usize {
    let edits = transaction.edits().zip(targets).filter(|(_, target)| **target == leaf);
    edits.filter_map(|(edit, _)| Some(node.growth(edit.key, edit.value?.len()))).sum()
}

/// Deletes an item, and returns whether that has left the leaf sparse or empty.
fn delete(leaf: &mut Node, key: Key) -> bool {
    let Ok(index) = leaf.search(key) else { return false };
    let was_sparse = leaf.is_sparse();
    leaf.remove(index);
    leaf.len() == 0 || leaf.is_sparse() != was_sparse
}
