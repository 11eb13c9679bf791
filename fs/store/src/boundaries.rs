//! Keys at which a leaf must start, so that threads which work on either side share none.
//!
//! New items tend to go to the same leaf, whoever makes them, and a leaf that empties is removed. A
//! boundary splits that leaf, and keeps both parts. Boundaries end at each checkpoint, so the leaves
//! that they have left empty are never written.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use wappa::Result;
use wappa::pages::{Exclusive, View};

use crate::engine::Engine;
use crate::log::Pending;
use crate::{Key, Need, Transaction, Tree};

/// For each of so many owners, so many keys.
const OWNERS: usize = 8;
pub(crate) const OWNED_KEYS: usize = 3;
const TREES: [Tree; 2] = [Tree::Durable, Tree::Scratch];

/// Each key in two halves, or zeros. They change only under the exclusive view.
#[derive(Default)]
pub(crate) struct Boundaries([[[AtomicU64; 2]; OWNED_KEYS]; OWNERS]);

fn load([high, low]: &[AtomicU64; 2]) -> Key {
    Key::from_bits(u128::from(high.load(Relaxed)) << 64 | u128::from(low.load(Relaxed)))
}

fn replace(slot: &[AtomicU64; 2], key: Key) -> Key {
    let old = load(slot);
    slot[0].store(key.object(), Relaxed);
    slot[1].store(key.bits() as u64, Relaxed);
    old
}

impl Engine {
    /// Whether the leaf for `key` starts or ends at a boundary.
    pub fn touches_boundary(&self, view: &View, tree: Tree, key: Key) -> bool {
        let mut keys =
            self.boundaries.0.iter().flatten().map(load).filter(|&it| it != Key::MIN).peekable();
        keys.peek().is_some() && {
            let bounds = self.trees.descend(view, tree, key, |_| ()).bounds;
            keys.any(|it| it == bounds.low || Some(it) == bounds.high)
        }
    }

    pub fn set_boundaries(&self, owner: usize, keys: [Key; OWNED_KEYS]) -> Result<()> {
        let mut view = self.pages.exclusive();
        let mut pending = self.all_pending(&view);
        self.state.check_writable()?;
        for (slot, key) in self.boundaries.0[owner % OWNERS].iter().zip(keys) {
            let old = replace(slot, key);
            for tree in TREES {
                if self.may_have_items(tree) && self.trees.is_changeable(&view, tree, key) {
                    let mut nodes = [0; 2];
                    nodes[tree as usize] = 2 * self.levels(&view, tree) + 1;
                    let nothing = Transaction::new(Need::Growth);
                    self.reshape(&mut view, &mut pending, &nothing, nodes, |it, _| {
                        it.split_at(tree, key, 0)
                    })?;
                }
            }
            self.rejoin(&mut view, &mut pending, old);
        }
        Ok(())
    }

    pub fn end_boundaries(&self, view: &mut Exclusive, pending: &mut Pending) {
        for slot in self.boundaries.0.iter().flatten() {
            self.rejoin(view, pending, replace(slot, Key::MIN));
        }
    }

    fn rejoin(&self, view: &mut Exclusive, pending: &mut Pending, boundary: Key) {
        if let Some(before) = boundary.bits().checked_sub(1) {
            for key in [boundary, Key::from_bits(before)] {
                // A leaf that stays sparse only wastes a little space.
                TREES.into_iter().for_each(|tree| _ = self.rebalance_in(view, pending, tree, key));
            }
        }
    }
}
