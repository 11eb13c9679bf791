//! The mapped data path.
//!
//! ```text
//!        reserve              allocate            written
//! hole ──────────► reserved ──────────► placed ──────────► written ◄────────── unwritten
//!                 └──── scratch tree ─────────┘           └───── durable tree ──────────┘
//! ```
//!
//! A block enters the durable tree, and the size grows over it, only when the host has written it.
//! The store flushes the device before it commits that, so a crash never exposes old contents.
//! With `data=cow` an overwrite takes the same way as a write to a hole.

use core::ops::Range;

use wappa::{Completion, Context, Errno, Extent, Ino, Mapping, Result, Span};
use wappa_store::{Need, Transaction, Tree};

use crate::WappaFs;
use crate::extents::Overwrite;
use crate::format::{BLOCK_BYTES, Backing, FileExtent, MAX_FILE_BYTES};
use crate::position::Position;
use crate::preallocated::Conversion;

/// The blocks that `span` touches, and at least one.
pub(crate) fn touched(span: Span) -> Range<u64> {
    let first = span.offset / BLOCK_BYTES;
    first..span.end().div_ceil(BLOCK_BYTES).max(first + 1)
}

/// The blocks that `span` covers whole.
pub(crate) fn covered(span: Span) -> Range<u64> {
    span.offset.div_ceil(BLOCK_BYTES)..span.end() / BLOCK_BYTES
}

/// The blocks that `span` touches, as far as a file can have them.
fn writable(span: Span) -> Result<Range<u64>> {
    let len = MAX_FILE_BYTES.checked_sub(span.offset).filter(|&len| len > 0).ok_or(Errno::EFBIG)?;
    Ok(touched(Span::new(span.offset, span.len.min(len))))
}

fn mapping(blocks: Range<u64>, extent: Extent) -> Mapping {
    let len = (blocks.end - blocks.start).saturating_mul(BLOCK_BYTES);
    Mapping::new(Span::new(blocks.start * BLOCK_BYTES, len), extent)
}

impl FileExtent {
    fn address(self) -> u64 {
        self.run.start * BLOCK_BYTES
    }

    fn for_reading(self) -> Extent {
        if self.backing.tree() == Tree::Scratch { Extent::Delayed } else { self.for_writing() }
    }

    fn for_writing(self) -> Extent {
        match self.backing {
            Backing::Written => Extent::Written(self.address()),
            _ => Extent::Unwritten(self.address()),
        }
    }
}

impl Position {
    /// The mapping of the whole durable extent at this position, if it holds data. A host that
    /// keeps this mapping need not ask about the rest of the extent.
    fn whole_extent(&self) -> Option<Mapping> {
        let extent = self.durable.at.filter(|extent| extent.backing == Backing::Written)?;
        Some(mapping(extent.first..extent.end(), extent.for_reading()))
    }
}

impl WappaFs {
    pub(crate) fn map_span(&self, ino: Ino, span: Span) -> Result<Mapping> {
        let blocks = touched(span);
        let _lock = self.locks.read(ino);
        if self.is_excess(ino, blocks.start)? {
            return Ok(mapping(blocks, Extent::Hole));
        }
        let position = self.position(ino, blocks.start, Overwrite::InPlace)?;
        if let Some(whole) = position.whole_extent() {
            return Ok(whole);
        }
        Ok(match position.target() {
            Some(extent) => mapping(extent.first..extent.end(), extent.for_reading()),
            None => mapping(blocks.start..position.end(blocks.end), Extent::Hole),
        })
    }

    pub(crate) fn reserve_span(&self, cx: &Context, ino: Ino, span: Span) -> Result<Mapping> {
        self.store.check_writable()?;
        let blocks = writable(span)?;
        let _lock = self.locks.write(ino);
        self.clear_excess(cx, ino, blocks.end)?;
        let position = self.position(ino, blocks.start, *self.overwrite)?;
        if let Some(whole) =
            position.whole_extent().filter(|_| *self.overwrite == Overwrite::InPlace)
        {
            return Ok(whole);
        }
        let (target, present) = (position.target(), position.source().or(position.target()));
        let backing = present.map_or(Extent::Delayed, FileExtent::for_reading);
        // Placed blocks may be filled, and so used up, before the copy-on-write that this is for.
        let is_reserved = |extent: FileExtent| {
            matches!(extent.backing, Backing::Reserved | Backing::PlacedAndReserved)
        };
        let is_provided_for = target
            .is_some_and(|extent| *self.overwrite == Overwrite::InPlace || is_reserved(extent));
        if is_provided_for {
            return Ok(mapping(blocks.start..position.end(u64::MAX), backing));
        }
        let mut mapping = mapping(
            blocks.start..blocks.start + self.reserve_at(cx, &position, blocks.end)?,
            backing,
        );
        mapping.fresh = position.scratch.at.is_none();
        Ok(mapping)
    }

    /// Drops the reservations in `span`. Placed blocks stay, since writeback may hold a mapping of
    /// them.
    pub(crate) fn unreserve_span(&self, cx: &Context, ino: Ino, span: Span) -> Result<()> {
        let Range { start: mut block, end } = covered(span);
        let _lock = self.locks.write(ino);
        while block < end {
            let position = self.position(ino, block, *self.overwrite)?;
            if position.target().is_some_and(|extent| extent.backing == Backing::Reserved) {
                self.drop_pending(cx, ino, block..position.end(end))?;
            }
            block = position.end(end);
        }
        Ok(())
    }

    pub(crate) fn allocate_span(&self, cx: &Context, ino: Ino, span: Span) -> Result<Mapping> {
        self.store.check_writable()?;
        let blocks = writable(span)?;
        let _lock = self.locks.write(ino);
        self.clear_excess(cx, ino, blocks.end)?;
        let position = self.position(ino, blocks.start, *self.overwrite)?;
        if let Some(whole) =
            position.whole_extent().filter(|_| *self.overwrite == Overwrite::InPlace)
        {
            return Ok(whole);
        }
        let mut extent = self.place(cx, &position, blocks.end, *self.overwrite)?;
        if let Some(whole) = position.durable.at.filter(|_| extent.backing == Backing::Unwritten) {
            extent = extent.within(0..self.lease(cx, ino, whole, blocks.clone())?);
        }
        let mut mapping = mapping(extent.first..extent.end(), extent.for_writing());
        let beneath = position
            .durable
            .at
            .filter(|old| old.backing == Backing::Written && extent.backing.is_placed());
        mapping.source = beneath.map(|old| old.within(blocks).address());
        Ok(mapping)
    }

    /// Serves `written`. A failed write leaves its blocks placed or leased, since another write to
    /// the same blocks may be in flight.
    pub(crate) fn complete(&self, cx: &Context, ino: Ino, completion: &Completion) -> Result<()> {
        if completion.failed {
            return Ok(());
        }
        let _lock = self.locks.write(ino);
        let mut inode = self.regular_file(ino)?;
        let size = completion.size.min(MAX_FILE_BYTES).max(inode.attr.size);
        let Range { start: mut block, end } = writable(completion.span)?;
        let end = end.min(size.div_ceil(BLOCK_BYTES));
        while block < end || inode.attr.size < size {
            let mut transaction = Transaction::new(Need::Upkeep);
            let (before, mut exposes) = ((inode.attr.size, inode.attr.allocated), false);
            let mut reserved = 0;
            if block < end {
                let mut position = self.position(ino, block, *self.overwrite)?;
                block = position.end(end);
                let was_filled = |extent: &FileExtent| {
                    self.overwrite.can_use(*extent) && extent.backing != Backing::Written
                };
                if let Some(extent) = position.target().filter(was_filled) {
                    let new = FileExtent { backing: Backing::Written, ..extent.within(0..end) };
                    if extent.backing == Backing::Unwritten {
                        Conversion { end: block, reserved } =
                            self.convert(&mut transaction, &mut inode, &mut position, new, size)?;
                    } else {
                        position.put_durable(&mut transaction, &mut inode, new);
                    }
                    exposes = true;
                }
            }
            if block >= end {
                inode.attr.size = size;
            } else if exposes {
                inode.attr.size = inode.attr.size.max(block * BLOCK_BYTES);
            }
            if before != (inode.attr.size, inode.attr.allocated) {
                inode.put(&mut transaction);
            } else if !exposes {
                continue;
            }
            transaction.after_data();
            self.apply(cx, &mut transaction)?;
            if reserved > 0 {
                self.store.unreserve(reserved);
            }
        }
        Ok(())
    }
}
