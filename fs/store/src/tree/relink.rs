//! Changes to the references to nodes that several keyspaces may share.
//!
//! Such a reference is *marked* with the keyspace in which it lies. A node below a mark never
//! changes, and its keys are moved into that keyspace as it is loaded. So each keyspace has pages of
//! its own, and in memory the tree is an ordinary one.

use alloc::vec;
use core::ops::Range;

use wappa::pages::View;

use super::{Child, Editor, Node, Step, Trees};
use crate::{Key, Keyspace, Tree};

#[derive(Clone)]
pub(crate) enum Relink {
    /// Makes the highest marked node on the way to the key writable, and marks its children. That
    /// makes a copy if the node has another owner.
    Unshare { key: Key, is_copy: bool },
    /// Removes that node, with all below it.
    Remove(Key),
    /// Marks the clean `node` on the way to `from`, and adds a second reference to it, for the keys
    /// `to`. Those have no item, and one leaf covers them and more.
    Graft { from: Key, node: Child, level: usize, to: Range<Key> },
}

/// Why a relink cannot be made now.
pub(crate) enum Obstacle {
    Absent(Key),
    /// The tree has changed since it was planned.
    Outdated,
}

impl Trees {
    /// The first node on the way to `key` that `is_wanted`, or else the last that can be reached.
    pub fn find(
        self,
        view: &View,
        tree: Tree,
        key: Key,
        is_wanted: impl Fn(&Step) -> bool,
    ) -> Step {
        let mut found = None;
        let last = self.descend(view, tree, key, |step| {
            found = found.or(Some(*step).filter(&is_wanted));
        });
        found.unwrap_or(last)
    }

    /// The highest marked node on the way to `key`, or else the last that can be reached.
    pub fn first_marked(self, view: &View, key: Key) -> Step {
        self.find(view, Tree::Durable, key, |step| step.keyspace.is_some())
    }

    /// Whether the leaf for `key` is in memory, and no other keyspace can have it.
    pub fn is_changeable(self, view: &View, tree: Tree, key: Key) -> bool {
        let leaf = self.descend(view, tree, key, |_| ());
        leaf.keyspace.is_none() && leaf.child.resident().is_some()
    }
}

impl Relink {
    /// The most nodes that it can add or make writable, in a tree of so many levels.
    pub fn nodes(&self, levels: usize) -> usize {
        match self {
            Relink::Unshare { .. } => levels,
            Relink::Remove(_) => 4 * levels + 1,
            Relink::Graft { .. } => levels * (levels + 4),
        }
    }

    pub fn check(&self, trees: Trees, view: &View) -> Result<(), Obstacle> {
        let require = |step: Step, key, is_ready: bool| match step.child.resident() {
            _ if is_ready => Ok(()),
            None => Err(Obstacle::Absent(key)),
            Some(_) => Err(Obstacle::Outdated),
        };
        match *self {
            Relink::Unshare { key, .. } => {
                let step = trees.first_marked(view, key);
                require(step, key, step.keyspace.is_some() && step.child.resident().is_some())
            }
            Relink::Remove(key) => {
                let step = trees.first_marked(view, key);
                require(step, key, step.keyspace.is_some())
            }
            Relink::Graft { from, node, level, ref to } => {
                let source = trees.find(view, Tree::Durable, from, |step| step.level == level);
                require(source, from, source.level == level && source.child.is_same_node(node))?;
                let leaf = trees.first_marked(view, to.start);
                require(leaf, to.start, trees.is_changeable(view, Tree::Durable, to.start))
            }
        }
    }
}

impl Editor<'_, '_> {
    /// The relink has passed its [`check`](Relink::check). The caller counts the node's owners, and
    /// releases its block.
    pub fn relink(&mut self, relink: &Relink) {
        match *relink {
            Relink::Unshare { key, .. } => self.unshare(key),
            Relink::Remove(key) => self.remove_marked(key),
            Relink::Graft { from, level, ref to, .. } => self.graft(from, level, to),
        }
    }

    /// Puts what `change` returns in the place of the reference at `level` on the way to `key`, and
    /// returns the old one.
    fn change_reference(
        &mut self,
        key: Key,
        level: usize,
        change: impl FnOnce(Child) -> Child,
    ) -> Child {
        let path = self.writable_path(Tree::Durable, key, level + 1);
        let Some(&(parent, _)) = path.last() else { unreachable!("a root is never shared") };
        let parent = self.node(parent);
        let index = parent.route(key);
        let old = parent.child(index);
        parent.set_child(index, change(old));
        old
    }

    fn unshare(&mut self, key: Key) {
        let Step { child, level, keyspace, .. } = self.trees.first_marked(self.view(), key);
        let Some((page, keyspace)) = child.resident().zip(keyspace) else { return };
        self.change_reference(key, level, |_| Child::dirty(page));
        let header = self.header();
        (header.clean, header.writable) = (header.clean - 1, header.writable + 1);
        let epoch = header.epoch;
        let node = self.node(page);
        node.epoch = epoch;
        for index in 0..node.children() {
            node.set_child(index, node.child(index).marked(keyspace));
        }
    }

    fn remove_marked(&mut self, key: Key) {
        let level = self.trees.first_marked(self.view(), key).level;
        let old = self.change_reference(key, level, |_| Child::default());
        let mut pages = vec![];
        pages.extend(old.resident());
        while let Some(page) = pages.pop() {
            let node: &Node = self.node(page);
            pages.extend((0..node.children()).filter_map(|index| node.child(index).resident()));
            self.free_clean(page);
        }
        self.replace_absent(key);
        self.rebalance(Tree::Durable, key);
    }

    fn graft(&mut self, from: Key, level: usize, to: &Range<Key>) {
        let [source, target] = [from, to.start].map(|key| Keyspace::of(key.object()));
        let node = self.change_reference(from, level, |old| old.marked(source));
        (0..=level).for_each(|level| self.split_at(Tree::Durable, to.start, level));
        // The node that starts at the new reference's keys has no item there, and so can move aside.
        let copy = node.marked(target).with_page(None);
        let next = self.change_reference(to.start, level, |_| copy);
        self.insert_child(to.end, level, next);
    }
}
