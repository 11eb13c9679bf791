//! Walking the whole durable tree, for a store that nothing else is using.

use alloc::{boxed::Box, collections::BTreeMap, vec::Vec};

use wappa::pages::Page;
use wappa::{Errno, Result};

use crate::engine::Engine;
use crate::error::Error;
use crate::layout::BLOCK_BYTES;
use crate::memory::Buffer;
use crate::numbers::BlockNumber;
use crate::space::bitmap;
use crate::tree::{Node, Step};
use crate::{Key, Run, Tree};

/// What a walk finds. A node comes before all that is below it.
pub(crate) enum WalkEvent<'a> {
    Node(&'a Step, Visit),
    /// It counts as an owner of its blocks unless its leaf was visited before.
    Item {
        key: Key,
        value: &'a [u8],
        is_owner: bool,
    },
    /// The node of the last event cannot be loaded.
    Damage(&'a Step, Error),
}

/// A shared node is visited for each keyspace that has it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Visit {
    First,
    /// Through another owner.
    Again,
    /// Through a parent that is visited again.
    Below,
}

/// Tells the visits apart.
#[derive(Default)]
struct Visits {
    marked: BlockSet,
    /// The level of the node that is being visited again.
    repeated: Option<usize>,
}

impl Visits {
    fn enter(&mut self, step: &Step) -> Visit {
        if self.repeated.is_some_and(|level| step.level < level) {
            return Visit::Below;
        }
        let is_again = step.keyspace.is_some() && !self.marked.add(step.child.run());
        self.repeated = is_again.then_some(step.level);
        if is_again { Visit::Again } else { Visit::First }
    }
}

impl Engine {
    /// `visit` must not change the tree.
    pub fn walk(&self, visit: &mut dyn FnMut(WalkEvent)) -> Result<()> {
        let mut leaf = Buffer::zeroed(1)?;
        // The way to the present key, and the lower bound of the last node visited at each level.
        let (mut path, mut visited, mut visits) = (Vec::new(), Vec::new(), Visits::default());
        let (mut next, mut loads) = (Some(Key::MIN), self.loads());
        while let Some(key) = next {
            let view = self.pages.shared();
            let last = self.trees.descend(&view, Tree::Durable, key, |step| path.push(*step));
            let found = last.child.resident().map(|page| leaf.copy_from_slice(&*view.read(page)));
            drop(view);
            for step in path.drain(..) {
                visited.resize(visited.len().max(step.level + 1), None);
                if visited[step.level].replace(step.bounds.low) != Some(step.bounds.low) {
                    visit(WalkEvent::Node(&step, visits.enter(&step)));
                }
            }
            if found.is_some() {
                let (node, is_owner) = (Node::of(leaf.page()), visits.repeated.is_none());
                for slot in 0..node.len() {
                    visit(WalkEvent::Item {
                        key: node.key(slot),
                        value: node.value(slot),
                        is_owner,
                    });
                }
            } else {
                match self.load(key, &mut loads) {
                    Ok(()) => continue,
                    Err(damage) if damage.errno == Errno::ENOMEM => return Err(damage.errno),
                    Err(damage) => visit(WalkEvent::Damage(&last, damage)),
                }
            }
            (next, loads) = (last.bounds.high, self.loads());
        }
        Ok(())
    }
}

/// A set of allocatable blocks.
#[derive(Default)]
pub(crate) struct BlockSet {
    groups: BTreeMap<u64, Box<Page>>,
    pub count: u64,
}

impl BlockSet {
    /// Adds `run`, unless some of it is there already.
    pub fn add(&mut self, run: Run) -> bool {
        let bitmap = self.groups.entry(run.group()).or_insert_with(|| Box::new([0; BLOCK_BYTES]));
        let is_new = bitmap::find(bitmap, run.bits(), true) == run.bits().end;
        if is_new {
            bitmap::set(bitmap, run.bits(), true);
            self.count += u64::from(run.len);
        }
        is_new
    }

    /// Adds whatever part of `run` is missing.
    pub fn insert(&mut self, run: Run) {
        if !self.add(run) {
            run.blocks().for_each(|block| _ = self.add(Run::at(block, 1)));
        }
    }

    pub fn has_any(&self, run: Run) -> bool {
        self.group(run.group())
            .is_some_and(|it| bitmap::find(it, run.bits(), true) < run.bits().end)
    }

    pub fn group(&self, group: u64) -> Option<&Page> {
        self.groups.get(&group).map(|bitmap| &**bitmap)
    }

    pub fn runs(&self) -> impl Iterator<Item = Run> {
        self.groups.iter().flat_map(|(&group, bitmap)| runs(group, bitmap, bitmap::BITS))
    }
}

/// The set bits of a group's bitmap, in runs of at most `longest`.
pub(crate) fn runs(group: u64, bitmap: &Page, longest: usize) -> impl Iterator<Item = Run> {
    let mut end = 0;
    core::iter::from_fn(move || {
        let start = bitmap::find(bitmap, end..bitmap::BITS, true);
        end = bitmap::find(bitmap, start..bitmap::BITS.min(start + longest), false);
        (start < end).then(|| Run::at(BlockNumber::in_group(group, start), end - start))
    })
}
