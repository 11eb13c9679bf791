//! The inode numbers that stand for paths, and what is cached about them.

use alloc::collections::BTreeMap;
use alloc::{string::String, vec::Vec};
use core::time::Duration;

use crate::name_tree::NameTree;
use crate::sync::{Condvar, Mutex, MutexGuard};
use crate::{Attr, Errno, FileType, Ino, Instant, Name, Result, crc32c};

pub struct Inodes {
    tree: Mutex<NameTree<Inode>>,
    /// A rename has ended, or a path is no longer in use.
    changed: Condvar,
    pub lifetime: Option<Duration>,
}

pub struct Inode {
    pub attr: Attr,
    /// When `attr` was right, unless it has changed since.
    pub fetched: Option<Instant>,
    /// The attributes that came with a directory's listing, until each is looked up.
    pub listed: BTreeMap<String, (Attr, Instant)>,
    /// How many calls have a path through it.
    users: u32,
    is_moving: bool,
}

impl Inode {
    fn new(attr: Attr) -> Inode {
        Inode { attr, fetched: None, listed: BTreeMap::new(), users: 0, is_moving: false }
    }
}

/// A path in use. No rename changes it until this is dropped.
pub struct Path<'a> {
    inodes: &'a Inodes,
    through: Vec<Ino>,
    /// Empty if the inode has no name.
    pub text: String,
}

impl Path<'_> {
    pub fn named(&self) -> Result<&str> {
        if self.text.is_empty() { Err(Errno::ENOENT) } else { Ok(&self.text) }
    }

    /// The path of a name in this directory.
    pub fn join(&self, name: Name) -> Result<String> {
        let name = str::from_utf8(name.as_bytes()).map_err(|_| Errno::EILSEQ)?;
        Ok([self.named()?.trim_end_matches('/'), name].join("/"))
    }
}

impl Drop for Path<'_> {
    fn drop(&mut self) {
        let mut tree = self.inodes.lock();
        for &ino in &self.through {
            tree.get_mut(ino).into_iter().for_each(|it| it.users = it.users.saturating_sub(1));
        }
        self.inodes.changed.notify_all();
    }
}

/// The number that a name gets unless it is taken. So a listing can give numbers without keeping
/// them, and they are the same in every mount.
pub fn usual_number(dir: Ino, name: &[u8]) -> Ino {
    let start = dir.0.wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ u64::from(crc32c(0, name));
    let fnv = |hash: u64, &byte: &u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    Ino((name.iter().fold(start, fnv) >> 3).max(2))
}

impl Inodes {
    pub fn new(lifetime: Option<Duration>) -> Inodes {
        let root = Inode::new(super::attr(FileType::Directory, 0, 0));
        Inodes { tree: NameTree::new(root).into(), changed: Condvar::new(), lifetime }
    }

    pub fn lock(&self) -> MutexGuard<'_, NameTree<Inode>> {
        self.tree.lock()
    }

    pub fn is_fresh(&self, fetched: Instant) -> bool {
        self.lifetime.is_none_or(|lifetime| fetched.elapsed() < lifetime)
    }

    pub fn path(&self, ino: Ino) -> Result<Path<'_>> {
        self.paths([ino]).map(|[path]| path)
    }

    /// Waits until none of the paths is being renamed, and takes all at once.
    pub fn paths<const N: usize>(&self, inodes: [Ino; N]) -> Result<[Path<'_>; N]> {
        let mut tree = self.lock();
        let found = loop {
            inodes.iter().try_for_each(|&ino| tree.get(ino).map(drop).ok_or(Errno::ESTALE))?;
            let found = inodes.map(|ino| climb(&tree, ino));
            let mut through = found.iter().flat_map(|(through, _)| through);
            if !through.any(|&ino| tree.get(ino).is_some_and(|it| it.is_moving)) {
                break found;
            }
            self.changed.wait(&mut tree);
        };
        for &ino in found.iter().flat_map(|(through, _)| through) {
            tree.get_mut(ino).into_iter().for_each(|inode| inode.users += 1);
        }
        Ok(found.map(|(through, text)| Path { inodes: self, through, text }))
    }

    /// Runs `change` while no call has a path through the inodes that have these names.
    pub fn moving<T>(&self, names: &[(Ino, Name)], change: impl FnOnce() -> T) -> T {
        let mut tree = self.lock();
        let moved: Vec<_> =
            names.iter().filter_map(|(dir, name)| tree.child(*dir, name.as_bytes())).collect();
        let set = |tree: &mut NameTree<Inode>, is_moving| {
            for &ino in &moved {
                tree.get_mut(ino).into_iter().for_each(|inode| inode.is_moving = is_moving);
            }
        };
        set(&mut tree, true);
        while moved.iter().any(|&ino| tree.get(ino).is_some_and(|it| it.users > 0)) {
            self.changed.wait(&mut tree);
        }
        let result = MutexGuard::unlocked(&mut tree, change);
        set(&mut tree, false);
        self.changed.notify_all();
        result
    }

    /// Notes what a name stands for, and returns the attributes with their inode number.
    pub fn enter(&self, dir: Ino, name: Name, attr: Attr, fetched: Instant) -> Attr {
        let (mut tree, name) = (self.lock(), name.as_bytes());
        let has_type = |ino: &Ino| {
            tree.get(*ino).is_some_and(|it| it.attr.mode.file_type() == attr.mode.file_type())
        };
        let ino = tree.child(dir, name).filter(has_type).unwrap_or_else(|| {
            let mut ino = usual_number(dir, name);
            while tree.get(ino).is_some() {
                ino.0 += 1;
            }
            ino
        });
        let attr = Attr { ino, ..attr };
        let inode = tree.enter(ino, || Inode::new(attr));
        (inode.attr, inode.fetched) = (attr, Some(fetched));
        tree.link(dir, name, ino);
        attr
    }

    /// Drops what is cached about a name that is changing, and about its directory.
    pub fn expire(&self, dir: Ino, name: Name) {
        let mut tree = self.lock();
        let child = tree.child(dir, name.as_bytes());
        child.and_then(|ino| tree.get_mut(ino)).into_iter().for_each(|it| it.fetched = None);
        if let Some(dir) = tree.get_mut(dir) {
            dir.fetched = None;
            str::from_utf8(name.as_bytes())
                .into_iter()
                .for_each(|name| _ = dir.listed.remove(name));
        }
    }
}

/// The inodes from `ino` up to the root, and their path.
fn climb(tree: &NameTree<Inode>, mut ino: Ino) -> (Vec<Ino>, String) {
    let (mut through, mut names) = (Vec::new(), Vec::new());
    while ino != Ino::ROOT {
        through.push(ino);
        let Some((dir, name)) = tree.name(ino) else { return (through, String::new()) };
        names.push(str::from_utf8(name).unwrap_or_default());
        ino = dir;
    }
    names.reverse();
    (through, ["/", &names.join("/")].concat())
}
