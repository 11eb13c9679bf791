//! The directory entry item.
//!
//! A name's hash picks a bucket of sixteen indices, and the entry keeps the first that was vacant.
//! The index is also the entry's place in listings, so that is stable and fits in 31 bits. Buckets
//! start to overflow at some 400 million entries.

use core::ops::RangeInclusive;

use wappa::{FileType, Ino, Name, Subvolume};
use wappa_store::{Key, Transaction, Tree};

use super::{MAX_INO, NameHasher, SubvolumeId, kind};

const BUCKET_ENTRIES: u64 = 16;
/// One short of 2^27, which leaves room in 31 bits for `.` and `..`.
const BUCKETS: u64 = (1 << 27) - 1;
const TYPE_SHIFT: u32 = 56;

/// What a name refers to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Entry {
    pub ino: Ino,
    pub file_type: FileType,
}

impl Entry {
    /// The keys under which `name` can be in `dir`.
    #[inline]
    pub fn bucket(hasher: &NameHasher, dir: Ino, name: Name) -> RangeInclusive<Key> {
        let first = hasher.hash(name.as_bytes()) % BUCKETS * BUCKET_ENTRIES;
        Key::new(dir.0, kind::ENTRY, first)
            ..=Key::new(dir.0, kind::ENTRY, first + BUCKET_ENTRIES - 1)
    }

    /// The entry and its name, which is still to be checked.
    #[inline]
    pub fn decode(key: Key, value: &[u8]) -> Option<(Entry, &[u8])> {
        let (word, name) = value.split_first_chunk()?;
        let word = u64::from_le_bytes(*word);
        let (ino, file_type) =
            (Ino(word & MAX_INO), FileType::from_d_type((word >> TYPE_SHIFT) as u8)?);
        let ino = match SubvolumeId::of(ino) {
            id if id.is_top() && ino.0 > 0 => SubvolumeId::of(Ino(key.object())).ino(ino),
            _ => ino,
        };
        (ino > Ino::ROOT).then_some((Entry { ino, file_type }, name))
    }

    /// Only another subvolume's root is stored with its whole number, so that copies can share items.
    pub fn put(self, transaction: &mut Transaction, key: Key, name: Name) {
        let is_local = self.is_local_to(Ino(key.object()));
        let number = if is_local { Subvolume::local_number(self.ino) } else { self.ino.0 };
        let word = (self.file_type as u64) << TYPE_SHIFT | number;
        transaction.put_joined(Tree::Durable, key, &word.to_le_bytes(), name.as_bytes());
    }

    pub fn is_local_to(self, dir: Ino) -> bool {
        SubvolumeId::of(self.ino) == SubvolumeId::of(dir)
    }

    pub fn is_dir(self) -> bool {
        self.file_type == FileType::Directory
    }
}
