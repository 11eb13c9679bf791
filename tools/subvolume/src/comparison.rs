//! Matching the names of two trees.
//!
//! Copies of a file have the same local inode number, so their names in both trees show the renames. The
//! file system then says which copies differ, without reading their data.

use std::collections::HashMap;
use std::path::Path;

use anyhow::Result;
use wappa::{Difference, Ino, Subvolume};

use crate::calls::{Dir, require_one_mount};
use crate::listing::{self, Node};

/// Where a name of the new tree comes from.
#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    /// This old node, which has the same name in the same directory.
    Kept(usize),
    /// This old node, whose name is gone.
    Moved(usize),
    /// It is another name of this new node.
    Linked(usize),
    Added,
}

impl Origin {
    pub fn old(self) -> Option<usize> {
        if let Origin::Kept(index) | Origin::Moved(index) = self { Some(index) } else { None }
    }
}

/// Each tree has its root first, and each directory before its entries. Names that are the same in
/// both may be left out.
pub struct Comparison {
    pub top: Dir,
    pub old: Vec<Node>,
    pub new: Vec<Node>,
    /// For each new node.
    pub origins: Vec<Origin>,
    /// For each new inode that has a copy in the old tree.
    differences: HashMap<Ino, Difference>,
}

impl Comparison {
    /// With no old tree, all but the root is added.
    pub fn new(old: Option<&Path>, new: &Path) -> Result<Comparison> {
        let top = Dir::open(new)?;
        old.map_or(Ok(()), |old| require_one_mount(old, new))?;
        top.sync()?;
        let [old, new] = match old {
            Some(old) => listing::both([&Dir::open(old)?.path, &top.path])?,
            None => [Vec::new(), listing::all(&top.path)?],
        };
        let by_number: HashMap<_, _> = old.iter().skip(1).map(|it| (local(it), it.ino)).collect();
        let roots = old.first().zip(new.first()).map(|(old, new)| (old.ino, new.ino));
        let others =
            new.iter().skip(1).filter_map(|it| Some((*by_number.get(&local(it))?, it.ino)));
        let pairs: Vec<_> = roots.into_iter().chain(others).collect();
        let differences = pairs.iter().map(|pair| pair.1).zip(top.compare(&pairs, 0)?);
        let differences = differences.filter(|(_, it)| !it.is_unrelated).collect();
        let mut comparison = Comparison { top, old, new, origins: Vec::new(), differences };
        comparison.find_kept();
        comparison.find_moved_and_linked();
        Ok(comparison)
    }

    /// How a new node differs from its copy in the old tree, if it has one.
    pub fn difference(&self, node: &Node) -> Option<Difference> {
        self.differences.get(&node.ino).copied()
    }

    /// Whether a new node is a file whose copy in the old tree has other data.
    pub fn is_rewritten(&self, node: &Node) -> bool {
        node.is_file() && self.difference(node).is_some_and(|it| it.size || it.data.is_some())
    }

    /// For each old node, the new one that comes from it.
    pub fn successors(&self) -> Vec<Option<usize>> {
        let mut successors = vec![None; self.old.len()];
        for (index, origin) in self.origins.iter().enumerate() {
            origin.old().inspect(|&old| successors[old] = Some(index));
        }
        successors
    }

    /// Settles the directories too, since each has only one name.
    fn find_kept(&mut self) {
        let old = || self.old.iter().enumerate().skip(1);
        let by_name: HashMap<_, _> =
            old().map(|(index, it)| ((it.parent, it.path.file_name()), index)).collect();
        let dirs: HashMap<_, _> =
            old().filter(|(_, it)| it.is_dir()).map(|(at, it)| (local(it), at)).collect();
        self.origins.push(if self.old.is_empty() { Origin::Added } else { Origin::Kept(0) });
        for node in self.new.iter().skip(1) {
            let parent = self.origins[node.parent].old();
            let same_name = parent.and_then(|parent| by_name.get(&(parent, node.path.file_name())));
            self.origins.push(match same_name {
                _ if !self.differences.contains_key(&node.ino) => Origin::Added,
                Some(&index) if local(&self.old[index]) == local(node) => Origin::Kept(index),
                _ => dirs.get(&local(node)).map_or(Origin::Added, |&index| Origin::Moved(index)),
            });
        }
    }

    fn find_moved_and_linked(&mut self) {
        let mut gone = HashMap::<_, Vec<_>>::new();
        for (index, _) in self.successors().iter().enumerate().rev().filter(|it| it.1.is_none()) {
            gone.entry(local(&self.old[index])).or_default().push(index);
        }
        let nodes = || self.new.iter().enumerate().filter(|(_, it)| !it.is_dir());
        let kept = nodes().filter(|&(index, _)| self.origins[index] != Origin::Added);
        let mut first_names: HashMap<_, _> = kept.map(|(index, it)| (it.ino, index)).collect();
        for (index, node) in nodes() {
            if self.origins[index] != Origin::Added {
                continue;
            }
            let former =
                gone.get_mut(&local(node)).filter(|_| self.differences.contains_key(&node.ino));
            let first = *first_names.entry(node.ino).or_insert(index);
            self.origins[index] = match former.and_then(Vec::pop) {
                Some(old) => Origin::Moved(old),
                None if first != index => Origin::Linked(first),
                None => Origin::Added,
            };
        }
    }
}

/// What the copies of an inode have in common.
pub fn local(node: &Node) -> u64 {
    Subvolume::local_number(node.ino)
}
