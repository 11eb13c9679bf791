//! Changes to a tree's shape: making nodes writable, splitting and merging.
//!
//! Nothing here can fail or does I/O. The caller has loaded the nodes on the way to each key, and
//! has reserved pages for the worst case.

use alloc::vec::Vec;

use arrayvec::ArrayVec;
use wappa::pages::{Exclusive, PageId, View};
use zerocopy::{IntoBytes, little_endian::U32};

use super::{
    CAPACITY, Child, MAX_ROOT_LEVEL, Node, Root, SCRATCH_EPOCH, TreeHeader, Trees, page_kind,
};
use crate::numbers::BlockNumber;
use crate::{Key, Tree};

/// The writable nodes from a root down to a leaf, each with its index in its parent.
type Path = ArrayVec<(PageId, usize), { MAX_ROOT_LEVEL + 2 }>;

pub(crate) struct Editor<'a, 'v> {
    view: &'a mut Exclusive<'v>,
    pub(super) trees: Trees,
    tree: Tree,
    /// The blocks of the clean nodes that were changed or dropped.
    pub released: Vec<BlockNumber>,
}

impl<'a, 'v> Editor<'a, 'v> {
    pub fn new(view: &'a mut Exclusive<'v>, trees: Trees) -> Self {
        Editor { view, trees, tree: Tree::Durable, released: Vec::new() }
    }

    pub fn view(&self) -> &View {
        self.view
    }

    pub fn put(&mut self, tree: Tree, key: Key, value: &[u8]) {
        let mut path = self.writable_path(tree, key, 0);
        let Some((page, _)) = path.pop() else { return };
        let split = self.put_in(page, key, value);
        self.add_to_parents(path, page, split);
    }

    /// Makes a node at `level` start at `key`, as those below it do already.
    pub fn split_at(&mut self, tree: Tree, key: Key, level: usize) {
        if self.trees.find(self.view, tree, key, |step| step.level == level).bounds.low == key {
            return;
        }
        let mut path = self.writable_path(tree, key, level);
        let Some((page, _)) = path.pop() else { return };
        let new = self.new_node(level);
        let (left, right) = self.view.pair_mut(page, new);
        let (left, right) = (Node::of_mut(left), Node::of_mut(right));
        left.move_from(left.search(key).unwrap_or_else(|index| index), right);
        if level > 0 {
            right.set_key(0, Key::MIN);
        }
        self.add_to_parents(path, page, Some((key, new)));
    }

    /// Gives the keys from `key` on, of a node at `level` of the durable tree, to `child`.
    pub(super) fn insert_child(&mut self, key: Key, level: usize, child: Child) {
        let mut path = self.writable_path(Tree::Durable, key, level + 1);
        let Some((parent, _)) = path.pop() else { return };
        let split = self.put_in(parent, key, child.as_bytes());
        self.add_to_parents(path, parent, split);
    }

    /// Links in the node that was split off `page`, whose parents are `path`.
    fn add_to_parents(
        &mut self,
        mut path: Path,
        mut page: PageId,
        mut split: Option<(Key, PageId)>,
    ) {
        while let Some((separator, right)) = split {
            page = path.pop().map_or_else(|| self.raise_root(page), |(parent, _)| parent);
            split = self.put_in(page, separator, Child::dirty(right).as_bytes());
        }
    }

    /// The leaf for `key`, made writable.
    pub fn leaf(&mut self, tree: Tree, key: Key) -> Option<&mut Node> {
        let (page, _) = self.writable_path(tree, key, 0).pop()?;
        Some(self.node(page))
    }

    /// Removes the empty nodes on the way to `key`, and merges the sparse ones with a neighbour
    /// that is in memory.
    pub fn rebalance(&mut self, tree: Tree, key: Key) {
        let path = self.writable_path(tree, key, 0);
        for pair in path.windows(2).rev() {
            let &[(parent, _), (page, index)] = pair else { continue };
            if self.node(page).len() == 0 {
                self.drop_node(Child::dirty(page));
                self.remove_child(parent, index);
            } else if !self.node(page).is_sparse() {
                break;
            } else if index == 0 || !self.merge_neighbour(parent, page, index, index - 1) {
                self.merge_neighbour(parent, page, index, index + 1);
            }
        }
        self.lower_root();
        self.merge_last_two();
    }

    /// Two leaves may have become sparse while another lay between them, and then no later deletion merges them.
    fn merge_last_two(&mut self) {
        let Root { child, level } = *self.root();
        let Some(root) = child.resident().filter(|&it| level == 1 && self.node(it).len() == 2)
        else {
            return;
        };
        let children = [0, 1].map(|index| self.node(root).child(index));
        if children.iter().all(|it| it.changeable().is_some_and(|it| self.node(it).is_sparse()))
            && let [(root, _), (first, _)] = self.writable_path(self.tree, Key::MIN, 0)[..]
        {
            self.merge_neighbour(root, first, 0, 1);
            self.lower_root();
        }
    }

    /// Puts empty nodes in place of the absent one on the way to `key`, and of all below it.
    pub fn replace_absent(&mut self, key: Key) {
        self.tree = Tree::Durable;
        let Root { child, level } = *self.root();
        let mut page = self.make_writable(child);
        self.root().child = Child::dirty(page);
        for below in (0..level.get() as usize).rev() {
            if self.node(page).len() == 0 {
                self.node(page).put(Key::MIN, Child::default().as_bytes());
            }
            let index = self.node(page).route(key);
            let child = self.node(page).child(index);
            let writable = if child.resident().is_some() {
                self.make_writable(child)
            } else {
                self.new_node(below)
            };
            self.node(page).set_child(index, Child::dirty(writable));
            page = writable;
        }
    }

    pub(super) fn header(&mut self) -> &mut TreeHeader {
        self.trees.header_mut(self.view)
    }

    fn root(&mut self) -> &mut Root {
        let tree = self.tree;
        &mut self.header().roots[tree as usize]
    }

    pub(super) fn node(&mut self, page: PageId) -> &mut Node {
        Node::of_mut(self.view.page_mut(page))
    }

    fn epoch(&mut self) -> u64 {
        if self.tree == Tree::Durable { self.header().epoch.get() } else { SCRATCH_EPOCH }
    }

    /// Makes the nodes on the way to `key` writable, down to the level `lowest`.
    pub(super) fn writable_path(&mut self, tree: Tree, key: Key, lowest: usize) -> Path {
        self.tree = tree;
        let Root { child, level } = *self.root();
        let mut page = self.make_writable(child);
        self.root().child = Child::dirty(page);
        let mut path = Path::from_iter([(page, 0)]);
        for _ in lowest..level.get() as usize {
            let index = self.node(page).route(key);
            let child = self.node(page).child(index);
            let writable = self.make_writable(child);
            if child != Child::dirty(writable) {
                self.node(page).set_child(index, Child::dirty(writable));
            }
            path.push((writable, index));
            page = writable;
        }
        path
    }

    /// Makes a node writable, and returns where it is then.
    fn make_writable(&mut self, child: Child) -> PageId {
        let Some(mut page) = child.resident() else { unreachable!("the path was loaded") };
        assert!(child.keyspace().is_none(), "the path was unshared");
        let epoch = self.epoch();
        if self.node(page).epoch == epoch {
            return page;
        }
        if !child.is_on_disk() {
            let (frozen, level) = (page, self.node(page).level());
            page = self.view.alloc(page_kind(level));
            let (from, to) = self.view.pair_mut(frozen, page);
            to.copy_from_slice(from);
        } else {
            self.released.push(child.block());
            self.header().clean -= 1;
        }
        self.header().writable += 1;
        self.node(page).epoch = epoch.into();
        page
    }

    fn new_node(&mut self, level: usize) -> PageId {
        let (page, epoch) = (self.view.alloc(page_kind(level)), self.epoch());
        self.node(page).reset(level, epoch);
        let durable = self.tree == Tree::Durable;
        self.header().writable += u32::from(durable);
        page
    }

    /// Frees a resident node. A frozen one is left to the checkpoint that is writing it.
    fn drop_node(&mut self, child: Child) {
        let (Some(page), epoch) = (child.resident(), self.epoch()) else { return };
        if child.is_on_disk() {
            self.released.push(child.block());
            self.header().clean -= 1;
        } else if self.node(page).epoch != epoch {
            return;
        } else if self.tree == Tree::Durable {
            self.header().writable -= 1;
        }
        self.view.free(page);
    }

    /// Frees a clean node's page, and not its block.
    pub(super) fn free_clean(&mut self, page: PageId) {
        self.header().clean -= 1;
        self.view.free(page);
    }

    /// Puts an item in a node. If that takes a split, returns the new node and its lower bound.
    fn put_in(&mut self, page: PageId, key: Key, value: &[u8]) -> Option<(Key, PageId)> {
        let node = self.node(page);
        if node.growth(key, value.len()) <= node.room() {
            node.put(key, value);
            return None;
        }
        let level = node.level();
        let new = self.new_node(level);
        let (left, right) = self.view.pair_mut(page, new);
        let (left, right) = (Node::of_mut(left), Node::of_mut(right));
        left.split_into(right, key);
        let separator = right.key(0);
        if key < separator {
            left.put(key, value)
        } else {
            right.put(key, value)
        }
        if level > 0 {
            right.set_key(0, Key::MIN);
        }
        Some((separator, new))
    }

    fn raise_root(&mut self, old: PageId) -> PageId {
        let level = self.root().level + 1;
        let page = self.new_node(level.get() as usize);
        self.node(page).put(Key::MIN, Child::dirty(old).as_bytes());
        *self.root() = Root { child: Child::dirty(page), level };
        page
    }

    fn lower_root(&mut self) {
        while let Root { child: old, level } = *self.root()
            && let Some(page) = old.resident().filter(|_| level > 0)
        {
            *self.root() = match self.node(page).len() {
                0 => Root { child: Child::dirty(self.new_node(0)), level: U32::ZERO },
                1 if self.node(page).child(0).changeable().is_some() => {
                    Root { child: self.node(page).child(0), level: level - 1 }
                }
                _ => return,
            };
            self.drop_node(old);
        }
    }

    fn remove_child(&mut self, parent: PageId, index: usize) {
        let parent = self.node(parent);
        parent.remove(index);
        if index == 0 && parent.len() > 0 {
            parent.set_key(0, Key::MIN);
        }
    }

    /// Moves a neighbour's items into `page`, if it has that neighbour in memory and to itself,
    /// and they leave room to spare. The neighbour is only read, so its state does not matter.
    fn merge_neighbour(
        &mut self,
        parent: PageId,
        page: PageId,
        index: usize,
        neighbour: usize,
    ) -> bool {
        let branch = self.node(parent);
        if neighbour >= branch.len() {
            return false;
        }
        let (left, right) = (index.min(neighbour), index.max(neighbour));
        let (other, separator) = (branch.child(neighbour), branch.key(right));
        let Some(other_page) = other.changeable() else { return false };
        let (node, source) = self.view.pair_mut(page, other_page);
        let (node, source) = (Node::of_mut(node), Node::of(source));
        if node.used() + source.used() > CAPACITY * 3 / 4 {
            return false;
        }
        // The right branch's first child needs its real lower bound back.
        let is_branch = node.level() > 0;
        if is_branch && index == right {
            node.set_key(0, separator);
        }
        for item in 0..source.len() {
            let first_of_right = is_branch && neighbour == right && item == 0;
            node.put(if first_of_right { separator } else { source.key(item) }, source.value(item));
        }
        self.drop_node(other);
        self.node(parent).set_child(left, Child::dirty(page));
        self.remove_child(parent, right);
        true
    }
}
