//! What transactions leave in memory: records for the next commit, and space changes for the next
//! checkpoint. The lock around this state is what puts transactions in order.

use alloc::vec::Vec;

use serde::{Deserialize, Serialize};
use wappa::pages::{Exclusive, PAGE_BYTES, View};
use wappa::{Context, Journal, Result};

use super::LENGTH_BYTES;
use super::lanes::Credit;
use crate::memory::{List, Queue};
use crate::numbers::TransactionNumber;
use crate::transaction::{SPACE_CHANGE_BYTES, SpaceChange, Transaction};

#[derive(Clone, Default, Hash, Serialize, Deserialize)]
pub(crate) struct Pending {
    pub(super) records: Queue,
    /// The last transaction.
    pub sequence: TransactionNumber,
    /// The last transaction that a commit has taken from `records`.
    pub(super) taken_sequence: TransactionNumber,
    /// Whether a transaction in `records` exposes data that the commit is not to list.
    pub after_data: bool,
    space_changes: Queue,
    /// The blocks that are released, but not yet free.
    pub released: u64,
    /// Whether the background worker knows that there is work.
    pub worker_notified: bool,
    /// The credit that the [lanes](super::lanes) have got, whether they have used it or not.
    #[serde(skip)]
    pub(super) promised: Credit,
}

impl Pending {
    pub fn record_bytes(&self) -> usize {
        self.records.len() + self.promised.bytes
    }

    /// Whether the queues and a commit of at most `limit` have room for more credit.
    pub(super) fn can_promise(&self, credit: Credit, limit: usize) -> bool {
        let Credit { bytes, space_changes } = self.promised.plus(credit);
        self.records.room() >= bytes
            && self.space_changes.room() >= space_changes * SPACE_CHANGE_BYTES
            && self.records.len() + bytes <= limit
    }

    /// Whether blocks are released, or may be in a lane.
    pub fn may_have_released(&self) -> bool {
        self.released > 0 || self.promised.space_changes > 0
    }

    /// Queues the record of the next transaction, which has got its number in a lane.
    pub(super) fn add_record(&mut self, view: &View, record: &[u8]) {
        self.sequence = self.sequence + 1;
        self.records.push(view, &(record.len() as u32).to_le_bytes(), record);
    }

    pub fn record_bytes_with(&self, transaction: &Transaction) -> usize {
        self.records.len() + LENGTH_BYTES + transaction.record().len()
    }

    pub fn space_changes(&self) -> usize {
        self.space_changes.len() / SPACE_CHANGE_BYTES
    }

    pub fn has_room(&self, transaction: &Transaction) -> bool {
        self.records.room() >= LENGTH_BYTES + transaction.record().len()
            && self.space_changes.room() >= transaction.space_changes * SPACE_CHANGE_BYTES
    }

    /// Makes room for a transaction, and for the release of `nodes`.
    pub fn make_room(
        &mut self,
        view: &mut Exclusive,
        transaction: &Transaction,
        nodes: usize,
    ) -> Result<()> {
        self.records.make_room(view, LENGTH_BYTES + transaction.record().len())?;
        self.make_room_for_space_changes(view, transaction.space_changes + nodes)
    }

    pub fn make_room_for_space_changes(
        &mut self,
        view: &mut Exclusive,
        count: usize,
    ) -> Result<()> {
        self.space_changes.make_room(view, count * SPACE_CHANGE_BYTES)
    }

    /// Gives a transaction the next sequence number, unless it is not logged. With no context, it is
    /// being replayed and is in the log already.
    pub fn add(
        &mut self,
        view: &View,
        cx: Option<&Context>,
        journal: Option<&dyn Journal>,
        transaction: &Transaction,
    ) {
        transaction.claims_and_releases().for_each(|change| self.add_space_change(view, change));
        let record = transaction.record();
        if record.is_empty() {
            return;
        }
        self.sequence = self.sequence + 1;
        if let Some(cx) = cx {
            cx.publish(self.sequence.get());
            if let Some(journal) = journal {
                journal.keep(self.sequence.get(), record);
            }
            self.records.push(view, &(record.len() as u32).to_le_bytes(), record);
            self.after_data |= transaction.after_data;
        } else {
            self.continue_after(self.sequence);
        }
    }

    pub fn add_space_change(&mut self, view: &View, change: SpaceChange) {
        if let SpaceChange::Release(run) = change {
            self.released += u64::from(run.len);
        }
        self.space_changes.push(view, &change.encode(), &[]);
    }

    pub fn take_space_changes(&mut self, view: &View) -> List<SpaceChange> {
        let (mut space_changes, mut encoded) = (List::default(), Vec::new());
        while self.space_changes() > 0 {
            encoded.resize(
                self.space_changes().min(PAGE_BYTES / SPACE_CHANGE_BYTES) * SPACE_CHANGE_BYTES,
                0,
            );
            self.space_changes.pop(view, &mut encoded);
            space_changes.extend(SpaceChange::all_in(&encoded));
        }
        space_changes
    }

    pub fn copy_space_changes(&mut self, view: &View) -> List<SpaceChange> {
        let space_changes = self.take_space_changes(view);
        space_changes
            .iter()
            .for_each(|change| self.space_changes.push(view, &change.encode(), &[]));
        space_changes
    }

    /// Numbers the next transaction as the one after `sequence`. No record is waiting.
    pub fn continue_after(&mut self, sequence: TransactionNumber) {
        (self.sequence, self.taken_sequence) = (sequence, sequence);
    }
}
