//! Copying, erasing and comparing whole keyspaces, whose nodes may have several owners.
//!
//! A copy refers to the highest nodes that lie wholly in its source. Only those get a count, since a
//! node owns its children and its items' blocks once, however many owners it has itself. The first
//! change below a shared node *unshares* it: the changer gets a node of its own, which is one more
//! owner of all that the shared one holds.
//!
//! None of this is logged. Which nodes are shared depends on the tree's shape, and a replay may
//! shape it differently. So a copy and an erasure each end with a checkpoint.

mod allowance;
mod compare;
mod copy;
mod erase;
mod unshare;

pub(crate) use unshare::Needs;

use core::ops::ControlFlow::{Break, Continue};
use core::ops::Range;

use arrayvec::ArrayVec;
use wappa::{Errno, Result};

use crate::engine::Engine;
use crate::tree::{MAX_ROOT_LEVEL, Node, Step};
use crate::{Key, Run, Tree};

impl Engine {
    /// The first node on the way to `key` that `is_wanted`, or else the leaf, which is then loaded.
    fn reach(&self, key: Key, is_wanted: impl Fn(&Step) -> bool) -> Result<Step> {
        let mut loads = self.loads();
        loop {
            let step = self.trees.find(&self.pages.shared(), Tree::Durable, key, &is_wanted);
            if is_wanted(&step) || step.child.resident().is_some() {
                return Ok(step);
            }
            self.load(key, &mut loads)?;
        }
    }

    /// The highest marked node on the way to `key`, if there is one.
    fn marked(&self, key: Key) -> Result<Option<Step>> {
        let step = self.reach(key, |step| step.keyspace.is_some() || step.level == 0)?;
        Ok(Some(step).filter(|step| step.keyspace.is_some()))
    }

    /// The claimed blocks that an item holds.
    fn run_of(&self, key: Key, value: &[u8]) -> Result<Option<Run>> {
        match self.shares.run_of(key, value) {
            Some(run) if !self.layout().holds(run) => Err(crate::shares::malformed(key)),
            run => Ok(run),
        }
    }

    /// Shows `visit` each durable item in `keys`, with the blocks that it holds.
    fn for_each_item(
        &self,
        keys: Range<Key>,
        mut visit: impl FnMut(Key, &[u8], Option<Run>),
    ) -> Result<()> {
        let (last, mut outcome) = (Key::from_bits(keys.end.bits() - 1), Ok(()));
        self.scan(Tree::Durable, keys.start..=last, &mut |key, value| {
            outcome = self.run_of(key, value).map(|run| visit(key, value, run));
            if outcome.is_ok() { Continue(()) } else { Break(()) }
        })?;
        outcome
    }

    /// Shows `read` the node at `level` on the way to `key`.
    fn with_node<T>(&self, key: Key, level: usize, read: impl FnOnce(&Node) -> T) -> Result<T> {
        let mut loads = self.loads();
        loop {
            let view = self.pages.shared();
            let step = self.trees.find(&view, Tree::Durable, key, |step| step.level == level);
            if let Some(page) = step.child.resident() {
                return Ok(read(Node::of(&view.read(page))));
            }
            drop(view);
            self.load(key, &mut loads)?;
        }
    }

    /// Whether the item under `key` lies in a node that has another owner.
    pub fn is_in_shared_node(&self, key: Key) -> Result<bool> {
        let (mut marked, mut loads) = (ArrayVec::<_, { MAX_ROOT_LEVEL + 1 }>::new(), self.loads());
        loop {
            let last = self.trees.descend(&self.pages.shared(), Tree::Durable, key, |step| {
                marked.extend(step.keyspace.map(|_| step.child.block()));
            });
            if last.level == 0 {
                let is_shared = |is_any, block| Ok(is_any || self.owners(block)? > 1);
                return marked.into_iter().try_fold(false, is_shared);
            }
            marked.clear();
            self.load(key, &mut loads)?;
        }
    }

    fn check_can_copy(&self) -> Result<()> {
        self.state.check_writable()?;
        self.shares_object().map(drop).ok_or(Errno::EOPNOTSUPP)
    }

    fn levels_now(&self) -> usize {
        self.levels(&self.pages.shared(), Tree::Durable)
    }
}
