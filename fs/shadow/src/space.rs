//! Which blocks are free, and handing them out.
//!
//! A block that was released since the checkpoint may be needed after a power cut, and the shadow
//! takes no checkpoint while it serves. So it hands out each block at most once, in one sweep round the volume.

use alloc::collections::{BTreeMap, VecDeque};
use alloc::vec::Vec;

use wappa::{Errno, Ino, Result, StatFs};

use crate::change::{MAX_INDEX, Run, Transaction, field, key, split};
use crate::disk::{BLOCK_BYTES, Disk, GROUP_BLOCKS};
use crate::draft::Draft;
use crate::{sharing::SHARES, subvolumes::READ_ONLY};

/// What wappafs needs free in order to change anything.
const UPKEEP_BLOCKS: u64 = 320;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Block {
    Free,
    Used,
    Released,
}

/// How the space has changed since the checkpoint.
#[derive(Default)]
pub struct Space {
    /// The runs' ends, by their starts.
    claimed: BTreeMap<u64, u64>,
    released: BTreeMap<u64, u64>,
    free_blocks: u64,
    released_blocks: u64,
    /// What the changed items will take in leaves.
    pub item_bytes: u64,
    pub has_shared: bool,
}

/// Where new blocks come from.
#[derive(Clone, Default)]
pub struct Placer {
    /// What is left to sweep. It counts on past the volume's end.
    pub sweep: Run,
    /// In a replay, what the recorded call claimed. It takes the sweep's place.
    pub recorded: Option<VecDeque<Run>>,
    /// In a replay, whether the recorded call released blocks, as a shadow's overwrite does.
    pub has_moved_data: bool,
    /// Where blocks of files are being written. They are claimed once that is done.
    pub placed: BTreeMap<(Ino, u64), u64>,
}

impl Space {
    pub fn new(disk: &Disk) -> Result<Space> {
        let free_blocks = disk.capacity().saturating_sub(disk.used_blocks()?);
        Ok(Space { free_blocks, ..Space::default() })
    }

    pub fn apply(&mut self, transaction: &Transaction) {
        let Transaction { items, claims, releases, shares } = transaction;
        self.has_shared |= shares;
        self.claimed.extend(claims.iter().map(|run| (run.start, run.end)));
        self.released.extend(releases.iter().map(|run| (run.start, run.end)));
        self.free_blocks = self.free_blocks.saturating_sub(count(claims));
        self.released_blocks += count(releases);
        self.item_bytes += items.values().flatten().map(|it| 20 + it.len() as u64).sum::<u64>();
    }

    pub fn claims(&self) -> impl Iterator<Item = Run> {
        self.claimed.iter().map(|(&start, &end)| start..end)
    }

    pub fn releases(&self) -> impl Iterator<Item = Run> {
        self.released.iter().map(|(&start, &end)| start..end)
    }

    /// Whether the nodes that change between two checkpoints could take all that is free.
    pub fn is_scarce(&self) -> bool {
        self.free_blocks < 32 << 10
    }

    /// A sweep that starts in the last group to have given blocks, since those before may be full.
    pub fn sweep(&self, disk: &Disk) -> Run {
        let start = self.claimed.keys().next_back().map_or(0, |block| block % disk.blocks);
        let start = start - start % GROUP_BLOCKS;
        start..start + disk.blocks
    }
}

pub fn count(runs: &[Run]) -> u64 {
    runs.iter().map(|run| run.end - run.start).sum()
}

impl Draft<'_> {
    pub fn require_allocatable(&self, run: &Run) -> Result<()> {
        let allocatable = self.volume.disk.allocatable(run.start);
        let fits = allocatable.start == run.start && run.end <= allocatable.end;
        require!(fits && !run.is_empty(), "the blocks {run:?} cannot hold data");
        Ok(())
    }

    /// What each block of `run` was before this call.
    pub fn block_states(&self, run: &Run) -> Result<Vec<Block>> {
        self.require_allocatable(run)?;
        let (space, bitmap) =
            (&self.volume.space, self.volume.disk.bitmap(run.start / GROUP_BLOCKS)?);
        let is_set = |bit: u64| bitmap[bit as usize / 8] >> (bit % 8) & 1 == 1;
        let state = |block| if is_set(block % GROUP_BLOCKS) { Block::Used } else { Block::Free };
        let mut states: Vec<Block> = run.clone().map(state).collect();
        let index = |block: u64| (block.clamp(run.start, run.end) - run.start) as usize;
        for (runs, state) in [(&space.claimed, Block::Used), (&space.released, Block::Released)] {
            for (&start, &end) in runs.range(..run.end).rev().take_while(|it| *it.1 > run.start) {
                states[index(start)..index(end)].fill(state);
            }
        }
        Ok(states)
    }

    /// From one to `most` free blocks. If they `replace` as many, even a full volume has some.
    pub fn take_blocks(&mut self, most: u64, replace: bool) -> Result<Run> {
        if let Some(recorded) = &mut self.placer.recorded {
            let run = recorded.pop_front().ok_or(Errno::ENOSPC)?;
            let end = run.end.min(run.start.saturating_add(most));
            if end < run.end {
                recorded.push_front(end..run.end);
            }
            return self.require_allocatable(&run).map(|()| run.start..end);
        }
        let room = if replace { self.free_beyond(UPKEEP_BLOCKS) } else { self.room()? };
        if room == 0 {
            return Err(Errno::ENOSPC);
        }
        self.sweep_for_blocks(most.min(room) as usize)
    }

    /// From one to `most` free blocks, even the last.
    pub fn sweep_for_blocks(&mut self, most: usize) -> Result<Run> {
        while !self.placer.sweep.is_empty() {
            let from = self.placer.sweep.start % self.volume.disk.blocks;
            let allocatable = self.volume.disk.allocatable(from);
            let states =
                if allocatable.is_empty() { Vec::new() } else { self.block_states(&allocatable)? };
            let taken = states.iter().take_while(|&&state| state != Block::Free).count();
            let free = states[taken..].iter().take(most).take_while(|&&it| it == Block::Free);
            let start = allocatable.start + taken as u64;
            let run = start..start + free.count() as u64;
            self.placer.sweep.start += run.end - from;
            if !run.is_empty() {
                return Ok(run);
            }
        }
        Err(Errno::ENOSPC)
    }

    /// How many blocks files may still take, or `ENOSPC` for none. A replayed call had its room.
    pub fn room(&self) -> Result<u64> {
        let room = self.statfs().blocks_available;
        if room > 0 || self.placer.recorded.is_some() { Ok(room) } else { Err(Errno::ENOSPC) }
    }

    /// How many blocks are free, beyond those `held_back` and those that the successor needs for nodes.
    fn free_beyond(&self, held_back: u64) -> u64 {
        self.free_blocks().saturating_sub(held_back + self.volume.space.item_bytes / BLOCK_BYTES)
    }

    fn free_blocks(&self) -> u64 {
        let drafted = count(&self.done.claims) + count(&self.step.claims);
        self.volume.space.free_blocks.saturating_sub(drafted + self.placer.placed.len() as u64)
    }

    pub fn statfs(&self) -> StatFs {
        let (disk, space, mut stats) = (&self.volume.disk, &self.volume.space, StatFs::default());
        stats.blocks = disk.capacity();
        stats.blocks_free = stats.blocks.min(self.free_blocks() + space.released_blocks);
        let margin = (disk.blocks / 100).clamp(2 * UPKEEP_BLOCKS, 16_384);
        stats.blocks_available = self.free_beyond(margin + self.room_for_unsharing());
        stats
    }

    /// What writable copies have set aside.
    fn room_for_unsharing(&self) -> u64 {
        let allowances =
            self.scan(key(SHARES, 0, 1)..=key(SHARES, 0, MAX_INDEX)).map_while(Result::ok);
        let writable = allowances.filter(|(key, _)| (split(*key).2 - 1) & READ_ONLY == 0);
        let nodes = writable
            .map(|(_, value)| field(&value, 8, 8).min(self.volume.disk.blocks))
            .sum::<u64>();
        nodes + (2 * nodes).min(self.volume.disk.blocks / 64)
    }
}
