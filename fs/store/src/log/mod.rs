//! The redo log: a ring of blocks that holds the transactions since the last checkpoint.
//!
//! Transactions wait in memory, and a *commit* writes all that are pending. It starts on a new
//! block, so a torn write cannot harm an earlier commit. Its checksum covers it whole and continues
//! from its predecessor's, and its header repeats its position and a nonce that each mount draws
//! anew. So recovery accepts exactly a prefix of this mount's commits: never a torn one, one that
//! follows a lost one, or one left over from an earlier lap, mount or volume.
//!
//! The device may reorder writes. A commit that exposes data therefore flushes before it is
//! written, unless it [lists that data](expected). Every commit flushes afterwards.

mod buffer;
mod commit;
mod expected;
mod group;
mod lanes;
mod ledger;
mod pending;
mod replay;
mod resume;

pub(crate) use buffer::Postponed;
pub(crate) use expected::{Expectation, Expected, ListedObjects};
pub(crate) use group::GroupCommit;
pub(crate) use lanes::Lanes;
pub(crate) use ledger::Ledger;
pub(crate) use pending::Pending;
pub(crate) use replay::Replay;

use core::ops::Range;

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::layout::{BLOCK_BYTES, LOG_START, Layout};
use crate::numbers::{BlockNumber, TransactionNumber};

/// Each transaction in a commit is preceded by its length.
const LENGTH_BYTES: usize = size_of::<u32>();
const HEADER_BYTES: usize = size_of::<Header>();

/// A place in the log where a commit starts, with what it takes to recognise that commit.
#[derive(Clone, Copy, Default, PartialEq, Hash, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Mark {
    pub nonce: U64,
    /// In blocks. It does not wrap around with the ring.
    pub position: U64,
    /// The checksum of the commit before.
    pub chain: U32,
}

/// The part of the log that recovery would read.
#[derive(Clone, Copy, Hash)]
pub(crate) struct Live {
    pub start: Mark,
    pub end: Mark,
}

impl Live {
    pub fn blocks(self) -> u64 {
        (self.end.position - self.start.position).get()
    }
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Header {
    checksum: U32,
    /// The length of the transactions that follow.
    payload_bytes: U32,
    nonce: U64,
    position: U64,
    first_sequence: TransactionNumber,
}

impl Mark {
    /// The mark after a commit made at this mark, whose header and payload `slices` hold in order.
    fn after<'a>(self, slices: impl IntoIterator<Item = &'a [u8]>) -> Mark {
        let (mut chain, mut len) = (self.chain.get(), 0);
        for slice in slices {
            let checksum_bytes = if len == 0 { size_of::<U32>() } else { 0 };
            chain = wappa::crc32c(chain, &slice[checksum_bytes..]);
            len += slice.len();
        }
        let position = self.position + len.div_ceil(BLOCK_BYTES) as u64;
        Mark { position, chain: chain.into(), ..self }
    }
}

impl Layout {
    /// The most that a commit may hold.
    pub fn max_payload_bytes(self) -> usize {
        (self.log_blocks as usize * BLOCK_BYTES / 4).min(1 << 20)
    }

    fn max_commit_blocks(self) -> usize {
        (HEADER_BYTES + self.max_payload_bytes()).div_ceil(BLOCK_BYTES)
    }

    /// The one or two parts of the ring that `blocks` from `position` fall in: the first block of
    /// each, and which of the bytes go there.
    fn log_ranges(
        self,
        position: u64,
        blocks: usize,
    ) -> impl Iterator<Item = (BlockNumber, Range<usize>)> {
        let offset = position % self.log_blocks;
        let cut = blocks.min((self.log_blocks - offset) as usize) * BLOCK_BYTES;
        let ranges = [(LOG_START + offset, 0..cut), (LOG_START, cut..blocks * BLOCK_BYTES)];
        ranges.into_iter().filter(|(_, bytes)| !bytes.is_empty())
    }
}
