//! Data that a commit expects on the device, which saves the flush before it.
//!
//! A commit that exposes a few blocks of data lists their checksums. Recovery reads those blocks if
//! the commit is the log's last, and treats it as torn unless all have arrived. So a block that the
//! last commit lists must not be overwritten until a later commit is durable.

use alloc::vec::Vec;
use core::mem;
use core::ops::RangeInclusive;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use wappa::{Checksum, guard::Guarded};
use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::LENGTH_BYTES;
use crate::engine::Engine;
use crate::error::Result;
use crate::numbers::BlockNumber;
use crate::{Key, memory};

/// Beyond this, a second flush costs little beside the data itself.
const MAX_BLOCKS: usize = 128;
/// Is set in the first word of a commit's payload if that counts listed blocks.
const LIST_FLAG: u32 = 1 << 31;

/// A block in a commit's list.
#[derive(Clone, Copy, Hash, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Listed {
    block: BlockNumber,
    crc: U32,
    len: U16,
}

/// A block of data that a transaction exposes.
#[derive(Clone, Copy, Hash)]
pub(crate) struct Expectation {
    /// What the file system calls the block.
    name: Key,
    listed: Listed,
}

impl Expectation {
    pub fn new(name: Key, block: u64, checksum: Checksum) -> Expectation {
        let (block, crc, len) = (block.into(), checksum.crc.into(), U16::new(checksum.len as u16));
        Expectation { name, listed: Listed { block, crc, len } }
    }
}

type Expectations = Vec<Guarded<Expectation>>;

/// What the commits expect. Its lock is taken after that of `pending`.
#[derive(Default)]
pub(crate) struct Expected {
    /// Those of the transactions that wait for a commit.
    waiting: Expectations,
    /// Those of the commit that is being written.
    writing: Expectations,
    /// Those of the last commit. `None` if an earlier instance wrote that.
    committed: Option<Expectations>,
    /// Whether the next commit is to be written even if it has no transactions.
    is_commit_needed: bool,
}

impl Expected {
    pub fn is_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Starts a commit whose transactions leave `room` bytes, and returns its list. That may have
    /// no bytes, and then `after_data` says whether the commit must flush first.
    pub fn take_list(&mut self, after_data: &mut bool, room: usize) -> Vec<u8> {
        *after_data |= LENGTH_BYTES + self.waiting.len() * size_of::<Listed>() > room;
        if *after_data {
            self.waiting.clear();
        }
        mem::swap(&mut self.waiting, &mut self.writing);
        self.waiting.clear();
        let is_needed = mem::take(&mut self.is_commit_needed) && room >= LENGTH_BYTES;
        if self.writing.is_empty() && !is_needed {
            return Vec::new();
        }
        let mut list = Vec::with_capacity(LENGTH_BYTES + self.writing.len() * size_of::<Listed>());
        list.extend((LIST_FLAG | self.writing.len() as u32).to_le_bytes());
        self.writing.iter().for_each(|it| list.extend_from_slice(it.listed.as_bytes()));
        list
    }

    /// Notes that the log is empty.
    pub fn start_afresh(&mut self) {
        self.committed = Some(Vec::new());
    }
}

/// A bit for the objects in the names of [`Expected`], so that most overwrites need not lock that.
/// The other half of the word has the complement, which shows a stray write.
pub(crate) struct ListedObjects(AtomicU64);

/// Any may be, until this instance has written a commit.
impl Default for ListedObjects {
    fn default() -> ListedObjects {
        ListedObjects(u64::from(u32::MAX).into())
    }
}

impl ListedObjects {
    fn bit(name: Key) -> u32 {
        1 << (name.object() % u64::from(u32::BITS))
    }

    fn get(&self) -> u32 {
        let word = self.0.load(Relaxed);
        memory::verify("the listed objects", || (word >> 32) as u32 == !(word as u32));
        word as u32
    }

    fn set(&self, bits: u32) {
        self.0.store(u64::from(!bits) << 32 | u64::from(bits), Relaxed);
    }

    fn may_be_in(&self, names: &RangeInclusive<Key>) -> bool {
        names.start().object() != names.end().object()
            || self.get() & ListedObjects::bit(*names.start()) != 0
    }
}

/// Splits a commit's payload into its list and its transactions, unless it is malformed.
pub(super) fn split_payload(payload: &[u8]) -> Option<(&[Listed], &[u8])> {
    match payload.split_first_chunk().map(|(word, rest)| (u32::from_le_bytes(*word), rest)) {
        Some((word, rest)) if word & LIST_FLAG != 0 => {
            <[Listed]>::ref_from_prefix_with_elems(rest, (word & !LIST_FLAG) as usize).ok()
        }
        _ => Some((&[], payload)),
    }
}

impl Engine {
    /// Notes what a transaction expects. If that is too much, the commit must flush instead.
    pub fn expect(&self, blocks: &[Expectation]) -> bool {
        let waiting = &mut self.expected.lock().waiting;
        let fits = waiting.len() + blocks.len() <= MAX_BLOCKS;
        if fits {
            waiting.extend(blocks.iter().copied().map(Guarded::new));
            let bits = blocks.iter().map(|it| ListedObjects::bit(it.name));
            self.listed_objects.set(bits.fold(self.listed_objects.get(), |all, bit| all | bit));
        }
        fits
    }

    /// Notes that the commit is durable.
    pub(super) fn expect_committed(&self) {
        let Expected { waiting, writing, committed, .. } = &mut *self.expected.lock();
        let committed = committed.get_or_insert_default();
        mem::swap(committed, writing);
        writing.clear();
        let bits = waiting.iter().chain(&*committed).map(|it| ListedObjects::bit(it.name));
        self.listed_objects.set(bits.fold(0, |all, bit| all | bit));
    }

    /// Makes sure that recovery does not depend on the present contents of the blocks in `names`.
    pub fn stop_expecting(&self, names: RangeInclusive<Key>) -> Result<()> {
        if !self.listed_objects.may_be_in(&names) {
            return Ok(());
        }
        let has_any = |list: &Expectations| list.iter().any(|it| names.contains(&it.name));
        let is_listed = {
            let mut pending = self.pending.lock();
            let mut expected = self.expected.lock();
            pending.after_data |= has_any(&expected.waiting);
            let is_listed =
                has_any(&expected.writing) || expected.committed.as_ref().is_none_or(has_any);
            expected.is_commit_needed |= is_listed;
            is_listed
        };
        if is_listed { self.try_commit() } else { Ok(()) }
    }

    /// Whether the device has the listed data. A block that cannot be read gives no reason to drop
    /// a commit that may have been acknowledged.
    pub(super) fn has_arrived(&self, list: &[Listed]) -> bool {
        list.iter().all(|listed| {
            let checksum = Checksum { crc: listed.crc.get(), len: listed.len.get().into() };
            listed.block.get() >= self.layout().blocks
                || self.disk.read_block(listed.block).map_or(true, |it| checksum.matches(&it))
        })
    }
}
