//! Finds the paths of the files in an answer.
//!
//! The record has every name of a file that was created since recording last started. For other
//! files, the names in the record are checked against the mount. If that does not account for all
//! of a file's links, the mount is searched for them.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::fs;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirEntryExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustc_hash::{FxHashMap, FxHashSet};
use wappa_provenance::event::FileId;

use crate::Record;
use crate::control::Control;
use crate::graph::{File, Graph, Index, Location};

/// The most parent directories to follow. In a record with gaps, parents can form a loop.
pub const MAX_DEPTH: usize = 4096;

#[derive(Default)]
pub struct Paths {
    /// The paths that were verified on the mount. A file that is gone, or that this user cannot
    /// reach, has an empty list.
    found: FxHashMap<Index, Vec<PathBuf>>,
    /// Where a search begins.
    near: PathBuf,
}

fn locations<'a>(file: &File<'a>) -> impl Iterator<Item = Location<'a>> {
    let last_lost = file.last_lost.filter(|_| file.locations.is_empty());
    file.locations.iter().copied().chain(last_lost)
}

impl Paths {
    /// Notes the directories above `real`, which is canonical, and makes searches begin there.
    pub fn begin_at(&mut self, graph: &mut Graph, top: &Path, real: &Path) -> io::Result<()> {
        let mut dirs = real.ancestors().filter(|it| it.starts_with(top) && it.is_dir()).peekable();
        self.near = dirs.peek().copied().unwrap_or(top).into();
        for dir in dirs {
            self.found.insert(graph.directory(fs::metadata(dir)?.ino()), vec![dir.into()]);
        }
        Ok(())
    }

    pub fn know(&mut self, file: Index, only_path: &Path) {
        self.found.insert(file, vec![only_path.into()]);
    }

    /// Checks these files against the mount where necessary. Call it before [`of`](Self::of) and
    /// [`exists`](Self::exists).
    pub fn learn(
        &mut self,
        graph: &Graph,
        record: &Record,
        files: impl Iterator<Item = Index>,
    ) -> io::Result<()> {
        let files: Vec<_> = files.collect();
        if files.is_empty() {
            return Ok(());
        }
        let unverified = self.unverified(graph, record, files);
        let control = &mut *record.control.borrow_mut();
        let (mut wanted, mut unknown) = (FxHashMap::default(), Vec::new());
        for (&file, verdict) in unverified.iter().zip(are_alive(graph, control, &unverified)?) {
            if verdict == Some(false) {
                self.found.insert(file, Vec::new());
                continue;
            }
            unknown.extend(verdict.is_none().then_some(file));
            match self.confirm(graph, file, control.device) {
                Some(paths) => drop(self.found.insert(file, paths)),
                None => drop(wanted.insert(graph.files[file as usize].ino, file)),
            }
        }
        self.found.extend(wanted.values().map(|&file| (file, Vec::new())));
        self.search(wanted, &control.top, control.device);
        // A backing directory knows a number only once one of its names has been looked up.
        for (&file, verdict) in unknown.iter().zip(are_alive(graph, control, &unknown)?) {
            if verdict != Some(true) {
                self.found.insert(file, Vec::new());
            }
        }
        Ok(())
    }

    /// Those of `files`, and of the directories above them, whose names in the record may be
    /// incomplete or out of date.
    fn unverified(&self, graph: &Graph, record: &Record, mut files: Vec<Index>) -> Vec<Index> {
        let last_gap = graph.last_gaps.start.max(graph.last_gaps.loss);
        let (mut seen, mut unverified) = (vec![false; graph.files.len()], Vec::new());
        while let Some(index) = files.pop() {
            if std::mem::replace(&mut seen[index as usize], true) || self.found.contains_key(&index)
            {
                continue;
            }
            let file = &graph.files[index as usize];
            files.extend(locations(file).map(|(dir, _)| dir));
            if !file.is_dead && (record.is_filtered || file.born <= last_gap) {
                unverified.push(index);
            }
        }
        unverified
    }

    /// The file's paths according to the record, if they exist and account for all its links.
    fn confirm(&self, graph: &Graph, file: Index, device: u64) -> Option<Vec<PathBuf>> {
        let (mut paths, mut links) = (self.of(graph, file), 1);
        paths.retain(|path| {
            let metadata = fs::symlink_metadata(path).ok();
            let metadata = metadata
                .filter(|it| (it.dev(), it.ino()) == (device, graph.files[file as usize].ino));
            metadata.inspect(|it| links = names_of(it)).is_some()
        });
        (paths.len() == links).then_some(paths)
    }

    /// Lists directories, the nearest first, until all that is wanted has been found.
    fn search(&mut self, mut wanted: FxHashMap<u64, Index>, top: &Path, device: u64) {
        let mut listed = FxHashSet::default();
        for start in self.near.ancestors().take_while(|it| it.starts_with(top)) {
            let mut dirs = VecDeque::from([start.to_owned()]);
            while let Some(dir) = dirs.pop_front().filter(|_| !wanted.is_empty()) {
                if !fs::symlink_metadata(&dir)
                    .is_ok_and(|it| it.dev() == device && listed.insert(it.ino()))
                {
                    continue;
                }
                for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
                    if let Some(paths) =
                        wanted.get(&entry.ino()).and_then(|it| self.found.get_mut(it))
                    {
                        paths.push(entry.path());
                        if paths.len() >= entry.metadata().map_or(1, |it| names_of(&it)) {
                            wanted.remove(&entry.ino());
                        }
                    }
                    if entry.file_type().is_ok_and(|it| it.is_dir()) {
                        dirs.push_back(entry.path());
                    }
                }
            }
        }
    }

    pub fn exists(&self, graph: &Graph, file: Index) -> bool {
        let by_record = || {
            !graph.files[file as usize].locations.is_empty() && !graph.files[file as usize].is_dead
        };
        self.found.get(&file).map_or_else(by_record, |paths| !paths.is_empty())
    }

    /// A file's paths, or the last that it had.
    pub fn of(&self, graph: &Graph, file: Index) -> Vec<PathBuf> {
        match self.found.get(&file) {
            Some(paths) if !paths.is_empty() => paths.clone(),
            _ => locations(&graph.files[file as usize])
                .filter_map(|location| self.at(graph, location))
                .collect(),
        }
    }

    /// The path of a directory entry, based on the path that its directory has now.
    pub fn at(&self, graph: &Graph, (mut dir, name): Location) -> Option<PathBuf> {
        let mut names = vec![name];
        while names.len() < MAX_DEPTH {
            if let Some(known) = self.found.get(&dir).and_then(|paths| paths.first()) {
                let mut path = known.clone();
                path.extend(
                    names.into_iter().rev().filter(|it| !it.is_empty()).map(OsStr::from_bytes),
                );
                return Some(path);
            }
            let (above, name) = locations(graph.files.get(dir as usize)?).next()?;
            dir = above;
            names.push(name);
        }
        None
    }
}

fn names_of(metadata: &fs::Metadata) -> usize {
    if metadata.is_dir() { 1 } else { metadata.nlink() as usize }
}

/// For each file, whether its inode number still stands for it, if the mount says.
fn are_alive(
    graph: &Graph,
    control: &mut Control,
    files: &[Index],
) -> io::Result<Vec<Option<bool>>> {
    let files = files.iter().map(|&file| &graph.files[file as usize]);
    let identities = control.identify(&Vec::from_iter(files.clone().map(|file| file.ino)))?;
    let is_same = |(file, now): (&File, Option<FileId>)| {
        now.map(|now| file.generation.is_none_or(|it| it == now.generation))
    };
    Ok(files.zip(identities).map(is_same).collect())
}
