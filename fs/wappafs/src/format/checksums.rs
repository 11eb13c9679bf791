//! The items for checksums of file data: the checksums themselves, and the regions that are being
//! overwritten.

use core::ops::{Range, RangeInclusive};

use wappa::{Checksum, Ino};
use wappa_store::{Key, Transaction, Tree};
use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use super::{BLOCK_BYTES, MAX_FILE_BLOCKS, MAX_INO, kind};

/// An overwrite logs a whole item, so items are short.
const ITEM_BLOCKS: u64 = 64;
/// 16 MiB. A larger region needs fewer commits, but more has to be read again after a crash.
const REGION_BLOCKS: u64 = 4096;

#[derive(Clone, Copy, PartialEq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Slot {
    crc: U32,
    len: U16,
}

impl Slot {
    #[inline]
    fn checksum(self) -> Checksum {
        Checksum { crc: self.crc.get(), len: self.len.get().into() }
    }
}

/// The checksums of a row of blocks, which are one item.
pub(crate) struct Checksums {
    pub key: Key,
    slots: [Slot; ITEM_BLOCKS as usize],
    /// How many slots the stored item has. The rest are empty.
    stored: usize,
    /// How many may be in use.
    used: usize,
}

impl Checksums {
    /// The key of the item for `block`.
    #[inline]
    pub fn key(ino: Ino, block: u64) -> Key {
        Key::new(ino.0, kind::CHECKSUMS, block / ITEM_BLOCKS)
    }

    /// The keys of the items for `blocks`, of which there is at least one.
    #[inline]
    pub fn keys(ino: Ino, blocks: &Range<u64>) -> RangeInclusive<Key> {
        Checksums::key(ino, blocks.start)..=Checksums::key(ino, blocks.end - 1)
    }

    /// The blocks that the item under `key` is for.
    #[inline]
    pub fn blocks(key: Key) -> Range<u64> {
        key.index() * ITEM_BLOCKS..(key.index() + 1) * ITEM_BLOCKS
    }

    /// A stored item's checksums, from its first block on, unless it is malformed.
    #[inline]
    pub fn stored(value: &[u8]) -> Option<impl Iterator<Item = Checksum>> {
        Some(slots(value)?.iter().map(|slot| slot.checksum()))
    }

    /// An item with no checksums.
    #[inline]
    pub fn empty(key: Key) -> Checksums {
        Checksums { key, slots: FromZeros::new_zeroed(), stored: 0, used: 0 }
    }

    /// Takes the checksums from a stored item, and returns whether that was well formed.
    pub fn load(&mut self, value: &[u8]) -> bool {
        let Some(slots) = slots(value) else { return false };
        self.slots[..slots.len()].copy_from_slice(slots);
        (self.stored, self.used) = (slots.len(), slots.len());
        true
    }

    #[inline]
    pub fn get(&self, block: u64) -> Checksum {
        self.slots[(block % ITEM_BLOCKS) as usize].checksum()
    }

    #[inline]
    pub fn set(&mut self, block: u64, checksum: Checksum) {
        let index = (block % ITEM_BLOCKS) as usize;
        let len = checksum.len.min(BLOCK_BYTES as u32) as u16;
        self.slots[index] = Slot { crc: checksum.crc.into(), len: len.into() };
        self.used = self.used.max(index + 1);
    }

    /// Removes the checksums of `blocks`, which may reach beyond the item.
    pub fn clear(&mut self, blocks: Range<u64>) {
        let own = Checksums::blocks(self.key);
        let index = |block: u64| (block.clamp(own.start, own.end) - own.start) as usize;
        self.slots[index(blocks.start)..index(blocks.end)].zero();
    }

    /// Whether `put` would need more room than the stored item has.
    pub fn has_grown(&self) -> bool {
        self.len() > self.stored
    }

    /// Removes the checksums for which the stored item has no room.
    pub fn undo_growth(&mut self) {
        self.slots[self.stored..].zero();
    }

    /// Puts the item, or deletes it if it has no checksums left.
    pub fn put(&self, transaction: &mut Transaction) {
        match self.len() {
            0 if self.stored == 0 => {}
            0 => transaction.delete(Tree::Durable, self.key),
            len => transaction.put(Tree::Durable, self.key, self.slots[..len].as_bytes()),
        }
    }

    fn len(&self) -> usize {
        self.slots[..self.used].iter().rposition(|slot| slot.len != 0).map_or(0, |last| last + 1)
    }
}

#[inline]
fn slots(value: &[u8]) -> Option<&[Slot]> {
    <[Slot]>::ref_from_bytes(value).ok().filter(|slots| slots.len() <= ITEM_BLOCKS as usize)
}

/// A part of a file, for which one empty item can say that it is being overwritten. Those items lie
/// together, so that a mount finds them at once.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Region(pub Key);

impl Region {
    const FIRST_OBJECT: u64 = 2 * (MAX_INO + 1);
    pub const KEYS: RangeInclusive<Key> = Key::new(Region::FIRST_OBJECT, 0, 0)
        ..=Key::new(Region::FIRST_OBJECT + MAX_INO, 0, MAX_FILE_BLOCKS / REGION_BLOCKS);

    /// The one that holds `block`.
    pub fn of(ino: Ino, block: u64) -> Region {
        Region(Key::new(Region::FIRST_OBJECT + ino.0, 0, block / REGION_BLOCKS))
    }

    pub fn ino(self) -> Ino {
        Ino(self.0.object() & MAX_INO)
    }

    pub fn blocks(self) -> Range<u64> {
        let first = self.0.index().min(MAX_FILE_BLOCKS / REGION_BLOCKS) * REGION_BLOCKS;
        first..first + REGION_BLOCKS
    }
}
