//! What a reader may see of the record.
//!
//! All that they did themselves. Of others: what was done to the files that they may read now, the
//! names in the directories that they may list, and how processes are related, without command lines.

use alloc::{collections::BTreeMap, vec, vec::Vec};

use wappa::posix::Rules;
use wappa::{Access, Context, FileSystem, Ino, Result};

use crate::event::{Action, Event, FileId, Object, Place};

/// A deeper file counts as out of reach. So does one in a loop of damaged directories.
const MAX_DEPTH: usize = 256;

pub struct Censor<'a> {
    rules: Rules<'a>,
    sees_all: bool,
    readable: BTreeMap<Ino, Option<(FileId, i64)>>,
    searchable: BTreeMap<Ino, bool>,
}

impl<'a> Censor<'a> {
    pub fn new(fs: &'a dyn FileSystem, cx: &'a Context<'a>, sees_all: bool) -> Censor<'a> {
        let rules = Rules { fs, features: fs.config().features, cx };
        Censor { rules, sees_all, readable: BTreeMap::new(), searchable: BTreeMap::new() }
    }

    /// The file with this number, if it has a name and the reader may read it there.
    pub fn readable(&mut self, ino: Ino) -> Option<FileId> {
        self.examine(ino).map(|(file, _)| file)
    }

    /// The same, with its birth in milliseconds.
    fn examine(&mut self, ino: Ino) -> Option<(FileId, i64)> {
        if let Some(&known) = self.readable.get(&ino) {
            return known;
        }
        let Rules { fs, cx, .. } = self.rules;
        let file = self.permitted(ino, Access::READ).filter(|(file, _)| {
            self.sees_all
                || file.ino == Ino::ROOT.0
                || fs.parent(cx, ino).is_ok_and(|dir| self.can_search(dir))
        });
        *self.readable.entry(ino).or_insert(file)
    }

    #[inline(never)]
    fn permitted(&self, ino: Ino, wanted: Access) -> Option<(FileId, i64)> {
        let attr = self.rules.fs.getattr(self.rules.cx, ino).ok().filter(|attr| attr.nlink > 0)?;
        (self.sees_all || self.rules.permits(&attr, wanted) == Ok(true))
            .then(|| ((&attr).into(), attr.btime.0.div_euclid(1_000_000)))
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

    /// Takes out of `events` what the reader may not see, and returns whether there was any.
    #[inline(never)]
    pub fn filter(&mut self, events: &mut Vec<u8>) -> Result<bool> {
        if self.sees_all {
            return Ok(false);
        }
        // No event grows by more than a user's id.
        let (mut shown, mut len, mut has_hidden) = (vec![0; 2 * events.len()], 0, false);
        for event in Event::all_in(events) {
            let event = event?;
            let Some(redacted) = self.redact(event) else {
                has_hidden |= !matches!(event.action, Action::Text { .. });
                continue;
            };
            has_hidden |= redacted.action != event.action;
            len += redacted.encode(&mut shown[len..]).unwrap_or(0);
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
            Action::Link { place, file } | Action::Unlink { place, file, .. } => {
                self.keep_naming(unix_ms, file, [place])?
            }
            Action::Rename { from, to, file, displaced } => {
                displaced.iter_mut().for_each(|(other, _)| _ = self.keep_file(other));
                self.keep_naming(unix_ms, file, [from, to])?
            }
        };
        Some(if is_attributed { event } else { event.anonymous() })
    }

    /// Hides the file unless it may be read, and returns whether it may.
    fn keep_file(&mut self, file: &mut FileId) -> bool {
        let is_readable = self.readable(Ino(file.ino)) == Some(*file);
        if !is_readable {
            *file = FileId::HIDDEN;
        }
        is_readable
    }

    fn keep_object(&mut self, object: &mut Object) -> bool {
        if let Object::File(file) = object { self.keep_file(file) } else { true }
    }

    /// Returns whether the file is left, or `None` if neither that nor a name is.
    fn keep_naming<const N: usize>(
        &mut self,
        unix_ms: i64,
        file: &mut FileId,
        places: [&mut Place; N],
    ) -> Option<bool> {
        let mut has_name = false;
        for place in places {
            // A younger directory has only got the number of the one that the name was in.
            let is_listed =
                self.examine(Ino(place.dir)).is_some_and(|(_, born_ms)| born_ms <= unix_ms);
            if is_listed && self.can_search(Ino(place.dir)) {
                has_name = true;
            } else {
                *place = Place::NOWHERE;
            }
        }
        Some(self.keep_file(file)).filter(|&has_file| has_file || has_name)
    }
}
