//! Keys.

use core::fmt;
use core::ops::Range;

/// An item's key. Keys are ordered by object, then kind, then index, so all the items of an object
/// lie together.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(u128);

impl Key {
    /// The first key.
    pub const MIN: Key = Key(0);
    /// The last key.
    pub const MAX: Key = Key(u128::MAX);
    /// The greatest index.
    pub const MAX_INDEX: u64 = (1 << 56) - 1;

    /// The key with these parts. A greater index counts as [`MAX_INDEX`](Self::MAX_INDEX).
    #[inline]
    pub const fn new(object: u64, kind: u8, index: u64) -> Key {
        let index = if index > Self::MAX_INDEX { Self::MAX_INDEX } else { index };
        Key((object as u128) << 64 | (kind as u128) << 56 | index as u128)
    }

    /// The key with this place in the order.
    #[inline]
    pub const fn from_bits(bits: u128) -> Key {
        Key(bits)
    }

    /// The key's place in the order.
    #[inline]
    pub const fn bits(self) -> u128 {
        self.0
    }

    /// What the item belongs to, such as an inode.
    #[inline]
    pub const fn object(self) -> u64 {
        (self.0 >> 64) as u64
    }

    /// What sort of item it is.
    #[inline]
    pub const fn kind(self) -> u8 {
        (self.0 >> 56) as u8
    }

    /// Which one of that sort it is.
    #[inline]
    pub const fn index(self) -> u64 {
        self.0 as u64 & Self::MAX_INDEX
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "({}, {}, {})", self.object(), self.kind(), self.index())
    }
}

/// The objects whose numbers have the same high bits. The store [copies](crate::Store::copy),
/// compares and erases one as a whole, all but its first object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Keyspace(u64);

impl Keyspace {
    /// How many low bits number an object within its keyspace.
    pub const OBJECT_BITS: u32 = 36;
    const LOW_MASK: u64 = (1 << Self::OBJECT_BITS) - 1;

    /// The one that has `object`.
    #[inline]
    pub const fn of(object: u64) -> Keyspace {
        Keyspace(object & !Self::LOW_MASK)
    }

    /// Its key with the low bits of `key`.
    #[inline]
    pub const fn key(self, key: Key) -> Key {
        Key::new(self.0 | key.object() & Self::LOW_MASK, key.kind(), key.index())
    }

    pub(crate) const fn first_object(self) -> u64 {
        self.0
    }

    /// The keys that are copied.
    pub(crate) fn keys(self) -> Range<Key> {
        Key::new(self.0 + 1, 0, 0)..Key::new(self.0.saturating_add(Self::LOW_MASK + 1), 0, 0)
    }

    /// Its key for where a node of `from` ends, or its own end if the node reaches further.
    pub(crate) fn bound(self, high: Option<Key>, from: Keyspace) -> Key {
        high.filter(|high| *high < from.keys().end).map_or(self.keys().end, |high| self.key(high))
    }
}
