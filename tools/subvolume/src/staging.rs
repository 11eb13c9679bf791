//! Giving a directory the differences between two trees in one step, with the directory itself and all
//! that has not changed staying in place.
//!
//! What is new is first made in a *staging* directory inside it, where files share their data with
//! their originals. One call then moves all that into place, and what goes into the staging directory.
//! Only the attributes of what stays are set afterwards.
//!
//! A changed file gets a new inode, so no other program may have it open for writing. That is checked
//! before the move, and again after it: if a write has come in between, the old files are not deleted.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::fs::{self, DirBuilder, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use wappa::host::PlannedMove;
use wappa_os::{mount_table, report};

use crate::calls::{self, Dir, relative};
use crate::comparison::{Comparison, Origin, local};
use crate::conflicts;
use crate::editor::Editor;
use crate::listing::{self, Node};
use crate::steps::{Sink, Step};
use crate::temporary::unique_name;

pub const PREFIX: &str = ".wappa-staging-";

/// It is locked while it is in use, and deleted when this is dropped, unless it is kept.
struct Staging<'a> {
    dir: &'a Path,
    name: PathBuf,
    lock: Option<File>,
}

impl<'a> Staging<'a> {
    fn new(dir: &'a Path) -> Result<Staging<'a>> {
        let name = PathBuf::from(unique_name(PREFIX));
        DirBuilder::new().mode(0o700).create(dir.join(&name))?;
        let lock = File::open(dir.join(&name))?;
        lock.lock()?;
        Ok(Staging { dir, name, lock: Some(lock) })
    }

    /// Gives it a name under which no later command deletes it.
    fn keep(mut self) -> Result<PathBuf> {
        let (_lock, path) = (self.lock.take(), self.dir.join(unique_name(".wappa-replaced-")));
        fs::rename(self.dir.join(&self.name), &path)?;
        Ok(path)
    }
}

impl Drop for Staging<'_> {
    fn drop(&mut self) {
        if let Some(Err(error)) = self.lock.is_some().then(|| delete(self.dir, &self.name)) {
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
    /// happened. If the old tree is the snapshot `before`, no change to `dir` since then is lost.
    pub fn apply_to(&self, dir: &Path, before: Option<&Path>) -> Result<()> {
        let mut editor = Editor::new(dir)?;
        let (staging, places) =
            self.stage_and_move(dir, before, &mut editor).context("nothing was changed")?;
        // Deleting the staging directory changes the times of `dir`, so it comes first.
        let disposal = self.dispose_of(staging, before);
        let outcome = self.set_other_attributes(&places, &mut editor);
        disposal.context("all names and contents are in place")?;
        outcome.context("all names and contents are in place, but not all attributes")?;
        self.top.sync()
    }

    fn stage_and_move<'a>(
        &self,
        dir: &'a Path,
        before: Option<&Path>,
        editor: &mut Editor,
    ) -> Result<(Staging<'a>, Vec<Place>)> {
        editor.allow_changes()?;
        let staging = Staging::new(dir)?;
        let places = self.stage(&staging.name, editor)?;
        let moves = self.moves(&places);
        self.require_nothing_foreign(dir)?;
        // In this order, a writer that has just closed its file shows in the second check.
        if let Some(path) = conflicts::being_written(dir, self.replaced().map(|it| &*it.path))? {
            bail!("a program has {} open for writing, and would lose its writes", path.display());
        }
        before.map_or(Ok(()), |it| conflicts::require_unchanged(it, dir, &staging.name))?;
        if calls::move_all(&Dir::open(dir)?, &staging.name, moves)? {
            self.refresh_names(dir);
        }
        Ok((staging, places))
    }

    /// The old files whose names get a new inode.
    fn replaced(&self) -> impl Iterator<Item = &Node> {
        let rewritten = self.new.iter().zip(&self.origins).filter(|it| self.is_rewritten(it.0));
        rewritten.filter_map(|(_, origin)| Some(&self.old[origin.old()?]))
    }

    /// Deletes what has been moved out of the way, unless another program has written to it.
    fn dispose_of(&self, staging: Staging, before: Option<&Path>) -> Result<()> {
        self.require_no_late_write(&staging, before).or_else(|error| {
            Err(error.context(format!("the old ones stay in {}", staging.keep()?.display())))
        })
    }

    fn require_no_late_write(&self, staging: &Staging, before: Option<&Path>) -> Result<()> {
        let (dir, replaced) = (staging.dir, self.replaced().map(local).collect::<HashSet<_>>());
        let (root, name) = (dir.join(&staging.name), &staging.name);
        let displaced = listing::all(&root)?;
        let paths = displaced.iter().filter(|it| replaced.contains(&local(it))).map(|it| &*it.path);
        let written = match (conflicts::being_written(&root, paths)?, before) {
            (None, Some(before)) => conflicts::written_since(before, dir, name)?,
            (open, _) => open.map(|path| name.join(path)),
        };
        let Some(path) = written else { return Ok(()) };
        bail!("a program wrote {} there as it was replaced", path.strip_prefix(name)?.display())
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

    /// Makes all that is new or rewritten.
    fn stage(&self, staging: &Path, editor: &mut Editor) -> Result<Vec<Place>> {
        let (mut places, mut first_names) = (vec![Place::default()], HashMap::new());
        let (mut made, mut links) = (Vec::new(), Vec::new());
        for (index, node) in self.new.iter().enumerate().skip(1) {
            let (origin, parent) = (self.origins[index], &places[node.parent]);
            if let Some(old) = origin.old().filter(|_| !self.is_rewritten(node)) {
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
