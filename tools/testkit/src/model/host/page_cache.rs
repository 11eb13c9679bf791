//! The kernel's way of driving a mapped file system.
//!
//! A page is one block here, and its bytes are the model's. It is clean, *dirty* (reserved, and
//! newer than the device), or *in flight* (on the device, but not yet reported). Writes in flight
//! complete in any order and in parts. On a streamed volume no page is ever anything but clean.

use std::collections::BTreeSet;
use std::ops::Range;

use wappa::block::BlockDevice;
use wappa::op::Op;
use wappa::{Attr, Checksum, Completion, Extent, Features, Ino, Mapping, Span};

use super::Host;
use crate::model::bytes::{EVERYTHING, between, blocks};
use crate::model::volume::{Route, failed};
use crate::model::{Verdict, history::Durability};

#[derive(Default)]
pub struct Pages {
    dirty: BTreeSet<u64>,
    in_flight: Vec<InFlightWrite>,
}

#[derive(Clone)]
struct InFlightWrite {
    blocks: Range<u64>,
    unwritten: bool,
    /// The file's size when the pages were sent.
    size: u64,
    /// One for each block, or none if the file system keeps none.
    checksums: Vec<Checksum>,
}

impl InFlightWrite {
    fn part(&self, blocks: Range<u64>) -> InFlightWrite {
        let own =
            (blocks.start - self.blocks.start) as usize..(blocks.end - self.blocks.start) as usize;
        let checksums = self.checksums.get(own).unwrap_or_default().to_vec();
        InFlightWrite { blocks, checksums, ..*self }
    }
}

impl Host<'_> {
    fn block_bytes(&self) -> u64 {
        self.volume.config.block_bytes.into()
    }

    fn span_of(&self, blocks: Range<u64>) -> Span {
        between(blocks.start * self.block_bytes(), blocks.end * self.block_bytes())
    }

    fn pages(&mut self, ino: Ino) -> &mut Pages {
        self.caches.pages.entry(ino).or_default()
    }

    fn is_cached(&mut self, ino: Ino, block: u64) -> bool {
        let Pages { dirty, in_flight } = self.pages(ino);
        dirty.contains(&block) || in_flight.iter().any(|write| write.blocks.contains(&block))
    }

    /// The runs of dirty pages that `span` touches.
    fn dirty_runs(&mut self, ino: Ino, span: Span) -> Vec<Span> {
        let wanted = blocks(span, self.block_bytes());
        let dirty: Vec<u64> = self.pages(ino).dirty.range(wanted).copied().collect();
        let runs = dirty.chunk_by(|a, b| a + 1 == *b);
        runs.map(|run| self.span_of(run[0]..run[0] + run.len() as u64)).collect()
    }

    pub(super) fn read_uncached(&mut self, ino: Ino, span: Span) -> Verdict {
        self.expect_source(ino, span.offset, &self.volume.read(ino, span)?)
    }

    /// Compares what a mapping shows with the model, where no page is newer.
    fn expect_source(&mut self, ino: Ino, offset: u64, found: &[u8]) -> Verdict {
        let end = (offset + found.len() as u64).min(self.size(ino));
        for block in blocks(between(offset, end), self.block_bytes()) {
            let page = self.span_of(block..block + 1);
            let (from, to) = (page.offset.max(offset), page.end().min(end));
            if !self.is_cached(ino, block) {
                self.expect_bytes(
                    ino,
                    from,
                    &found[(from - offset) as usize..(to - offset) as usize],
                )?;
            }
        }
        Ok(())
    }

    /// Reserves the start of `span`, if there is room, and checks what it reads as.
    fn reserve(&mut self, ino: Ino, span: Span) -> Verdict<Option<Mapping>> {
        let Some(mapping) = self.attempt(&Op::Reserve { ino, span })? else { return Ok(None) };
        let mapping = self.volume.trimmed(mapping, span)?;
        let is_allowed = mapping.extent != Extent::Inline || mapping.checksums;
        ensure!(mapping.extent != Extent::Hole && is_allowed, "reserved {mapping:?}");
        self.expect_source(ino, span.offset, &self.volume.read_mapped(ino, &mapping, span)?)?;
        Ok(Some(mapping))
    }

    /// Dirties a page if it holds data, so that a part of it can be zeroed. False means `ENOSPC`.
    fn dirty_if_data(&mut self, ino: Ino, block: u64, inline_too: bool) -> Verdict<bool> {
        let span = self.span_of(block..block + 1);
        let has_data = match self.volume.mapping(&Op::Map { ino, span }, span)?.extent {
            Extent::Written(_) => true,
            extent => extent == Extent::Inline && inline_too,
        };
        if has_data {
            let Some(_) = self.reserve(ino, span)? else { return Ok(false) };
            self.pages(ino).dirty.insert(block);
        }
        Ok(true)
    }

    /// Zeroes the device past the end of a file that is to grow to `size`. False means `ENOSPC`.
    pub(super) fn clear_tail(&mut self, ino: Ino, size: u64) -> Verdict<bool> {
        let (end, block_bytes) = (self.size(ino), self.block_bytes());
        if size <= end || end.is_multiple_of(block_bytes) {
            return Ok(true);
        }
        let page = self.span_of(end / block_bytes..end / block_bytes + 1);
        // Other pages are zeroed as they are sent.
        if !matches!(
            self.volume.mapping(&Op::Map { ino, span: page }, page)?.extent,
            Extent::Written(_)
        ) {
            return Ok(true);
        }
        let dirtied = self.dirty_if_data(ino, end / block_bytes, false)?;
        self.clean(ino, page).map(|()| dirtied)
    }

    pub(super) fn write_cached(&mut self, ino: Ino, span: Span, short: bool) -> Verdict {
        let data = self.fresh_bytes(if short { span.len / 2 } else { span.len });
        let (mut rest, end) = (span, span.offset + data.len() as u64);
        if !self.clear_tail(ino, span.end())? {
            return Ok(());
        }
        while rest.len > 0
            && let Some(mapping) = self.reserve(ino, rest)?
        {
            let copied = between(rest.offset, mapping.span.end().min(end));
            let part = &data[(copied.offset - span.offset) as usize..][..copied.len as usize];
            self.model.tree.data_mut(ino).write(copied.offset, part);
            let dirtied = blocks(copied, self.block_bytes());
            self.pages(ino).dirty.extend(dirtied);
            self.note(Durability::Nothing);
            if short && copied.end() == end {
                for block in blocks(mapping.span, self.block_bytes()) {
                    if mapping.fresh && !self.is_cached(ino, block) {
                        self.must::<()>(&Op::Unreserve {
                            ino,
                            span: self.span_of(block..block + 1),
                        })?;
                    }
                }
                break;
            }
            rest = between(copied.end(), span.end());
        }
        let dirty_bytes = self.pages(ino).dirty.len() as u64 * self.block_bytes();
        let attr: Attr = self.must(&Op::Getattr { ino })?;
        ensure!(attr.allocated >= dirty_bytes, "{dirty_bytes} bytes are dirty, but {attr:?}");
        self.model.tree.meta(ino).expect_attr(attr)
    }

    pub(super) fn write_direct(&mut self, ino: Ino, span: Span) -> Verdict {
        let whole = self.span_of(blocks(span, self.block_bytes()));
        let last = self.volume.config.max_file_bytes / self.block_bytes() * self.block_bytes();
        let span = between(whole.offset, whole.end().min(last));
        let has_checksums = self.volume.mapping(&Op::Map { ino, span }, whole)?.checksums;
        if self.volume.offers(Features::COPY_ON_WRITE) && !has_checksums {
            self.write_cached(ino, span, false)?;
            return self.clean(ino, span);
        }
        self.clean(ino, span)?;
        if !self.clear_tail(ino, span.end())? {
            return Ok(());
        }
        let (data, mut rest, mut unwritten) = (self.fresh_bytes(span.len), span, false);
        let mut checksums = Vec::new();
        while rest.len > 0
            && let Some(mapping) = self.attempt(&Op::Allocate { ino, span: rest })?
        {
            let mapping = self.volume.trimmed(mapping, rest)?;
            let part = &data[(rest.offset - span.offset) as usize..][..mapping.span.len as usize];
            self.model.tree.data_mut(ino).write(rest.offset, part);
            self.note(Durability::Nothing);
            let sent = self.send(ino, &mapping, part)?;
            unwritten |= sent.unwritten;
            checksums.extend(sent.checksums);
            rest = between(mapping.span.end(), span.end());
        }
        let blocks = blocks(between(span.offset, rest.offset), self.block_bytes());
        if blocks.is_empty() {
            return Ok(());
        }
        self.complete(ino, InFlightWrite { blocks, unwritten, size: self.size(ino), checksums })
    }

    /// Writes where `allocate` has said.
    fn send(&self, ino: Ino, mapping: &Mapping, data: &[u8]) -> Verdict<InFlightWrite> {
        let (Extent::Written(address) | Extent::Unwritten(address)) = mapping.extent else {
            bail!("allocate gave {mapping:?}");
        };
        let (span, size, block_bytes) = (mapping.span, self.size(ino), self.block_bytes());
        let (unwritten, mut checksums) =
            (matches!(mapping.extent, Extent::Unwritten(_)), Vec::new());
        if mapping.checksums {
            let covered = &data[..size.saturating_sub(span.offset).min(span.len) as usize];
            checksums.extend(covered.chunks(block_bytes as usize).map(Checksum::of));
            let only_appends = span.len == block_bytes
                && span.end() > self.model.tree.meta(ino).attr.size
                && self.volume.checksum(ino, span.offset)?.is_continued_by(covered);
            if !unwritten && !only_appends {
                self.must::<()>(&Op::Overwrite { ino, span })?;
            }
        }
        let written = self.volume.device(mapping.device)?.write(address, data);
        written.map_err(|errno| format!("cannot write {mapping:?}: {errno}"))?;
        Ok(InFlightWrite { blocks: blocks(span, block_bytes), unwritten, size, checksums })
    }

    /// Offers a small file whose page is dirty to be kept inline.
    fn write_inline(&mut self, ino: Ino) -> Verdict {
        let (size, page) = (self.size(ino), self.span_of(0..1));
        let is_small = (1..=Mapping::MAX_INLINE_BYTES as u64).contains(&size);
        if !is_small || !self.pages(ino).dirty.contains(&0) {
            return Ok(());
        }
        self.wait(ino, page)?;
        let data = &self.model.tree.data(ino).read(Span::new(0, size));
        if self.volume.mapping(&Op::Map { ino, span: page }, page)?.checksums
            && self.must(&Op::WriteInline { ino, data })?
        {
            self.pages(ino).dirty.remove(&0);
            self.model.tree.meta_mut(ino).attr.size = size;
            self.settle(&[ino])?;
        }
        Ok(())
    }

    /// Places the dirty pages of `span`, which must work since they are reserved.
    fn place(&mut self, ino: Ino, span: Span) -> Verdict<Vec<Mapping>> {
        let mut mappings = Vec::new();
        for mut rest in self.dirty_runs(ino, span) {
            self.wait(ino, rest)?;
            while rest.len > 0 {
                let op = Op::Allocate { ino, span: rest };
                let (mapping, again) =
                    (self.volume.mapping(&op, rest)?, self.volume.mapping(&op, rest)?);
                ensure!(mapping.extent == again.extent, "{op:?} gave {mapping:?}, then {again:?}");
                rest = between(mapping.span.end(), rest.end());
                mappings.push(mapping);
            }
        }
        Ok(mappings)
    }

    pub(super) fn write_back(&mut self, ino: Ino, span: Span) -> Verdict {
        self.write_inline(ino)?;
        for mapping in self.place(ino, span)? {
            let write = self.send(ino, &mapping, &self.model.tree.data(ino).read(mapping.span))?;
            let pages = self.pages(ino);
            pages.dirty.retain(|block| !write.blocks.contains(block));
            pages.in_flight.push(write);
        }
        Ok(())
    }

    pub(super) fn fail_write_back(&mut self, ino: Ino, span: Span) -> Verdict {
        // On a full volume the pages might not get their space again.
        if self.volume.rig.fills {
            return Ok(());
        }
        for mapping in self.place(ino, span)? {
            let (span, before) = (mapping.span, self.volume.read(ino, mapping.span)?);
            // The data arrives all the same. It is the file's own, since a block that was just
            // zeroed may still be live on disk, and then this is an overwrite like any other.
            if let Extent::Unwritten(_) = mapping.extent {
                self.send(ino, &mapping, &self.model.tree.data(ino).read(span))?;
            }
            let mut completion = Completion::new(span, span.end().min(self.size(ino)));
            completion.failed = true;
            self.must::<()>(&Op::Written { ino, completion })?;
            ensure!(self.volume.read(ino, span)? == before, "a failed write shows in {span:?}");
            let mut rest = span;
            while rest.len > 0 {
                let reserved = self.volume.mapping(&Op::Reserve { ino, span: rest }, rest)?;
                rest = between(reserved.span.end(), span.end());
            }
        }
        self.settle(&[ino])
    }

    pub(super) fn complete_one(&mut self, ino: Ino, pick: u32) -> Verdict {
        let (in_flight, mut rng) =
            (&mut self.pages(ino).in_flight, fastrand::Rng::with_seed(pick.into()));
        if in_flight.is_empty() {
            return Ok(());
        }
        let write = in_flight.swap_remove(rng.usize(..in_flight.len()));
        let Range { start, end } = write.blocks;
        let first = if rng.bool() { start } else { rng.u64(start..end) };
        let last = if rng.bool() { end } else { rng.u64(first..end) + 1 };
        let others = [start..first, last..end].into_iter().filter(|blocks| !blocks.is_empty());
        in_flight.extend(others.map(|blocks| write.part(blocks)));
        self.complete(ino, write.part(first..last))
    }

    fn complete(&mut self, ino: Ino, write: InFlightWrite) -> Verdict {
        let whole = self.span_of(write.blocks);
        let size = whole.end().min(write.size);
        // Some kernels end the span with the file, and others with the block.
        let span = if size % 2 == 1 { between(whole.offset, size) } else { whole };
        let stored = self.model.tree.meta(ino).attr.size;
        if write.unwritten || size > stored || !write.checksums.is_empty() {
            let op = Op::Written { ino, completion: Completion::new(span, size) };
            let outcome =
                self.volume.call(self.model.now, Route::Completing(&write.checksums), &op);
            outcome.map_err(|errno| failed(&op, errno))?;
            self.model.tree.meta_mut(ino).attr.size = stored.max(size);
        }
        self.settle(&[ino])
    }

    /// Completes the writes in flight that touch `span`, the newest first.
    fn wait(&mut self, ino: Ino, span: Span) -> Verdict {
        let Range { start, end } = blocks(span, self.block_bytes());
        let touches = |write: &InFlightWrite| write.blocks.start < end && start < write.blocks.end;
        while let Some(index) = self.pages(ino).in_flight.iter().rposition(touches) {
            let write = self.pages(ino).in_flight.remove(index);
            self.complete(ino, write)?;
        }
        Ok(())
    }

    pub(super) fn clean(&mut self, ino: Ino, span: Span) -> Verdict {
        self.write_back(ino, span)?;
        self.wait(ino, span)
    }

    pub(super) fn clean_all(&mut self) -> Verdict {
        let files: Vec<Ino> = self.caches.pages.keys().copied().collect();
        files.into_iter().try_for_each(|ino| self.clean(ino, EVERYTHING))
    }

    /// Ends a file's I/O. Unless it `lives` on, dirty pages go and leave their reservations.
    pub(super) fn evict_pages(&mut self, ino: Ino, lives: bool) -> Verdict {
        if lives {
            self.clean(ino, EVERYTHING)?
        } else {
            self.wait(ino, EVERYTHING)?
        }
        self.caches.pages.remove(&ino);
        Ok(())
    }

    /// False means `ENOSPC`.
    pub(super) fn prepare_truncate(&mut self, ino: Ino, size: u64) -> Verdict<bool> {
        // Pages that were dropped for a truncation that then fails could not be brought back.
        if self.volume.injector.pending().is_some() {
            self.write_back(ino, EVERYTHING)?;
        }
        self.wait(ino, EVERYTHING)?;
        let first_gone = size.div_ceil(self.block_bytes());
        // To the file system this may be growth, which leaves the reservations past the end.
        if size > self.model.tree.meta(ino).attr.size {
            for span in self.dirty_runs(ino, between(first_gone * self.block_bytes(), 1 << 63)) {
                self.must::<()>(&Op::Unreserve { ino, span })?;
            }
        }
        self.pages(ino).dirty.split_off(&first_gone);
        self.clear_tail(ino, size)
    }

    /// False means `ENOSPC`.
    pub(super) fn prepare_fallocate(
        &mut self,
        ino: Ino,
        span: Span,
        zeroes: bool,
        size: u64,
    ) -> Verdict<bool> {
        if !self.clear_tail(ino, size)? {
            return Ok(false);
        }
        if !zeroes {
            return self.wait(ino, span).map(|()| true);
        }
        self.clean(ino, span)?;
        for edge in [span.offset, span.end()] {
            let block = edge / self.block_bytes();
            let is_partial = !edge.is_multiple_of(self.block_bytes());
            let inside = block * self.block_bytes() < self.size(ino);
            if is_partial && inside && !self.dirty_if_data(ino, block, true)? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
