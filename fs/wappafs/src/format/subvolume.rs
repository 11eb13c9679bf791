//! Subvolumes' numbers, and the item that records one.

use core::ops::RangeInclusive;

use wappa::{Context, Ino, Subvolume, Timestamp};
use wappa_store::{Key, Keyspace, Transaction, Tree};
use zerocopy::little_endian::{I64, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::{MAX_INO, kind, orphan_key};

const _: () = assert!(Subvolume::LOCAL_BITS == Keyspace::OBJECT_BITS);

/// The high bits of an inode number. The highest says that the subvolume is read-only, so a call
/// learns that with no lookup.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SubvolumeId(pub u64);

impl SubvolumeId {
    /// Is also the number of writable subvolumes that there can be, and of read-only ones.
    pub const READ_ONLY: u64 = (MAX_INO + 1) >> (Subvolume::LOCAL_BITS + 1);

    #[inline]
    pub fn of(ino: Ino) -> SubvolumeId {
        SubvolumeId(Subvolume::number_of(ino))
    }

    /// Whether it is the one with the volume's root, which has no record.
    #[inline]
    pub fn is_top(self) -> bool {
        self.0 == 0
    }

    #[inline]
    pub fn is_read_only(self) -> bool {
        self.0 & Self::READ_ONLY != 0
    }

    /// Whether it can have a record.
    pub fn is_valid(self) -> bool {
        (1..2 * Self::READ_ONLY).contains(&self.0)
    }

    /// Its inode with the local number of `ino`.
    #[inline]
    pub fn ino(self, ino: Ino) -> Ino {
        Ino(self.0 << Subvolume::LOCAL_BITS | Subvolume::local_number(ino))
    }

    pub fn inos(self) -> RangeInclusive<Ino> {
        self.ino(Ino::ROOT)..=self.ino(Ino(MAX_INO))
    }

    pub fn keyspace(self) -> Keyspace {
        Keyspace::of(self.inos().start().0)
    }

    /// The keys of all its inodes' items.
    pub fn keys(self) -> RangeInclusive<Key> {
        Key::new(self.inos().start().0, 0, 0)..=Key::from_bits(self.next_key().bits() - 1)
    }

    /// The first key after those.
    pub fn next_key(self) -> Key {
        Key::new(self.inos().end().0 + 1, 0, 0)
    }

    pub fn orphan_keys(self) -> RangeInclusive<Key> {
        orphan_key(*self.inos().start())..=orphan_key(*self.inos().end())
    }

    #[inline]
    pub fn record_key(self) -> Key {
        Key::new(0, kind::SUBVOLUME, self.0)
    }

    pub fn dead_key(self) -> Key {
        Key::new(0, kind::DEAD_SUBVOLUME, self.0)
    }
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Item {
    root: U64,
    limit_bytes: U64,
    created: I64,
    uuid: [u8; 16],
}

/// A subvolume that exists. After an `rmdir` of its root, it has only orphans left.
#[derive(Clone, Copy)]
pub(crate) struct Record {
    pub root: Ino,
    /// Zero stands for no limit.
    pub limit_bytes: u64,
    pub created: Timestamp,
    pub uuid: [u8; 16],
}

impl Record {
    pub fn new(cx: &Context, root: Ino) -> Record {
        let uuid = (u128::from(cx.random()) << 64 | u128::from(cx.random())).to_le_bytes();
        Record { root, limit_bytes: 0, created: cx.now(), uuid }
    }

    /// Changes the generations that hosts see, so that they never take an inode for one of an earlier
    /// subvolume with the same number.
    pub fn salt(&self) -> u32 {
        u32::from_le_bytes([0, 1, 2, 3].map(|index| self.uuid[index])) ^ self.created.0 as u32
    }

    #[inline]
    pub fn decode(key: Key, value: &[u8]) -> Option<Record> {
        let Item { root, limit_bytes, created, uuid } = Item::read_from_bytes(value).ok()?;
        let (root, id) = (Ino(root.get()), SubvolumeId(key.index()));
        let (limit_bytes, created) = (limit_bytes.get(), Timestamp(created.get()));
        let is_valid = id.is_valid() && id.inos().contains(&root);
        is_valid.then_some(Record { root, limit_bytes, created, uuid })
    }

    pub fn put(&self, transaction: &mut Transaction) {
        let item = Item {
            root: self.root.0.into(),
            limit_bytes: self.limit_bytes.into(),
            created: self.created.0.into(),
            uuid: self.uuid,
        };
        transaction.put(Tree::Durable, SubvolumeId::of(self.root).record_key(), item.as_bytes());
    }
}
