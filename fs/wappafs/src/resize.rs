//! Giving space to a file and taking it away: truncation and `fallocate`.

use alloc::vec::Vec;
use core::ops::Range;

use wappa::{Context, Errno, Fallocate, Ino, Result, Span};
use wappa_store::{Need, Transaction, Tree};

use crate::checksums::block_name;
use crate::data::{covered, touched};
use crate::extents::Overwrite;
use crate::format::{BLOCK_BYTES, Backing, FileExtent, Inode, MAX_FILE_BYTES, damaged, orphan_key};
use crate::volume::Volume;

/// The most blocks that one transaction replaces, whose checksums it also removes.
const STEP_BLOCKS: u64 = 2048;

impl Volume {
    /// Stores an inode whose size was `old_size`, and frees what lies past the new one.
    ///
    /// The first step changes the size. From then on the call must succeed, or the host would go on
    /// with the old one.
    pub(crate) fn resize(&self, cx: &Context, inode: &mut Inode, old_size: u64) -> Result<()> {
        let (ino, size) = (inode.attr.ino, inode.attr.size);
        if size > MAX_FILE_BYTES {
            return Err(Errno::EFBIG);
        }
        let excess = size.div_ceil(BLOCK_BYTES)..u64::MAX;
        if size > old_size {
            self.put_grown(cx, inode)?;
        } else {
            self.drop_leases(cx, ino, excess.clone())?;
            if !self.cut_step(cx, inode, false)?
                && let Err(errno) = self.cut_rest(cx, inode)
            {
                self.postpone(ino, errno);
            }
        }
        // The host's size may have been ahead of ours, so even growth can leave some behind. If it
        // stays, it reads as zeros, and `forget` drops it.
        let _ = self.drop_pending(cx, ino, excess);
        Ok(())
    }

    /// Frees the extents that an orphan has past its size.
    pub(crate) fn cut_rest(&self, cx: &Context, inode: &mut Inode) -> Result<()> {
        while !self.cut_step(&cx.carrying(&[]), inode, true)? {}
        Ok(())
    }

    /// Stores an inode, frees one step's worth of its extents past its size, and returns whether
    /// that was all. Between the steps it is an orphan.
    fn cut_step(&self, cx: &Context, inode: &mut Inode, is_orphan: bool) -> Result<bool> {
        let (ino, excess) = (inode.attr.ino, inode.attr.size.div_ceil(BLOCK_BYTES)..u64::MAX);
        let (mut transaction, mut new) = (Transaction::new(Need::Removal), *inode);
        self.cut_inline(&mut transaction, ino, inode.attr.size)?;
        let is_all = self.release_some(&mut transaction, &mut new, excess)?;
        match (is_orphan, inode.attr.nlink == 0 || !is_all) {
            (false, true) => transaction.put(Tree::Durable, orphan_key(ino), &[]),
            (true, false) => transaction.delete(Tree::Durable, orphan_key(ino)),
            _ => {}
        }
        self.apply(cx, &mut transaction)?;
        *inode = new;
        Ok(is_all)
    }

    pub(crate) fn change_space(
        &self,
        cx: &Context,
        ino: Ino,
        span: Span,
        how: Fallocate,
    ) -> Result<()> {
        self.store.check_writable()?;
        let _lock = self.locks.write(ino);
        self.clear_excess(cx, ino, span.end().div_ceil(BLOCK_BYTES))?;
        let mut inode = self.regular_file(ino)?;
        let (keep_size, zeroed) = match how {
            _ if span.len == 0 => return Err(Errno::EINVAL),
            Fallocate::Punch => return self.punch(cx, &mut inode, covered(span)),
            _ if span.end() > MAX_FILE_BYTES => return Err(Errno::EFBIG),
            Fallocate::Allocate { keep_size } => (keep_size, 0..0),
            Fallocate::Zero { keep_size } => (keep_size, covered(span)),
            _ => return Err(Errno::EOPNOTSUPP),
        };
        // What cannot succeed should not fill the volume first.
        let blocks = touched(span);
        let owned = inode.attr.allocated / BLOCK_BYTES + self.pending_blocks(ino)?;
        if blocks.end - blocks.start > owned + self.store.usage().available {
            return Err(Errno::ENOSPC);
        }
        // Zeroing comes last, so that running out of space loses no data.
        self.fill(cx, &mut inode, blocks.clone(), Backing::is_placed)?;
        self.replace_shared(cx, &mut inode, blocks, Backing::Unwritten)?;
        self.zero(cx, &mut inode, zeroed)?;
        if keep_size || span.end() <= inode.attr.size {
            return Ok(());
        }
        inode.attr.size = span.end();
        self.put_grown(cx, &inode)
    }

    pub(crate) fn put_grown(&self, cx: &Context, inode: &Inode) -> Result<()> {
        let mut transaction = Transaction::new(Need::Upkeep);
        inode.put(&mut transaction);
        // The host has zeroed the end of the block that used to be the last.
        transaction.after_data();
        self.apply(cx, &mut transaction)
    }

    /// Turns the data in `blocks` into unwritten extents.
    #[inline(never)]
    fn zero(&self, cx: &Context, inode: &mut Inode, blocks: Range<u64>) -> Result<()> {
        let ino = inode.attr.ino;
        if blocks.is_empty() {
            return Ok(());
        }
        self.drop_leases(cx, ino, blocks.clone())?;
        self.replace_shared(cx, inode, blocks.clone(), Backing::Written)?;
        let (had_inline, mut had_data) = (blocks.start == 0 && self.inline_bytes(ino)? > 0, false);
        if had_inline {
            let mut transaction = Transaction::new(Need::Upkeep);
            self.cut_inline(&mut transaction, ino, 0)?;
            self.apply(cx, &mut transaction)?;
        }
        self.walk(Tree::Durable, ino, blocks.start, &mut |extent| {
            had_data = extent.first < blocks.end && extent.backing == Backing::Written;
            !had_data && extent.end() < blocks.end
        })?;
        self.drop_checksums(cx, ino, blocks.clone())?;
        let outcome = self.fill(cx, inode, blocks.clone(), |backing| backing == Backing::Written);
        if had_data && self.has_checksums() {
            // The next write to these blocks comes unannounced. By then no durable checksum may
            // describe them, even if only a part was zeroed. If the first commit fails, the second
            // completes it or makes the volume read-only.
            let names = block_name(ino, blocks.start)..=block_name(ino, blocks.end - 1);
            let _ = self.store.prepare_overwrite(names);
            self.store.sync()?;
        }
        outcome
    }

    /// Puts unwritten blocks of the file's own in the place of the shared ones in `blocks` that have
    /// this backing.
    #[inline(never)]
    fn replace_shared(
        &self,
        cx: &Context,
        inode: &mut Inode,
        mut blocks: Range<u64>,
        backing: Backing,
    ) -> Result<()> {
        let ino = inode.attr.ino;
        while !blocks.is_empty() && self.store.has_shared()? {
            let mut position = self.position(ino, blocks.start, Overwrite::InPlace)?;
            self.consider_sharing(&mut position)?;
            let mut end = position.end(blocks.end);
            // Where a write is pending over unwritten blocks, it has its space already.
            let is_wanted = position.durable.at.is_some_and(|it| it.backing == backing)
                && (backing == Backing::Written || position.scratch.at.is_none());
            if is_wanted && position.overwrite == Overwrite::Elsewhere {
                self.drop_leases(cx, ino, blocks.start..end)?;
                let placed = self.place(cx, &position, end)?;
                end = placed.end().min(end).min(blocks.start + STEP_BLOCKS);
                let unwritten = FileExtent { backing: Backing::Unwritten, ..placed.within(0..end) };
                let mut transaction = Transaction::new(Need::Rearrangement);
                self.cut_checksums(&mut transaction, ino, blocks.start..end)?;
                self.write_position(ino, blocks.start)?.put_durable(
                    &mut transaction,
                    inode,
                    unwritten,
                );
                self.apply(cx, &mut transaction)?;
            }
            blocks.start = end;
        }
        Ok(())
    }

    #[inline(never)]
    pub(crate) fn punch(&self, cx: &Context, inode: &mut Inode, blocks: Range<u64>) -> Result<()> {
        self.drop_leases(cx, inode.attr.ino, blocks.clone())?;
        let need = self.need_to_punch(inode.attr.ino, &blocks)?;
        loop {
            let mut transaction = Transaction::new(need);
            if blocks.contains(&0) {
                self.cut_inline(&mut transaction, inode.attr.ino, 0)?;
            }
            let is_all = self.release_some(&mut transaction, inode, blocks.clone())?;
            self.apply(cx, &mut transaction)?;
            if is_all {
                return self.drop_pending(cx, inode.attr.ino, blocks);
            }
        }
    }

    /// A hole inside an extent takes an item, which shared blocks do not pay for by becoming free.
    #[inline(never)]
    fn need_to_punch(&self, ino: Ino, blocks: &Range<u64>) -> Result<Need> {
        if !self.store.has_shared()? {
            return Ok(Need::Upkeep);
        }
        let mut position = self.position(ino, blocks.start, Overwrite::InPlace)?;
        self.consider_sharing(&mut position)?;
        let is_shared = position.overwrite == Overwrite::Elsewhere;
        Ok(if is_shared { Need::Rearrangement } else { Need::Upkeep })
    }

    /// Places what has no blocks in `blocks`, and makes unwritten the extents that `converts`
    /// picks.
    #[inline(never)]
    fn fill(
        &self,
        cx: &Context,
        inode: &mut Inode,
        mut blocks: Range<u64>,
        converts: fn(Backing) -> bool,
    ) -> Result<()> {
        let ino = inode.attr.ino;
        while !blocks.is_empty() {
            let mut position = self.position(ino, blocks.start, Overwrite::InPlace)?;
            // A copy-on-write would not use preallocated blocks, so it must keep its own.
            if position.scratch.at.is_some() && *self.overwrite == Overwrite::Elsewhere {
                blocks.start = position.end(blocks.end);
                continue;
            }
            let extent = self.place(cx, &position, blocks.end)?.within(blocks.clone());
            if extent.backing.is_placed() {
                position = self.position(ino, blocks.start, Overwrite::InPlace)?;
            }
            if converts(extent.backing) {
                let splits = position.durable.at.is_some_and(|whole| whole.run != extent.run);
                let mut transaction =
                    Transaction::new(if splits { Need::Rearrangement } else { Need::Upkeep });
                position.put_durable(
                    &mut transaction,
                    inode,
                    FileExtent { backing: Backing::Unwritten, ..extent },
                );
                inode.put(&mut transaction);
                self.apply(cx, &mut transaction)?;
            }
            blocks.start = extent.end();
        }
        Ok(())
    }

    /// Releases one step's worth of the extents in `blocks`, puts the inode, and returns whether
    /// that was all of them.
    pub(crate) fn release_some(
        &self,
        transaction: &mut Transaction,
        inode: &mut Inode,
        blocks: Range<u64>,
    ) -> Result<bool> {
        let ino = inode.attr.ino;
        // The checksums go first, since only data may have any.
        let (removed, is_all) = match self.cut_checksums(transaction, ino, blocks.clone())? {
            true => self.cut_some(transaction, Tree::Durable, ino, blocks)?,
            false => (Vec::new(), false),
        };
        for extent in removed {
            transaction.release(extent.run);
            let rest = inode.attr.allocated.checked_sub(extent.blocks() * BLOCK_BYTES);
            inode.attr.allocated =
                rest.ok_or_else(|| damaged(Inode::key(ino), "miscounts its blocks"))?;
        }
        inode.put(transaction);
        Ok(is_all)
    }
}
