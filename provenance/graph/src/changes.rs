//! Presents the record as a feed of changes, with which a program can keep a copy or an index of
//! the mount up to date.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use serde::{Deserialize, Serialize};
use wappa::OpenFlags;
use wappa_provenance::event::{Action, Event, Place};

use crate::Record;

/// A position in a mount's record. It can be serialized, so that a later run can continue from it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cursor {
    pub(crate) session: u64,
    pub(crate) position: u64,
}

/// Something that has changed. Files and directories are given by their inode numbers, and a name
/// with the directory that holds it. A number that this user may not know of is zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Change<'a> {
    /// A name was added or removed.
    Name(u64, &'a OsStr),
    /// A file was moved, perhaps over another or in exchange for it.
    Move {
        /// The file.
        ino: u64,
        /// Its old name.
        from: (u64, &'a OsStr),
        /// Its new name.
        to: (u64, &'a OsStr),
    },
    /// A file was opened for writing. It may change at any time until the matching `Closed`.
    Opened(u64),
    /// A file that was open for writing has been closed.
    Closed(u64),
    /// A file's size was set.
    Resized(u64),
    /// A file's mode, owner or modification time was set.
    Attributes(u64),
    /// Events are missing here, or a whole subvolume has come or gone. So anything may have changed.
    Unknown,
    /// Recording started again. Anything may have changed, and files that were `Opened` before this
    /// will never be reported as `Closed`.
    Restart,
}

fn name(place: Place<'_>) -> (u64, &OsStr) {
    (place.dir, OsStr::from_bytes(place.name))
}

impl Record {
    /// The end of this copy of the record. Pass it to [`read_after`](Self::read_after) to get only
    /// later events.
    pub fn end(&self) -> Cursor {
        self.end
    }

    /// The changes that the record holds, in order.
    pub fn changes(&self) -> impl Iterator<Item = Change<'_>> {
        let writes = |flags| OpenFlags::from_bits_retain(flags).contains(OpenFlags::WRITE);
        let changes = Event::all_in(&self.events).filter_map(move |event| {
            Some(match event.map_or(Action::Loss, |event| event.action) {
                Action::Start => Change::Restart,
                Action::Loss | Action::Copy { .. } | Action::Erase { .. } => Change::Unknown,
                Action::Create { place, .. }
                | Action::Link { place, .. }
                | Action::Unlink { place, .. } => Change::Name(place.dir, name(place).1),
                Action::Rename { from, to, file, .. } => {
                    Change::Move { ino: file.ino, from: name(from), to: name(to) }
                }
                Action::Open { file, flags } if writes(flags) => Change::Opened(file.ino),
                Action::Close { file, flags } if writes(flags) => Change::Closed(file.ino),
                Action::Truncate { file, .. } => Change::Resized(file.ino),
                Action::Touch { file } => Change::Attributes(file.ino),
                _ => return None,
            })
        });
        self.lacks_start.then_some(Change::Unknown).into_iter().chain(changes)
    }
}
