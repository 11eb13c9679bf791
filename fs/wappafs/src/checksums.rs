//! Storing the checksums of file data.
//!
//! Only a block of a data extent has a checksum. It is set by the transaction that records the
//! block's write, and removed no later than the extent. A block may lack one: that is how a volume
//! of version 1 looks, and a full volume does without rather than fail a write.

use core::ops::ControlFlow::{Break, Continue};
use core::ops::Range;
use core::sync::atomic::Ordering::Relaxed;

use wappa::{Checksum, Context, Ino, Result};
use wappa_store::{Key, Need, Transaction, Tree};

use crate::format::{BLOCK_BYTES, Checksums, MAX_FILE_BLOCKS, kind, malformed};
use crate::orphans::STEP_ITEMS;
use crate::volume::Volume;

/// The checksums that a completion brings.
#[derive(Clone, Copy)]
pub(crate) struct NewChecksums<'a> {
    pub first_block: u64,
    pub all: &'a [Checksum],
    /// Whether they may take room that the items do not have yet.
    pub may_grow: bool,
}

impl NewChecksums<'_> {
    #[inline]
    pub fn of(self, block: u64) -> Checksum {
        self.all.get((block - self.first_block) as usize).copied().unwrap_or_default()
    }
}

/// The name under which the store knows a block that a commit expects.
#[inline]
pub(crate) fn block_name(ino: Ino, block: u64) -> Key {
    Key::new(ino.0, kind::EXTENT, block)
}

impl Volume {
    #[inline]
    pub(crate) fn has_checksums(&self) -> bool {
        self.has_checksums.load(Relaxed)
    }

    /// Serves `checksums`. The host keeps writes out of these blocks, so it takes no lock.
    pub(crate) fn read_checksums(&self, ino: Ino, offset: u64, out: &mut [Checksum]) -> Result<()> {
        let blocks = offset / BLOCK_BYTES..offset / BLOCK_BYTES + out.len() as u64;
        if blocks.is_empty() {
            return Ok(());
        }
        let keys = Checksums::keys(ino, &blocks);
        let last = *keys.end();
        let bad_key = self.store.scan(Tree::Durable, keys, |key, value| {
            let Some(stored) = Checksums::stored(value) else { return Break(Some(key)) };
            let first = Checksums::blocks(key).start;
            let stored = stored.skip(blocks.start.saturating_sub(first) as usize);
            let wanted = out.iter_mut().skip(first.saturating_sub(blocks.start) as usize);
            wanted.zip(stored).for_each(|(out, stored)| *out = stored);
            if key == last { Break(None) } else { Continue(()) }
        })?;
        bad_key.flatten().map_or(Ok(()), |key| Err(malformed(key)))
    }

    /// Fills an empty item with what is stored under its key.
    pub(crate) fn load_checksums(&self, item: &mut Checksums) -> Result<()> {
        let key = item.key;
        let is_valid = self.store.get(Tree::Durable, key, |value| item.load(value))?;
        if is_valid == Some(false) { Err(malformed(key)) } else { Ok(()) }
    }

    /// Puts the new checksums of `blocks`, and returns whether each covers as much as the old one.
    #[inline(never)]
    pub(crate) fn put_checksums(
        &self,
        transaction: &mut Transaction,
        ino: Ino,
        mut blocks: Range<u64>,
        new: NewChecksums,
    ) -> Result<bool> {
        let mut covers_the_same = true;
        while !blocks.is_empty() {
            let mut item = Checksums::empty(Checksums::key(ino, blocks.start));
            self.load_checksums(&mut item)?;
            let end = blocks.end.min(Checksums::blocks(item.key).end);
            for block in blocks.start..end {
                covers_the_same &= item.get(block).len == new.of(block).len;
                item.set(block, new.of(block));
            }
            match item.has_grown() {
                true if new.may_grow => transaction.set_need(Need::Rearrangement),
                true => item.undo_growth(),
                false => {}
            }
            item.put(transaction);
            blocks.start = end;
        }
        Ok(covers_the_same)
    }

    /// Removes one step's worth of the checksums in `blocks`, and returns whether that was all.
    #[inline(never)]
    pub(crate) fn cut_checksums(
        &self,
        transaction: &mut Transaction,
        ino: Ino,
        blocks: Range<u64>,
    ) -> Result<bool> {
        let blocks = blocks.start..blocks.end.min(MAX_FILE_BLOCKS);
        if blocks.is_empty() || !self.has_checksums() {
            return Ok(true);
        }
        let mut steps = 0;
        let stopped =
            self.store.scan(Tree::Durable, Checksums::keys(ino, &blocks), |key, value| {
                if steps == STEP_ITEMS {
                    return Break(Ok(false));
                }
                let mut item = Checksums::empty(key);
                if !item.load(value) {
                    return Break(Err(key));
                }
                item.clear(blocks.clone());
                item.put(transaction);
                steps += 1;
                Continue(())
            })?;
        stopped.unwrap_or(Ok(true)).map_err(malformed)
    }

    /// Removes all the checksums in `blocks`.
    pub(crate) fn drop_checksums(&self, cx: &Context, ino: Ino, blocks: Range<u64>) -> Result<()> {
        loop {
            let mut transaction = Transaction::new(Need::Upkeep);
            let is_all = self.cut_checksums(&mut transaction, ino, blocks.clone())?;
            self.store.apply(cx, &transaction)?;
            if is_all {
                return Ok(());
            }
        }
    }
}
