//! Appending the waiting transactions to the log.

use core::sync::atomic::Ordering::Relaxed;

use super::buffer::CommitBuffer;
use crate::engine::Engine;
use crate::error::Result;

/// With a journal, applications wait while a successor reads the log. So it is kept about this
/// short.
const MAX_JOURNALED_LOG_BLOCKS: u64 = 192;

impl Engine {
    /// Makes durable every transaction, and every write to the device, that came before this call.
    pub fn commit(&self) -> Result<()> {
        self.group.join(|| self.lead_commit())
    }

    /// Returns the commit's number, unless the store is read-only.
    fn lead_commit(&self) -> Result<Option<u64>> {
        let mut staging = self.writer.lock();
        if !self.state.needs_writing()? {
            return Ok(None);
        }
        let number = self.group.begin();
        let mut commit = {
            let view = self.pages.shared();
            let mut pending = self.all_pending(&view);
            self.lanes.is_contended.store(false, Relaxed);
            let expected = &mut self.expected.lock();
            CommitBuffer::fill(&mut staging, &view, &mut pending, expected, *self.layout)
        };
        self.write_commit(&mut commit).map_err(|error| self.state.fail("a commit", error))?;
        self.report_durable(commit.last_sequence());
        Ok(Some(number))
    }

    fn write_commit(&self, commit: &mut CommitBuffer) -> Result<()> {
        if commit.is_empty() {
            return self.disk.flush();
        }
        let live = *self.live.lock();
        let placement = commit.seal(live.end);
        if live.blocks() + commit.blocks() as u64 > self.layout.log_blocks {
            self.checkpoint()?;
        }
        if commit.after_data {
            self.disk.flush()?;
        }
        commit.write(&self.disk, *self.layout, &placement)?;
        self.disk.flush()?;

        self.expected.lock().finish_commit();
        self.live.lock().end = placement.end();
        if self.log_is_filling() {
            self.doorbell.ring();
        }
        Ok(())
    }

    pub fn log_is_filling(&self) -> bool {
        let most =
            if self.journal.as_ref().is_some() { MAX_JOURNALED_LOG_BLOCKS } else { u64::MAX };
        self.live.lock().blocks() >= most.min(self.layout.log_blocks / 2)
    }
}
