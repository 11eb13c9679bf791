//! Steps: what applications and the host's caches do, in terms that survive shrinking.
//!
//! A step names inodes by the [`Id`] that an earlier step gave them, and makes up names and data
//! from numbers. One that makes no sense where it stands is skipped, so any list is a test.

use wappa::{Fallocate, FileType, RenameMode, Seek, Span, SyncLevel, XattrMode};

use super::Failing;

/// A test's own name for an inode.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Id(pub u32);

impl Id {
    /// The directory that the test works in.
    pub const ROOT: Id = Id(0);

    /// The id of this inode's copy in the subvolume whose root is `root`. Ids that steps give out are
    /// below 2<sup>16</sup>.
    pub const fn copy_in(self, root: Id) -> Id {
        Id(root.0 << 16 | self.0 & 0xffff)
    }
}

/// Stands for the name of an entry or an extended attribute. Of every eight, the sixth is as long
/// as can be, and the seventh is not UTF-8.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label(pub u32);

impl Label {
    /// The label that stands for `name`, which ends in its number.
    pub(super) fn of(name: &[u8]) -> Label {
        let digits = name.iter().filter(|byte| byte.is_ascii_digit());
        Label(digits.fold(0, |number, digit| number * 10 + u32::from(digit - b'0')))
    }

    pub(super) fn bytes(self, prefix: &str) -> Vec<u8> {
        let number = self.0;
        match number % 8 {
            5 => format!("{prefix}{number:_>width$}", width = 255 - prefix.len()).into(),
            6 => [prefix.as_bytes(), b"\xff\x01 \n,\x80", number.to_string().as_bytes()].concat(),
            _ => format!("{prefix}n{number}").into(),
        }
    }
}

/// A name in a directory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct At(pub Id, pub Label);

/// How a write reaches a mapped file system. Elsewhere they are all alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Writing {
    /// Into the page cache.
    Cached,
    /// Likewise, but only its first half arrives, as when the caller's buffer faults.
    Short,
    /// Straight to the device, widened to whole blocks.
    Direct,
}

/// One thing that happens to a file system.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Step {
    /// Makes an inode of this type. The number picks its attributes, its first extended attribute
    /// and a link's target; zero is plain.
    Make(Id, At, FileType, u32),
    /// Makes an open file with no name.
    Tmpfile(Id),
    /// Adds a name.
    Link(Id, At),
    /// Unlinks, or removes a directory.
    Remove(At),
    /// Renames, perhaps leaving a whiteout.
    Rename(At, At, RenameMode, Option<Id>),
    /// Looks a name up.
    Lookup(At),
    /// Compares all of an inode with the model.
    Inspect(Id),
    /// Changes the attributes that the number picks.
    Change(Id, u32),
    /// Opens a regular file.
    Open(Id),
    /// Ends one open of a file, or a directory's listing.
    Close(Id),
    /// Drops the host's reference, unless the inode is open.
    Forget(Id),
    /// Begins or resumes a listing, for so many entries.
    List(Id, u32),
    /// Lists from an arbitrary position.
    ListFrom(Id, u64),
    /// Sets an extended attribute to so many bytes.
    SetXattr(Id, Label, u32, XattrMode),
    /// Removes an extended attribute.
    RemoveXattr(Id, Label),
    /// Writes bytes that were never written before.
    Write(Id, Span, Writing),
    /// Reads.
    Read(Id, Span),
    /// Looks for data or a hole.
    Seek(Id, u64, Seek),
    /// Sets the size.
    Truncate(Id, u64),
    /// Allocates, punches or zeroes.
    Fallocate(Id, Span, Fallocate),
    /// Preallocates all but so many blocks of the free space.
    Fill(Id, u64),
    /// Sends the span's dirty pages to the device. They stay in flight.
    WriteBack(Id, Span),
    /// Likewise, but the device fails, and the pages are dirtied again.
    FailWriteBack(Id, Span),
    /// Completes all or a part of one write in flight, as the number picks.
    Complete(Id, u32),
    /// `fsync`, or with `true`, `fdatasync`.
    Fsync(Id, bool),
    /// Syncs the volume.
    Sync(SyncLevel),
    /// Sets a key of the private storage to so many bytes, or removes it.
    Private(u32, Option<u32>),
    /// Makes the calls that change no file: locks, `access`, `ioctl`, `trim`, `shrink` and so on.
    Probe(Id, u32),
    /// Unmounts, checks the volume, mounts it and compares everything. With no device, it only
    /// drops every reference and compares.
    Remount,
    /// Has a new instance take the mount over, with all that is open, cached or in flight.
    Upgrade,
    /// Starts the shadow, which must dispute no call. Unless the number is zero, the file system
    /// then dies, and resumes once the shadow has served so many steps or one needs a sync.
    Shadow(u32),
    /// Examines power cuts throughout the time since the last one, and carries on from a recent
    /// one. The number is their seed.
    PowerCut(u64),
    /// Fails the file system's request of this kind with this number, from 1, in the next step.
    ///
    /// The call may succeed all the same. If not, it must have changed nothing, except that a write
    /// or a `fallocate` may leave a part. A failure of the disk may also fail the volume, which
    /// then counts as a power cut.
    Fail(Failing, u32),
    /// Converts the volume to the newest format, with all that is open, cached or in flight.
    UpgradeFormat,
    /// Checks all file data, of which none may be damaged.
    Scrub,
    /// Shares or copies the whole blocks in a span of one file to an offset in another, if the file
    /// system can.
    Share(Id, Span, Id, u64),
    /// Writes the same bytes to a span of two files, syncs, and has the second share the first one's blocks.
    Dedupe(Id, Span, Id),
    /// Makes an empty subvolume.
    MakeSubvolume(Id, At),
    /// Copies the first directory to a fork, or with `true`, to a snapshot. Its root gets the second
    /// id, and its other inodes the [ids of copies](Id::copy_in).
    CopySubvolume(Id, Id, At, bool),
    /// Deletes a subvolume.
    DeleteSubvolume(At),
    /// Tries a limit on the subvolume with this root, and with `true`, leaves a wide one on it.
    LimitSubvolume(Id, bool),
    /// Finds the differences between the subvolumes of two inodes.
    CompareSubvolumes(Id, Id),
    /// Swaps two names by way of a third, in one list of moves. With `true`, the last move fails.
    Swap([At; 3], bool),
}

impl Step {
    /// Whether it makes one of the calls on subvolumes, which a shadow does not serve.
    pub(super) fn concerns_subvolumes(self) -> bool {
        use Step::*;
        matches!(
            self,
            MakeSubvolume(..)
                | CopySubvolume(..)
                | DeleteSubvolume(_)
                | LimitSubvolume(..)
                | CompareSubvolumes(..)
                | Swap(..)
        )
    }

    /// The inodes that it changes or opens for writing.
    pub(super) fn changes(self) -> Vec<Id> {
        use Step::*;
        match self {
            Make(_, at, ..) | Remove(at) | Link(_, at) => vec![at.0],
            MakeSubvolume(_, at) | CopySubvolume(_, _, at, _) | DeleteSubvolume(at) => vec![at.0],
            Rename(from, to, ..) => vec![from.0, to.0],
            Swap(names, _) => names.map(|at| at.0).into(),
            Change(id, _) | SetXattr(id, ..) | RemoveXattr(id, _) | Probe(id, _) => vec![id],
            Write(id, ..) | Truncate(id, _) | Fallocate(id, ..) | Fill(id, _) => vec![id],
            Share(_, _, id, _) | LimitSubvolume(id, _) => vec![id],
            Dedupe(from, _, to) => vec![from, to],
            _ => Vec::new(),
        }
    }
}
