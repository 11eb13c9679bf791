//! Blocks that several files have.
//!
//! The store counts each block's owners, so an extent looks the same whether it is shared or not,
//! and its last owner writes in place again. Only a copy of a whole subvolume shares unwritten extents.

use alloc::vec;
use core::ops::Range;

use wappa::{Checksum, Completion, Context, Errno, Extent, Ino, Result, Span};
use wappa_store::{Need, Transaction, Tree};

use crate::checksums::NewChecksums;
use crate::data::touched;
use crate::extents::Overwrite;
use crate::format::{BLOCK_BYTES, Backing, FileExtent, Inode, MAX_FILE_BYTES, inline_key};
use crate::position::Position;
use crate::volume::Volume;

/// The most blocks in one transaction, which their checksums would otherwise make long.
const STEP_BLOCKS: u64 = 1024;

/// What is left to do of a `share_range`.
struct Rest {
    from: Ino,
    blocks: Range<u64>,
    to: Ino,
    /// Where the first of the blocks goes.
    target: u64,
    /// The size that `to` is to have at least.
    size: u64,
}

impl Rest {
    /// The blocks of `to` that stand for those of `from` up to `end`.
    fn targets(&self, end: u64) -> Range<u64> {
        self.target..self.target + (end - self.blocks.start)
    }
}

impl Volume {
    pub(crate) fn check_can_share(&self) -> Result<()> {
        if self.has_checksums() { Ok(()) } else { Err(Errno::EOPNOTSUPP) }
    }

    /// Makes a write at the position go elsewhere if its blocks are shared.
    #[inline]
    pub(crate) fn consider_sharing(&self, position: &mut Position) -> Result<()> {
        match position.durable.at {
            Some(data) if self.store.has_shared()? => self.look_for_sharing(position, data),
            _ => Ok(()),
        }
    }

    #[inline(never)]
    fn look_for_sharing(&self, position: &mut Position, data: FileExtent) -> Result<()> {
        let (ino, block) = (position.ino, position.block);
        position.pending_blocks = self.pending_blocks(ino)?;
        let mut sharing = self.store.sharing(data.key(ino), data.run)?;
        if !sharing.is_shared && sharing.len == data.run.len && position.pending_blocks == 0 {
            return Ok(());
        }
        if block > data.first {
            sharing = self.store.sharing(data.key(ino), data.within(block..u64::MAX).run)?;
        }
        if position.pending_blocks > 0 {
            self.find_neighbours(Tree::Scratch, ino, block, &mut position.scratch)?;
        }
        position.sharing_end = Some(block + u64::from(sharing.len));
        // A copy-on-write that has begun goes on, even if the other owners have left since.
        if sharing.is_shared || position.scratch.at.is_some() {
            position.overwrite = Overwrite::Elsewhere;
        }
        Ok(())
    }

    /// Serves `share_range`.
    pub(crate) fn share_span(
        &self,
        cx: &Context,
        from: Ino,
        span: Span,
        to: Ino,
        offset: u64,
    ) -> Result<()> {
        self.check_can_share().and(self.store.check_writable())?;
        let target = Span::new(offset, span.len);
        self.check_spans(from, span, to, target)?;
        if self.has_intents(from)? {
            let _sweeper = self.sweeper.lock();
            self.resolve_doubts(cx, from..=from)?;
        }
        {
            let _lock = self.locks.write(to);
            self.clear_excess(cx, to, u64::MAX)?;
            self.drop_leases(cx, to, touched(target))?;
            self.drop_pending(cx, to, touched(target))?;
        }
        let (blocks, size) = (touched(span), target.end());
        let mut rest = Rest { from, blocks, to, target: offset / BLOCK_BYTES, size };
        // Inline data can lie only at the start of a file.
        if span.offset == 0 && offset > 0 && self.inline_bytes(from)? > 0 {
            self.copy_inline(cx, from, to, Span::new(offset, span.len.min(BLOCK_BYTES)))?;
            (rest.blocks.start, rest.target) = (1, rest.target + 1);
        }
        while !rest.blocks.is_empty() {
            let end = self.share_step(cx, &rest)?;
            (rest.target, rest.blocks.start) = (rest.targets(end).end, end);
        }
        Ok(())
    }

    #[inline(never)]
    fn check_spans(&self, from: Ino, span: Span, to: Ino, target: Span) -> Result<()> {
        let from_size = self.regular_file(from)?.attr.size;
        let to_size = self.regular_file(to)?.attr.size;
        // After a crash, the call is made again on a file that it has grown.
        let is_repeated = from == to && target.end() == to_size;
        let ends_well = is_repeated
            || span.len.is_multiple_of(BLOCK_BYTES)
            || span.end() == from_size && target.end() >= to_size;
        let overlaps = from == to && span.offset < target.end() && target.offset < span.end();
        if target.end() > MAX_FILE_BYTES {
            return Err(Errno::EFBIG);
        }
        let is_aligned = (span.offset | target.offset).is_multiple_of(BLOCK_BYTES);
        let is_valid = is_aligned && ends_well && !overlaps && span.end() <= from_size;
        if is_valid { Ok(()) } else { Err(Errno::EINVAL) }
    }

    /// Deals with the first of the blocks, and returns where those end. Each block of the target is
    /// old or new after a crash, and never a hole in between.
    #[inline(never)]
    fn share_step(&self, cx: &Context, rest: &Rest) -> Result<u64> {
        let _locks = self.locks.write_all([rest.from, rest.to]);
        let mut inode = self.regular_file(rest.to)?;
        let source = self.position(rest.from, rest.blocks.start, Overwrite::InPlace)?;
        let (mut end, mut transaction) =
            (source.end(rest.blocks.end), Transaction::new(Need::Growth));
        match source.durable.at.filter(|it| it.backing == Backing::Written) {
            Some(data) => {
                let data = data.within(source.block..end.min(source.block + STEP_BLOCKS));
                end = source.block + self.put_shared(&mut transaction, &mut inode, rest, data)?;
            }
            None if self.is_inline(&source)? => {
                end = 1;
                self.release_some(&mut transaction, &mut inode, 0..1)?;
                let put = |bytes: &[u8]| transaction.put(Tree::Durable, inline_key(rest.to), bytes);
                self.store.get(Tree::Durable, inline_key(rest.from), put)?;
            }
            None => self.punch(cx, &mut inode, rest.targets(end))?,
        }
        inode.attr.size = inode.attr.size.max(rest.size.min(rest.targets(end).end * BLOCK_BYTES));
        inode.put(&mut transaction);
        // The source's checksums may be of an overwrite that is not durable yet.
        transaction.after_data();
        transaction.set_need(Need::Growth);
        self.apply(cx, &mut transaction).map(|()| end)
    }

    /// Puts the start of `data` in the target, with its checksums. Returns how many blocks.
    #[inline(never)]
    fn put_shared(
        &self,
        transaction: &mut Transaction,
        inode: &mut Inode,
        rest: &Rest,
        data: FileExtent,
    ) -> Result<u64> {
        let target = self.position(rest.to, rest.target, Overwrite::InPlace)?;
        let mut new = FileExtent { first: rest.target, ..data }.within(0..target.end(u64::MAX));
        match target.durable.at.map(|old| old.within(new.first..new.end())) {
            Some(old) if old == new => return Ok(new.blocks()),
            Some(old) => transaction.release(old.run),
            None => {
                new = new.within(0..new.first + self.charge(rest.to, BLOCK_BYTES, new.blocks())?);
                inode.attr.allocated += new.blocks() * BLOCK_BYTES;
            }
        }
        if new.first == 0 {
            self.cut_inline(transaction, rest.to, 0)?;
        }
        target.durable.put(transaction, rest.to, new);
        transaction.share(new.run);

        let mut all = vec![Checksum::default(); new.blocks() as usize];
        self.read_checksums(rest.from, data.first * BLOCK_BYTES, &mut all)?;
        let checksums = NewChecksums { first_block: new.first, all: &all, may_grow: true };
        self.put_checksums(transaction, rest.to, new.first..new.end(), checksums)?;
        Ok(new.blocks())
    }

    /// Writes the inline data of `from` to one block of `to`, in the way that a host would.
    #[cold]
    #[inline(never)]
    fn copy_inline(&self, cx: &Context, from: Ino, to: Ino, span: Span) -> Result<()> {
        let mut block = vec![0; BLOCK_BYTES as usize];
        self.read_inline(from, 0, &mut block)?;
        let mapping = self.allocate_span(cx, to, span)?;
        let (Extent::Written(start) | Extent::Unwritten(start)) = mapping.extent else {
            return Err(Errno::EIO);
        };
        if mapping.extent == Extent::Written(start) {
            self.begin_overwrite(cx, to, span)?;
        }
        let outcome = self.device.write(start + (span.offset - mapping.span.offset), &block);
        let mut completion = Completion::new(span, span.end());
        completion.failed = outcome.is_err();
        let checksums = [Checksum::of(&block[..span.len as usize])];
        outcome.and(self.complete(&cx.with_checksums(&checksums), to, &completion))
    }
}
