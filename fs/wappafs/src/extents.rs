//! Finding a file's extents, and giving space to the pending ones.
//!
//! The caller holds the inode's lock.

use alloc::vec::Vec;
use core::ops::ControlFlow::{Break, Continue};
use core::ops::Range;

use serde::{Deserialize, Serialize};
use wappa::{Context, Ino, Result};
use wappa_store::{Key, Need, Transaction, Tree};

use crate::format::{BLOCK_BYTES, Backing, FileExtent, MAX_FILE_BLOCKS, damaged, keys_from, kind};
use crate::orphans::STEP_ITEMS;
use crate::position::{Neighbours, Position, cut, pending_key, put_pending_blocks};
use crate::volume::Volume;

/// No run on the device is longer, so reserving more would only keep space from other files.
const MAX_RUN_BLOCKS: u64 = 32 << 10;

/// What a write does to blocks that the file has.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Overwrite {
    InPlace,
    /// It goes to new blocks, so that a power cut leaves each block old or new, and never torn.
    /// That holds for preallocated blocks too, which may turn into data at any moment.
    Elsewhere,
}

impl Overwrite {
    /// Whether a write can go straight to `extent`.
    pub fn can_use(self, extent: FileExtent) -> bool {
        extent.backing.is_placed()
            || self == Overwrite::InPlace && extent.backing.tree() == Tree::Durable
    }
}

impl Volume {
    #[inline]
    pub(crate) fn decode_extent(&self, tree: Tree, key: Key, value: &[u8]) -> Option<FileExtent> {
        let extent = FileExtent::decode(tree, key, value)?;
        (tree == Tree::Scratch || self.store.holds(extent.run)).then_some(extent)
    }

    pub(crate) fn pending_blocks(&self, ino: Ino) -> Result<u64> {
        let read = |value: &[u8]| value.try_into().map_or(0, u64::from_le_bytes);
        Ok(self.store.get(Tree::Scratch, pending_key(ino), read)?.unwrap_or(0))
    }

    /// Looks up `block` in both trees. A read or a write in place ignores a pending extent that
    /// lies over a durable one.
    #[inline(never)]
    pub(crate) fn position(&self, ino: Ino, block: u64, overwrite: Overwrite) -> Result<Position> {
        let (durable, scratch) = Default::default();
        let (pending_blocks, sharing_end) = (0, None);
        let mut position =
            Position { ino, block, durable, scratch, pending_blocks, overwrite, sharing_end };
        if block < MAX_FILE_BLOCKS {
            self.find_neighbours(Tree::Durable, ino, block, &mut position.durable)?;
        }
        if !position.durable.at.is_some_and(|extent| overwrite.can_use(extent)) {
            position.pending_blocks = self.pending_blocks(ino)?;
        }
        if position.pending_blocks > 0 {
            self.find_neighbours(Tree::Scratch, ino, block, &mut position.scratch)?;
        }
        Ok(position)
    }

    /// The same for a write, which goes elsewhere if the block is shared.
    #[inline]
    pub(crate) fn write_position(&self, ino: Ino, block: u64) -> Result<Position> {
        let mut position = self.position(ino, block, *self.overwrite)?;
        self.consider_sharing(&mut position).map(|()| position)
    }

    /// Cuts `blocks` out of one step's worth of extents. Returns what went, and whether that is
    /// all.
    pub(crate) fn cut_some(
        &self,
        transaction: &mut Transaction,
        tree: Tree,
        ino: Ino,
        blocks: Range<u64>,
    ) -> Result<(Vec<FileExtent>, bool)> {
        let (mut removed, mut is_all) = (Vec::new(), true);
        self.walk(tree, ino, blocks.start, &mut |extent| {
            if extent.first >= blocks.end || blocks.is_empty() {
                return false;
            }
            is_all = removed.len() < STEP_ITEMS;
            if is_all {
                removed.push(cut(transaction, ino, extent, blocks.clone()));
            }
            is_all
        })?;
        Ok((removed, is_all))
    }

    /// Forgets what is pending in `blocks`. No write to them may be in flight.
    pub(crate) fn drop_pending(&self, cx: &Context, ino: Ino, blocks: Range<u64>) -> Result<()> {
        let mut pending = self.pending_blocks(ino)?;
        while pending > 0 {
            let mut transaction = Transaction::new(Need::Removal);
            let (removed, is_all) =
                self.cut_some(&mut transaction, Tree::Scratch, ino, blocks.clone())?;
            pending -= removed.iter().map(|extent| extent.blocks()).sum::<u64>();
            put_pending_blocks(&mut transaction, ino, pending);
            self.store.apply(cx, &transaction)?;
            for extent in removed {
                if extent.backing.is_placed() {
                    self.store.unplace(extent.run);
                }
                let shares = if extent.backing == Backing::PlacedAndReserved { 2 } else { 1 };
                self.store.unreserve(shares * extent.blocks());
            }
            if is_all {
                break;
            }
        }
        Ok(())
    }

    /// Reserves for one more write at the position, up to `end` at most, and returns how many
    /// blocks.
    pub(crate) fn reserve_at(&self, cx: &Context, position: &Position, end: u64) -> Result<u64> {
        let wanted = (position.end(end) - position.block).min(FileExtent::MAX_BLOCKS);
        let blocks = self.reserve_for(position, wanted)?;
        let new =
            position.scratch.at.map_or(FileExtent::reservation(position.block, blocks), |placed| {
                FileExtent {
                    backing: Backing::PlacedAndReserved,
                    ..placed.within(position.block..position.block + blocks)
                }
            });
        self.put_pending(cx, position, new).inspect_err(|_| self.store.unreserve(blocks))?;
        Ok(blocks)
    }

    /// The position's target, which is placed first if a write cannot go there yet. That ends at
    /// `end`, except that a reservation for a write in place is placed whole, to keep the file
    /// contiguous.
    #[inline(never)]
    pub(crate) fn place(&self, cx: &Context, position: &Position, end: u64) -> Result<FileExtent> {
        let (asked, overwrite) = (position.end(end) - position.block, position.overwrite);
        // Blocks that are reserved just for this call, and the most to place.
        let (borrowed, wanted) = match position.target() {
            Some(extent) if overwrite.can_use(extent) => return Ok(extent),
            Some(extent) if extent.backing == Backing::Reserved => {
                (0, if overwrite == Overwrite::InPlace { extent.blocks() } else { asked })
            }
            _ => {
                let borrowed = self.reserve_for(position, asked.min(MAX_RUN_BLOCKS))?;
                (borrowed, borrowed)
            }
        };
        let placed = self.store.place(wanted, position.goal()).and_then(|run| {
            let new = FileExtent { first: position.block, run, backing: Backing::Placed };
            self.put_pending(cx, position, new).inspect_err(|_| self.store.unplace(run))?;
            Ok(new)
        });
        self.store.unreserve(borrowed.saturating_sub(placed.map_or(0, FileExtent::blocks)));
        placed
    }

    /// Reserves up to `wanted` blocks. Those that replace others do not count towards a limit.
    #[inline]
    fn reserve_for(&self, position: &Position, mut wanted: u64) -> Result<u64> {
        if position.target().is_none() {
            wanted = self.charge(position.ino, BLOCK_BYTES, wanted)?;
        }
        self.store.reserve(wanted)
    }

    fn put_pending(&self, cx: &Context, position: &Position, new: FileExtent) -> Result<()> {
        let mut transaction = Transaction::new(Need::Growth);
        position.put_pending(&mut transaction, new);
        self.store.apply(cx, &transaction)
    }

    pub(crate) fn find_neighbours(
        &self,
        tree: Tree,
        ino: Ino,
        block: u64,
        around: &mut Neighbours,
    ) -> Result<()> {
        self.walk(tree, ino, block.saturating_sub(1), &mut |extent| {
            let slot = match extent {
                _ if extent.end() <= block => &mut around.before,
                _ if extent.first <= block => &mut around.at,
                _ => &mut around.after,
            };
            *slot = Some(extent);
            around.after.is_none()
        })
    }

    /// Shows `visit` the extents that end after `block`, for as long as it returns true.
    pub(crate) fn walk(
        &self,
        tree: Tree,
        ino: Ino,
        block: u64,
        visit: &mut dyn FnMut(FileExtent) -> bool,
    ) -> Result<()> {
        let mut previous_end = 0;
        let bad_key =
            self.store.scan(tree, keys_from(ino.0, kind::EXTENT, block), |key, value| {
                let Some(extent) =
                    self.decode_extent(tree, key, value).filter(|it| it.first >= previous_end)
                else {
                    return Break(Some(key));
                };
                previous_end = extent.end();
                if visit(extent) { Continue(()) } else { Break(None) }
            })?;
        let flaw = "is malformed, or overlaps the one before it";
        bad_key.flatten().map_or(Ok(()), |key| Err(damaged(key, flaw)))
    }
}
