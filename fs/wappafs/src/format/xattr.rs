//! The items of an extended attribute.
//!
//! Its record is the lengths, the name and the value, cut into chunks. A chunk's index is made of
//! the name's hash, a slot that tells colliding names apart, and the chunk's number.

use alloc::vec::Vec;
use core::ops::RangeInclusive;

use wappa::{Ino, Xattr};
use wappa_store::Key;

use super::{CHUNK_BYTES, NameHasher, kind};

const CHUNK_BITS: u32 = 8;
const SLOT_BITS: u32 = 4;
const HASH_BITS: u32 = 44;
/// The value's length in 32 bits, and the name's in 8.
const LENGTHS_BYTES: usize = 5;

/// The first chunk of a record.
#[derive(Clone, Copy)]
pub(crate) struct XattrHead<'a> {
    pub name: &'a [u8],
    pub value_bytes: usize,
}

impl<'a> XattrHead<'a> {
    /// From one slot's first index to the next one's.
    pub const SLOT_INDICES: u64 = 1 << CHUNK_BITS;

    /// The keys under which `name` can be.
    pub fn bucket(hasher: &NameHasher, ino: Ino, name: &[u8]) -> RangeInclusive<Key> {
        let first = hasher.hash(name) >> (64 - HASH_BITS) << (SLOT_BITS + CHUNK_BITS);
        let last = first + (Self::SLOT_INDICES << SLOT_BITS) - 1;
        Key::new(ino.0, kind::XATTR, first)..=Key::new(ino.0, kind::XATTR, last)
    }

    pub fn is_at(key: Key) -> bool {
        key.index().is_multiple_of(Self::SLOT_INDICES)
    }

    pub fn decode(chunk: &'a [u8]) -> Option<XattrHead<'a>> {
        let (&[a, b, c, d, name_bytes], rest) = chunk.split_first_chunk::<LENGTHS_BYTES>()?;
        let value_bytes = u32::from_le_bytes([a, b, c, d]) as usize;
        let head = XattrHead { name: rest.get(..name_bytes.into())?, value_bytes };
        (head.is_valid() && chunk.len() == head.record_bytes().min(CHUNK_BYTES)).then_some(head)
    }

    pub fn is_valid(self) -> bool {
        (1..=Xattr::MAX_NAME_BYTES).contains(&self.name.len())
            && !self.name.contains(&0)
            && self.value_bytes <= Xattr::MAX_VALUE_BYTES
    }

    pub fn record_bytes(self) -> usize {
        LENGTHS_BYTES + self.name.len() + self.value_bytes
    }

    pub fn record(self, value: &[u8]) -> wappa::Result<Vec<u8>> {
        let mut record = Vec::new();
        record.try_reserve_exact(self.record_bytes())?;
        record.extend_from_slice(&(self.value_bytes as u32).to_le_bytes());
        record.push(self.name.len() as u8);
        record.extend_from_slice(self.name);
        record.extend_from_slice(value);
        Ok(record)
    }
}
