//! Giving space to a file and taking it away: truncation and `fallocate`.

use core::ops::Range;

use wappa::{Context, Errno, Fallocate, Ino, Result, Span};
use wappa_store::{Need, Transaction, Tree};

use crate::WappaFs;
use crate::data::{covered, touched};
use crate::extents::Overwrite;
use crate::format::{BLOCK_BYTES, Backing, Inode, MAX_FILE_BYTES, Piece, damaged, orphan_key};

impl WappaFs {
    /// Stores an inode whose size was `old_size`, and frees what lies past the new one.
    pub(crate) fn resize(&self, cx: &Context, inode: &mut Inode, old_size: u64) -> Result<()> {
        let (ino, size) = (inode.attr.ino, inode.attr.size);
        if size > MAX_FILE_BYTES {
            return Err(Errno::EFBIG);
        }
        if size > old_size {
            self.put_grown(cx, inode)?;
        } else {
            self.cut_excess(cx, inode, false)?;
        }
        // The host's size may have been ahead of ours, so even growth can leave some behind.
        self.drop_pending(cx, ino, size.div_ceil(BLOCK_BYTES)..u64::MAX)
    }

    /// Stores an inode and frees its extents past its size. If that takes several steps, it is an
    /// orphan in between.
    pub(crate) fn cut_excess(
        &self,
        cx: &Context,
        inode: &mut Inode,
        mut is_orphan: bool,
    ) -> Result<()> {
        let (ino, excess) = (inode.attr.ino, inode.attr.size.div_ceil(BLOCK_BYTES)..u64::MAX);
        loop {
            let mut transaction = Transaction::new(Need::Removal);
            let is_all = self.release_some(&mut transaction, inode, excess.clone())?;
            match (is_orphan, inode.attr.nlink == 0 || !is_all) {
                (false, true) => transaction.put(Tree::Durable, orphan_key(ino), &[]),
                (true, false) => transaction.delete(Tree::Durable, orphan_key(ino)),
                _ => {}
            }
            self.apply(cx, &mut transaction)?;
            if is_all {
                return Ok(());
            }
            is_orphan = true;
        }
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
        loop {
            let mut transaction = Transaction::new(Need::Upkeep);
            let is_all = self.release_some(&mut transaction, inode, blocks.clone())?;
            self.apply(cx, &mut transaction)?;
            if is_all {
                return self.drop_pending(cx, inode.attr.ino, blocks);
            }
        }
    }

    /// Places what has no blocks in `blocks`, and makes unwritten the pieces that `converts` picks.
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
            let mut spot = self.spot(ino, blocks.start, Overwrite::InPlace)?;
            // A copy-on-write would not use preallocated blocks, so it must keep its own.
            if spot.scratch.at.is_some() && *self.overwrite == Overwrite::Elsewhere {
                blocks.start = spot.end(blocks.end);
                continue;
            }
            let piece =
                self.place(cx, &spot, blocks.end, Overwrite::InPlace)?.within(blocks.clone());
            if piece.backing.is_placed() {
                spot = self.spot(ino, blocks.start, Overwrite::InPlace)?;
            }
            if converts(piece.backing) {
                let mut transaction = Transaction::new(Need::Upkeep);
                spot.put_durable(
                    &mut transaction,
                    inode,
                    Piece { backing: Backing::Unwritten, ..piece },
                );
                inode.put(&mut transaction);
                self.apply(cx, &mut transaction)?;
            }
            blocks.start = piece.end();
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
        for piece in removed {
            transaction.release(piece.run);
            let rest = inode.attr.allocated.checked_sub(piece.blocks() * BLOCK_BYTES);
            inode.attr.allocated = rest.ok_or_else(|| damaged(Inode::key(ino)))?;
        }
        inode.put(transaction);
        Ok(is_all)
    }
}
