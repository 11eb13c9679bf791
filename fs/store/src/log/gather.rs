//! What transactions leave behind in memory: records for the next commit, and grants for the next
//! checkpoint. The lock around it is what puts transactions in order.

use alloc::vec::Vec;

use serde::{Deserialize, Serialize};
use wappa::pages::{Exclusive, PAGE_BYTES, View};
use wappa::{Context, Journal, Result};

use super::LENGTH_BYTES;
use crate::memory::{List, Queue};
use crate::numbers::TransactionNumber;
use crate::transaction::{GRANT_BYTES, Grant, Transaction};

#[derive(Clone, Default, Hash, Serialize, Deserialize)]
pub(crate) struct Gathered {
    pub(super) records: Queue,
    /// The last transaction.
    pub sequence: TransactionNumber,
    /// The last one that has left `records`.
    pub(super) taken_sequence: TransactionNumber,
    /// Whether one in `records` exposes data.
    pub(super) after_data: bool,
    grants: Queue,
    /// The blocks that are released, but not yet free.
    pub released: u64,
    /// Whether the background worker knows that there is work.
    pub watched: bool,
}

impl Gathered {
    pub fn record_bytes(&self) -> usize {
        self.records.len()
    }

    pub fn record_bytes_with(&self, transaction: &Transaction) -> usize {
        self.records.len() + LENGTH_BYTES + transaction.record().len()
    }

    pub fn grants(&self) -> usize {
        self.grants.len() / GRANT_BYTES
    }

    pub fn has_room(&self, transaction: &Transaction) -> bool {
        self.records.room() >= LENGTH_BYTES + transaction.record().len()
            && self.grants.room() >= transaction.grants * GRANT_BYTES
    }

    /// Makes room for a transaction, and for the release of `nodes`.
    pub fn make_room(
        &mut self,
        view: &mut Exclusive,
        transaction: &Transaction,
        nodes: usize,
    ) -> Result<()> {
        self.records.make_room(view, LENGTH_BYTES + transaction.record().len())?;
        self.make_room_for_grants(view, transaction.grants + nodes)
    }

    pub fn make_room_for_grants(&mut self, view: &mut Exclusive, count: usize) -> Result<()> {
        self.grants.make_room(view, count * GRANT_BYTES)
    }

    /// Gives a transaction the next sequence number. With no context, it is being replayed and is
    /// in the log already.
    pub fn add(
        &mut self,
        view: &View,
        cx: Option<&Context>,
        journal: Option<&dyn Journal>,
        transaction: &Transaction,
    ) {
        let record = transaction.record();
        self.sequence = self.sequence + 1;
        if let Some(cx) = cx {
            cx.publish(self.sequence.get());
            if let Some(journal) = journal {
                journal.keep(self.sequence.get(), record);
            }
            self.records.push(view, &(record.len() as u32).to_le_bytes(), record);
            self.after_data |= transaction.after_data;
        } else {
            self.go_on_after(self.sequence);
        }
        if transaction.grants > 0 {
            Grant::all_in(record).for_each(|grant| self.add_grant(view, grant));
        }
    }

    pub fn add_grant(&mut self, view: &View, grant: Grant) {
        if let Grant::Release(run) = grant {
            self.released += u64::from(run.len);
        }
        self.grants.push(view, &grant.encode(), &[]);
    }

    pub fn take_grants(&mut self, view: &View) -> List<Grant> {
        let (mut grants, mut encoded) = (List::default(), Vec::new());
        while self.grants() > 0 {
            encoded.resize(self.grants().min(PAGE_BYTES / GRANT_BYTES) * GRANT_BYTES, 0);
            self.grants.pop(view, &mut encoded);
            grants.extend(Grant::all_in(&encoded));
        }
        grants
    }

    pub fn copy_grants(&mut self, view: &View) -> List<Grant> {
        let grants = self.take_grants(view);
        grants.iter().for_each(|grant| self.grants.push(view, &grant.encode(), &[]));
        grants
    }

    /// Numbers the next transaction as the one after `sequence`. No record is waiting.
    pub fn go_on_after(&mut self, sequence: TransactionNumber) {
        (self.sequence, self.taken_sequence) = (sequence, sequence);
    }
}
