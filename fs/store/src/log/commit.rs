//! Appending the waiting transactions to the log.

use core::sync::atomic::Ordering::Relaxed;

use super::buffer::CommitBuffer;
use crate::engine::Engine;
use crate::error::Result;
use crate::layout::BLOCK_BYTES;

/// What follows if the device fails the write of a commit. A failed flush always ends all writing,
/// since nobody knows which writes it has lost.
#[derive(Clone, Copy, PartialEq)]
enum OnRefusal {
    Fail,
    Postpone,
}

impl Engine {
    /// Makes durable every transaction, and every write to the device, that came before this call.
    pub fn commit(&self) -> Result<()> {
        self.group.join(|| self.lead_commit(OnRefusal::Fail))
    }

    /// The same, but a commit that cannot be written is kept for the next one to write.
    pub fn try_commit(&self) -> Result<()> {
        self.group.join(|| self.lead_commit(OnRefusal::Postpone))
    }

    pub fn has_postponed_commit(&self) -> bool {
        self.postponed.lock().is_some()
    }

    /// Returns the commit's number, unless the store is read-only.
    fn lead_commit(&self, on_refusal: OnRefusal) -> Result<Option<u64>> {
        let mut staging = self.writer.lock();
        if !self.state.needs_writing()? {
            return Ok(None);
        }
        if self.has_postponed_commit() {
            let postponed = self.postponed.lock().change(Option::take);
            let commit = postponed.map(|it| CommitBuffer::resume(&mut staging, it));
            commit.map_or(Ok(()), |it| self.write_commit(it, on_refusal))?;
        }
        let number = self.group.begin();
        let commit = {
            let view = self.pages.shared();
            let mut pending = self.all_pending(&view);
            self.lanes.is_contended.store(false, Relaxed);
            let expected = &mut self.expected.lock();
            CommitBuffer::fill(&mut staging, &view, &mut pending, expected, self.layout())
        };
        self.write_commit(commit, on_refusal)?;
        Ok(Some(number))
    }

    fn write_commit(&self, mut commit: CommitBuffer, on_refusal: OnRefusal) -> Result<()> {
        let fail = |error| self.state.fail("a commit", error);
        if commit.is_empty() {
            self.disk.flush().map_err(fail)?;
            self.report_durable(commit.last_sequence());
            return Ok(());
        }
        let live = *self.live.lock();
        let placement = commit.seal(live.end);
        if live.blocks() + commit.blocks() as u64 > self.layout().log_blocks {
            self.checkpoint().map_err(fail)?;
        }
        if commit.after_data {
            self.disk.flush().map_err(fail)?;
        }
        match commit.write(&self.disk, self.layout(), &placement) {
            Err(error) if on_refusal == OnRefusal::Postpone => {
                self.postponed.lock().change(|it| *it = Some(commit.postpone()));
                return Err(error);
            }
            written => written.and_then(|()| self.disk.flush()).map_err(fail)?,
        }

        self.expect_committed();
        self.live.lock().end = placement.end();
        if self.log_is_filling() {
            self.doorbell.ring();
        }
        self.report_durable(commit.last_sequence());
        Ok(())
    }

    pub fn log_is_filling(&self) -> bool {
        let most = self.journal.as_ref().map_or(u64::MAX, |it| it.log_bytes() / BLOCK_BYTES as u64);
        self.live.lock().blocks() >= most.min(self.layout().log_blocks / 2)
    }
}
