//! Checkpoints, which run beside new transactions.
//!
//! 1. Freeze: start a new epoch. The writable nodes are frozen by that alone, and whoever changes
//!    one from now on changes a copy.
//! 2. Write the frozen nodes to free blocks, children first.
//! 3. Write the changed parts of the space map to their spare places.
//! 4. Flush, and write each superblock, flushing after each.
//! 5. Only now free the released blocks, and the log up to the freeze.
//!
//! Until step 4 nothing that the old checkpoint or its log needs has been overwritten, and the
//! flush also makes durable all data that the frozen tree exposes. So a crash at any point finds a
//! whole checkpoint, and the log that follows it.
//!
//! A checkpoint that stops halfway fails the store. So it makes no allocation that can fail.

use alloc::vec::Vec;
use core::sync::atomic::Ordering::Relaxed;

use wappa::pages::{PageId, View};

use crate::Tree;
use crate::engine::Engine;
use crate::error::Result;
use crate::layout::Run;
use crate::log::Pending;
use crate::memory::List;
use crate::numbers::BlockNumber;
use crate::planted::Bug;
use crate::space::{Stream, map};
use crate::superblock::SuperblockBuffer;
use crate::transaction::SpaceChange;
use crate::tree::{Bounds, Child, Node, NodeBatch};

/// How many nodes are written at once.
const BATCH_NODES: usize = 64;
/// A checkpoint starts in the background at half this many space changes. At this many,
/// transactions wait for one.
const MAX_SPACE_CHANGES: usize = 32 << 10;

/// A frozen node, and where it was written.
#[derive(Clone, Copy, Hash)]
struct Frozen {
    page: PageId,
    block: BlockNumber,
    checksum: u32,
    still_in_tree: bool,
}

impl Frozen {
    fn new(page: PageId) -> Frozen {
        Frozen { page, block: BlockNumber::NONE, checksum: 0, still_in_tree: false }
    }

    fn on_disk(self) -> Child {
        Child::on_disk(self.block, self.checksum.into())
    }
}

impl Engine {
    pub fn checkpoint(&self) -> Result<()> {
        self.checkpoint_if(|| true)
    }

    /// Waits for any checkpoint that is under way, and then takes one if `wanted` returns true.
    pub fn checkpoint_if(&self, wanted: impl FnOnce() -> bool) -> Result<()> {
        let (_no_group, mut superblock) = (self.checkpointing.lock(), self.superblock.lock());
        if !self.state.needs_writing()? || !wanted() {
            return Ok(());
        }
        self.write_checkpoint(&mut superblock)
            .map_err(|error| self.state.fail("a checkpoint", error))
    }

    #[inline(never)]
    fn write_checkpoint(&self, superblock: &mut SuperblockBuffer) -> Result<()> {
        // Each step records its result in the next superblock, which takes effect when it is
        // written.
        let mut next = superblock.clone();
        next.change(|next| {
            next.generation = next.generation + 1;
            // Read before the freeze, so that the checkpoint has every transaction before this
            // mark.
            next.log = self.live.lock().end;
        });
        let (nodes, mut space_changes) = self.freeze(&mut next);
        self.write_tree(nodes, &mut next, &mut space_changes)?;

        map::sort(&mut space_changes);
        let basis = self.space.lock().basis;
        let (map_entry, map_root) =
            self.map().write_changed(superblock.map, &space_changes, basis)?;
        next.change(|next| next.map = map_entry);

        self.disk.flush()?;
        self.state.check_writable()?;
        *superblock = next;
        superblock.write(&self.disk)?;
        self.report_durable(superblock.sequence);

        let releases =
            space_changes.iter().filter(|change| matches!(change, SpaceChange::Release(_)));
        let freed: u64 = releases.map(|change| u64::from(change.run().len)).sum();
        let mut view = self.pages.exclusive();
        let mut pending = self.pending.lock();
        pending.released -= freed;
        self.adopt_map(&mut view, map_root, &space_changes);
        self.live.lock().start = superblock.log;
        self.checkpoints.fetch_add(1, Relaxed);
        Ok(())
    }

    /// Starts a new epoch. Returns the frozen nodes, and the space changes since the last
    /// checkpoint.
    fn freeze(&self, next: &mut SuperblockBuffer) -> (List<Frozen>, List<SpaceChange>) {
        let mut view = self.pages.exclusive();
        let mut pending = self.all_pending(&view);
        self.end_boundaries(&mut view, &mut pending);
        self.has_scratch.store(!self.trees.is_empty(&view, Tree::Scratch), Relaxed);
        let (space_changes, sequence) = (pending.take_space_changes(&view), pending.sequence);
        self.ledger.clear();
        // This checkpoint may free blocks that the next commit would list.
        pending.after_data |= self.expected.lock().is_waiting();
        let header = self.trees.header_mut(&mut view);
        header.epoch += 1;
        header.frozen = core::mem::take(&mut header.writable);
        let (root, count) = (header.roots[Tree::Durable as usize], header.frozen.get() as usize);
        next.change(|next| next.census = self.census.record(sequence));
        let mut nodes = List::default();
        nodes.extend(root.child.unwritten().map(Frozen::new));
        drop(pending);
        drop(view);

        // If the root is frozen, it has no block yet. `write_tree` then gives it one.
        next.change(|next| {
            (next.sequence, next.root_level) = (sequence, root.level);
            next.set_root(root.child);
        });
        self.add_frozen_descendants(&mut nodes);
        assert_eq!(nodes.len(), count, "every frozen node is below the frozen root");
        (nodes, space_changes)
    }

    /// Writes the frozen nodes. `next` gets the new root, and `space_changes` the claims of their
    /// blocks.
    #[inline(never)]
    fn write_tree(
        &self,
        mut nodes: List<Frozen>,
        next: &mut SuperblockBuffer,
        space_changes: &mut List<SpaceChange>,
    ) -> Result<()> {
        let Some(root) = nodes.len().checked_sub(1) else { return Ok(()) };
        let mut batch = NodeBatch::with_capacity(nodes.len().min(BATCH_NODES));
        // Children come first, and in the order in which their parents need them.
        let mut next_child = 0;
        for first in (0..nodes.len()).step_by(BATCH_NODES) {
            let first_claim = space_changes.len();
            let mut missing = (nodes.len() - first).min(BATCH_NODES) as u64;
            while missing > 0 {
                let run = self.place(Stream::Nodes, missing, None)?;
                missing -= u64::from(run.len);
                space_changes.push(SpaceChange::Claim(run));
            }
            let runs =
                || (first_claim..space_changes.len()).map(|index| space_changes.get(index).run());
            let generation = next.generation;
            for (index, block) in (first..).zip(runs().flat_map(Run::blocks)) {
                let checksum = batch.add(|packed| {
                    Node::of(&self.pages.shared().read_afresh(nodes.get(index).page))
                        .pack_into(packed);
                    for slot in 0..packed.children() {
                        let mut child = packed.child(slot).with_page(None);
                        if !child.is_on_disk() {
                            child = nodes.get(next_child).on_disk();
                            next_child += 1;
                        }
                        packed.set_child(slot, child);
                    }
                    self.check_packed(packed);
                    packed.seal(*self.seed, generation)
                });
                nodes.change(index, |node| (node.block, node.checksum) = (block, checksum));
            }
            batch.write(&self.disk, runs(), *self.seed)?;
        }
        next.change(|next| next.set_root(nodes.get(root).on_disk()));
        self.mark_clean(nodes)
    }

    /// Panics if a bug has made a node that could not be read again. The old checkpoint is still whole.
    fn check_packed(&self, node: &mut Node) {
        if Bug::Pack.is_planted()
            && (0..node.len()).any(|it| Bug::Pack.is_triggered_by(node.value(it)))
        {
            node.set_key(0, node.key(1));
        }
        let verdict = node.verify(node.level(), Bounds::ALL, self.layout());
        assert_eq!(verdict, Ok(()), "a node is about to be written");
    }

    /// Extends a list that holds the frozen root to all frozen nodes. They end up level by level
    /// from the leaves to the root, and within a level in the order of their keys.
    fn add_frozen_descendants(&self, nodes: &mut List<Frozen>) {
        let mut next = 0;
        while next < nodes.len() {
            let view = self.pages.shared();
            let page = view.read_afresh(nodes.get(next).page);
            let branch = Node::of(&page);
            if branch.level() == 0 {
                break;
            }
            let children =
                (0..branch.children()).rev().filter_map(|slot| branch.child(slot).unwritten());
            nodes.extend(children.map(Frozen::new));
            next += 1;
        }
        nodes.reverse();
    }

    /// Makes the written nodes clean. Those that were copied or dropped meanwhile are freed.
    #[inline(never)]
    fn mark_clean(&self, mut nodes: List<Frozen>) -> Result<()> {
        nodes.sort_by_key(|node| node.page);
        let mut view = self.pages.exclusive();
        let mut branches = Vec::new();
        let mut cleaned = |child: Child, level: usize, branches: &mut Vec<PageId>| {
            let page = child.unwritten()?;
            if level > 0 {
                branches.push(page);
            }
            let index = nodes.position(page, |node| node.page)?;
            nodes.change(index, |node| node.still_in_tree = true);
            Some(nodes.get(index).on_disk().with_page(Some(page)))
        };
        let root = &mut self.trees.header_mut(&mut view).roots[Tree::Durable as usize];
        root.child =
            cleaned(root.child, root.level.get() as usize, &mut branches).unwrap_or(root.child);
        while let Some(page) = branches.pop() {
            let branch = Node::of_mut(view.page_mut(page));
            for slot in 0..branch.children() {
                if let Some(child) = cleaned(branch.child(slot), branch.level() - 1, &mut branches)
                {
                    branch.set_child(slot, child);
                }
            }
        }

        let gone = || nodes.iter().filter(|node| !node.still_in_tree);
        let header = self.trees.header_mut(&mut view);
        header.clean += core::mem::take(&mut header.frozen) - gone().count() as u32;
        gone().for_each(|node| view.free(node.page));
        let mut pending = self.all_pending(&view);
        // The pages that were just freed are enough for this.
        pending.make_room_for_space_changes(&mut view, gone().count())?;
        gone().for_each(|node| {
            pending.add_space_change(&view, SpaceChange::Release(Run::at(node.block, 1)))
        });
        Ok(())
    }

    /// Whether a checkpoint should start.
    pub fn needs_checkpoint(&self, view: &View, pending: &Pending) -> bool {
        self.trees.header(view).writable.get() as usize >= self.limits.dirty_soft
            || pending.space_changes() >= MAX_SPACE_CHANGES / 2
    }

    /// Whether transactions must wait for a checkpoint.
    pub fn is_throttled(&self, view: &View, pending: &Pending) -> bool {
        let header = self.trees.header(view);
        (header.writable + header.frozen).get() as usize >= self.limits.dirty_hard
            || pending.space_changes() >= MAX_SPACE_CHANGES
    }

    /// Whether a checkpoint would change nothing.
    pub fn is_settled(&self, view: &View, pending: &Pending) -> bool {
        self.trees.header(view).writable == 0
            && pending.space_changes() + pending.record_bytes() == 0
            && self.live.lock().blocks() == 0
    }

    /// Evaluates one of the three conditions above, under the locks that it needs.
    pub fn evaluate(&self, condition: fn(&Engine, &View, &Pending) -> bool) -> bool {
        let view = self.pages.shared();
        condition(self, &view, &self.pending.lock())
    }

    /// Leaves the log empty, so that the volume needs no recovery.
    pub fn settle(&self) -> Result<()> {
        self.commit()?;
        self.checkpoint_if(|| !self.evaluate(Engine::is_settled))
    }
}
