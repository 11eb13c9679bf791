//! The directories that the entries' paths imply. An inode's number is its place in a list.

use alloc::collections::BTreeMap;
use alloc::{boxed::Box, vec::Vec};
use core::sync::atomic::AtomicBool;

use wappa::{Errno, Failure, Ino, Name, Result, Timestamp};

use crate::format::{Catalog, Entry};

/// A few long paths can imply very many directories.
const MAX_NODES: usize = 8 << 20;

pub struct Tree(Vec<Node>);

pub struct Node {
    pub name: Box<[u8]>,
    pub parent: Ino,
    pub entry: Entry,
    /// In the order of their names.
    pub children: Vec<Ino>,
    pub subdirectories: u32,
    /// Whether its data has been found to match its checksum.
    pub is_verified: AtomicBool,
}

impl Tree {
    /// Of two entries with one path the later counts, but no file replaces a directory.
    #[inline(never)]
    pub fn new(catalog: &Catalog) -> Result<Tree, Failure> {
        let (mut tree, mut inodes, mut left_out) = (Tree(Vec::new()), BTreeMap::new(), 0u64);
        tree.add(Ino::ROOT, b"", Timestamp(0))?;
        for found in catalog.entries() {
            let (path, entry) = found?;
            let names =
                path.split(|&byte| byte == b'/').filter(|name| !matches!(*name, b"" | b"."));
            if names.clone().any(|name| Name::new(name).is_err()) {
                left_out += 1;
                continue;
            }
            let (mut ino, mut is_new) = (Ino::ROOT, false);
            for name in names {
                let dir = &mut tree.0[index(ino)].entry;
                if !dir.mode.is_dir() || dir.time == Timestamp(0) {
                    *dir = Entry::implied_directory(entry.time);
                }
                is_new = !inodes.contains_key(&(ino, name));
                if is_new {
                    inodes.insert((ino, name), tree.add(ino, name, entry.time)?);
                }
                ino = inodes[&(ino, name)];
            }
            let old = &mut tree.0[index(ino)].entry;
            match is_new || entry.mode.is_dir() || !old.mode.is_dir() {
                true => *old = entry,
                false => left_out += 1,
            }
        }
        for ((dir, _), ino) in inodes {
            let is_dir = tree.0[index(ino)].entry.mode.is_dir();
            tree.0[index(dir)].children.push(ino);
            tree.0[index(dir)].subdirectories += u32::from(is_dir);
        }
        if left_out > 0 {
            wappa::log::warn!(
                "{left_out} entries are left out, since no file can have their paths"
            );
        }
        Ok(tree)
    }

    fn add(&mut self, parent: Ino, name: &[u8], time: Timestamp) -> Result<Ino, Failure> {
        if self.0.len() == MAX_NODES || self.0.try_reserve(1).is_err() {
            return Err(Failure::new(Errno::ENOMEM, "the archive has too many files; unpack it"));
        }
        let (entry, (children, subdirectories, is_verified)) =
            (Entry::implied_directory(time), Default::default());
        self.0.push(Node {
            name: name.into(),
            parent,
            entry,
            children,
            subdirectories,
            is_verified,
        });
        Ok(Ino(self.count()))
    }

    pub fn count(&self) -> u64 {
        self.0.len() as u64
    }

    pub fn node(&self, ino: Ino) -> Result<&Node> {
        self.0.get(index(ino)).ok_or(Errno::ESTALE)
    }

    pub fn find(&self, dir: Ino, name: &[u8]) -> Result<Ino> {
        let children = &self.node(dir)?.children;
        let found = children.binary_search_by_key(&name, |&child| &self.0[index(child)].name);
        found.map(|at| children[at]).map_err(|_| Errno::ENOENT)
    }
}

fn index(ino: Ino) -> usize {
    (ino.0 as usize).wrapping_sub(1)
}
