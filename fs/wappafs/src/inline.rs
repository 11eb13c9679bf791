//! Small files, whose bytes are an item in the tree.
//!
//! The item holds the start of the file's first block, and the rest of that block reads as zeros. It
//! stays when the file grows, and lies over a hole or an unwritten extent. The write that gives the
//! first block data deletes it. The caller holds the inode's lock, unless it serves a call.

use wappa::{Context, Errno, Ino, Mapping, Result};
use wappa_store::{Need, Transaction, Tree};

use crate::extents::Overwrite;
use crate::format::{Backing, inline_key};
use crate::position::{Position, cut, put_pending_blocks};
use crate::volume::Volume;

const _: () = assert!(Mapping::MAX_INLINE_BYTES <= Transaction::MAX_VALUE_BYTES);

impl Volume {
    /// How many bytes the file has inline.
    #[inline]
    pub(crate) fn inline_bytes(&self, ino: Ino) -> Result<u64> {
        if !self.has_checksums() {
            return Ok(0);
        }
        Ok(self.store.get(Tree::Durable, inline_key(ino), <[u8]>::len)?.unwrap_or(0) as u64)
    }

    /// Whether the position's block is inline.
    #[inline]
    pub(crate) fn is_inline(&self, position: &Position) -> Result<bool> {
        let has_data = position.durable.at.is_some_and(|it| it.backing == Backing::Written);
        Ok(position.block == 0 && !has_data && self.inline_bytes(position.ino)? > 0)
    }

    /// Serves `read`.
    pub(crate) fn read_inline(&self, ino: Ino, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        let copied = self.store.get(Tree::Durable, inline_key(ino), |bytes| {
            let rest = bytes.get(offset as usize..).unwrap_or_default();
            let len = rest.len().min(buffer.len());
            buffer[..len].copy_from_slice(&rest[..len]);
            len
        })?;
        Ok(copied.unwrap_or(0))
    }

    /// Serves `write_inline`.
    pub(crate) fn store_inline(&self, cx: &Context, ino: Ino, data: &[u8]) -> Result<bool> {
        if !self.has_checksums() || !(1..=Mapping::MAX_INLINE_BYTES).contains(&data.len()) {
            return Ok(false);
        }
        let _lock = self.locks.write(ino);
        self.clear_excess(cx, ino, u64::MAX)?;
        let mut inode = self.regular_file(ino)?;
        let position = self.position(ino, 0, Overwrite::InPlace)?;
        let reservation = position.scratch.at;
        let has_block = position.target().is_some_and(|it| it.backing != Backing::Reserved);
        if has_block || inode.attr.size > data.len() as u64 {
            return Ok(false);
        }
        if data.len() as u64 > inode.attr.size && reservation.is_none() {
            self.charge(ino, data.len() as u64 - inode.attr.size, 1)?;
        }
        let mut transaction = Transaction::new(Need::Growth);
        transaction.reserve(Tree::Durable, data.len() + 128);
        inode.attr.size = data.len() as u64;
        inode.put(&mut transaction);
        transaction.put(Tree::Durable, inline_key(ino), data);
        if let Some(reservation) = reservation {
            cut(&mut transaction, ino, reservation, 0..1);
            put_pending_blocks(&mut transaction, ino, position.pending_blocks - 1);
        }
        match self.apply(cx, &mut transaction) {
            // The host still has its reservation, if it made one.
            Err(Errno::ENOSPC) => return Ok(false),
            outcome => outcome?,
        }
        reservation.inspect(|_| self.store.unreserve(1));
        Ok(true)
    }

    /// Shortens the file's inline data, if it has more than `bytes`.
    pub(crate) fn cut_inline(
        &self,
        transaction: &mut Transaction,
        ino: Ino,
        bytes: u64,
    ) -> Result<()> {
        if bytes >= Mapping::MAX_INLINE_BYTES as u64 || !self.has_checksums() {
            return Ok(());
        }
        let key = inline_key(ino);
        self.store.get(Tree::Durable, key, |data| match data.get(..bytes as usize) {
            Some([]) => transaction.delete(Tree::Durable, key),
            Some(kept) => transaction.put(Tree::Durable, key, kept),
            None => {}
        })?;
        Ok(())
    }
}
