//! The events in the record. They are stored one after another, in postcard's wire format.
//!
//! These types are the stored format. Add variants at the end, and change no field.

use serde::{Deserialize, Serialize};
use serde_bytes::ByteArray;
use wappa::{Attr, Context, Errno, FileType, Ino, Result};

/// The most bytes of one [`Action::Text`], and of a symbolic link's target.
pub const MAX_TEXT_BYTES: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event<'a> {
    /// Nanoseconds since boot. This orders the events between one [`Action::Start`] and the next.
    pub at_ns: u64,
    pub unix_ms: i64,
    pub process: ProcessId,
    pub uid: u32,
    /// The process's name, as `ps` shows it. It is empty where an earlier event has given it.
    #[serde(with = "serde_bytes")]
    pub name: &'a [u8],
    #[serde(borrow)]
    pub action: Action<'a>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ProcessId {
    pub pid: u32,
    /// In hundredths of a second since boot.
    pub started: u64,
}

/// Its encoding ends with [`PrivateChange::inode_bytes`](wappa::PrivateChange::inode_bytes).
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize,
)]
#[serde(from = "ByteArray<12>", into = "ByteArray<12>")]
pub struct FileId {
    pub ino: u64,
    pub generation: u32,
}

impl FileId {
    pub const ENCODED_BYTES: usize = 12;
    /// Stands for a file that the reader may not know of.
    pub const HIDDEN: FileId = FileId { ino: 0, generation: 0 };
}

impl From<FileId> for ByteArray<12> {
    fn from(file: FileId) -> Self {
        let [bytes @ .., _, _, _, _] =
            (u128::from(file.generation) << 64 | u128::from(file.ino)).to_le_bytes();
        bytes.into()
    }
}

impl From<ByteArray<12>> for FileId {
    fn from(bytes: ByteArray<12>) -> FileId {
        let [ino @ .., g0, g1, g2, g3] = bytes.into_array();
        FileId { ino: u64::from_le_bytes(ino), generation: u32::from_le_bytes([g0, g1, g2, g3]) }
    }
}

impl From<&Attr> for FileId {
    fn from(attr: &Attr) -> FileId {
        FileId { ino: attr.ino.0, generation: attr.generation }
    }
}

/// A name in a directory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Place<'a> {
    pub dir: u64,
    #[serde(with = "serde_bytes")]
    pub name: &'a [u8],
}

impl<'a> Place<'a> {
    /// The place of a file that is created with no name, or whose directory the reader may not
    /// list.
    pub const NOWHERE: Place<'static> = Place { dir: 0, name: &[] };

    pub fn new(dir: Ino, name: wappa::Name<'a>) -> Place<'a> {
        Place { dir: dir.0, name: name.as_bytes() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    File,
    Directory,
    Symlink,
    Special,
}

impl From<FileType> for Kind {
    fn from(file_type: FileType) -> Kind {
        match file_type {
            FileType::Regular => Kind::File,
            FileType::Directory => Kind::Directory,
            FileType::Symlink => Kind::Symlink,
            _ => Kind::Special,
        }
    }
}

/// What happens to the file whose name is the target of a rename.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Displaced {
    Died,
    HasOtherNames,
    Exchanged,
}

/// What a descriptor refers to. The tracker assigns the numbers of objects outside the mount.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Object {
    File(FileId),
    Pipe(u64),
    Elsewhere(u64),
    /// Only as standard input.
    Terminal,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Writing {
    Plain,
    /// The file was empty before the write.
    Afresh,
    /// Through a shared mapping, and so at any time from now on.
    Mapped,
}

/// How much the tracker knows of a command.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Seen {
    Whole,
    /// A text was too long, or its paths mean something else in its root or mount namespace.
    Cut,
    /// The process was already running when the tracker started, so its texts come from `/proc`.
    Late,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Part {
    Program,
    Directory,
    /// Each ends with a NUL.
    Arguments,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[rustfmt::skip]
pub enum Action<'a> {
    /// Recording begins. Anything may have happened since the event before.
    Start,
    /// Events are missing beside this one.
    Loss,

    /// `file` comes last, because the base appends the new inode's identity to the encoded event.
    Create { place: Place<'a>, kind: Kind, #[serde(with = "serde_bytes")] target: &'a [u8], file: FileId },
    /// `flags` are the bits of [`wappa::OpenFlags`].
    Open { file: FileId, flags: u32 },
    /// The last descriptor of an open file description was closed.
    Close { file: FileId, flags: u32 },
    Truncate { file: FileId, size: u64 },
    /// A process has set the mode, an owner, the modification time or an extended attribute.
    Touch { file: FileId },
    Link { place: Place<'a>, file: FileId },
    /// `died` is true if that was the file's last name.
    Unlink { place: Place<'a>, file: FileId, died: bool },
    Rename { from: Place<'a>, to: Place<'a>, file: FileId, displaced: Option<(FileId, Displaced)> },

    /// The tracker has been running from `since_ns` until this event.
    Tracked { since_ns: u64 },
    Fork { parent: ProcessId },
    /// `streams` are standard input, output and error, each with whether it has `O_APPEND`.
    Exec { streams: [Option<(Object, bool)>; 3], seen: Seen },
    /// A chunk of the program's path, directory or arguments, for the process's last `Exec`.
    Text { part: Part, #[serde(with = "serde_bytes")] bytes: &'a [u8] },
    /// `status` is as `wait` gives it.
    Exit { status: u32 },
    Read { object: Object },
    Write { object: Object, how: Writing },

    /// The subvolume whose root is `file` was made as a copy of the directory `source`.
    Copy { source: u64, place: Place<'a>, file: FileId },
    /// The subvolume whose root is `file` was deleted, with all that it had.
    Erase { place: Place<'a>, file: FileId },
}

impl Action<'_> {
    /// Whether the tracker may report this.
    pub fn is_from_tracker(&self) -> bool {
        use Action::{Exec, Exit, Fork, Loss, Read, Text, Tracked, Write};
        matches!(
            self,
            Loss | Tracked { .. }
                | Fork { .. }
                | Exec { .. }
                | Text { .. }
                | Exit { .. }
                | Read { .. }
                | Write { .. }
        )
    }
}

impl<'a> Event<'a> {
    /// The same event without its process, user and name.
    pub fn anonymous(self) -> Event<'a> {
        Event { process: ProcessId::default(), uid: u32::MAX, name: &[], ..self }
    }

    /// Builds the event for the call that `cx` describes, and passes it to `then`.
    #[inline]
    pub(crate) fn of<T>(cx: &Context, action: Action, then: impl FnOnce(&Event) -> T) -> T {
        let seen = cx.process();
        let is_named = !matches!(action, Action::Close { .. });
        let name = seen.name.split(|&byte| byte == 0).next().filter(|_| is_named);
        then(&Event {
            at_ns: seen.seen_ns,
            unix_ms: cx.now().0.div_euclid(1_000_000),
            process: ProcessId { pid: seen.pid, started: seen.started },
            uid: cx.caller().uid,
            name: name.unwrap_or_default(),
            action,
        })
    }

    /// Encodes the event into `out` and returns its length, or `None` if it does not fit.
    pub fn encode(&self, out: &mut [u8]) -> Option<usize> {
        postcard::to_slice(self, out).ok().map(|encoded| encoded.len())
    }

    /// Decodes the events in `bytes`. The iterator ends after the first that cannot be decoded.
    pub fn all_in(mut bytes: &'a [u8]) -> impl Iterator<Item = Result<Event<'a>>> {
        core::iter::from_fn(move || {
            let rest = Some(core::mem::take(&mut bytes)).filter(|rest| !rest.is_empty())?;
            let Ok((event, rest)) = postcard::take_from_bytes(rest) else {
                return Some(Err(Errno::EPROTO));
            };
            bytes = rest;
            Some(Ok(event))
        })
    }
}
