//! The mapped data path.
//!
//! ```text
//!        reserve              allocate            written
//! hole ──────────► reserved ──────────► placed ──────────► written ◄────────── unwritten
//!                 └──── scratch tree ─────────┘           └───── durable tree ──────────┘
//! ```
//!
//! A block enters the durable tree, and the size grows over it, only when the host has written it.
//! The store commits that only after the data, so a crash never exposes old contents.
//! With `data=cow`, or where blocks are shared, an overwrite takes the same way as a write to a hole.

use core::ops::Range;

use wappa::{Context, Errno, Extent, Ino, Mapping, Result, Span};
use wappa_store::Tree;

use crate::checksums::block_name;
use crate::extents::Overwrite;
use crate::format::{BLOCK_BYTES, Backing, FileExtent, MAX_FILE_BYTES};
use crate::position::Position;
use crate::volume::Volume;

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
pub(crate) fn writable(span: Span) -> Result<Range<u64>> {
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
    /// The mapping of the whole durable extent at this position, if it holds data that is
    /// overwritten in place. A host that keeps this mapping need not ask about the rest of the extent.
    fn whole_extent(&self) -> Option<Mapping> {
        let extent = self.durable.at.filter(|extent| extent.backing == Backing::Written)?;
        let is_uniform = self.overwrite == Overwrite::InPlace && self.sharing_end.is_none();
        is_uniform.then(|| mapping(extent.first..extent.end(), extent.for_reading()))
    }

    /// A mapping of blocks from this position on.
    fn mapping(&self, blocks: Range<u64>, extent: Extent) -> Mapping {
        let mut mapping = mapping(blocks, extent);
        mapping.shared = self.sharing_end.is_some() && self.overwrite == Overwrite::Elsewhere;
        mapping
    }
}

impl Volume {
    /// Adds what holds for all of the volume's mappings.
    #[inline]
    pub(crate) fn with_flags(&self, mut mapping: Mapping) -> Mapping {
        mapping.checksums = self.has_checksums();
        mapping
    }

    pub(crate) fn map_span(&self, ino: Ino, span: Span) -> Result<Mapping> {
        let blocks = touched(span);
        let _lock = self.locks.read(ino);
        if self.is_excess(ino, blocks.start)? {
            return Ok(mapping(blocks, Extent::Hole));
        }
        let mut position = self.position(ino, blocks.start, Overwrite::InPlace)?;
        self.consider_sharing(&mut position)?;
        if let Some(whole) = position.whole_extent() {
            return Ok(whole);
        }
        Ok(match position.source().or(position.target()) {
            _ if self.is_inline(&position)? => mapping(0..1, Extent::Inline),
            Some(extent) => position.mapping(extent.first..extent.end(), extent.for_reading()),
            None => mapping(blocks.start..position.end(blocks.end), Extent::Hole),
        })
    }

    pub(crate) fn reserve_span(&self, cx: &Context, ino: Ino, span: Span) -> Result<Mapping> {
        self.store.check_writable()?;
        let blocks = writable(span)?;
        let _lock = self.locks.write(ino);
        self.clear_excess(cx, ino, blocks.end)?;
        let position = self.write_position(ino, blocks.start)?;
        if let Some(whole) = position.whole_extent() {
            return Ok(whole);
        }
        let (target, present) = (position.target(), position.source().or(position.target()));
        let (backing, limit) = match self.is_inline(&position)? {
            true => (Extent::Inline, 1),
            false => (present.map_or(Extent::Delayed, FileExtent::for_reading), u64::MAX),
        };
        // Placed blocks may be filled, and so used up, before the copy-on-write that this is for.
        let is_reserved = |extent: FileExtent| {
            matches!(extent.backing, Backing::Reserved | Backing::PlacedAndReserved)
        };
        let is_provided_for = target
            .is_some_and(|extent| position.overwrite == Overwrite::InPlace || is_reserved(extent));
        if is_provided_for {
            return Ok(position.mapping(blocks.start..position.end(limit), backing));
        }
        let mut mapping = position.mapping(
            blocks.start..blocks.start + self.reserve_at(cx, &position, blocks.end.min(limit))?,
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
            let position = self.write_position(ino, block)?;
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
        let position = self.write_position(ino, blocks.start)?;
        if let Some(whole) = position.whole_extent() {
            return Ok(whole);
        }
        let mut extent = self.place(cx, &position, blocks.end)?;
        if let Some(whole) = position.durable.at.filter(|_| extent.backing == Backing::Unwritten) {
            extent = extent.within(0..self.lease(cx, ino, whole, blocks.clone())?);
            if self.has_checksums() {
                // An earlier instance may have zeroed these blocks without a commit. Then the
                // device still has them as data, with checksums that this write would make wrong.
                let names = block_name(ino, extent.first)..=block_name(ino, extent.end() - 1);
                self.store.prepare_overwrite(names)?;
            }
        }
        let mut mapping = position.mapping(extent.first..extent.end(), extent.for_writing());
        let beneath = position
            .durable
            .at
            .filter(|old| old.backing == Backing::Written && extent.backing.is_placed());
        mapping.source = beneath.map(|old| old.within(blocks).address());
        Ok(mapping)
    }
}
