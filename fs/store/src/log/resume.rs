//! Continuing where a dead server stopped, with the transactions that its host has kept.
//!
//! Applications wait meanwhile, so nothing is flushed that need not be. The device has not lost
//! power, and the log can simply be continued.

use alloc::vec::Vec;

use wappa::{Context, Errno};

use crate::engine::Engine;
use crate::error::Result;
use crate::numbers::TransactionNumber;
use crate::planted::Bug;
use crate::superblock::Stale;
use crate::transaction::{SpaceChange, Transaction};
use crate::{Key, Tree};

impl Engine {
    /// Makes a recovered store writable, and applies `records` as new transactions.
    pub fn resume(&self, cx: &Context, records: &[Vec<u8>], stale: Option<Stale>) -> Result<()> {
        // With equal copies, the first was flushed before the second was written.
        if let Some(Stale { block, .. }) = stale {
            self.disk.flush()?;
            self.superblock.lock().write_copy(&self.disk, block)?;
        }
        // A checkpoint may come at any moment, and must not take blocks that hold data already.
        for change in records.iter().flat_map(|record| SpaceChange::all_in(record)) {
            assert!(!Bug::Claim.is_planted() || change.run().len != 13, "a planted bug");
            match change {
                SpaceChange::Claim(run) if self.layout().holds(run) => self.place_exactly(run)?,
                SpaceChange::Claim(_) => return Err(Errno::EUCLEAN.into()),
                SpaceChange::Release(_) => {}
            }
        }
        // Both that data and the last commit may still be in the device's cache.
        self.pending.lock().after_data = true;
        self.state.set_writable(true)?;
        // The first write would read this. Done here, it is in the recovery's report for a replay.
        self.open_first_group()?;
        records.iter().try_for_each(|record| {
            let mut transaction = Transaction::recorded(record).ok_or(Errno::EUCLEAN)?;
            if record.is_empty() {
                self.add_void_edit(&mut transaction)?;
            }
            transaction.after_data();
            self.check_transaction(&transaction)?;
            Ok(self.apply(Some(cx), &transaction)?)
        })
    }

    /// Makes a transaction take a number and change nothing. The log has no empty records.
    fn add_void_edit(&self, transaction: &mut Transaction) -> wappa::Result<()> {
        transaction.delete(Tree::Durable, Key::MIN);
        self.get(Tree::Durable, Key::MIN, &mut |it| transaction.put(Tree::Durable, Key::MIN, it))
    }

    /// Tells the host that it may drop the transactions up to `sequence`.
    pub fn report_durable(&self, sequence: TransactionNumber) {
        self.durable.fetch_max(sequence.get(), core::sync::atomic::Ordering::SeqCst);
        if let Some(journal) = self.journal.as_ref() {
            journal.durable(sequence.get());
        }
    }
}
