//! The extent item, which describes a run of blocks of a file.
//!
//! Its index is the extent's last block, so the first item at or after a block is the one that can
//! hold it.

use core::ops::Range;

use wappa::Ino;
use wappa_store::{Key, Run, Transaction, Tree};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::{MAX_FILE_BLOCKS, kind};

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Item {
    start: U64,
    len: U32,
    backing: U32,
}

/// What backs an extent. All but the first two are only ever in the scratch tree: a crash
/// forgets them, which is right, since their data is not on the device yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Backing {
    /// Blocks that hold data.
    Written = 0,
    /// Blocks that read as zeros.
    Unwritten = 1,
    /// Reserved space, for which no blocks are chosen yet.
    Reserved = 2,
    /// Blocks that data is on its way to.
    Placed = 3,
    /// Placed blocks, with a reservation for the copy-on-write that is to follow.
    PlacedAndReserved = 4,
    /// Only for a lease: unwritten blocks that hold zeros, or data on its way to the file.
    Zeroed = 5,
}

impl Backing {
    const ALL: [Backing; 6] = [
        Backing::Written,
        Backing::Unwritten,
        Backing::Reserved,
        Backing::Placed,
        Backing::PlacedAndReserved,
        Backing::Zeroed,
    ];

    pub fn tree(self) -> Tree {
        match self {
            Backing::Written | Backing::Unwritten => Tree::Durable,
            _ => Tree::Scratch,
        }
    }

    pub fn is_placed(self) -> bool {
        matches!(self, Backing::Placed | Backing::PlacedAndReserved)
    }
}

/// Consecutive blocks of a file that are backed alike. One in the scratch tree is called *pending*.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct FileExtent {
    /// The first block in the file.
    pub first: u64,
    /// The blocks on the device. For a reservation, only the length counts.
    pub run: Run,
    pub backing: Backing,
}

impl FileExtent {
    /// The longest reservation. Runs on the device are shorter anyway.
    pub const MAX_BLOCKS: u64 = 1 << 30;

    pub fn reservation(first: u64, blocks: u64) -> FileExtent {
        FileExtent { first, run: Run::new(0, blocks as u32), backing: Backing::Reserved }
    }

    /// The caller must still check that the run lies within the volume.
    #[inline]
    pub fn decode(tree: Tree, key: Key, value: &[u8]) -> Option<FileExtent> {
        let item = Item::ref_from_bytes(value).ok()?;
        let backing = *Backing::ALL.get(item.backing.get() as usize)?;
        let run = Run::new(item.start.get(), item.len.get());
        let first = (key.index() + 1).checked_sub(run.len.into())?;
        let is_valid = backing.tree() == tree && run.len > 0 && key.index() < MAX_FILE_BLOCKS;
        is_valid.then_some(FileExtent { first, run, backing })
    }

    pub fn put(self, transaction: &mut Transaction, ino: Ino) {
        let (start, len) = (self.run.start.into(), self.run.len.into());
        let item = Item { start, len, backing: U32::new(self.backing as u32) };
        transaction.put(self.backing.tree(), self.key(ino), item.as_bytes());
    }

    pub fn delete(self, transaction: &mut Transaction, ino: Ino) {
        transaction.delete(self.backing.tree(), self.key(ino));
    }

    pub fn blocks(self) -> u64 {
        self.run.len.into()
    }

    /// The block in the file after the last.
    pub fn end(self) -> u64 {
        self.first + self.blocks()
    }

    /// The part that lies in `blocks` of the file. It may be empty.
    pub fn within(self, blocks: Range<u64>) -> FileExtent {
        let first = blocks.start.clamp(self.first, self.end());
        let len = (blocks.end.clamp(first, self.end()) - first) as u32;
        let start = if self.backing == Backing::Reserved {
            0
        } else {
            self.run.start + (first - self.first)
        };
        FileExtent { first, run: Run::new(start, len), ..self }
    }

    /// This extent and the next as one, if they can be.
    pub fn joined(self, next: FileExtent) -> Option<FileExtent> {
        let follows = self.backing == Backing::Reserved || self.run.end() == next.run.start;
        let blocks = self.blocks() + next.blocks();
        (self.backing == next.backing
            && self.end() == next.first
            && follows
            && blocks <= Self::MAX_BLOCKS)
            .then(|| FileExtent { run: Run::new(self.run.start, blocks as u32), ..self })
    }

    pub fn key(self, ino: Ino) -> Key {
        Key::new(ino.0, kind::EXTENT, self.end() - 1)
    }
}
