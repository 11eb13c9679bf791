//! The names in a tree: all of them, or only those that lead to its differences from another.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsString;
use std::fs::{self, FileType};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use walkdir::{DirEntryExt, WalkDir};
use wappa::{Ino, Subvolume};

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
            file_type: entry.file_type(),
        });
    }
    Ok(nodes)
}

/// The names that the file system finds to differ, with the directories above them. If anything
/// stands in the way, a whole listing gives the answer or the error.
fn changed(roots: [&Path; 2]) -> Option<[Vec<Node>; 2]> {
    let top = Dir::above(roots[0], roots[1]).ok()?;
    let (mut paths, mut first) = ([(); 2].map(|()| BTreeSet::from([PathBuf::new()])), 0);
    for _ in 0..MOST_CHANGES {
        let Some(change) = top.next_change(roots, first).ok()? else {
            return Some([describe(roots[0], &paths[0])?, describe(roots[1], &paths[1])?]);
        };
        for (paths, path) in paths.iter_mut().zip([change.old, change.new]) {
            let path = PathBuf::from(OsString::from_vec(path.unwrap_or_default()));
            paths.extend(path.ancestors().map(PathBuf::from));
        }
        first = change.next;
    }
    None
}

/// Gives up if a path leads into a mount, or if a file has a name that is not among them.
fn describe(root: &Path, paths: &BTreeSet<PathBuf>) -> Option<Vec<Node>> {
    let (device, mut nodes) = (fs::metadata(root).ok()?.dev(), Vec::new());
    let (mut indices, mut missing_names) = (HashMap::new(), HashMap::new());
    for path in paths {
        let inode = fs::symlink_metadata(root.join(path)).ok().filter(|it| it.dev() == device)?;
        if !inode.is_dir() {
            *missing_names.entry(inode.ino()).or_insert(inode.nlink() as i64) -= 1;
        }
        let parent = path.parent().map_or(0, |parent| indices[parent]);
        indices.insert(path.as_path(), nodes.len());
        let (ino, file_type) = (Ino(inode.ino()), inode.file_type());
        nodes.push(Node { path: path.clone(), parent, ino, file_type });
    }
    missing_names.values().all(|&count| count == 0).then_some(nodes)
}
