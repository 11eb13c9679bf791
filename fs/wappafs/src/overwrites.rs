//! Overwrites in place, after which a power cut can leave a block and its checksum of different ages.
//!
//! So before the first overwrite in a [`Region`], an item that *marks* the region is made durable.
//! Later overwrites there cost no commit. The [sweeper](crate::sweeper) removes the mark once the
//! region is idle.
//!
//! A mark that an earlier instance left makes its region *doubtful*: a mismatch there proves no
//! damage, until the sweeper has computed the checksums again.
//!
//! The scratch tree has the [`Use`] of each mark that this instance relies on. It also has the
//! overwrites that are in flight, as extents under a number that no inode has.

use core::ops::Range;
use core::sync::atomic::Ordering::Relaxed;

use wappa::{Checksum, Context, Errno, Ino, Result, Span, log};
use wappa_store::{Need, Transaction, Tree};

use crate::checksums::block_name;
use crate::data::touched;
use crate::format::{BLOCK_BYTES, FileExtent, MAX_FILE_BLOCKS, MAX_INO, Region};
use crate::volume::Volume;

/// The number under which a file's overwrites in flight lie.
fn overwrites_of(ino: Ino) -> Ino {
    Ino(ino.0 + 3 * (MAX_INO + 1))
}

/// What this instance knows of a marked region.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Use {
    /// Whether the mark is known to be durable.
    pub is_durable: bool,
    /// Whether there was an overwrite since the sweeper last came by.
    pub is_recent: bool,
    pub is_doubtful: bool,
}

impl Use {
    /// That of a mark which an earlier instance has left.
    const INHERITED: Use = Use { is_durable: false, is_recent: false, is_doubtful: true };

    pub fn put(self, transaction: &mut Transaction, region: Region) {
        let flags = [self.is_durable, self.is_recent, self.is_doubtful];
        transaction.put(Tree::Scratch, region.0, &flags.map(u8::from));
    }

    fn decode(value: &[u8]) -> Use {
        let is_set = |index| value.get(index) == Some(&1);
        Use { is_durable: is_set(0), is_recent: is_set(1), is_doubtful: is_set(2) }
    }
}

impl Volume {
    /// Serves `overwrite`.
    pub(crate) fn begin_overwrite(&self, cx: &Context, ino: Ino, span: Span) -> Result<()> {
        let blocks = touched(span);
        if !self.has_checksums() || ino.0 > MAX_INO || blocks.end > MAX_FILE_BLOCKS {
            return Ok(());
        }
        let mut first = blocks.start;
        while first < blocks.end {
            let region = Region::of(ino, first);
            let part = first..blocks.end.min(region.blocks().end);
            first = part.end;
            if !self.mark(cx, region, part)? {
                self.store.sync()?;
                self.note_durable(cx, region)?;
            }
        }
        self.store
            .prepare_overwrite(block_name(ino, blocks.start)..=block_name(ino, blocks.end - 1))
    }

    /// Notes an overwrite of `blocks`, and returns whether its region's mark is durable.
    fn mark(&self, cx: &Context, region: Region, blocks: Range<u64>) -> Result<bool> {
        let ino = region.ino();
        let _lock = self.locks.write(ino);
        let mut transaction = Transaction::new(Need::Upkeep);
        let before = self.use_of(region)?;
        let now = Use {
            is_recent: true,
            ..before.unwrap_or(Use { is_doubtful: false, ..Use::INHERITED })
        };
        if before.is_none() {
            transaction.put(Tree::Durable, region.0, &[]);
        }
        if before != Some(now) {
            now.put(&mut transaction, region);
        }
        // A completion that failed has left its extent behind.
        while !self.cut_some(&mut transaction, Tree::Scratch, overwrites_of(ino), blocks.clone())?.1
        {
            self.store
                .apply(cx, &core::mem::replace(&mut transaction, Transaction::new(Need::Upkeep)))?;
        }
        FileExtent::reservation(blocks.start, blocks.end - blocks.start)
            .put(&mut transaction, overwrites_of(ino));
        self.store.apply(cx, &transaction)?;
        if !now.is_durable {
            self.sweeper.resume();
        }
        Ok(now.is_durable)
    }

    fn note_durable(&self, cx: &Context, region: Region) -> Result<()> {
        let _lock = self.locks.write(region.ino());
        let mut transaction = Transaction::new(Need::Upkeep);
        if let Some(before) = self.use_of(region)? {
            Use { is_durable: true, ..before }.put(&mut transaction, region);
        }
        self.store.apply(cx, &transaction)
    }

    /// The region's use, if it is marked. The caller holds the inode's lock.
    pub(crate) fn use_of(&self, region: Region) -> Result<Option<Use>> {
        match self.store.get(Tree::Scratch, region.0, Use::decode)? {
            None => self.store.get(Tree::Durable, region.0, |_| Use::INHERITED),
            known => Ok(known),
        }
    }

    /// Ends the overwrites in `blocks`, and returns whether there were any.
    pub(crate) fn end_overwrite(
        &self,
        transaction: &mut Transaction,
        ino: Ino,
        blocks: Range<u64>,
    ) -> Result<bool> {
        Ok(!self.cut_some(transaction, Tree::Scratch, overwrites_of(ino), blocks)?.0.is_empty())
    }

    /// Hears that a write to `blocks` has failed. If it was an overwrite, nobody knows what they
    /// hold. The caller holds the inode's lock.
    #[cold]
    pub(crate) fn fail_overwrite(&self, cx: &Context, ino: Ino, blocks: Range<u64>) -> Result<()> {
        let mut transaction = Transaction::new(Need::Upkeep);
        let (ended, _) =
            self.cut_some(&mut transaction, Tree::Scratch, overwrites_of(ino), blocks)?;
        ended.iter().try_for_each(|it| self.drop_checksums(cx, ino, it.first..it.end()))?;
        self.store.apply(cx, &transaction)
    }

    /// Whether an overwrite is in flight in `blocks`. The caller holds the inode's lock.
    pub(crate) fn is_overwriting(&self, ino: Ino, blocks: Range<u64>) -> Result<bool> {
        let mut is_any = false;
        self.walk(Tree::Scratch, overwrites_of(ino), blocks.start, &mut |extent| {
            is_any = extent.first < blocks.end;
            false
        })?;
        Ok(is_any)
    }

    pub(crate) fn is_doubtful(&self, ino: Ino, block: u64) -> Result<bool> {
        Ok(self.use_of(Region::of(ino, block))?.is_some_and(|it| it.is_doubtful))
    }

    /// Serves `mismatch`.
    #[cold]
    pub(crate) fn judge_mismatch(&self, ino: Ino, offset: u64, found: Checksum) -> Result<()> {
        let (block, mut stored) = (offset / BLOCK_BYTES, [Checksum::default()]);
        let is_excused = {
            let _lock = self.locks.read(ino);
            // The sweeper may have corrected the checksum since the host asked for it.
            self.read_checksums(ino, offset, &mut stored)?;
            stored == [found]
                || self.is_doubtful(ino, block)?
                || self.is_overwriting(ino, block..block + 1)?
        };
        if is_excused {
            return Ok(());
        }
        self.checksum_errors.fetch_add(1, Relaxed);
        let file = self.describe_file(ino);
        log::error!("{file} is damaged at byte {offset}; `wappa scrub` lists all damaged files");
        Err(Errno::EIO)
    }
}
