//! The names in a tree: all of them, or only those that lead to its differences from another.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use walkdir::{DirEntryExt, WalkDir};
use wappa::{FileType, Ino, Subvolume};
use wappa_os::mount_table;

use crate::calls::Dir;

/// Asking for a change takes some ten times as long as listing a name, and nobody knows how many
/// names there are. So this bounds the time that can be lost.
const MOST_CHANGES: usize = 20_000;

/// One name in a tree.
pub struct Node {
    /// From the root, for which it is empty.
    pub path: PathBuf,
    /// The index of its directory.
    pub parent: usize,
    pub ino: Ino,
    pub file_type: FileType,
}

impl Node {
    pub fn is_dir(&self) -> bool {
        self.file_type == FileType::Directory
    }

    pub fn is_file(&self) -> bool {
        self.file_type == FileType::Regular
    }
}

/// Each path's inode, with its type and its links.
type Found = BTreeMap<PathBuf, (Ino, FileType, u32)>;

/// Enough names of two trees to tell all their differences. The roots are canonical.
pub fn both(roots: [&Path; 2]) -> Result<[Vec<Node>; 2]> {
    changed(roots).map_or_else(|| Ok([all(roots[0])?, all(roots[1])?]), Ok)
}

/// All names in a tree, without the subvolumes and the mounts in it.
pub fn all(root: &Path) -> Result<Vec<Node>> {
    let (mut nodes, mut parents, mut own) = (Vec::new(), Vec::new(), None);
    let walk = WalkDir::new(root).same_file_system(true).sort_by_file_name().into_iter();
    let number = |entry: &walkdir::DirEntry| Subvolume::number_of(Ino(entry.ino()));
    for entry in walk.filter_entry(|entry| *own.get_or_insert(number(entry)) == number(entry)) {
        let entry = entry.with_context(|| format!("cannot list {}", root.display()))?;
        parents.truncate(entry.depth());
        let (parent, path) =
            (parents.last().copied().unwrap_or(0), entry.path().strip_prefix(root)?);
        parents.push(nodes.len());
        nodes.push(Node {
            path: path.into(),
            parent,
            ino: Ino(entry.ino()),
            file_type: type_of(entry.file_type()),
        });
    }
    Ok(nodes)
}

/// The names that the file system finds to differ, with the directories above them. If anything
/// stands in the way, a whole listing gives the answer or the error.
fn changed(roots: [&Path; 2]) -> Option<[Vec<Node>; 2]> {
    let top = Dir::above(roots[0], roots[1]).ok()?;
    let (mut trees, mut next, mut count) = ([(); 2].map(|()| Found::new()), Some(0), 0);
    while let Some(first) = next.filter(|_| count <= MOST_CHANGES) {
        let changes = top.changes(roots, first).ok()?;
        (next, count) = (changes.next, count + changes.paths[0].len());
        for (found, ways) in trees.iter_mut().zip(changes.paths) {
            for way in ways {
                let mut path = PathBuf::new();
                for (name, ino, file_type, links) in way {
                    path.push(OsString::from_vec(name));
                    found.insert(path.clone(), (ino, file_type, links));
                }
            }
        }
    }
    let mounts = mount_table::all().ok().filter(|_| next.is_none())?;
    Some([describe(roots[0], &trees[0], &mounts)?, describe(roots[1], &trees[1], &mounts)?])
}

/// Gives up if a path leads into a mount, or if a file has a name that is not among them.
fn describe(root: &Path, found: &Found, mounts: &[mount_table::Entry]) -> Option<Vec<Node>> {
    let is_found = |dir: &Path| dir.strip_prefix(root).is_ok_and(|it| found.contains_key(it));
    if mounts.iter().any(|mount| is_found(&mount.dir)) {
        return None;
    }
    let (ino, file_type) = (Ino(fs::metadata(root).ok()?.ino()), FileType::Directory);
    let mut nodes = vec![Node { path: PathBuf::new(), parent: 0, ino, file_type }];
    let (mut indices, mut missing_names) = (HashMap::from([(Path::new(""), 0)]), HashMap::new());
    for (path, &(ino, file_type, links)) in found {
        if file_type != FileType::Directory {
            *missing_names.entry(ino).or_insert(i64::from(links)) -= 1;
        }
        let parent = *indices.get(path.parent()?)?;
        indices.insert(path, nodes.len());
        nodes.push(Node { path: path.clone(), parent, ino, file_type });
    }
    missing_names.values().all(|&count| count == 0).then_some(nodes)
}

fn type_of(it: fs::FileType) -> FileType {
    let types = [
        (it.is_dir(), FileType::Directory),
        (it.is_symlink(), FileType::Symlink),
        (it.is_fifo(), FileType::Fifo),
        (it.is_socket(), FileType::Socket),
        (it.is_char_device(), FileType::CharDevice),
        (it.is_block_device(), FileType::BlockDevice),
    ];
    types.into_iter().find(|it| it.0).map_or(FileType::Regular, |it| it.1)
}
