//! Giving a directory the differences between two trees in one step, with the directory itself and all
//! that has not changed staying in place.
//!
//! What is new is first made in a *staging* directory inside it, where files share their data with
//! their originals. One call then moves all that into place, and what goes into the staging directory.
//! Only the attributes of what stays are set afterwards.

use std::collections::{BTreeSet, HashMap};
use std::fs::{self, DirBuilder, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use wappa::host::PlannedMove;
use wappa_os::{mount_table, report};

use crate::calls::{self, Dir, relative};
use crate::comparison::{Comparison, Origin};
use crate::editor::Editor;
use crate::listing;
use crate::steps::{Sink, Step};
use crate::temporary::unique_name;

pub const PREFIX: &str = ".wappa-staging-";

type Check<'a> = &'a dyn Fn(&Path) -> Result<()>;

/// It is locked while it is in use, and deleted when this is dropped.
struct Staging<'a> {
    dir: &'a Path,
    name: PathBuf,
    _lock: File,
}

impl Drop for Staging<'_> {
    fn drop(&mut self) {
        if let Err(error) = delete(self.dir, &self.name) {
            report::say(format!(
                "cannot delete {}: {error:#}",
                self.dir.join(&self.name).display()
            ));
        }
    }
}

/// Deletes a staging directory, but no subvolume or mount that has got into it.
pub fn delete(dir: &Path, name: &Path) -> Result<()> {
    let mut editor = Editor::new(dir)?;
    let nodes = listing::all(&dir.join(name))?;
    nodes
        .iter()
        .rev()
        .try_for_each(|it| editor.take(&Step::Remove { path: bytes(&name.join(&it.path)) }))
}

fn bytes(path: &Path) -> &[u8] {
    path.as_os_str().as_bytes()
}

/// What is known of a new node before the move.
#[derive(Clone, Default)]
struct Place {
    /// Where its inode lies, from the top of the directory.
    path: PathBuf,
    is_staged: bool,
}

impl Comparison {
    /// Turns `dir`, which is like the old tree, into the new one. An error says whether that has
    /// happened. `check` has the last word before it does, and is told the staging directory's name.
    pub fn apply_to(&self, dir: &Path, check: Check) -> Result<()> {
        let mut editor = Editor::new(dir)?;
        let places = self.stage_and_move(dir, &mut editor, check).context("nothing was changed")?;
        let outcome = self.set_other_attributes(&places, &mut editor);
        outcome.context("all names and contents are in place, but not all attributes")?;
        self.top.sync()
    }

    fn stage_and_move(&self, dir: &Path, editor: &mut Editor, check: Check) -> Result<Vec<Place>> {
        let name = PathBuf::from(unique_name(PREFIX));
        editor.allow_changes()?;
        DirBuilder::new().mode(0o700).create(dir.join(&name))?;
        let lock = File::open(dir.join(&name))?;
        lock.lock()?;
        let staging = Staging { dir, name, _lock: lock };
        let places = self.stage(&staging.name, editor)?;
        let moves = self.moves(&places);
        self.require_nothing_foreign(dir)?;
        check(&staging.name)?;
        if calls::move_all(&Dir::open(dir)?, &staging.name, moves)? {
            self.refresh_names(dir);
        }
        Ok(places)
    }

    /// Has the kernel look up every name that may have changed. Under FUSE it does so for the new name
    /// of a link, and a link to a directory then fails.
    fn refresh_names(&self, dir: &Path) {
        let successors = self.successors();
        let left = self.old.iter().skip(1).filter_map(|node| {
            Some(self.new[successors[node.parent]?].path.join(node.path.file_name()?))
        });
        let paths: BTreeSet<_> =
            self.new.iter().skip(1).map(|it| it.path.clone()).chain(left).collect();
        paths.iter().for_each(|path| drop(fs::hard_link(dir, dir.join(path))));
    }

    /// Whether a file that the old tree has too needs other data.
    fn is_rewritten(&self, index: usize) -> bool {
        let node = &self.new[index];
        node.is_file() && self.difference(node).is_some_and(|it| it.size || it.data.is_some())
    }

    /// Makes all that is new or rewritten.
    fn stage(&self, staging: &Path, editor: &mut Editor) -> Result<Vec<Place>> {
        let (mut places, mut first_names) = (vec![Place::default()], HashMap::new());
        let (mut made, mut links) = (Vec::new(), Vec::new());
        for (index, node) in self.new.iter().enumerate().skip(1) {
            let (origin, parent) = (self.origins[index], &places[node.parent]);
            if let Some(old) = origin.old().filter(|_| !self.is_rewritten(index)) {
                places.push(Place { path: self.old[old].path.clone(), is_staged: false });
                continue;
            }
            let path = match node.path.file_name().filter(|_| parent.is_staged) {
                Some(name) => parent.path.join(name),
                None => staging.join(format!("new-{index}")),
            };
            let first = match origin {
                Origin::Linked(first) => first,
                _ => *first_names.entry(node.ino).or_insert(index),
            };
            if first == index {
                let outcome = match node.is_file() {
                    true => self.make_file(node, bytes(&path), editor),
                    false => self.make(node, bytes(&path), editor).map(|()| made.push(index)),
                };
                outcome.with_context(|| node.path.display().to_string())?;
            } else {
                links.push((index, first));
            }
            places.push(Place { path, is_staged: true });
        }
        for (index, first) in links {
            let [path, to] = [index, first].map(|it| bytes(&places[it].path));
            editor.take(&Step::Link { path, to })?;
        }
        for index in made.into_iter().rev() {
            self.give_attributes(&self.new[index], bytes(&places[index].path), editor)?;
        }
        editor.finish().map(|()| places)
    }

    /// Directories come before their entries.
    fn moves(&self, places: &[Place]) -> Vec<PlannedMove> {
        let (successors, mut moves) = (self.successors(), Vec::new());
        for (node, successor) in self.old.iter().zip(&successors).skip(1) {
            let goes = successor.is_none_or(|new| places[new].is_staged);
            if goes && successors[node.parent].is_some() {
                moves.push(PlannedMove { from: bytes(&node.path).into(), to: None });
            }
        }
        for (index, (node, place)) in self.new.iter().zip(places).enumerate().skip(1) {
            let parent = &places[node.parent];
            let is_in_place = match place.is_staged {
                true => parent.is_staged,
                false => matches!(self.origins[index], Origin::Kept(_)),
            };
            if let Some(name) = node.path.file_name().filter(|_| !is_in_place) {
                let to = Some(bytes(&parent.path.join(name)).into());
                moves.push(PlannedMove { from: bytes(&place.path).into(), to });
            }
        }
        moves
    }

    /// A directory that goes must hold no subvolume or mount, and no mount may lose its place.
    fn require_nothing_foreign(&self, dir: &Path) -> Result<()> {
        let mounts: Vec<_> = mount_table::all()?.into_iter().map(|it| it.dir).collect();
        let mounts: Vec<_> = mounts.iter().filter_map(|it| it.strip_prefix(dir).ok()).collect();
        let subvolumes = Dir::open(dir)?.subvolumes()?;
        for (node, successor) in self.old.iter().zip(self.successors()).skip(1) {
            let is_kept = successor.is_some_and(|it| matches!(self.origins[it], Origin::Kept(_)));
            let mounts = mounts.iter().copied().filter(|_| !is_kept);
            let subvolumes = subvolumes.iter().map(relative).filter(|_| successor.is_none());
            if let Some(inner) = mounts.chain(subvolumes).find(|it| it.starts_with(&node.path)) {
                let (inner, outer) = (inner.display(), node.path.display());
                bail!(
                    "{inner} is a subvolume or a mount, and {outer} has to go; move it away first"
                );
            }
        }
        Ok(())
    }

    /// Sets the attributes that differ, and the times of the directories whose entries have moved.
    fn set_other_attributes(&self, places: &[Place], editor: &mut Editor) -> Result<()> {
        let mut is_touched = vec![false; self.new.len()];
        is_touched[0] = true;
        let successors = self.successors();
        for (node, successor) in self.old.iter().zip(&successors) {
            if successor.is_none_or(|it| !matches!(self.origins[it], Origin::Kept(_))) {
                successors[node.parent].inspect(|&parent| is_touched[parent] = true);
            }
        }
        for (index, (node, place)) in self.new.iter().zip(places).enumerate().rev() {
            let is_moved = matches!(self.origins[index], Origin::Moved(_)) && !place.is_staged;
            is_touched[node.parent] |=
                is_moved || place.is_staged && !places[node.parent].is_staged;
            let differs = self.difference(node).is_none_or(|it| it.metadata || it.mtime);
            if is_touched[index] || differs && !place.is_staged {
                self.give_attributes(node, bytes(&node.path), editor)?;
            }
        }
        Ok(())
    }
}
