//! The reference model: what the file system should hold.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use wappa::{Attr, FileType, Ino, NewInode, Subvolume, Timestamp};

use super::{Id, Verdict, bytes::Bytes};

/// All of an inode but a regular file's contents.
#[derive(Clone, PartialEq, Eq)]
pub struct Meta {
    /// As the file system knows them, after [`comparable`].
    pub attr: Attr,
    pub xattrs: BTreeMap<Vec<u8>, Arc<[u8]>>,
    pub entries: BTreeMap<Vec<u8>, Ino>,
    pub target: Vec<u8>,
    /// Only the root of a subvolume has this, and the volume's root does not.
    pub subvolume: Option<Record>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record {
    pub read_only: bool,
    pub limit_bytes: Option<u64>,
}

pub fn is_same_subvolume(a: Ino, b: Ino) -> bool {
    Subvolume::number_of(a) == Subvolume::number_of(b)
}

/// Clears the attributes that are the file system's own business.
pub fn comparable(mut attr: Attr) -> Attr {
    attr.allocated = 0;
    attr.size = if attr.mode.is_dir() { 0 } else { attr.size };
    attr
}

impl Meta {
    /// What a new inode starts with, if the file system says that it is `made`.
    pub fn new(made: Attr, new: &NewInode, target: &[u8], now: Timestamp) -> Meta {
        let mut attr = new.attr(made.ino, now);
        (attr.generation, attr.size) = (made.generation, target.len() as u64);
        let xattrs = new.xattrs.iter().map(|x| (x.name.clone(), x.value[..].into())).collect();
        Meta { attr, xattrs, entries: BTreeMap::new(), target: target.into(), subvolume: None }
    }

    pub fn file_type(&self) -> FileType {
        self.attr.mode.file_type()
    }

    pub fn expect_attr(&self, found: Attr) -> Verdict {
        let (expected, found) = (self.attr, comparable(found));
        ensure!(
            found == expected,
            "wrong attributes\n  expected {expected:?}\n  found    {found:?}"
        );
        Ok(())
    }

    /// Compares everything but a regular file's size.
    pub fn expect(&self, found: &Meta) -> Verdict {
        let mut attr = found.attr;
        if self.file_type() == FileType::Regular {
            attr.size = self.attr.size;
        }
        self.expect_attr(attr)?;
        let ino = attr.ino;
        ensure!(self.target == found.target, "{ino:?} has the wrong target");
        let (expected, subvolume) = (self.subvolume, found.subvolume);
        ensure!(subvolume == expected, "{ino:?} should be {expected:?}, not {subvolume:?}");
        if let Some(name) = difference(&self.xattrs, &found.xattrs) {
            let [expected, found] =
                [self, found].map(|meta| meta.xattrs.get(name).map(|v| v.len()));
            let name = name.escape_ascii();
            bail!("{ino:?}: attribute {name} differs; lengths: {expected:?}, found {found:?}");
        }
        if let Some(name) = difference(&self.entries, &found.entries) {
            let [expected, found] = [self, found].map(|meta| meta.entries.get(name));
            bail!("{ino:?}: entry {} should be {expected:?}, not {found:?}", name.escape_ascii());
        }
        Ok(())
    }
}

/// A key under which two maps differ.
pub fn difference<'a, K: Ord, V: PartialEq>(
    left: &'a BTreeMap<K, V>,
    right: &'a BTreeMap<K, V>,
) -> Option<&'a K> {
    left.keys().chain(right.keys()).find(|key| left.get(key) != right.get(key))
}

#[derive(Clone)]
pub struct Node {
    pub id: Id,
    pub meta: Meta,
    /// What applications see. It is longer than `meta` says while appended data is cached.
    pub data: Arc<Bytes>,
}

/// The living inodes, named or not. Clones share what they have not changed.
#[derive(Clone, Default)]
pub struct Tree {
    pub nodes: BTreeMap<Ino, Arc<Node>>,
    pub private: BTreeMap<u128, Arc<[u8]>>,
    pub has_had_subvolumes: bool,
}

impl Tree {
    pub fn insert(&mut self, id: Id, meta: Meta) {
        self.nodes.insert(meta.attr.ino, Arc::new(Node { id, meta, data: Arc::default() }));
    }

    pub fn find(&self, id: Id) -> Option<Ino> {
        self.nodes.iter().find(|(_, node)| node.id == id).map(|(ino, _)| *ino)
    }

    pub fn meta(&self, ino: Ino) -> &Meta {
        &self.nodes[&ino].meta
    }

    pub fn data(&self, ino: Ino) -> &Arc<Bytes> {
        &self.nodes[&ino].data
    }

    pub fn meta_mut(&mut self, ino: Ino) -> &mut Meta {
        &mut self.node_mut(ino).meta
    }

    pub fn data_mut(&mut self, ino: Ino) -> &mut Bytes {
        Arc::make_mut(&mut self.node_mut(ino).data)
    }

    fn node_mut(&mut self, ino: Ino) -> &mut Node {
        Arc::make_mut(self.nodes.get_mut(&ino).expect("the inode lives"))
    }

    pub fn is_dir(&self, ino: Ino) -> bool {
        self.meta(ino).attr.mode.is_dir()
    }

    pub fn child(&self, dir: Ino, name: &[u8]) -> Option<Ino> {
        self.meta(dir).entries.get(name).copied()
    }

    /// One of an inode's names, with its directory.
    pub fn name_of(&self, ino: Ino) -> Option<(Ino, Vec<u8>)> {
        self.nodes.iter().find_map(|(dir, node)| {
            let (name, _) = node.meta.entries.iter().find(|(_, child)| **child == ino)?;
            Some((*dir, name.clone()))
        })
    }

    /// Whether `dir` is `top` or lies below it.
    pub fn is_under(&self, dir: Ino, top: Ino) -> bool {
        std::iter::successors(Some(dir), |&dir| Some(self.name_of(dir)?.0)).any(|dir| dir == top)
    }

    /// The root of an inode's subvolume, unless that has been removed or is no part of the model.
    pub fn root_of(&self, ino: Ino) -> Option<Ino> {
        let is_root =
            |node: &Node| node.meta.subvolume.is_some() || node.meta.attr.ino == Ino::ROOT;
        let root = self.in_subvolume_of(ino).find(|node| is_root(node))?;
        Some(root.meta.attr.ino).filter(|_| root.meta.attr.nlink > 0)
    }

    pub fn is_read_only(&self, ino: Ino) -> bool {
        Subvolume::number_of(ino) != 0
            && self.in_subvolume_of(ino).any(|it| it.meta.subvolume.is_some_and(|it| it.read_only))
    }

    /// Whether a subvolume's border lies between two inodes. Without subvolumes, numbers mean nothing.
    pub fn are_apart(&self, a: Ino, b: Ino) -> bool {
        self.has_had_subvolumes && !is_same_subvolume(a, b)
    }

    fn in_subvolume_of(&self, ino: Ino) -> impl Iterator<Item = &Node> {
        let first = Ino(ino.0 - Subvolume::local_number(ino));
        self.nodes
            .range(first..)
            .take_while(move |it| is_same_subvolume(*it.0, ino))
            .map(|it| &**it.1)
    }

    /// A directory and all below it, without other subvolumes.
    pub fn below(&self, top: Ino) -> impl Iterator<Item = Ino> + use<> {
        let (mut found, mut unvisited) = (BTreeSet::new(), vec![top]);
        while let Some(ino) = unvisited.pop() {
            found.insert(ino);
            unvisited
                .extend(self.meta(ino).entries.values().filter(|&&it| is_same_subvolume(it, top)));
        }
        found.into_iter()
    }

    pub fn holds_subvolumes(&self, top: Ino) -> bool {
        self.below(top)
            .any(|dir| self.meta(dir).entries.values().any(|&it| self.are_apart(it, top)))
    }

    /// The inodes of a copy of `source`, whose root has this number and this id.
    pub fn copy(&self, source: Ino, root: Ino, id: Id) -> BTreeMap<Ino, Node> {
        let twin = |ino| Ino(root.0 - Subvolume::local_number(root) + Subvolume::local_number(ino));
        let mut copies = BTreeMap::new();
        for ino in self.below(source) {
            let mut node = Node::clone(&self.nodes[&ino]);
            node.id = if ino == source { id } else { node.id.copy_in(id) };
            node.meta.entries.retain(|_, child| is_same_subvolume(*child, source));
            node.meta.entries.values_mut().for_each(|child| *child = twin(*child));
            (node.meta.attr.ino, node.meta.attr.nlink) =
                (twin(ino), if self.is_dir(ino) { 2 } else { 0 });
            copies.insert(twin(ino), node);
        }
        let names =
            copies.iter().flat_map(|(&dir, it)| it.meta.entries.values().map(move |&it| (dir, it)));
        for (dir, child) in names.collect::<Vec<_>>() {
            let linked = if copies[&child].meta.attr.mode.is_dir() { dir } else { child };
            copies.entry(linked).and_modify(|it| it.meta.attr.nlink += 1);
        }
        copies
    }

    /// Makes a name stand for `new` or for nothing, and dates the change.
    pub fn point(&mut self, dir: Ino, name: &[u8], new: Option<Ino>, now: Timestamp) {
        let entries = &mut self.meta_mut(dir).entries;
        let old = match new {
            Some(ino) => entries.insert(name.into(), ino),
            None => entries.remove(name),
        };
        let [gained, lost] = [new, old].map(|ino| u32::from(ino.is_some_and(|i| self.is_dir(i))));
        let attr = &mut self.meta_mut(dir).attr;
        (attr.nlink, attr.mtime, attr.ctime) = (attr.nlink + gained - lost, now, now);
        old.into_iter().chain(new).for_each(|ino| self.meta_mut(ino).attr.ctime = now);
    }

    pub fn drop_link(&mut self, ino: Ino) {
        let attr = &mut self.meta_mut(ino).attr;
        attr.nlink = if attr.mode.is_dir() { 0 } else { attr.nlink - 1 };
    }
}
