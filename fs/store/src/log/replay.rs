//! Recovery: applies, in memory, the commits that follow the checkpoint.

use wappa::Errno;
use zerocopy::FromBytes;

use super::expected::split_payload;
use super::{HEADER_BYTES, Header, LENGTH_BYTES, Mark};
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::layout::{BLOCK_BYTES, LOG_START};
use crate::memory::Buffer;
use crate::numbers::{BlockNumber, TransactionNumber};
use crate::planted::Bug;
use crate::transaction::{SpaceChange, Transaction};

/// What a replay takes from the log.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Replay {
    Everything,
    /// The same, but without looking past the end for signs of a lost commit. The host's journal
    /// knows how many transactions there must be.
    Resumed,
    /// Only the items, and no space changes, since the space map is about to be rebuilt.
    ItemsOnly,
}

/// A commit whose checksum is right.
pub(crate) struct Commit<'a> {
    pub block: BlockNumber,
    pub first_sequence: TransactionNumber,
    pub payload: &'a [u8],
}

impl<'a> Commit<'a> {
    /// Each transaction's record. After a malformed one, which is `None`, there are no more.
    pub fn records(&self) -> impl Iterator<Item = Option<&'a [u8]>> + use<'a> {
        let mut rest = self.payload;
        core::iter::from_fn(move || {
            let bytes = Some(core::mem::take(&mut rest)).filter(|bytes| !bytes.is_empty())?;
            let split = bytes.split_first_chunk::<LENGTH_BYTES>();
            let split = split
                .and_then(|(len, after)| after.split_at_checked(u32::from_le_bytes(*len) as usize));
            rest = split.map_or(&[], |(_, after)| after);
            Some(split.map(|(record, _)| record).filter(|record| !record.is_empty()))
        })
    }
}

impl Engine {
    pub fn replay(&self, what: Replay) -> Result<()> {
        self.read_log(what, &mut |commit| self.replay_commit(commit, what))
    }

    /// Shows each commit to `visit`, and moves the log's end past it.
    pub fn read_log(
        &self,
        what: Replay,
        visit: &mut dyn FnMut(&Commit) -> Result<()>,
    ) -> Result<()> {
        let buffer = &mut Buffer::zeroed(self.layout().max_commit_blocks())?;
        loop {
            let live = *self.live.lock();
            let block = LOG_START + live.end.position.get() % self.layout().log_blocks;
            let Some((len, end)) = self.read_commit(live.end, buffer)? else {
                let is_gap = what != Replay::Resumed && self.has_successor(live.end, buffer)?;
                return if is_gap {
                    Err(Error::damage(block, "a commit in the log is lost"))
                } else {
                    Ok(())
                };
            };
            if end.position - live.start.position > self.layout().log_blocks {
                return Err(Error::damage(block, "the log runs into its own start"));
            }
            let (list, payload) = split_payload(&buffer[HEADER_BYTES..len])
                .ok_or(Error::damage(block, "a commit in the log is malformed"))?;
            // A resumed mount has not lost power, and a commit with a successor was durable.
            let may_be_torn =
                !list.is_empty() && what != Replay::Resumed && !self.has_begun(end)?;
            if may_be_torn && !self.has_arrived(list) {
                return Ok(());
            }
            visit(&Commit { block, first_sequence: header(buffer).first_sequence, payload })?;
            self.live.lock().end = end;
        }
    }

    fn read_ring(&self, position: u64, buffer: &mut [u8]) -> Result<()> {
        let mut ranges = self.layout().log_ranges(position, buffer.len() / BLOCK_BYTES);
        ranges.try_for_each(|(block, bytes)| self.disk.read(block, &mut buffer[bytes]))
    }

    /// The length of the commit at `mark` and the mark after it, unless the log ends there.
    fn read_commit(&self, mark: Mark, buffer: &mut [u8]) -> Result<Option<(usize, Mark)>> {
        self.read_ring(mark.position.get(), &mut buffer[..BLOCK_BYTES])?;
        let header = header(buffer);
        let payload_bytes = header.payload_bytes.get() as usize;
        if (header.nonce, header.position) != (mark.nonce, mark.position)
            || payload_bytes > self.layout().max_payload_bytes()
        {
            return Ok(None);
        }
        let len = HEADER_BYTES + payload_bytes;
        let rest = &mut buffer[BLOCK_BYTES..len.next_multiple_of(BLOCK_BYTES)];
        self.read_ring(mark.position.get() + 1, rest)?;
        let end = mark.after([&buffer[..len]]);
        Ok((end.chain == header.checksum).then_some((len, end)))
    }

    /// Whether a commit has begun at `mark`, though it may be torn.
    fn has_begun(&self, mark: Mark) -> Result<bool> {
        let block =
            self.disk.read_block(LOG_START + mark.position.get() % self.layout().log_blocks)?;
        let Header { nonce, position, .. } = header(&block);
        self.disk.pool.put_back(block);
        Ok((nonce, position) == (mark.nonce, mark.position))
    }

    /// Whether a commit began after the one at `mark`. That one was then durable, and so has been
    /// damaged rather than torn.
    fn has_successor(&self, mark: Mark, buffer: &mut [u8]) -> Result<bool> {
        let first = mark.position.get() + 1;
        self.read_ring(first, buffer)?;
        let mut headers = buffer.chunks(BLOCK_BYTES).map(header).zip(first..);
        Ok(headers
            .any(|(header, position)| header.nonce == mark.nonce && header.position == position))
    }

    fn replay_commit(&self, commit: &Commit, what: Replay) -> Result<()> {
        let flawed = |flaw| Error::damage(commit.block, flaw);
        assert!(!Bug::Replay.is_triggered_by(commit.payload), "a planted bug");
        let last = self.pending.lock().sequence;
        // The first commits may hold transactions that the checkpoint has too.
        let known = (last + 1).get().checked_sub(commit.first_sequence.get());
        let known = known.ok_or(flawed("transactions are missing before this commit"))?;
        for record in commit.records().skip(known as usize) {
            let is_valid = |transaction: &Transaction| self.check_transaction(transaction).is_ok();
            let transaction = record.and_then(Transaction::recorded).filter(is_valid);
            let mut transaction = transaction.ok_or(flawed("a commit in the log is malformed"))?;
            if what == Replay::ItemsOnly {
                transaction.space_changes = 0;
            }
            if let Err(errno) = self.redo(&transaction) {
                self.read_what_is_needed(&transaction)?;
                let errno = if errno == Errno::ENOSPC { Errno::EUCLEAN } else { errno };
                return Err(flawed("its commit does not fit the checkpoint").returned_as(errno));
            }
        }
        Ok(())
    }

    /// Finds out whether a transaction that could not be redone met a damaged block elsewhere.
    #[cold]
    #[inline(never)]
    fn read_what_is_needed(&self, transaction: &Transaction) -> Result<()> {
        let mut loads = self.loads();
        for edit in transaction.edits() {
            while self.trees.leaf(&self.pages.shared(), edit.tree, edit.key).is_none() {
                self.load(edit.key, &mut loads)?;
            }
        }
        let root = self.superblock.lock().map;
        transaction
            .claims_and_releases()
            .try_for_each(|change| self.map().read_bitmap(root, change.run().group()).map(drop))
    }

    fn redo(&self, transaction: &Transaction) -> wappa::Result<()> {
        for change in transaction.claims_and_releases() {
            if let SpaceChange::Claim(run) = change {
                self.place_exactly(run)?;
            }
        }
        self.apply(None, transaction)
    }
}

fn header(block: &[u8]) -> Header {
    Header::read_from_prefix(block)
        .map_or_else(|_| zerocopy::FromZeros::new_zeroed(), |(header, _)| header)
}
