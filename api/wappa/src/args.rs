//! The arguments of the calls in [`FileSystem`](crate::FileSystem).

use alloc::vec::Vec;

use serde::{Deserialize, Serialize};

use crate::{Attr, DeviceNumber, FileType, Ino, InodeFlags, Mode, Name, Timestamp};

/// An extended attribute.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Xattr {
    /// The whole name, such as `user.colour`.
    pub name: Vec<u8>,
    /// The value.
    pub value: Vec<u8>,
}

impl Xattr {
    /// The longest name.
    pub const MAX_NAME_BYTES: usize = 255;
    /// The longest value, and the longest list of names.
    pub const MAX_VALUE_BYTES: usize = 64 << 10;
}

/// An inode to be made. The host has applied the umask, default ACLs and setgid inheritance.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct NewInode {
    /// Type and permissions.
    pub mode: Mode,
    /// The owner.
    pub uid: u32,
    /// The group.
    pub gid: u32,
    /// The device that a special file stands for.
    pub rdev: DeviceNumber,
    /// Flags inherited from the directory.
    pub flags: InodeFlags,
    /// ACLs and security labels, which must exist as soon as the inode does.
    pub xattrs: Vec<Xattr>,
}

impl NewInode {
    /// An inode with no device, flags or extended attributes.
    pub const fn new(mode: Mode, uid: u32, gid: u32) -> NewInode {
        let (rdev, flags) = (DeviceNumber(0), InodeFlags::empty());
        NewInode { mode, uid, gid, rdev, flags, xattrs: Vec::new() }
    }

    /// The attributes that the inode starts with.
    pub fn attr(&self, ino: Ino, now: Timestamp) -> Attr {
        let NewInode { mode, uid, gid, rdev, flags, .. } = *self;
        let (atime, mtime, ctime, btime) = (now, now, now, now);
        Attr { uid, gid, rdev, flags, atime, mtime, ctime, btime, ..Attr::new(ino, mode) }
    }
}

/// A rename.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Rename<'a> {
    /// The directory that holds the entry.
    pub from_dir: Ino,
    /// Its name there.
    #[serde(borrow)]
    pub from: Name<'a>,
    /// The directory that it moves to.
    pub to_dir: Ino,
    /// Its name there.
    #[serde(borrow)]
    pub to: Name<'a>,
    /// What happens to an entry that has the new name.
    pub mode: RenameMode,
    /// An inode to make under the old name in the same step, for overlayfs. It comes only with
    /// [`Features::WHITEOUT`](crate::Features::WHITEOUT), and never with an exchange.
    pub whiteout: Option<NewInode>,
}

impl<'a> Rename<'a> {
    /// A plain rename, which replaces.
    pub const fn new(from_dir: Ino, from: Name<'a>, to_dir: Ino, to: Name<'a>) -> Rename<'a> {
        Rename { from_dir, from, to_dir, to, mode: RenameMode::Replace, whiteout: None }
    }
}

/// What a rename does if the new name is taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RenameMode {
    /// Removes that entry, as `unlink` or `rmdir` would.
    Replace,
    /// Fails with `EEXIST`.
    NoReplace,
    /// Swaps the two entries. Both must exist.
    Exchange,
}

/// One entry of a listing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DirEntry<'a> {
    /// The name.
    #[serde(borrow)]
    pub name: Name<'a>,
    /// The inode that it names.
    pub ino: Ino,
    /// That inode's type.
    pub file_type: FileType,
    /// Where the listing goes on after this entry, even once the entry is gone. Never zero.
    /// 32-bit programs need it to be below 2<sup>31</sup> - 2.
    pub next: u64,
}

impl<'a> DirEntry<'a> {
    /// An entry with these fields.
    pub const fn new(name: Name<'a>, ino: Ino, file_type: FileType, next: u64) -> DirEntry<'a> {
        DirEntry { name, ino, file_type, next }
    }
}

bitflags::bitflags! {
    /// How a file is being opened. The host itself appends, truncates and syncs.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
    pub struct OpenFlags: u32 {
        /// For reading.
        const READ = 1;
        /// For writing.
        const WRITE = 2;
        /// With `O_APPEND`.
        const APPEND = 4;
        /// With `O_DIRECT`.
        const DIRECT = 8;
        /// To be executed.
        const EXECUTE = 16;
    }

    /// The rights that a caller asks for.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
    pub struct Access: u32 {
        /// To execute or search.
        const EXECUTE = 1;
        /// To write.
        const WRITE = 2;
        /// To read.
        const READ = 4;
    }
}

bitflags::bitflags! {
    /// What `poll` finds an open file ready for. The values are Linux's.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
    pub struct Ready: u32 {
        /// `POLLIN` and `POLLRDNORM`.
        const READ = 0x41;
        /// `POLLPRI`, by which files like those of sysfs say that they have changed.
        const PRIORITY = 0x2;
        /// `POLLOUT` and `POLLWRNORM`.
        const WRITE = 0x104;
        /// `POLLERR`.
        const ERROR = 0x8;
        /// `POLLHUP`.
        const HANGUP = 0x10;
    }
}

/// How the host caches the data of one open file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Caching {
    /// As [`Config::attr_lifetime`](crate::Config::attr_lifetime) says.
    AsConfigured,
    /// What earlier opens have cached is still right.
    Keep,
    /// What earlier opens have cached is dropped.
    Refresh,
    /// Every `read` and `write` of the program reaches the file system, whatever the file's size is
    /// said to be. A read may return less than was asked for, and nothing means the end. This suits
    /// a file whose size is unknown. A shared mapping of it may be refused.
    Uncached,
    /// The same, and as on a pipe, `lseek`, `pread` and `pwrite` fail with `ESPIPE`.
    Nonseekable,
}

/// What `setxattr` requires of the attribute beforehand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum XattrMode {
    /// Nothing.
    Either,
    /// That it is absent, or else `EEXIST`.
    Create,
    /// That it is present, or else `ENODATA`.
    Replace,
}

/// What `fallocate` does to its span.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Fallocate {
    /// Gives space to the holes.
    Allocate {
        /// Whether a span that ends past the file leaves the size alone.
        keep_size: bool,
    },
    /// Makes a hole. The size stays.
    Punch,
    /// Makes the span read as zeros, and gives it space.
    Zero {
        /// Whether a span that ends past the file leaves the size alone.
        keep_size: bool,
    },
}

/// What `seek` looks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Seek {
    /// `SEEK_DATA`.
    Data,
    /// `SEEK_HOLE`. The end of the file counts as one.
    Hole,
}

/// How far `sync` goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum SyncLevel {
    /// Everything so far survives a power cut.
    Durable,
    /// Also, the volume needs no recovery, and nothing is written until the next change. This is
    /// how a freeze begins.
    Settled,
}

/// The state of a byte-range lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LockKind {
    /// Shared.
    Read,
    /// Exclusive.
    Write,
    /// Not held.
    Unlock,
}

/// A byte-range lock of `fcntl`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Lock {
    /// Shared, exclusive or released.
    pub kind: LockKind,
    /// The first byte.
    pub first: u64,
    /// The last byte; `i64::MAX` stands for the end of the file, however it grows.
    pub last: u64,
    /// Who holds it. Locks of one owner never conflict.
    pub owner: u64,
    /// The process to report as the holder.
    pub pid: u32,
}

impl Lock {
    /// A lock with these fields.
    pub const fn new(kind: LockKind, first: u64, last: u64, owner: u64, pid: u32) -> Lock {
        Lock { kind, first, last, owner, pid }
    }
}

/// A change to the private storage that a base offers to layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PrivateChange<'a> {
    /// The key, up to [`MAX_KEY`](Self::MAX_KEY).
    pub key: u128,
    /// Its new value, or `None` to remove it.
    #[serde(borrow)]
    pub value: Option<&'a [u8]>,
    /// Whether `mknod`, `mkdir`, `symlink` and `tmpfile` complete the value with the inode that they
    /// make, which the layer cannot know beforehand. See [`inode_bytes`](Self::inode_bytes).
    pub ends_with_new_inode: bool,
}

impl<'a> PrivateChange<'a> {
    /// The greatest key.
    pub const MAX_KEY: u128 = (1 << 126) - 1;
    /// The longest value.
    pub const MAX_VALUE_BYTES: usize = 960;
    /// The most changes that one call can carry.
    pub const MAX_PER_CALL: usize = 16;

    /// A change with this key and value.
    pub const fn new(key: u128, value: Option<&'a [u8]>) -> PrivateChange<'a> {
        PrivateChange { key, value, ends_with_new_inode: false }
    }

    /// How a value names an inode: by its number and then its generation, both little-endian.
    pub fn inode_bytes(attr: &Attr) -> [u8; 12] {
        let mut bytes = [0; 12];
        bytes[..8].copy_from_slice(&attr.ino.0.to_le_bytes());
        bytes[8..].copy_from_slice(&attr.generation.to_le_bytes());
        bytes
    }
}
