//! A commit on its way to the device.

use core::ops::Range;

use wappa::guard::Guarded;
use wappa::pages::View;
use zerocopy::IntoBytes;

use super::{Expected, HEADER_BYTES, Header, LENGTH_BYTES, Mark, Pending};
use crate::disk::Disk;
use crate::error::Result;
use crate::layout::{BLOCK_BYTES, Layout, Run};
use crate::memory::{self, Staging};
use crate::numbers::TransactionNumber;
use crate::planted::Bug;

/// One commit, in the blocks that it is written from.
pub(super) struct CommitBuffer<'a> {
    staging: &'a mut Staging,
    /// In bytes, with the header.
    len: usize,
    first_sequence: TransactionNumber,
    last_sequence: Guarded<TransactionNumber>,
    /// Whether one of the transactions exposes data that the commit does not list.
    pub after_data: bool,
}

/// A commit that the device refused to write. Its bytes stay in the staging blocks.
#[derive(Hash)]
pub(crate) struct Postponed {
    len: usize,
    first_sequence: TransactionNumber,
    last_sequence: TransactionNumber,
}

/// Where a commit starts and ends in the log.
pub(super) struct Placement {
    start: Guarded<Mark>,
    end: Guarded<Mark>,
}

impl Placement {
    pub fn end(&self) -> Mark {
        *self.end
    }
}

impl<'a> CommitBuffer<'a> {
    /// Takes all the records that wait in `pending`, and what they expect.
    pub fn fill(
        staging: &'a mut Staging,
        view: &View,
        pending: &mut Pending,
        expected: &mut Expected,
        layout: Layout,
    ) -> Self {
        let room = layout.max_payload_bytes().saturating_sub(pending.records.len());
        let list = expected.take_list(&mut pending.after_data, room);
        let records_start = HEADER_BYTES + list.len();
        let mut len = records_start + pending.records.len();
        staging.grow_to(len.div_ceil(BLOCK_BYTES));
        staging.block(0)[HEADER_BYTES..records_start].copy_from_slice(&list);
        for slice in staging.slices_mut(records_start..len) {
            pending.records.pop(view, slice);
        }
        let previous = core::mem::replace(&mut pending.taken_sequence, pending.sequence);
        len -= usize::from(
            staging.slices(records_start..len).any(|it| Bug::Commit.is_triggered_by(it)),
        );
        // Once it is durable, the host drops the only other copy.
        let count = count_records(staging, records_start..len);
        assert_eq!(count, Some(pending.sequence.get() - previous.get()), "a commit is malformed");
        CommitBuffer {
            staging,
            len,
            first_sequence: previous + 1,
            last_sequence: Guarded::new(pending.sequence),
            after_data: core::mem::take(&mut pending.after_data),
        }
    }

    /// Sets aside a commit whose data has been flushed, if that was needed.
    pub fn postpone(self) -> Postponed {
        let CommitBuffer { len, first_sequence, last_sequence, .. } = self;
        Postponed { len, first_sequence, last_sequence: *last_sequence }
    }

    pub fn resume(staging: &'a mut Staging, commit: Postponed) -> Self {
        let Postponed { len, first_sequence, last_sequence } = commit;
        let last_sequence = Guarded::new(last_sequence);
        CommitBuffer { staging, len, first_sequence, last_sequence, after_data: false }
    }

    pub fn is_empty(&self) -> bool {
        self.len == HEADER_BYTES
    }

    pub fn blocks(&self) -> usize {
        self.len.div_ceil(BLOCK_BYTES)
    }

    /// The last transaction that is durable once this commit is.
    pub fn last_sequence(&self) -> TransactionNumber {
        *self.last_sequence
    }

    /// Adds the header and the checksum that the commit needs in order to lie at `start`.
    pub fn seal(&mut self, start: Mark) -> Placement {
        let header = Header {
            checksum: 0.into(),
            payload_bytes: ((self.len - HEADER_BYTES) as u32).into(),
            nonce: start.nonce,
            position: start.position,
            first_sequence: self.first_sequence,
        };
        self.staging.block(0)[..HEADER_BYTES].copy_from_slice(header.as_bytes());
        let end = start.after(self.staging.slices(0..self.len));
        self.staging.block(0)[..size_of_val(&end.chain)].copy_from_slice(end.chain.as_bytes());
        Placement { start: Guarded::new(start), end: Guarded::new(end) }
    }

    /// Writes the sealed commit, without a flush.
    pub fn write(&mut self, disk: &Disk, layout: Layout, at: &Placement) -> Result<()> {
        let ranges = layout.log_ranges(at.start.position.get(), self.blocks());
        let mut runs = ranges.map(|(block, bytes)| Run::at(block, bytes.len() / BLOCK_BYTES));
        // Most commits for an `fsync` are one block, which needs no list of writes.
        match self.blocks() {
            1 => runs.try_for_each(|run| disk.write(run.first(), self.staging.block(0)))?,
            _ => disk.scatter(runs, self.staging)?,
        }
        // Recovery would reject a damaged commit. The host must not hear that such a one is
        // durable, because it would then drop its own copy of the transactions.
        memory::verify("a commit", || {
            let end = at.end();
            self.staging.block(0).starts_with(end.chain.as_bytes())
                && at.start.after(self.staging.slices(0..self.len)) == end
        });
        Ok(())
    }
}

/// How many records lie in `bytes`, if they fill those exactly.
fn count_records(staging: &mut Staging, bytes: Range<usize>) -> Option<u64> {
    let (mut at, mut count) = (bytes.start, 0);
    while at + LENGTH_BYTES < bytes.end {
        let whole = staging.block(at / BLOCK_BYTES)[at % BLOCK_BYTES..].first_chunk().copied();
        let mut byte = |at: usize| staging.block(at / BLOCK_BYTES)[at % BLOCK_BYTES];
        let len = whole.unwrap_or_else(|| core::array::from_fn(|index| byte(at + index)));
        (at, count) = (at + LENGTH_BYTES + u32::from_le_bytes(len) as usize, count + 1);
    }
    (at == bytes.end).then_some(count)
}
