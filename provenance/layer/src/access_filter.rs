//! Removes from the record what a reader may not see.
//!
//! Readers see all their own events. Of other users' events they see what was done to files that
//! they may read now, the names in directories that they may list, and how processes are related,
//! but no command lines.
//!
//! Where a process has read or written a hidden file, a marker says so, with no time and no file. A
//! query can then tell whether its own answer lacks anything.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::{vec, vec::Vec};
use core::ops::ControlFlow::{Break, Continue};

use wappa::posix::Rules;
use wappa::{Access, Context, FileSystem, Ino, OpenFlags, Result};

use crate::event::{Action, Event, FileId, Object, Place, Writing};

/// The most parent directories to follow. A deeper file, or one in a loop of damaged directories,
/// counts as unreachable.
const MAX_DEPTH: usize = 256;
/// Filtering makes the events at most this many times as long. An event leaves at most two: its
/// redacted form and a marker, or two markers.
pub const MAX_GROWTH: usize = 2;

#[derive(Clone, Copy)]
struct Found {
    file: FileId,
    born_ms: i64,
    is_dir: bool,
}

pub struct AccessFilter<'a> {
    rules: Rules<'a>,
    sees_all: bool,
    readable: BTreeMap<Ino, Found>,
    searchable: BTreeMap<Ino, bool>,
}

impl<'a> AccessFilter<'a> {
    pub fn new(fs: &'a dyn FileSystem, cx: &'a Context<'a>, sees_all: bool) -> AccessFilter<'a> {
        let rules = Rules { fs, features: fs.config().features, cx };
        AccessFilter { rules, sees_all, readable: BTreeMap::new(), searchable: BTreeMap::new() }
    }

    /// Returns the identity of each inode, if it has a name and the reader may read it under that
    /// name.
    pub fn identify(&mut self, inodes: &[u64]) -> Vec<Option<FileId>> {
        // `collect` would sort the numbers first, and sorting takes much of the kernel's stack.
        let mut distinct = BTreeSet::new();
        distinct.extend(inodes.iter().copied().map(Ino));
        self.examine(distinct);
        inodes.iter().map(|ino| self.readable.get(&Ino(*ino)).map(|it| it.file)).collect()
    }

    /// Adds to `readable` those of `inodes` that the reader may read. It takes a whole set, so that
    /// each directory is listed only once.
    #[inline(never)]
    fn examine(&mut self, inodes: BTreeSet<Ino>) {
        let Rules { fs, cx, .. } = self.rules;
        let mut sought = BTreeMap::<Ino, BTreeMap<Ino, Found>>::new();
        for ino in inodes {
            let Some(found) = self.permitted(ino, Access::READ) else { continue };
            if self.sees_all || ino == Ino::ROOT {
                self.readable.insert(ino, found);
            } else if let Ok(dir) = fs.parent(cx, ino)
                && self.can_search(dir)
            {
                let list =
                    if found.is_dir { &mut self.readable } else { sought.entry(dir).or_default() };
                list.insert(ino, found);
            }
        }
        sought.into_iter().for_each(|(dir, files)| self.add_listed_in(dir, files));
    }

    /// Adds to `readable` those of `files` that `dir` really lists. A file's recorded parent may no
    /// longer hold it, while a hard link elsewhere keeps it alive.
    #[inline(never)]
    fn add_listed_in(&mut self, dir: Ino, mut files: BTreeMap<Ino, Found>) {
        let Rules { fs, cx, .. } = self.rules;
        let Ok(handle) = fs.opendir(cx, dir) else { return };
        // If the listing fails, the files that it has not reached stay hidden.
        let _ = fs.readdir(cx, dir, handle, 0, &mut |entry| {
            self.readable.extend(files.remove_entry(&entry.ino));
            if files.is_empty() { Break(()) } else { Continue(()) }
        });
        fs.releasedir(cx, dir, handle);
    }

    #[inline(never)]
    fn permitted(&self, ino: Ino, wanted: Access) -> Option<Found> {
        let attr = self.rules.fs.getattr(self.rules.cx, ino).ok().filter(|attr| attr.nlink > 0)?;
        let (born_ms, is_dir) = (attr.btime.0.div_euclid(1_000_000), attr.mode.is_dir());
        (self.sees_all || self.rules.permits(&attr, wanted) == Ok(true)).then(|| Found {
            file: (&attr).into(),
            born_ms,
            is_dir,
        })
    }

    /// Whether the reader may search `start` and every directory above it.
    fn can_search(&mut self, start: Ino) -> bool {
        let mut dir = start;
        let mut climb = || {
            for _ in 0..MAX_DEPTH {
                if let Some(&known) = self.searchable.get(&dir) {
                    return Some(known);
                }
                self.permitted(dir, Access::EXECUTE)?;
                if dir == Ino::ROOT {
                    return Some(true);
                }
                dir = self.rules.fs.parent(self.rules.cx, dir).ok()?;
            }
            None
        };
        let verdict = climb().unwrap_or(false);
        *self.searchable.entry(start).or_insert(verdict)
    }

    /// Removes from `events` what the reader may not see, and returns whether anything was hidden.
    #[inline(never)]
    pub fn filter(&mut self, events: &mut Vec<u8>) -> Result<bool> {
        if self.sees_all {
            return Ok(false);
        }
        self.examine(inodes_in(events, self.rules.cx.caller().uid));
        let (mut shown, mut len, mut has_hidden) = (vec![0; MAX_GROWTH * events.len()], 0, false);
        // The markers since the last visible event. Repeating one would reveal a count.
        let mut marked = BTreeSet::new();
        for event in Event::all_in(events) {
            let event = event?;
            let redacted = self.redact(event);
            if let Some(redacted) = &redacted {
                marked.clear();
                len += redacted.encode(&mut shown[len..]).unwrap_or(0);
            }
            let action = redacted.map(|it| it.action);
            if action == Some(event.action) || matches!(event.action, Action::Text { .. }) {
                continue;
            }
            has_hidden = true;
            let (reads, writes) = hidden_use(&event.action, action.as_ref());
            for (is_write, _) in [(false, reads), (true, writes)].into_iter().filter(|it| it.1) {
                if marked.insert((event.process.pid, event.process.started, is_write)) {
                    len += marker(&event, is_write).encode(&mut shown[len..]).unwrap_or(0);
                }
            }
        }
        shown.truncate(len);
        *events = shown;
        Ok(has_hidden)
    }

    #[inline(never)]
    fn redact<'e>(&mut self, mut event: Event<'e>) -> Option<Event<'e>> {
        if event.uid == self.rules.cx.caller().uid {
            return Some(event);
        }
        let unix_ms = event.unix_ms;
        let is_attributed = match &mut event.action {
            Action::Start | Action::Loss | Action::Tracked { .. } => false,
            Action::Fork { .. } | Action::Exit { .. } => true,
            Action::Text { .. } => return None,
            Action::Open { file, .. }
            | Action::Close { file, .. }
            | Action::Truncate { file, .. }
            | Action::Touch { file } => self.keep_file(file).then_some(true)?,
            Action::Read { object } | Action::Write { object, .. } => {
                self.keep_object(object).then_some(true)?
            }
            Action::Exec { streams, .. } => {
                streams
                    .iter_mut()
                    .for_each(|it| _ = it.take_if(|(object, _)| !self.keep_object(object)));
                true
            }
            Action::Create { place, target, file, .. } => {
                *target = &[];
                self.keep_naming(unix_ms, file, [place])?
            }
            Action::Link { place, file }
            | Action::Unlink { place, file, .. }
            | Action::Copy { place, file, .. }
            | Action::Erase { place, file } => self.keep_naming(unix_ms, file, [place])?,
            Action::Rename { from, to, file, displaced } => {
                displaced.iter_mut().for_each(|(other, _)| _ = self.keep_file(other));
                self.keep_naming(unix_ms, file, [from, to])?
            }
        };
        Some(if is_attributed { event } else { event.anonymous() })
    }

    /// Hides the file unless it may be read, and returns whether it may.
    fn keep_file(&mut self, file: &mut FileId) -> bool {
        let is_readable = self.readable.get(&Ino(file.ino)).is_some_and(|it| it.file == *file);
        if !is_readable {
            *file = FileId::HIDDEN;
        }
        is_readable
    }

    fn keep_object(&mut self, object: &mut Object) -> bool {
        if let Object::File(file) = object { self.keep_file(file) } else { true }
    }

    /// Hides whichever of the file and its names the reader may not see. Returns whether the file
    /// is still visible, or `None` if all of them were hidden.
    fn keep_naming<const N: usize>(
        &mut self,
        unix_ms: i64,
        file: &mut FileId,
        places: [&mut Place; N],
    ) -> Option<bool> {
        let mut has_name = false;
        for place in places {
            // A directory that is younger than the event has only reused the inode number of the
            // one that held the name.
            let is_listed =
                self.readable.get(&Ino(place.dir)).is_some_and(|it| it.born_ms <= unix_ms);
            if is_listed && self.can_search(Ino(place.dir)) {
                has_name = true;
            } else {
                *place = Place::NOWHERE;
            }
        }
        Some(self.keep_file(file)).filter(|&has_file| has_file || has_name)
    }
}

/// Whether an action that was removed or `redacted` has read a hidden file, and whether it has
/// written one.
fn hidden_use(action: &Action, redacted: Option<&Action>) -> (bool, bool) {
    match (action, redacted) {
        (Action::Open { flags, .. }, _) => {
            let flags = OpenFlags::from_bits_retain(*flags);
            let reads = flags.intersects(OpenFlags::READ | OpenFlags::EXECUTE);
            (reads, flags.contains(OpenFlags::WRITE))
        }
        (Action::Read { .. }, _) => (true, false),
        (Action::Create { .. }, Some(Action::Create { file, .. })) => {
            (false, *file == FileId::HIDDEN)
        }
        (Action::Create { .. } | Action::Truncate { .. } | Action::Write { .. }, _) => {
            (false, true)
        }
        (Action::Exec { streams, .. }, Some(Action::Exec { streams: shown, .. })) => {
            (false, streams[1] != shown[1])
        }
        _ => (false, false),
    }
}

fn marker(event: &Event, is_write: bool) -> Event<'static> {
    let object = Object::File(FileId::HIDDEN);
    let action = if is_write {
        Action::Write { object, how: Writing::Plain }
    } else {
        Action::Read { object }
    };
    Event { at_ns: 0, unix_ms: 0, process: event.process, uid: event.uid, name: &[], action }
}

/// The files and directories that are mentioned in the events of users other than `reader`.
#[inline(never)]
fn inodes_in(events: &[u8], reader: u32) -> BTreeSet<Ino> {
    let of = |object| if let Object::File(file) = object { file.ino } else { 0 };
    let named = |event: Event| match event.action {
        Action::Open { file, .. }
        | Action::Close { file, .. }
        | Action::Truncate { file, .. }
        | Action::Touch { file } => [file.ino, 0, 0, 0],
        Action::Read { object } | Action::Write { object, .. } => [of(object), 0, 0, 0],
        Action::Exec { streams, .. } => {
            let [input, output, error] = streams.map(|it| it.map_or(0, |(object, _)| of(object)));
            [input, output, error, 0]
        }
        Action::Create { place, file, .. }
        | Action::Link { place, file }
        | Action::Copy { place, file, .. }
        | Action::Erase { place, file }
        | Action::Unlink { place, file, .. } => [file.ino, place.dir, 0, 0],
        Action::Rename { from, to, file, displaced } => {
            [file.ino, from.dir, to.dir, displaced.map_or(0, |(other, _)| other.ino)]
        }
        _ => [0; 4],
    };
    let others = Event::all_in(events).flatten().filter(|event| event.uid != reader);
    let mut inodes = BTreeSet::new();
    inodes.extend(others.flat_map(named).filter(|&ino| ino != 0).map(Ino));
    inodes
}
