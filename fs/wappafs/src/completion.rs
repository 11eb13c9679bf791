//! The end of a write: its blocks become the file's own, with their checksums, and the size grows.

use core::ops::Range;

use wappa::{Completion, Context, Errno, Ino, Result};
use wappa_store::{Need, Transaction};

use crate::checksums::{NewChecksums, block_name};
use crate::data::writable;
use crate::format::{BLOCK_BYTES, Backing, FileExtent, Inode, MAX_FILE_BYTES};
use crate::preallocated::Conversion;
use crate::volume::Volume;

/// The most blocks in one transaction, which their checksums would otherwise make too long.
const STEP_BLOCKS: u64 = 4096;

impl Volume {
    /// Serves `written`. A failed write leaves its blocks placed or leased, since another write to
    /// the same blocks may be in flight.
    pub(crate) fn complete(&self, cx: &Context, ino: Ino, completion: &Completion) -> Result<()> {
        let _lock = self.locks.write(ino);
        let mut blocks = writable(completion.span)?;
        if completion.failed {
            return self.fail_overwrite(cx, ino, blocks);
        }
        let mut inode = self.regular_file(ino)?;
        let size = completion.size.min(MAX_FILE_BYTES).max(inode.attr.size);
        blocks.end = blocks.end.min(size.div_ceil(BLOCK_BYTES));
        let new = NewChecksums { first_block: blocks.start, all: cx.checksums(), may_grow: true };
        while !blocks.is_empty() {
            let mut step = |new| self.complete_step(cx, &mut inode, blocks.clone(), size, new);
            blocks.start = match step(new) {
                Err(Errno::ENOSPC) => step(NewChecksums { may_grow: false, ..new })?,
                outcome => outcome?,
            };
        }
        if inode.attr.size == size {
            return Ok(());
        }
        inode.attr.size = size;
        self.put_grown(cx, &inode)
    }

    /// Completes the start of `blocks` in one transaction, and returns where that ends. After the
    /// last block, the file has `size` bytes.
    fn complete_step(
        &self,
        cx: &Context,
        stored: &mut Inode,
        blocks: Range<u64>,
        size: u64,
        checksums: NewChecksums,
    ) -> Result<u64> {
        let (mut inode, ino) = (*stored, stored.attr.ino);
        let mut transaction = Transaction::new(Need::Upkeep);
        let mut position = self.write_position(ino, blocks.start)?;
        let (mut end, mut reserved) = (position.end(blocks.end.min(blocks.start + STEP_BLOCKS)), 0);
        let target = position.target().map(|extent| extent.within(0..end));
        let filled =
            target.filter(|it| position.overwrite.can_use(*it) && it.backing != Backing::Written);
        if let Some(extent) = filled {
            if self.is_inline(&position)? {
                self.cut_inline(&mut transaction, ino, 0)?;
            }
            let new = FileExtent { backing: Backing::Written, ..extent };
            if extent.backing == Backing::Unwritten {
                Conversion { end, reserved } =
                    self.convert(&mut transaction, &mut inode, &mut position, new, size)?;
            } else {
                position.put_durable(&mut transaction, &mut inode, new);
            }
        }
        if end >= blocks.end {
            inode.attr.size = size;
        } else if filled.is_some() {
            inode.attr.size = inode.attr.size.max(end * BLOCK_BYTES);
        }
        let is_resized =
            (inode.attr.size, inode.attr.allocated) != (stored.attr.size, stored.attr.allocated);
        if is_resized {
            inode.put(&mut transaction);
        }
        let data = filled.or(target.filter(|it| it.backing == Backing::Written));
        match data.filter(|_| self.has_checksums()) {
            Some(data) => {
                let data = data.within(0..end);
                let is_last = data.end() * BLOCK_BYTES > stored.attr.size;
                self.record_data(&mut transaction, ino, data, is_last, checksums)?;
            }
            None if is_resized || filled.is_some() => transaction.after_data(),
            None => return Ok(end),
        }
        self.apply(cx, &mut transaction)?;
        *stored = inode;
        if filled.is_none() {
            self.end_overwrite(ino, blocks.start..end);
        }
        if reserved > 0 {
            self.store.unreserve(reserved);
        }
        Ok(end)
    }

    /// Puts the checksums of `data`, and makes the transaction wait for it if need be. `is_last`
    /// says that the data reaches past the file's old size.
    fn record_data(
        &self,
        transaction: &mut Transaction,
        ino: Ino,
        data: FileExtent,
        is_last: bool,
        checksums: NewChecksums,
    ) -> Result<()> {
        let blocks = data.first..data.end();
        let covers_the_same = self.put_checksums(transaction, ino, blocks.clone(), checksums)?;
        if data.backing == Backing::Written && self.is_overwriting(ino, blocks.clone()) {
            // The region has an intent, so either contents will do, unless the old ones would then
            // show bytes that were not part of the file.
            if is_last || !covers_the_same {
                transaction.after_data();
            }
            return Ok(());
        }
        for (block, address) in blocks.zip(data.run.start..) {
            transaction.after_block(block_name(ino, block), address, checksums.of(block));
        }
        Ok(())
    }
}
