//! The inodes that are in use, with the names under which they were found.

use alloc::collections::BTreeMap;
use alloc::{boxed::Box, vec::Vec};

use serde::{Deserialize, Serialize};

use crate::Ino;

/// A directory, and a name in it.
pub type Link = (Ino, Box<[u8]>);

/// Holds a value for each inode. An inode stays until it is forgotten and nothing in it is left,
/// so that there is always a way from it to the root.
#[derive(Serialize, Deserialize)]
pub struct NameTree<V>(BTreeMap<Ino, Box<Node<V>>>);

#[derive(Serialize, Deserialize)]
struct Node<V> {
    value: V,
    /// The latest comes last.
    links: Vec<Link>,
    children: BTreeMap<Box<[u8]>, Ino>,
    is_forgotten: bool,
}

impl<V> NameTree<V> {
    /// No path is longer than this. Renames that others make can leave a loop in the tree.
    pub const MAX_DEPTH: usize = 1 << 16;

    /// A tree with only its root.
    pub fn new(root: V) -> NameTree<V> {
        let mut tree = NameTree(BTreeMap::new());
        tree.enter(Ino::ROOT, || root);
        tree
    }

    /// An inode's value.
    pub fn get(&self, ino: Ino) -> Option<&V> {
        self.0.get(&ino).map(|node| &node.value)
    }

    /// The same, to change it.
    pub fn get_mut(&mut self, ino: Ino) -> Option<&mut V> {
        self.0.get_mut(&ino).map(|node| &mut node.value)
    }

    /// Every inode's value.
    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut V> {
        self.0.values_mut().map(|node| &mut node.value)
    }

    /// Notes that an inode is in use, and gives it a value if it has none.
    pub fn enter(&mut self, ino: Ino, value: impl FnOnce() -> V) -> &mut V {
        let node = self.0.entry(ino).or_insert_with(|| {
            let (links, children) = Default::default();
            Box::new(Node { value: value(), links, children, is_forgotten: false })
        });
        node.is_forgotten = false;
        &mut node.value
    }

    /// The inode that was last found under a name.
    pub fn child(&self, dir: Ino, name: &[u8]) -> Option<Ino> {
        self.0.get(&dir)?.children.get(name).copied()
    }

    /// The latest name of an inode.
    pub fn name(&self, ino: Ino) -> Option<(Ino, &[u8])> {
        self.0.get(&ino)?.links.last().map(|(dir, name)| (*dir, &**name))
    }

    /// Gives a name to an inode, and takes it from any other. Returns whether that is a change.
    pub fn link(&mut self, dir: Ino, name: &[u8], ino: Ino) -> bool {
        if self.child(dir, name) == Some(ino) {
            return false;
        }
        self.unlink(dir, name);
        if ino != Ino::ROOT
            && self.0.contains_key(&dir)
            && let Some(node) = self.0.get_mut(&ino)
        {
            node.links.reserve_exact(1);
            node.links.push((dir, name.into()));
            self.0.entry(dir).and_modify(|dir| _ = dir.children.insert(name.into(), ino));
        }
        true
    }

    /// Removes a name, and returns the inode that had it.
    pub fn unlink(&mut self, dir: Ino, name: &[u8]) -> Option<Ino> {
        let ino = self.0.get_mut(&dir)?.children.remove(name)?;
        self.0.get_mut(&ino)?.links.retain(|link| (link.0, &*link.1) != (dir, name));
        Some(ino)
    }

    /// Moves a name, or swaps two.
    pub fn rename(&mut self, from: (Ino, &[u8]), to: (Ino, &[u8]), is_exchange: bool) {
        let (moved, displaced) = (self.unlink(from.0, from.1), self.unlink(to.0, to.1));
        moved.map(|ino| self.link(to.0, to.1, ino));
        displaced.filter(|_| is_exchange).map(|ino| self.link(from.0, from.1, ino));
    }

    /// Notes that an inode is no longer in use. Returns the inodes that have left the tree by that,
    /// with their values and names.
    pub fn forget(&mut self, ino: Ino) -> Vec<(Ino, V, Vec<Link>)> {
        self.0.entry(ino).and_modify(|node| node.is_forgotten = ino != Ino::ROOT);
        let (mut candidates, mut removed) = (Vec::from([ino]), Vec::new());
        while let Some(ino) = candidates.pop() {
            let is_unused =
                self.0.get(&ino).is_some_and(|it| it.is_forgotten && it.children.is_empty());
            let Some(node) = is_unused.then(|| self.0.remove(&ino)).flatten() else { continue };
            for (dir, name) in &node.links {
                self.0.entry(*dir).and_modify(|dir| _ = dir.children.remove(name));
                candidates.push(*dir);
            }
            removed.push((ino, node.value, node.links));
        }
        removed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tree_with(links: &[(u64, &str, u64)]) -> NameTree<()> {
        let mut tree = NameTree::new(());
        for &(dir, name, ino) in links {
            tree.enter(Ino(ino), || ());
            tree.link(Ino(dir), name.as_bytes(), Ino(ino));
        }
        tree
    }

    fn forget(tree: &mut NameTree<()>, ino: u64) -> Vec<u64> {
        tree.forget(Ino(ino)).into_iter().map(|(ino, ..)| ino.0).collect()
    }

    #[test]
    fn a_forgotten_directory_stays_while_something_in_it_is_used() {
        let mut tree = tree_with(&[(1, "dir", 2), (2, "file", 3)]);
        assert_eq!(forget(&mut tree, 2), [0u64; 0]);
        assert_eq!(forget(&mut tree, 3), [3, 2]);
        assert_eq!((forget(&mut tree, 1).len(), tree.child(Ino(1), b"dir")), (0, None));
    }

    #[test]
    fn an_inode_falls_back_on_its_other_name() {
        let mut tree = tree_with(&[(1, "a", 2), (1, "b", 2), (1, "c", 3)]);
        tree.rename((Ino(1), b"c"), (Ino(1), b"b"), false);
        assert_eq!(tree.name(Ino(2)), Some((Ino(1), &b"a"[..])));
        tree.rename((Ino(1), b"a"), (Ino(1), b"b"), true);
        assert_eq!(
            [b"a", b"b", b"c"].map(|it| tree.child(Ino(1), it)),
            [Some(Ino(3)), Some(Ino(2)), None]
        );
    }
}
