//! Lists the recorded events, with their files resolved to paths.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustc_hash::FxHashSet;
use wappa::OpenFlags;
use wappa_provenance::event::{Action, Displaced, Kind, Place};

use crate::graph::{Index, NONE, Step};
use crate::record::event_at;
use crate::{Gap, History, RunId};

/// Something that was done to a file.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Entry {
    /// When, in milliseconds since 1970.
    pub time_ms: i64,
    /// Who did it, or `None` if this user may not read the file.
    pub by: Option<Actor>,
    /// What was done.
    pub deed: Deed,
    /// The name that was added, removed or moved; for other deeds, the file's present or last path.
    pub path: Option<PathBuf>,
    /// The file's inode number, or `None` if this user may not read the file.
    pub ino: Option<u64>,
}

/// Who did something.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Actor {
    /// The user.
    pub uid: u32,
    /// The process.
    pub pid: u32,
    /// What it was running.
    pub run: RunId,
}

/// What was done.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Deed {
    /// A regular or special file was made.
    Create,
    /// A directory was made.
    Mkdir,
    /// A symbolic link was made, with this target.
    Symlink(PathBuf),
    /// It was opened.
    Open(OpenFlags),
    /// The last descriptor of an open was closed.
    Close(OpenFlags),
    /// It was given this size.
    Truncate(u64),
    /// Its mode, owner or modification time was set.
    Touch,
    /// It got another name.
    Link,
    /// It lost a name.
    Unlink {
        /// Whether that was the file's last name.
        died: bool,
    },
    /// It was moved.
    Rename {
        /// Its new name.
        to: Option<PathBuf>,
        /// Whether the rename replaced another file, and took that file's last name.
        killed: bool,
    },
}

/// A selection of a history's entries.
#[derive(Clone, Debug)]
pub struct Log {
    /// Why some may be missing.
    pub gaps: Vec<Gap>,
    steps: Vec<usize>,
    below: Option<PathBuf>,
}

impl Log {
    /// The entries, from the first to the last.
    pub fn entries(&self, history: &History) -> impl Iterator<Item = Entry> {
        let is_below = |path: &Option<PathBuf>| {
            self.below
                .as_ref()
                .is_none_or(|dir| path.as_ref().is_some_and(|it| it.starts_with(dir)))
        };
        let entries =
            self.steps.iter().filter_map(|&step| history.entry(history.graph.steps.get(step)?));
        entries.filter(move |it| {
            is_below(&it.path) || matches!(&it.deed, Deed::Rename { to, .. } if is_below(to))
        })
    }
}

impl History<'_> {
    /// What was done to a file and to those that had its name before, or to all below a directory.
    pub fn log(&mut self, path: impl AsRef<Path>) -> io::Result<Log> {
        let (file, real) = self.find(path.as_ref())?;
        let (graph, record) = (&self.graph, self.record);
        let namesakes: Option<FxHashSet<_>> =
            (!real.is_dir()).then(|| self.with_predecessors(file).collect());
        let is_chosen = |&step: &usize| {
            namesakes.as_ref().is_none_or(|it| it.contains(&graph.steps[step].file))
        };
        let steps: Vec<_> = (0..graph.steps.len()).filter(is_chosen).collect();
        let files = steps
            .iter()
            .map(|&step| &graph.steps[step])
            .flat_map(|it| [it.file, it.dirs[0], it.dirs[1]]);
        self.paths.learn(graph, record, files.filter(|&file| file != NONE))?;

        let born = graph.files[file as usize].born;
        let gaps = [
            (Gap::Lost, graph.last_gaps.loss > born),
            (Gap::Dropped, record.lacks_start && born.is_none()),
            (Gap::Interrupted, graph.last_gaps.start > born),
            (Gap::Hidden, record.is_filtered && namesakes.is_none()),
        ];
        let below =
            Some(real).filter(|dir| namesakes.is_none() && *dir != record.control.borrow().top);
        Ok(Log { gaps: Gap::those_that_hold(gaps), steps, below })
    }

    fn entry(&self, step: &Step) -> Option<Entry> {
        let (event, _) = event_at(&self.record.events, step.offset)?;
        let at = |dir: Index, place: Place| self.paths.at(&self.graph, (dir, place.name));
        let named = |deed, place| (deed, at(step.dirs[0], place));
        let plain = |deed| (deed, self.paths.of(&self.graph, step.file).into_iter().next());
        let (deed, path) = match event.action {
            Action::Create { place, kind: Kind::Directory, .. } | Action::Copy { place, .. } => {
                named(Deed::Mkdir, place)
            }
            Action::Erase { place, .. } => named(Deed::Unlink { died: true }, place),
            Action::Create { place, kind: Kind::Symlink, target, .. } => {
                named(Deed::Symlink(OsStr::from_bytes(target).into()), place)
            }
            Action::Create { place, .. } => named(Deed::Create, place),
            Action::Link { place, .. } => named(Deed::Link, place),
            Action::Unlink { place, died, .. } => named(Deed::Unlink { died }, place),
            Action::Rename { from, to, displaced, .. } => {
                let killed = matches!(displaced, Some((_, Displaced::Died)));
                named(Deed::Rename { to: at(step.dirs[1], to), killed }, from)
            }
            Action::Open { flags, .. } => plain(Deed::Open(OpenFlags::from_bits_truncate(flags))),
            Action::Close { flags, .. } => plain(Deed::Close(OpenFlags::from_bits_truncate(flags))),
            Action::Truncate { size, .. } => plain(Deed::Truncate(size)),
            Action::Touch { .. } => plain(Deed::Touch),
            _ => return None,
        };
        let ino = self.graph.files.get(step.file as usize).map(|file| file.ino);
        let by =
            ino.map(|_| Actor { uid: event.uid, pid: event.process.pid, run: RunId(step.run) });
        Some(Entry { time_ms: event.unix_ms, by, deed, path, ino })
    }
}
