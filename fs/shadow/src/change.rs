//! Keys and transactions, and the log's encoding of them.

use alloc::{collections::BTreeMap, vec::Vec};
use core::ops::{Range, RangeInclusive};

use wappa::{Ino, Result};

pub type Key = u128;
/// Items by key. `None` stands for one that was deleted.
pub type Items = BTreeMap<Key, Option<Vec<u8>>>;
/// Blocks in a row.
pub type Run = Range<u64>;

pub const MAX_INDEX: u64 = (1 << 56) - 1;
pub const MAX_VALUE_BYTES: usize = 960;
pub const FIRST_PRIVATE_KEY: Key = 3 << 126;

const PUT: u8 = 1;
const DELETE: u8 = 2;
const CLAIM: u8 = 3;
const RELEASE: u8 = 4;
const SHARE: u8 = 5;

pub const fn key(object: Ino, kind: u8, index: u64) -> Key {
    (object.0 as Key) << 64 | (kind as Key) << 56 | index as Key
}

/// A key's object, kind and index.
pub fn split(key: Key) -> (Ino, u8, u64) {
    (Ino((key >> 64) as u64), (key >> 56) as u8, key as u64 & MAX_INDEX)
}

/// An object's keys of one kind, from `index` on.
pub fn keys_from(object: Ino, kind: u8, index: u64) -> RangeInclusive<Key> {
    key(object, kind, index)..=key(object, kind, MAX_INDEX)
}

pub fn keys_of(object: Ino) -> RangeInclusive<Key> {
    key(object, 0, 0)..=key(object, u8::MAX, MAX_INDEX)
}

/// Collecting a map would sort, which takes more stack than the kernel has.
pub fn inserted<K: Ord, V>(entries: impl Iterator<Item = (K, V)>) -> BTreeMap<K, V> {
    let mut map = BTreeMap::new();
    map.extend(entries);
    map
}

/// The little-endian number in `len` bytes at `offset`. Missing bytes count as zeros.
pub fn field(bytes: &[u8], offset: usize, len: usize) -> u64 {
    bytes.iter().skip(offset).take(len).rfold(0, |high, &byte| high << 8 | u64::from(byte))
}

pub fn key_in(bytes: &[u8]) -> Key {
    Key::from(field(bytes, 8, 8)) << 64 | Key::from(field(bytes, 0, 8))
}

/// Takes `len` bytes off the front.
pub fn take<'a>(bytes: &mut &'a [u8], len: u64) -> Result<&'a [u8]> {
    bytes.split_off(..len as usize).ok_or_else(|| violated!("a field of {len} bytes is cut short"))
}

#[derive(Default)]
pub struct Transaction {
    pub items: Items,
    pub claims: Vec<Run>,
    pub releases: Vec<Run>,
    /// Whether it gives blocks one more owner, which the shadow itself never does.
    pub shares: bool,
}

impl Transaction {
    pub fn decode(mut bytes: &[u8]) -> Result<Transaction> {
        let mut this = Transaction::default();
        while let Some(&tag) = bytes.split_off_first() {
            match tag {
                PUT => {
                    let head = take(&mut bytes, 18)?;
                    let value = take(&mut bytes, field(head, 16, 2))?;
                    this.items.insert(key_in(head), Some(value.into()));
                }
                DELETE => _ = this.items.insert(key_in(take(&mut bytes, 16)?), None),
                CLAIM | RELEASE => {
                    let run = take(&mut bytes, 12)?;
                    let (first, count) = (field(run, 0, 8), field(run, 8, 4));
                    let runs = if tag == CLAIM { &mut this.claims } else { &mut this.releases };
                    runs.push(first..first.saturating_add(count));
                }
                SHARE => this.shares = take(&mut bytes, 12).map(|_| true)?,
                _ => return Err(violated!("a change has the tag {tag}")),
            }
        }
        Ok(this)
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        for (key, value) in &self.items {
            bytes.push(if value.is_some() { PUT } else { DELETE });
            bytes.extend(key.to_le_bytes());
            if let Some(value) = value {
                bytes.extend((value.len() as u16).to_le_bytes());
                bytes.extend(value);
            }
        }
        for (tag, runs) in [(CLAIM, &self.claims), (RELEASE, &self.releases)] {
            for run in runs {
                bytes.push(tag);
                bytes.extend(run.start.to_le_bytes());
                bytes.extend(((run.end - run.start) as u32).to_le_bytes());
            }
        }
        bytes
    }

    pub fn append(&mut self, later: Transaction) {
        self.items.extend(later.items);
        self.claims.extend(later.claims);
        self.releases.extend(later.releases);
    }
}
