//! What a file has at one block, in both trees, and how to put something else there.
//!
//! A pending extent lies over a hole or, for a copy-on-write, over a durable extent.

use core::ops::Range;

use wappa::Ino;
use wappa_store::{Key, Transaction, Tree};

use crate::extents::Overwrite;
use crate::format::{BLOCK_BYTES, Backing, FileExtent, Inode, kind};

/// One tree's extents around a block.
#[derive(Clone, Copy, Default)]
pub(crate) struct Neighbours {
    /// The one that ends just before the block.
    pub before: Option<FileExtent>,
    /// The one that holds it.
    pub at: Option<FileExtent>,
    /// The first one after those.
    pub after: Option<FileExtent>,
}

impl Neighbours {
    /// Puts `new`, which starts at the block and ends no later than what is there.
    pub fn put(&self, transaction: &mut Transaction, ino: Ino, mut new: FileExtent) {
        if let Some(old) = self.at {
            cut(transaction, ino, old, new.first..new.end());
        }
        if let Some((before, joined)) = self.before.and_then(|it| Some((it, it.joined(new)?))) {
            before.delete(transaction, ino);
            new = joined;
        }
        // An extent's key is its end, so an extent joined to the one after replaces it.
        self.after.and_then(|after| new.joined(after)).unwrap_or(new).put(transaction, ino);
    }
}

/// One block of a file, with the extents around it in both trees.
pub(crate) struct Position {
    pub ino: Ino,
    pub block: u64,
    pub durable: Neighbours,
    pub scratch: Neighbours,
    /// How many blocks the whole file has pending.
    pub pending_blocks: u64,
    /// What a write there does.
    pub overwrite: Overwrite,
    /// Where the durable extent becomes shared or stops being so, if it has any such part.
    pub sharing_end: Option<u64>,
}

impl Position {
    /// The first later block at which either tree has something else, or else `limit`.
    pub fn end(&self, limit: u64) -> u64 {
        let change = |around: &Neighbours| match (around.at, around.after) {
            (Some(extent), _) => extent.end(),
            (None, after) => after.map_or(u64::MAX, |extent| extent.first),
        };
        let limit = limit.min(self.sharing_end.unwrap_or(u64::MAX));
        limit.min(change(&self.durable)).min(change(&self.scratch))
    }

    /// What a write would go to, from the block to the position's end.
    pub fn target(&self) -> Option<FileExtent> {
        Some(self.scratch.at.or(self.durable.at)?.within(self.block..self.end(u64::MAX)))
    }

    /// The durable extent there, if a write would go elsewhere.
    pub fn source(&self) -> Option<FileExtent> {
        Some(self.scratch.at.and(self.durable.at)?.within(self.block..self.end(u64::MAX)))
    }

    /// The block on the device that would continue the extent before.
    pub fn goal(&self) -> Option<u64> {
        let placed = self.scratch.before.filter(|extent| extent.backing.is_placed());
        Some(placed.or(self.durable.before)?.run.end())
    }

    /// Puts a pending extent from the block to the position's end at most.
    pub fn put_pending(&self, transaction: &mut Transaction, new: FileExtent) {
        self.scratch.put(transaction, self.ino, new);
        if self.scratch.at.is_none() {
            put_pending_blocks(transaction, self.ino, self.pending_blocks + new.blocks());
        }
    }

    /// Makes a part of the target durable, as `new`. Placed blocks become the file's own, and what
    /// lay beneath them is released.
    pub fn put_durable(&self, transaction: &mut Transaction, inode: &mut Inode, new: FileExtent) {
        self.durable.put(transaction, self.ino, new);
        let (Some(placed), blocks) = (self.scratch.at, new.first..new.end()) else { return };
        transaction.claim(new.run);
        match self.durable.at {
            Some(old) => transaction.release(old.within(blocks.clone()).run),
            None => inode.attr.allocated += new.blocks() * BLOCK_BYTES,
        }
        if placed.backing == Backing::PlacedAndReserved {
            self.scratch.put(
                transaction,
                self.ino,
                FileExtent::reservation(new.first, new.blocks()),
            );
        } else {
            cut(transaction, self.ino, placed, blocks);
            put_pending_blocks(transaction, self.ino, self.pending_blocks - new.blocks());
        }
    }
}

/// Removes `blocks` from an extent that they overlap, and returns what was removed.
pub(crate) fn cut(
    transaction: &mut Transaction,
    ino: Ino,
    extent: FileExtent,
    blocks: Range<u64>,
) -> FileExtent {
    match extent.within(blocks.end..u64::MAX) {
        tail if tail.blocks() > 0 => tail.put(transaction, ino),
        _ => extent.delete(transaction, ino),
    }
    let head = extent.within(0..blocks.start);
    if head.blocks() > 0 {
        head.put(transaction, ino);
    }
    extent.within(blocks)
}

pub(crate) fn pending_key(ino: Ino) -> Key {
    Key::new(ino.0, kind::PENDING, 0)
}

pub(crate) fn put_pending_blocks(transaction: &mut Transaction, ino: Ino, blocks: u64) {
    match blocks {
        0 => transaction.delete(Tree::Scratch, pending_key(ino)),
        _ => transaction.put(Tree::Scratch, pending_key(ino), &blocks.to_le_bytes()),
    }
}
