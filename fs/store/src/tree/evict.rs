//! Dropping clean nodes from memory, by a clock whose hand goes round the keys.
//!
//! A leaf goes if it was not used since the hand last passed, and a branch once its children have.

use wappa::pages::{Exclusive, PageId};

use super::{Node, Step, Trees};
use crate::{Key, Tree};

/// The hand finishes its lap, takes one to clear every mark, and one more to evict.
const MAX_LAPS: usize = 3;

impl Trees {
    /// Evicts about `wanted` nodes, or all that can go. It allocates nothing.
    pub fn evict(self, view: &mut Exclusive, wanted: usize) {
        let header = self.header(view);
        let (mut hand, mut evicted, mut laps) = (Key::from_bits(header.hand.get()), 0, 0);
        while evicted < wanted && laps < MAX_LAPS {
            let Some((step, page)) = self.lowest_branch(view, hand) else { break };
            let mut next = step.bounds.high;
            let count = Node::of(&view.read(page)).len();
            if step.level == 1 {
                let first = Node::of(&view.read(page)).route(hand);
                for index in first..count {
                    if evicted >= wanted && index > first {
                        next = Some(Node::of(&view.read(page)).key(index));
                        break;
                    }
                    evicted += usize::from(evict_child(view, page, index, false));
                }
            }
            let childless = first_resident(Node::of(&view.read(page)), 0).is_none();
            if let Some((parent, index)) = step.parent.filter(|_| childless) {
                evicted += usize::from(evict_child(view, parent, index, true));
            }
            laps += usize::from(next.is_none());
            hand = next.unwrap_or(Key::MIN);
        }
        let header = self.header_mut(view);
        header.hand = hand.bits().into();
        header.clean -= evicted as u32;
    }

    /// The first branch at or after `hand` that has no resident branch below it there.
    fn lowest_branch(self, view: &Exclusive, hand: Key) -> Option<(Step, PageId)> {
        let mut step = Step::first(self.root(view, Tree::Durable));
        loop {
            let id = step.child.resident().filter(|_| step.level > 0)?;
            let page = view.read(id);
            let branch = Node::of(&page);
            let Some(index) = first_resident(branch, branch.route(hand)).filter(|_| step.level > 1)
            else {
                return Some((step, id));
            };
            step = step.down(id, branch, index);
        }
    }
}

fn first_resident(branch: &Node, from: usize) -> Option<usize> {
    (from..branch.len()).find(|&index| branch.child(index).resident().is_some())
}

fn evict_child(view: &mut Exclusive, parent: PageId, index: usize, even_if_used: bool) -> bool {
    let child = Node::of(&view.read(parent)).child(index);
    let Some(page) = child.resident().filter(|_| child.is_on_disk()) else { return false };
    if view.take_used(page) && !even_if_used {
        return false;
    }
    view.free(page);
    Node::of_mut(view.page_mut(parent)).set_child(index, child.with_page(None));
    true
}
