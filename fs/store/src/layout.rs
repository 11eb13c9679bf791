//! Where things lie on the device.
//!
//! The volume is cut into groups of 128 MiB. Each starts with eight fixed blocks, for the two
//! copies of its bitmap and of the tables above it. The first group also holds the superblocks and
//! the log. Every other block is allocated, to a node or to data.

use core::ops::Range;

use crate::numbers::BlockNumber;

/// The size of a block, and so of a node.
pub const BLOCK_BYTES: usize = wappa::pages::PAGE_BYTES;

pub(crate) const GROUP_BLOCKS: u64 = 8 * BLOCK_BYTES as u64;
pub(crate) const GROUP_HEADER_BLOCKS: u64 = 8;
pub(crate) const TABLE_ENTRIES: u64 = 512;
pub(crate) const SUPERBLOCKS: [BlockNumber; 2] = [BlockNumber::new(0), BlockNumber::new(1024)];
pub(crate) const LOG_START: BlockNumber = BlockNumber::new(SUPERBLOCKS[1].get() + 1);

/// 16 MiB.
pub(crate) const MIN_BLOCKS: u64 = 4096;
/// 32 TiB: what two levels of tables cover.
pub(crate) const MAX_BLOCKS: u64 = GROUP_BLOCKS * TABLE_ENTRIES * TABLE_ENTRIES;
const MIN_LOG_BLOCKS: u64 = 256;
/// Bounds the time that recovery takes.
const MAX_LOG_BLOCKS: u64 = 8192;

impl BlockNumber {
    /// In a reference to a node, this stands for no block. The real block zero holds a superblock.
    pub const NONE: BlockNumber = BlockNumber::new(0);

    /// The block that `bit` of a group's bitmap stands for.
    pub fn in_group(group: u64, bit: usize) -> BlockNumber {
        BlockNumber::new(group * GROUP_BLOCKS + bit as u64)
    }

    pub fn group(self) -> u64 {
        self.get() / GROUP_BLOCKS
    }

    /// The block's bit in its group's bitmap.
    pub fn bit(self) -> usize {
        (self.get() % GROUP_BLOCKS) as usize
    }

    pub fn offset_bytes(self) -> u64 {
        self.get() * BLOCK_BYTES as u64
    }
}

/// Consecutive blocks of the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Run {
    /// The first block.
    pub start: u64,
    /// The number of blocks.
    pub len: u32,
}

impl Run {
    /// The `len` blocks from `start`.
    pub const fn new(start: u64, len: u32) -> Run {
        Run { start, len }
    }

    /// The block after the last.
    pub const fn end(self) -> u64 {
        self.start.saturating_add(self.len as u64)
    }

    pub(crate) fn at(first: BlockNumber, len: usize) -> Run {
        Run::new(first.get(), len as u32)
    }

    pub(crate) fn first(self) -> BlockNumber {
        BlockNumber::new(self.start)
    }

    pub(crate) fn blocks(self) -> impl Iterator<Item = BlockNumber> {
        (self.start..self.end()).map(BlockNumber::new)
    }

    pub(crate) fn group(self) -> u64 {
        self.first().group()
    }

    /// The run's bits in its group's bitmap.
    pub(crate) fn bits(self) -> Range<usize> {
        let first = self.first().bit();
        first..first + self.len as usize
    }
}

#[derive(Clone, Copy, Debug, Hash)]
pub(crate) struct Layout {
    pub blocks: u64,
    pub log_blocks: u64,
}

impl Layout {
    /// The layout that `mkfs` gives to a device of `blocks`.
    pub fn for_device(blocks: u64) -> Layout {
        let ragged = blocks % GROUP_BLOCKS;
        let blocks = if ragged <= GROUP_HEADER_BLOCKS { blocks - ragged } else { blocks };
        Layout { blocks, log_blocks: (blocks / 128).clamp(MIN_LOG_BLOCKS, MAX_LOG_BLOCKS) }
    }

    pub fn is_valid(self) -> bool {
        (MIN_BLOCKS..=MAX_BLOCKS).contains(&self.blocks)
            && self.blocks == Layout::for_device(self.blocks).blocks
            && (MIN_LOG_BLOCKS..=MAX_LOG_BLOCKS.min(self.blocks / 4)).contains(&self.log_blocks)
    }

    pub fn groups(self) -> u64 {
        self.blocks.div_ceil(GROUP_BLOCKS)
    }

    /// The bits of a group's bitmap that stand for no allocatable block.
    pub fn fixed(self, group: u64) -> [Range<usize>; 3] {
        let log = SUPERBLOCKS[1].bit()..(LOG_START + self.log_blocks).bit();
        let end = self.blocks.saturating_sub(group * GROUP_BLOCKS).min(GROUP_BLOCKS) as usize;
        let log = if group == 0 { log } else { 0..0 };
        [0..GROUP_HEADER_BLOCKS as usize, log, end..GROUP_BLOCKS as usize]
    }

    /// How many allocatable blocks `groups` have.
    pub fn capacity(self, groups: Range<u64>) -> u64 {
        let end = groups.end.min(self.groups());
        if groups.start >= end {
            return 0;
        }
        let blocks = (end * GROUP_BLOCKS).min(self.blocks) - groups.start * GROUP_BLOCKS;
        let log = if groups.start == 0 { 1 + self.log_blocks } else { 0 };
        blocks - (end - groups.start) * GROUP_HEADER_BLOCKS - log
    }

    /// Whether `run` is not empty, and all of it is allocatable. It then lies within one group.
    #[inline]
    pub fn holds(self, run: Run) -> bool {
        run.len > 0
            && run.end() <= self.blocks
            && run.bits().start as u64 >= GROUP_HEADER_BLOCKS
            && run.bits().end as u64 <= GROUP_BLOCKS
            && (run.end() <= SUPERBLOCKS[1].get() || run.first() >= LOG_START + self.log_blocks)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn capacity_fixed_blocks_and_holds_agree() {
        for blocks in [MIN_BLOCKS, GROUP_BLOCKS + 8, GROUP_BLOCKS + 9, 3 * GROUP_BLOCKS - 1] {
            let layout = Layout::for_device(blocks);
            assert!(layout.is_valid());
            let held = (0..blocks).filter(|&block| layout.holds(Run::new(block, 1))).count();
            let fixed = (0..layout.groups()).flat_map(|group| layout.fixed(group)).flatten();
            assert_eq!(layout.capacity(0..u64::MAX), held as u64);
            assert_eq!(layout.groups() * GROUP_BLOCKS, (held + fixed.count()) as u64);
        }
    }
}
