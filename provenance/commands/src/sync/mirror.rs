//! Updates entries of the copy to match the source, while the source goes on changing.
//!
//! No symbolic link is followed on either side. An entry that cannot be handled now is deferred to
//! the next run.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::Result;
use rustix::fs::{Mode, OFlags, ResolveFlags, SeekFrom};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::copy::{
    copy_attributes, copy_file, copy_file_attributes, copy_link, copy_link_attributes, open_file,
};
use super::index::{Index, Location};

/// How thoroughly to compare an entry.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Depth {
    /// A file is copied if its size or time differs.
    Attributes,
    /// The same, and also for everything below a directory.
    Tree,
    /// A file is copied in any case.
    Contents,
}

pub type Pending = BTreeMap<Location, Depth>;

/// Adds an entry to compare. If it is there already, the more thorough depth wins.
fn add_pending(pending: &mut Pending, location: Location, depth: Depth) {
    let asked = pending.entry(location).or_insert(depth);
    *asked = depth.max(*asked);
}

#[derive(Default)]
pub struct Counts {
    pub examined: u64,
    pub copied: u64,
    pub moved: u64,
    pub removed: u64,
    pub skipped: u64,
}

#[derive(Default)]
pub struct Outcome {
    pub counts: Counts,
    pub deferred: Pending,
    pub errors: Vec<anyhow::Error>,
}

pub struct Mirror<'a> {
    sides: [File; 2],
    top: u64,
    index: &'a mut Index,
    /// The entries that are still to be compared. The name `.` stands for a directory itself.
    pending: Pending,
    /// The directories whose attributes are set at the end.
    entered: BTreeSet<u64>,
    awaited: BTreeSet<u64>,
    outcome: Outcome,
}

/// A directory, held open on both sides.
struct Pair([OwnedFd; 2]);

impl Pair {
    /// The source's and the copy's path for `name`. They go through `/proc/self/fd`, so they stay
    /// valid if the directories are moved.
    fn paths(&self, name: impl AsRef<Path>) -> [PathBuf; 2] {
        self.0
            .each_ref()
            .map(|dir| Path::new(&format!("/proc/self/fd/{}", dir.as_raw_fd())).join(&name))
    }
}

fn metadata(path: &Path) -> io::Result<Option<Metadata>> {
    match fs::symlink_metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        found => found.map(Some),
    }
}

impl<'a> Mirror<'a> {
    pub fn new(
        source: &Path,
        dest: &Path,
        top: u64,
        index: &'a mut Index,
        pending: Pending,
    ) -> Result<Mirror<'a>> {
        let (sides, entered, outcome) =
            ([File::open(source)?, File::open(dest)?], BTreeSet::new(), Outcome::default());
        Ok(Mirror { sides, top, index, pending, entered, awaited: BTreeSet::new(), outcome })
    }

    pub fn schedule(&mut self, location: Location, depth: Depth) {
        add_pending(&mut self.pending, location, depth);
    }

    pub fn schedule_inode(&mut self, ino: u64, depth: Depth) {
        let own = (ino == self.top).then(|| (ino, ".".into()));
        let locations: Vec<_> = self.index.locations_of(ino).cloned().chain(own).collect();
        locations.into_iter().for_each(|location| self.schedule(location, depth));
    }

    /// Repeats a rename in the copy, which saves copying the file or tree again.
    pub fn follow_move(&mut self, ino: u64, from: Location, to: Location) {
        if self.index.get(&from) == Some(ino) && self.rename(&from, &to).is_some() {
            self.index.unlink(&from);
            self.index.remove_tree(&to);
            self.index.insert(to.clone(), ino);
            self.outcome.counts.moved += 1;
        }
        let depth = self.pending.get(&from).copied().unwrap_or(Depth::Attributes);
        self.schedule(from, Depth::Attributes);
        self.schedule(to, depth);
    }

    fn rename(&mut self, from: &Location, to: &Location) -> Option<()> {
        let [from_dir, to_dir] =
            [from, to].map(|location| self.open(1, &self.index.path(self.top, location.0)?).ok());
        self.entered.extend([from.0, to.0]);
        rustix::fs::renameat(from_dir?, &from.1, to_dir?, &to.1).ok()
    }

    /// Handles one entry, or returns false if none is left.
    pub fn step(&mut self) -> bool {
        if let Some((location, depth)) = self.pending.pop_first() {
            self.attempt(location, depth, Mirror::examine);
        } else if let Some(dir) = self.entered.pop_first() {
            self.attempt((dir, ".".into()), Depth::Attributes, |_, pair, _, _| {
                let [source, copy] = pair.paths(".");
                let source = File::open(source)?;
                copy_attributes(&source, &source.metadata()?, &File::open(copy)?)
            });
        } else {
            return false;
        }
        true
    }

    pub fn finish(mut self) -> Outcome {
        while self.step() {}
        // The copy must be durable before the state file says that it is up to date.
        let synced = rustix::fs::syncfs(&self.sides[1])
            .map_err(|errno| anyhow::anyhow!("cannot sync the copy: {errno}"));
        if let Err(error) = synced {
            self.outcome.errors.push(error);
            add_pending(&mut self.outcome.deferred, (self.top, ".".into()), Depth::Tree);
        }
        self.outcome
    }

    fn attempt(
        &mut self,
        location: Location,
        depth: Depth,
        work: impl FnOnce(&mut Self, &Pair, &Location, Depth) -> io::Result<()>,
    ) {
        let Some(dir) = self.index.path(self.top, location.0) else { return };
        let Err(error) =
            self.enter(location.0, &dir).and_then(|pair| work(self, &pair, &location, depth))
        else {
            return;
        };
        // An entry that has moved meanwhile is no error: the next run finds that in the record.
        if !matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) {
            let path = crate::text::visible(dir.join(&location.1));
            self.outcome
                .errors
                .push(anyhow::Error::new(error).context(format!("cannot copy {path}")));
        }
        add_pending(&mut self.outcome.deferred, location, depth);
    }

    fn open(&self, side: usize, dir: &Path) -> io::Result<OwnedFd> {
        let (flags, how) =
            (OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, ResolveFlags::NO_SYMLINKS);
        match rustix::fs::openat2(&self.sides[side], dir, flags, Mode::empty(), how) {
            Err(Errno::LOOP) => Err(ErrorKind::NotADirectory.into()),
            opened => Ok(opened?),
        }
    }

    fn enter(&mut self, ino: u64, dir: &Path) -> io::Result<Pair> {
        let source = self.open(0, dir)?;
        if rustix::fs::fstat(&source)?.st_ino != ino {
            return Err(ErrorKind::NotFound.into());
        }
        let copy = self.open(1, dir).inspect_err(|_| self.schedule_inode(ino, Depth::Tree))?;
        let pair = Pair([source, copy]);
        if self.awaited.insert(ino) {
            // An event enters the record just before the kernel shows its change. Listing the
            // directory takes its lock, and so waits for a change in progress.
            fs::read_dir(&pair.paths(".")[0])?.next();
        }
        Ok(pair)
    }

    fn examine(&mut self, pair: &Pair, location: &Location, depth: Depth) -> io::Result<()> {
        self.entered.insert(location.0);
        let mode = rustix::fs::fstat(&pair.0[1])?.st_mode;
        if mode & 0o700 != 0o700 {
            // It gets its mode back at the end.
            fs::set_permissions(&pair.paths("")[1], Permissions::from_mode(mode | 0o700))?;
        }
        if location.1 == "." {
            return if depth == Depth::Attributes { Ok(()) } else { self.list(pair, location.0) };
        }
        self.outcome.counts.examined += 1;
        let [source, copy] = pair.paths(&location.1);
        let device = self.sides[0].metadata()?.dev();
        if depth != Depth::Tree && metadata(&source)?.is_some_and(|it| it.is_file()) {
            // This seek takes the file's lock, and so waits for a change of attributes in progress,
            // as `enter` does for a change of names.
            let _ = rustix::fs::seek(open_file(&source)?, SeekFrom::Hole(0));
        }
        let wanted = metadata(&source)?.filter(|it| it.dev() == device);
        let mut present = metadata(&copy)?;
        let is_other = |it: &Metadata| self.index.get(location).is_some_and(|ino| ino != it.ino());
        let is_replaced = wanted.as_ref().is_some_and(is_other);
        let (kind, is_dir) = (|it: &Metadata| it.file_type(), |it: &Metadata| it.is_dir());
        if wanted.as_ref().map(kind) != present.as_ref().map(kind)
            || is_replaced && present.as_ref().is_some_and(is_dir)
        {
            if let Some(old) = present.take() {
                if old.is_dir() { fs::remove_dir_all(&copy) } else { fs::remove_file(&copy) }?;
                self.outcome.counts.removed += 1;
            }
            self.index.remove_tree(location);
        }
        let Some(wanted) = wanted else { return Ok(()) };

        if wanted.is_dir() {
            return self.examine_directory(location, wanted.ino(), &copy, depth);
        }
        let stamp = |it: &Metadata| (it.size(), it.mtime(), it.mtime_nsec());
        let is_current = !is_replaced
            && depth != Depth::Contents
            && present.is_some_and(|it| stamp(&it) == stamp(&wanted));
        match (wanted.is_file(), wanted.is_symlink()) {
            (true, _) if is_current => copy_file_attributes(&source, &copy, &wanted)?,
            (true, _) => copy_file(&source, &copy, &wanted)?,
            (_, true) if is_current => copy_link_attributes(&wanted, &copy)?,
            (_, true) => copy_link(&source, &copy, &wanted)?,
            _ => {
                self.outcome.counts.skipped += 1;
                return Ok(());
            }
        }
        self.outcome.counts.copied += u64::from(!is_current);
        self.index.unlink(location);
        self.index.insert(location.clone(), wanted.ino());
        Ok(())
    }

    fn examine_directory(
        &mut self,
        location: &Location,
        ino: u64,
        copy: &Path,
        mut depth: Depth,
    ) -> io::Result<()> {
        if self.index.get(location).is_none() {
            // A directory has only one name, so remove the copy under its old name.
            for old in self.index.locations_of(ino).cloned().collect::<Vec<_>>() {
                self.index.remove_tree(&old);
                self.schedule(old, Depth::Tree);
            }
            if metadata(copy)?.is_none() {
                fs::create_dir(copy)?;
            }
            self.index.insert(location.clone(), ino);
            depth = Depth::Tree;
        }
        self.schedule((ino, ".".into()), depth);
        Ok(())
    }

    /// Schedules every entry of the directory that the source, the copy or the index has.
    fn list(&mut self, pair: &Pair, dir: u64) -> io::Result<()> {
        let mut locations: Vec<_> = self.index.locations_in(dir).cloned().collect();
        for side in pair.paths(".") {
            for entry in fs::read_dir(side)? {
                locations.push((dir, entry?.file_name()));
            }
        }
        locations.into_iter().for_each(|location| self.schedule(location, Depth::Tree));
        Ok(())
    }
}
