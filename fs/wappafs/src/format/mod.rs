//! The items that wappafs keeps in the store. `docs/internals/format.md` describes them for readers.
//!
//! Each `decode` checks all that can be checked of one item by itself.

mod checksums;
mod entry;
mod extent;
mod inode;
mod subvolume;
mod xattr;

pub(crate) use checksums::{Checksums, Region};
pub(crate) use entry::Entry;
pub(crate) use extent::{Backing, FileExtent};
pub(crate) use inode::{Inode, MAX_LINKS};
pub(crate) use subvolume::{Record, SubvolumeId};
pub(crate) use xattr::XattrHead;

use core::fmt;
use core::ops::RangeInclusive;

use siphasher::sip::SipHasher13;
use wappa::guard::Guarded;
use wappa::{Errno, Ino, log};
use wappa_store::{Key, Run, Schema, Transaction, Tree};

/// The first version with checksums, inline data, shared blocks and subvolumes. A volume of
/// version 1 has no such items.
pub(crate) const CHECKSUMS_VERSION: u32 = 2;
pub(crate) const SCHEMA: Schema = schema(CHECKSUMS_VERSION);

pub(crate) const fn schema(version: u32) -> Schema {
    let mut schema = Schema::new("wappafs", version);
    schema.store_version = version;
    schema.shares_object = Some(3 * (MAX_INO + 1));
    schema.run_of = run_of;
    schema.read_only_bits = SubvolumeId::READ_ONLY << wappa::Subvolume::LOCAL_BITS;
    schema.counted = Some(Key::new(MAX_INO, kind::INODE, 0));
    schema
}

/// The blocks that an item holds.
fn run_of(key: Key, value: &[u8]) -> Option<Run> {
    let is_extent = key.kind() == kind::EXTENT && key < FIRST_PRIVATE_KEY;
    Some(FileExtent::decode(Tree::Durable, key, value).filter(|_| is_extent)?.run)
}

pub(crate) const BLOCK_BYTES: u64 = wappa_store::BLOCK_BYTES as u64;
/// 1 EiB.
pub(crate) const MAX_FILE_BYTES: u64 = 1 << 60;
pub(crate) const MAX_FILE_BLOCKS: u64 = MAX_FILE_BYTES / BLOCK_BYTES;
pub(crate) const MAX_INO: u64 = Key::MAX_INDEX;
pub(crate) const MAX_TARGET_BYTES: u64 = 4095;
/// What is longer than this is cut into chunks, under consecutive keys.
pub(crate) const CHUNK_BYTES: usize = Transaction::MAX_VALUE_BYTES;

/// The kinds of item. The first four belong to object zero, and the others to an inode.
pub(crate) mod kind {
    /// Where to look for unused numbers, of inodes and of subvolumes. These are only hints, and may
    /// be missing.
    pub const NEXT_INO: u8 = 0;
    /// An inode with no name, or with extents past its end. The index is its number.
    pub const ORPHAN: u8 = 1;
    /// A subvolume that exists. The index is its number.
    pub const SUBVOLUME: u8 = 2;
    /// One whose items are to be erased, since it was deleted or is not finished.
    pub const DEAD_SUBVOLUME: u8 = 3;
    pub const INODE: u8 = 16;
    /// In the scratch tree only: how many blocks the file's extents there add up to.
    pub const PENDING: u8 = 17;
    pub const XATTR: u8 = 32;
    /// A chunk of a symbolic link's target.
    pub const TARGET: u8 = 48;
    pub const ENTRY: u8 = 64;
    /// The bytes of a file's first block, if no extent holds them.
    pub const INLINE: u8 = 72;
    pub const EXTENT: u8 = 80;
    pub const CHECKSUMS: u8 = 96;
}

pub(crate) const NEXT_INO_KEY: Key = Key::new(0, kind::NEXT_INO, 0);
pub(crate) const NEXT_SUBVOLUME_KEY: Key = Key::new(0, kind::NEXT_INO, 1);
/// The keys from here on are the layers' private storage.
pub(crate) const FIRST_PRIVATE_KEY: Key = Key::from_bits(3 << 126);

pub(crate) fn orphan_key(ino: Ino) -> Key {
    Key::new(0, kind::ORPHAN, ino.0)
}

pub(crate) fn inline_key(ino: Ino) -> Key {
    Key::new(ino.0, kind::INLINE, 0)
}

/// The keys of one kind that `object` can have, from index `first`.
pub(crate) fn keys_from(object: u64, kind: u8, first: u64) -> RangeInclusive<Key> {
    Key::new(object, kind, first)..=Key::new(object, kind, Key::MAX_INDEX)
}

/// Hashes names with the volume's secret key, so that nobody can make them collide on purpose.
pub(crate) struct NameHasher(Guarded<[u8; 16]>);

impl NameHasher {
    pub fn new(key: &[u8; 16]) -> NameHasher {
        NameHasher(Guarded::new(*key))
    }

    #[inline]
    fn hash(&self, name: &[u8]) -> u64 {
        SipHasher13::new_with_key(&self.0).hash(name)
    }
}

/// Shows a key as what its item is, such as "entry 7 of directory 2".
pub(crate) struct ItemName(pub Key);

impl fmt::Display for ItemName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (key, object, index) = (self.0, self.0.object(), self.0.index());
        match key.kind() {
            kind::SUBVOLUME if object == 0 => write!(f, "subvolume {index}"),
            _ if object == 0 => write!(f, "item {key:?}"),
            kind::INODE if index == 0 => write!(f, "inode {object}"),
            kind::ENTRY => write!(f, "entry {index} of directory {object}"),
            kind::EXTENT => write!(f, "the extent up to block {index} of inode {object}"),
            kind::INLINE => write!(f, "the inline data of inode {object}"),
            kind::CHECKSUMS => write!(f, "checksum item {index} of inode {object}"),
            kind::XATTR => write!(f, "an extended attribute of inode {object}"),
            _ => write!(f, "item {key:?}"),
        }
    }
}

/// Logs what is wrong with an item, in the words that `fsck` uses, and returns the error for that.
#[cold]
pub(crate) fn damaged(key: Key, flaw: &str) -> Errno {
    log::error!("{} {flaw}; unmount and run fsck", ItemName(key));
    Errno::EUCLEAN
}

/// The same, for an item that cannot be decoded.
#[cold]
pub(crate) fn malformed(key: Key) -> Errno {
    damaged(key, "is malformed")
}
