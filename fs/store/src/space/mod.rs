//! Free space.
//!
//! ```text
//!        reserve            place            claim             release            checkpoint
//! free ──────────► reserved ──────► placed ────────► claimed ──────────► released ──────────► free
//! ```
//!
//! Reserving is only counting, and no more is ever reserved than is free, so placing cannot run
//! out. Each writable or frozen node holds a reservation, so a checkpoint cannot run out either.
//!
//! Claims and releases are merely noted, and reach the [map](map) at the next checkpoint. Placing
//! searches *open* groups, whose bitmaps in memory also have the placed and newly claimed blocks.
//! A group stays open while it has any.
//!
//! While a [view](crate::view) is open, the blocks that checkpoints free are *withheld*: they are
//! free in the map, but taken in the open groups.

pub(crate) mod bitmap;
mod discard;
pub(crate) mod map;
mod place;
mod pools;

pub(crate) use discard::Discards;
pub(crate) use map::MapEntry;
pub(crate) use place::Stream;
pub(crate) use pools::Pools;

use alloc::vec::Vec;
use core::hash::{Hash, Hasher};
use core::mem;

use serde::{Deserialize, Serialize};
use wappa::pages::{Exclusive, PageId, View};
use wappa::{Errno, Result};

use crate::engine::Engine;
use crate::layout::{Layout, Run};
use crate::memory::{CheckedPage, List};
use crate::transaction::SpaceChange;

/// How many groups stay open when they need not.
const IDLE_GROUPS: usize = 16;
/// Recovery may shape the tree a little differently, and so may need a few more nodes.
const RECOVERY_BLOCKS: u64 = 64;
/// How many blocks upkeep leaves for removals, which need room for their nodes before they free
/// any.
const UPKEEP_BLOCKS: u64 = 320;
/// Freeing a run of this length moves the data cursor back to it, which keeps a volume's data near
/// its start.
const REWIND_BLOCKS: u32 = 256;
/// A view ends when it would withhold more runs than this, which bounds the memory that it takes.
const MAX_WITHHELD_RUNS: usize = 1 << 20;

/// Why a transaction needs space. The last blocks of a volume are held back for the later ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Need {
    /// To store something new.
    Growth,
    /// To change what is there, or to finish work for which space was reserved.
    Upkeep,
    /// To remove something.
    Removal,
    /// To redo what had room before a crash.
    #[doc(hidden)]
    Recovery,
    /// To change what is there into a form that takes more room. It ranks between growth and upkeep,
    /// so that no number of these can use up the space that upkeep needs.
    Rearrangement,
}

/// How full a store is, in blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// All that can be allocated.
    pub total: u64,
    /// What is neither in use nor reserved.
    pub free: u64,
    /// The part of that which is not held back.
    pub available: u64,
}

#[derive(Clone, Hash, Serialize, Deserialize)]
struct Group {
    index: u64,
    bitmap: PageId,
    /// The blocks that are taken in `bitmap` but not in the map.
    not_in_map: u64,
}

#[derive(Default)]
struct Withheld {
    runs: List<Run>,
    blocks: u64,
}

/// The list guards its items itself.
impl Hash for Withheld {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.blocks.hash(hasher);
    }
}

#[derive(Hash)]
pub(crate) struct Space {
    layout: Layout,
    /// The root table of the map.
    root: CheckedPage,
    /// What the next checkpoint makes its map from.
    pub basis: map::Basis,
    /// Counts checkpoints, so that a reader of the map can tell that it has changed.
    version: u64,
    /// Sorted by index.
    open: Vec<Group>,
    cursors: [place::Cursor; 2],
    free: u64,
    reserved: u64,
    /// Whether any [pool](pools) may hold blocks. They count as reserved or placed.
    has_pools: bool,
    /// The sum of the writable keyspaces' allowances.
    pub allowances: u64,
    withheld: Withheld,
}

/// The part of a [`Space`] that is not in the map, for a handover.
#[derive(Serialize, Deserialize)]
pub(crate) struct SavedSpace {
    open: Vec<Group>,
    cursors: [place::Cursor; 2],
    free: u64,
    reserved: u64,
}

impl Space {
    pub fn new(layout: Layout, root: CheckedPage, basis: map::Basis) -> Space {
        let used: u64 = map::entries(&root).iter().map(|entry| entry.used()).sum();
        let free = layout.capacity(0..u64::MAX) - used;
        let (open, cursors, allowances, withheld) = Default::default();
        Space {
            layout,
            root,
            basis,
            version: 0,
            open,
            cursors,
            free,
            reserved: 0,
            has_pools: false,
            allowances,
            withheld,
        }
    }

    /// Frees the blocks that a larger layout adds.
    pub fn enlarge(&mut self, view: &View, layout: Layout) {
        let old = mem::replace(&mut self.layout, layout);
        self.free += layout.capacity(0..u64::MAX) - old.capacity(0..u64::MAX);
        let last = old.groups() - 1;
        let [[.., old_end], [.., end]] = [old, layout].map(|it| it.fixed(last));
        if let Some(group) = self.group(last) {
            bitmap::set(&mut view.write(group.bitmap), old_end.start..end.start, false);
        }
    }

    /// Returns the state for a handover, and the root table.
    pub fn save(&self) -> (SavedSpace, Vec<u8>) {
        let Space { cursors, free, reserved, .. } = *self;
        (SavedSpace { open: self.open.clone(), cursors, free, reserved }, self.root.to_vec())
    }

    pub fn restore(&mut self, saved_space: SavedSpace) {
        SavedSpace {
            open: self.open,
            cursors: self.cursors,
            free: self.free,
            reserved: self.reserved,
        } = saved_space;
    }

    /// `released` blocks count as free, since a checkpoint is forced when they are needed. So do
    /// the withheld ones, for which the view is closed.
    pub fn usage(&self, released: u64) -> Usage {
        let total = self.layout.capacity(0..u64::MAX);
        let unused = self.free + released + self.withheld.blocks;
        let free = unused.saturating_sub(self.reserved).min(total);
        Usage { total, free, available: free.saturating_sub(self.held_back(Need::Growth)) }
    }

    /// Reserves as many of `wanted` blocks as it can, but no fewer than `least`.
    pub fn reserve(&mut self, least: u64, wanted: u64, need: Need) -> Result<u64> {
        let available = self.available(need);
        if available < least {
            return Err(Errno::ENOSPC);
        }
        self.reserved += wanted.min(available);
        Ok(wanted.min(available))
    }

    fn available(&self, need: Need) -> u64 {
        self.free.saturating_sub(self.reserved + self.held_back(need))
    }

    pub fn is_overcommitted(&self) -> bool {
        self.reserved > self.free
    }

    pub fn unreserve(&mut self, blocks: u64) {
        self.reserved -= blocks;
    }

    /// Turns placed blocks back into reserved ones.
    pub fn unplace(&mut self, view: &View, run: Run) {
        self.put_back(view, run);
        self.free += u64::from(run.len);
        self.reserved += u64::from(run.len);
    }

    /// Clears placed blocks in their group, and changes no count of the volume's.
    fn put_back(&mut self, view: &View, run: Run) {
        let Some(group) = self.group(run.group()) else { panic!("{run:?} was never placed") };
        let changed = bitmap::set(&mut view.write(group.bitmap), run.bits(), false);
        assert!(changed, "{run:?} was never placed");
        group.not_in_map -= u64::from(run.len);
    }

    fn free_run(&mut self, view: &mut Exclusive, run: Run) {
        if let Some(group) = self.group(run.group()) {
            bitmap::set(view.page_mut(group.bitmap), run.bits(), false);
        }
        self.free += u64::from(run.len);
        self.cursors[Stream::Nodes as usize].rewind(run.first());
        if run.len >= REWIND_BLOCKS {
            self.cursors[Stream::Data as usize].rewind(run.first());
        }
    }

    fn held_back(&self, need: Need) -> u64 {
        let margin = (self.layout.blocks / 100).clamp(2 * UPKEEP_BLOCKS, 16384);
        // At worst, every reserved block becomes an extent with an item of its own.
        let extents = self.reserved / 32;
        // Unsharing also adds counts: two half-full leaves of them for each node, or one for each block.
        let unsharing = self.allowances + (2 * self.allowances).min(self.layout.blocks / 64);
        match need {
            Need::Growth => margin + extents + unsharing,
            Need::Rearrangement => margin * 3 / 4 + extents + unsharing,
            Need::Upkeep => UPKEEP_BLOCKS,
            Need::Removal => RECOVERY_BLOCKS,
            Need::Recovery => 0,
        }
    }

    fn group(&mut self, index: u64) -> Option<&mut Group> {
        let position = self.open.binary_search_by_key(&index, |group| group.index).ok()?;
        self.open.get_mut(position)
    }

    fn close_idle(&mut self, view: &mut Exclusive) {
        let mut idle = 0;
        self.open.retain(|group| {
            idle += usize::from(group.not_in_map == 0);
            let keep = group.not_in_map > 0 || idle <= IDLE_GROUPS;
            if !keep {
                view.free(group.bitmap);
            }
            keep
        });
    }
}

impl Engine {
    /// Takes over the map of a checkpoint that is now durable, and frees what it released.
    pub fn adopt_map(
        &self,
        view: &mut Exclusive,
        root: CheckedPage,
        space_changes: &List<SpaceChange>,
    ) {
        self.ledger.forget_bitmaps();
        let space = &mut *self.all_space(view);
        (space.root, space.basis) = (root, map::Basis::OldMap);
        space.version += 1;
        let has_room = space.withheld.runs.len() + space_changes.len() <= MAX_WITHHELD_RUNS;
        let withholds = self.disk.view.outlives_checkpoint(has_room);
        if !withholds {
            self.free_withheld(view, space);
        }
        for change in space_changes.iter() {
            match (change, space.group(change.run().group())) {
                (SpaceChange::Claim(run), Some(group)) => group.not_in_map -= u64::from(run.len),
                (SpaceChange::Claim(run), None) => panic!("{run:?} was never placed"),
                (SpaceChange::Release(run), _) if withholds => {
                    space.withheld.runs.push(run);
                    space.withheld.blocks += u64::from(run.len);
                }
                (SpaceChange::Release(run), _) => {
                    space.free_run(view, run);
                    self.discard_later(run);
                }
            }
        }
        space.close_idle(view);
        self.resume_discards();
    }

    pub fn free_withheld(&self, view: &mut Exclusive, space: &mut Space) {
        for run in mem::take(&mut space.withheld).runs.iter() {
            space.free_run(view, run);
            self.discard_later(run);
        }
    }
}
