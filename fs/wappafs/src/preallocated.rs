//! Writes into unwritten extents, which must succeed however full the volume is.
//!
//! Such a write needs no blocks for its data, but its completion may split the extent, and the new
//! items need room. So `allocate` first takes a *lease* on the blocks, which the completion ends:
//!
//! | The volume | The lease | The completion |
//! |---|---|---|
//! | has room | reserves a block for each of the write's, which covers any split | converts what was written |
//! | is full | covers as much of the extent as no other lease does, and zeroes that on the device | converts all of it, up to the size |
//!
//! Every write on its way to an unwritten extent has a lease, so zeroing overwrites none of them.
//! Leases are extents in the scratch tree, under a number that no inode has. The caller holds the
//! inode's lock.

use alloc::vec;
use core::ops::{ControlFlow::Break, Range};

use wappa::{Attr, Context, Errno, Ino, Result};
use wappa_store::{Key, Need, Transaction, Tree};

use crate::extents::Overwrite;
use crate::format::{BLOCK_BYTES, Backing, FileExtent, Inode, MAX_INO};
use crate::position::{Neighbours, Position, cut};
use crate::volume::Volume;

/// How much is zeroed at a time: the largest allocation that cannot fail in the kernel.
const ZEROING_BLOCKS: u64 = 32;

/// The number under which a file's leases lie.
fn leases_of(ino: Ino) -> Ino {
    Ino(ino.0 | (MAX_INO + 1))
}

/// The part of an unwritten extent that a completion has turned into data.
pub(crate) struct Conversion {
    pub end: u64,
    /// How many reserved blocks are to be given up once the transaction has been applied.
    pub reserved: u64,
}

impl Volume {
    /// Makes sure that a write to the start of `blocks`, in `extent`, can be completed. Returns
    /// the block at which that guarantee ends.
    #[inline(never)]
    pub(crate) fn lease(
        &self,
        cx: &Context,
        ino: Ino,
        extent: FileExtent,
        blocks: Range<u64>,
    ) -> Result<u64> {
        let mut around = self.leases_around(ino, blocks.start)?;
        if let Some(lease) = around.at {
            return Ok(lease.end().min(extent.end()));
        }
        let unleased_end = around.after.map_or(u64::MAX, |next| next.first).min(extent.end());
        let reserved = self.reserve_if_possible(blocks.end.min(unleased_end) - blocks.start)?;
        let mut lease = FileExtent::reservation(blocks.start, reserved);
        if reserved == 0 {
            let file = self.inode(ino)?.attr;
            // No data may lie past the size, so zeros there would be of no use.
            let end = unleased_end.min(blocks.end.max(file.size.div_ceil(BLOCK_BYTES)));
            let first = self.unleased_start(ino, extent.first..blocks.start)?;
            lease = FileExtent { backing: Backing::Zeroed, ..extent.within(first..end) };
            self.write_zeros(cx, &file, lease)?;
            around = self.leases_around(ino, first)?;
        }
        let mut transaction = Transaction::new(Need::Upkeep);
        around.put(&mut transaction, leases_of(ino), lease);
        self.store.apply(cx, &transaction).inspect_err(|_| self.store.unreserve(reserved))?;
        Ok(lease.end())
    }

    /// Turns the start of `written`, at the position, into data, for a file that is to have `size`
    /// bytes.
    #[inline(never)]
    pub(crate) fn convert(
        &self,
        transaction: &mut Transaction,
        inode: &mut Inode,
        position: &mut Position,
        written: FileExtent,
        size: u64,
    ) -> Result<Conversion> {
        let (ino, mut blocks) = (position.ino, written.first..written.end());
        let (around, mut reserved) = (self.leases_around(ino, blocks.start)?, 0);
        let extent = position.durable.at.unwrap_or(written);
        match around.at {
            Some(lease) if lease.backing == Backing::Zeroed => {
                let end = lease.end().min(extent.end()).min(size.div_ceil(BLOCK_BYTES));
                // The zeros must not take the place of inline data.
                let spares_first = written.first > 0 && self.inline_bytes(ino)? > 0;
                blocks = lease.first.max(extent.first).max(spares_first.into())..end;
                // The zeros have no checksums by which a commit could expect them.
                transaction.after_data();
                *position = self.position(ino, blocks.start, Overwrite::InPlace)?;
            }
            Some(lease) => {
                blocks.end = blocks.end.min(lease.end());
                reserved = blocks.end - blocks.start;
            }
            // The write began under a version that takes no leases.
            None => blocks.end = blocks.end.min(around.after.map_or(u64::MAX, |next| next.first)),
        }
        if let Some(lease) = around.at {
            cut(transaction, leases_of(ino), lease, blocks.clone());
        }
        let new = FileExtent { backing: Backing::Written, ..extent.within(blocks) };
        position.put_durable(transaction, inode, new);
        Ok(Conversion { end: new.end(), reserved })
    }

    /// Ends the leases in `blocks`, to which no write is on its way. This comes before any change of
    /// the extents there, since a lease that outlived its extent would apply to other blocks.
    pub(crate) fn drop_leases(&self, cx: &Context, ino: Ino, blocks: Range<u64>) -> Result<()> {
        loop {
            let mut transaction = Transaction::new(Need::Removal);
            let (removed, _) =
                self.cut_some(&mut transaction, Tree::Scratch, leases_of(ino), blocks.clone())?;
            if removed.is_empty() {
                return Ok(());
            }
            self.store.apply(cx, &transaction)?;
            let reserving = removed.iter().filter(|lease| lease.backing == Backing::Reserved);
            self.store.unreserve(reserving.map(|lease| lease.blocks()).sum());
        }
    }

    /// Whether any file has a lease.
    pub(crate) fn has_leases(&self) -> Result<bool> {
        let keys =
            Key::new(leases_of(Ino(0)).0, 0, 0)..=Key::new(leases_of(Ino(MAX_INO)).0, u8::MAX, 0);
        Ok(self.store.scan(Tree::Scratch, keys, |_, _| Break(()))?.is_some())
    }

    fn leases_around(&self, ino: Ino, block: u64) -> Result<Neighbours> {
        let mut around = Neighbours::default();
        self.find_neighbours(Tree::Scratch, leases_of(ino), block, &mut around).map(|()| around)
    }

    /// Where the last lease in `blocks` ends, or else where they start.
    fn unleased_start(&self, ino: Ino, blocks: Range<u64>) -> Result<u64> {
        let mut start = blocks.start;
        self.walk(Tree::Scratch, leases_of(ino), blocks.start, &mut |lease| {
            if lease.first < blocks.end {
                start = lease.end();
            }
            lease.first < blocks.end
        })?;
        Ok(start)
    }

    /// Reserves up to `wanted` blocks, and returns how many.
    fn reserve_if_possible(&self, wanted: u64) -> Result<u64> {
        // Asking a full store would force a checkpoint each time.
        if self.store.is_full() {
            return Ok(0);
        }
        self.store.reserve(wanted).or_else(|it| if it == Errno::ENOSPC { Ok(0) } else { Err(it) })
    }

    #[cold]
    fn write_zeros(&self, cx: &Context, file: &Attr, extent: FileExtent) -> Result<()> {
        let mut buffer = vec![0; (extent.blocks().min(ZEROING_BLOCKS) * BLOCK_BYTES) as usize];
        for first in (extent.first..extent.end()).step_by(ZEROING_BLOCKS as usize) {
            let part = extent.within(first..first + ZEROING_BLOCKS);
            let zeros = &mut buffer[..(part.blocks() * BLOCK_BYTES) as usize];
            cx.encode_zeros(file, first * BLOCK_BYTES, zeros);
            self.store.check_writable()?;
            self.device.write(part.run.start * BLOCK_BYTES, zeros)?;
        }
        Ok(())
    }
}
