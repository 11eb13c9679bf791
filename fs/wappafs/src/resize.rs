//! Giving space to a file and taking it away: truncation and `fallocate`.

use core::ops::Range;

use wappa::{Context, Errno, Fallocate, Ino, Result, Span};
use wappa_store::{Need, Transaction, Tree};

use crate::WappaFs;
use crate::data::{covered, touched};
use crate::extents::Overwrite;
use crate::format::{BLOCK_BYTES, Backing, FileExtent, Inode, MAX_FILE_BYTES, damaged, orphan_key};

impl WappaFs {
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
        self.fill(cx, &mut inode, blocks, Backing::is_placed)?;
        self.drop_leases(cx, ino, zeroed.clone())?;
        self.fill(cx, &mut inode, zeroed, |backing| backing == Backing::Written)?;
        if keep_size || span.end() <= inode.attr.size {
            return Ok(());
        }
        inode.attr.size = span.end();
        self.put_grown(cx, &inode)
    }

    fn put_grown(&self, cx: &Context, inode: &Inode) -> Result<()> {
        let mut transaction = Transaction::new(Need::Upkeep);
        inode.put(&mut transaction);
        // The host has zeroed the end of the block that used to be the last.
        transaction.after_data();
        self.apply(cx, &mut transaction)
    }

    #[inline(never)]
    fn punch(&self, cx: &Context, inode: &mut Inode, blocks: Range<u64>) -> Result<()> {
        self.drop_leases(cx, inode.attr.ino, blocks.clone())?;
        loop {
            let mut transaction = Transaction::new(Need::Upkeep);
            let is_all = self.release_some(&mut transaction, inode, blocks.clone())?;
            self.apply(cx, &mut transaction)?;
            if is_all {
                return self.drop_pending(cx, inode.attr.ino, blocks);
            }
        }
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
            let extent =
                self.place(cx, &position, blocks.end, Overwrite::InPlace)?.within(blocks.clone());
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
    fn release_some(
        &self,
        transaction: &mut Transaction,
        inode: &mut Inode,
        blocks: Range<u64>,
    ) -> Result<bool> {
        let ino = inode.attr.ino;
        let (removed, is_all) = self.cut_some(transaction, Tree::Durable, ino, blocks)?;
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
