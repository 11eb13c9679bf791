//! Subvolumes: directory trees that are copied, deleted and limited as a whole.

mod moves;
pub(crate) mod requests;

pub use moves::{Move, Moves};

use alloc::vec::Vec;

use serde::{Deserialize, Serialize};

use crate::{Ino, Span, Timestamp};

/// A subvolume, as [`next_subvolume`](crate::FileSystem::next_subvolume) describes it.
///
/// An inode's number has two parts: its [subvolume's number](Self::number_of), and a
/// [local number](Self::local_number) that its copies in other subvolumes keep. The volume's root
/// lies in subvolume zero.
///
/// Before a host makes or deletes a subvolume, it writes all cached data. It lets no write overlap
/// the call, and forgets all mappings afterwards. The file system keeps other changes out by itself,
/// and [invalidates](crate::Invalidate) the name and its directory.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Subvolume {
    /// Its number.
    pub number: u64,
    /// The way to its root from the directory that was asked about. It is empty for that itself.
    pub path: Vec<u8>,
    /// Whether it is a snapshot.
    pub read_only: bool,
    /// Its identity, which a snapshot keeps when it is sent to another volume.
    pub uuid: [u8; 16],
    /// When it was made.
    pub created: Timestamp,
    /// The most that it may use.
    pub limit_bytes: Option<u64>,
}

impl Subvolume {
    /// How many bits a local number has.
    pub const LOCAL_BITS: u32 = 36;

    /// The number of an inode's subvolume.
    #[inline]
    pub const fn number_of(ino: Ino) -> u64 {
        ino.0 >> Self::LOCAL_BITS
    }

    /// An inode's number within its subvolume.
    #[inline]
    pub const fn local_number(ino: Ino) -> u64 {
        ino.0 & ((1 << Self::LOCAL_BITS) - 1)
    }
}

/// How to copy a subvolume.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CopyOptions {
    /// Makes a snapshot, and not a fork.
    pub read_only: bool,
    /// The copy's identity, if it is not to be a new one.
    pub uuid: Option<[u8; 16]>,
}

/// How an inode differs from another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Difference {
    /// They are no copies of one original. Nothing else is told then.
    pub is_unrelated: bool,
    /// The mode, the owner or an extended attribute differs.
    pub metadata: bool,
    /// The time of the last modification differs.
    pub mtime: bool,
    /// The size differs.
    pub size: bool,
    /// The first part of the new file in which they do not share their data.
    pub data: Option<Span>,
}

/// A place at which two trees may differ, by its path in each.
///
/// For an inode that differs, each is one of its names. For an entry that differs, each is the name,
/// or else its directory. A tree that has neither has no path.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ChangedPaths {
    /// The path from the old tree's root, which is empty for that itself.
    pub old: Option<Vec<u8>>,
    /// The same in the new tree.
    pub new: Option<Vec<u8>>,
    /// Where the search goes on.
    pub next: u128,
}

impl ChangedPaths {
    /// A change with these paths.
    pub fn new(old: Option<Vec<u8>>, new: Option<Vec<u8>>) -> ChangedPaths {
        ChangedPaths { old, new, next: 0 }
    }
}
