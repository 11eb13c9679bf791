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
    Node(&'a Step),
    Item(Key, &'a [u8]),
    /// The node of the last event cannot be loaded.
    Damage(&'a Step, Error),
}

impl Engine {
    /// `visit` must not change the tree.
    pub fn walk(&self, visit: &mut dyn FnMut(WalkEvent)) -> Result<()> {
        let mut leaf = Buffer::zeroed(1)?;
        // The way to the present key, and the lower bound of the last node visited at each level.
        let (mut path, mut visited) = (Vec::new(), Vec::new());
        let (mut next, mut loads) = (Some(Key::MIN), self.loads());
        while let Some(key) = next {
            let view = self.pages.shared();
            let last = self.trees.descend(&view, Tree::Durable, key, |step| path.push(*step));
            let found = last.child.resident().map(|page| leaf.copy_from_slice(&*view.read(page)));
            drop(view);
            for step in path.drain(..) {
                visited.resize(visited.len().max(step.level + 1), None);
                if visited[step.level].replace(step.bounds.low) != Some(step.bounds.low) {
                    visit(WalkEvent::Node(&step));
                }
            }
            if found.is_some() {
                let node = Node::of(leaf.page());
                (0..node.len())
                    .for_each(|slot| visit(WalkEvent::Item(node.key(slot), node.value(slot))));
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
