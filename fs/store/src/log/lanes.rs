//! Records that wait with the CPU that made them, so that threads need not share `pending`.
//!
//! Once threads meet at that lock, each *lane* gets credit: room in the queue and in the next
//! commit. While that lasts, a transaction takes its number from an atomic counter and stays in its
//! lane. Whoever needs the whole order merges the lanes into the queue, which ends all credit.
//!
//! A host's journal wants each transaction at once. If it also wants them in order, there are no lanes.

use alloc::{boxed::Box, vec::Vec};
use core::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use arrayvec::ArrayVec;
use wappa::guard::Locked;
use wappa::pages::View;
use wappa::{Context, Journal, sync::Mutex};

use super::{LENGTH_BYTES, Pending};
use crate::Transaction;
use crate::engine::{CacheAligned, Engine};

const LANES: usize = 16;
const CREDIT_BYTES: usize = 8 << 10;
/// A lane gives back what it has grown to beyond this.
const KEPT_BYTES: usize = 64 << 10;

#[derive(Default)]
struct Lane {
    /// Each record's number, and where it ends.
    index: Vec<(u64, usize)>,
    records: Vec<u8>,
    credit: usize,
}

/// A lane's lock is taken after that of `pending`.
pub(crate) struct Lanes {
    lanes: Box<[CacheAligned<Mutex<Lane>>]>,
    /// The last transaction, while any lane has credit.
    sequence: CacheAligned<AtomicU64>,
    /// Whether threads have met since the last commit.
    pub is_contended: AtomicBool,
}

impl Default for Lanes {
    fn default() -> Lanes {
        let lanes = (0..LANES).map(|_| CacheAligned(Mutex::default())).collect();
        Lanes { lanes, sequence: CacheAligned(0.into()), is_contended: false.into() }
    }
}

impl Lane {
    fn add(
        &mut self,
        sequence: &AtomicU64,
        cx: &Context,
        journal: Option<&dyn Journal>,
        record: &[u8],
    ) -> bool {
        let Some(credit) = self.credit.checked_sub(LENGTH_BYTES + record.len()) else {
            return false;
        };
        let number = sequence.fetch_add(1, Relaxed) + 1;
        cx.publish(number);
        journal.inspect(|journal| journal.keep(number, record));
        self.records.extend_from_slice(record);
        self.index.push((number, self.records.len()));
        self.credit = credit;
        true
    }

    /// The record at `position`, if that has this number.
    fn record(&self, position: usize, number: u64) -> Option<&[u8]> {
        let &(_, end) = self.index.get(position).filter(|(found, _)| *found == number)?;
        Some(&self.records[position.checked_sub(1).map_or(0, |before| self.index[before].1)..end])
    }
}

impl Engine {
    /// Locks `pending`, with every transaction in it.
    #[inline]
    pub fn all_pending(&self, view: &View) -> Locked<'_, Pending> {
        let mut pending = self.pending.lock();
        if pending.promised_bytes > 0 {
            self.merge_lanes(view, &mut pending);
        }
        pending
    }

    /// Numbers a transaction and leaves it in this thread's lane, if that is possible and of use.
    #[inline]
    pub fn enqueue_in_lane(&self, cx: Option<&Context>, transaction: &Transaction) -> bool {
        if !self.lanes.is_contended.load(Relaxed) {
            if self.pending.is_locked() {
                self.lanes.is_contended.store(true, Relaxed);
            }
            return false;
        }
        cx.is_some_and(|cx| self.enqueue_contended(cx, transaction))
    }

    #[inline(never)]
    fn enqueue_contended(&self, cx: &Context, transaction: &Transaction) -> bool {
        let (record, Lanes { lanes, sequence, .. }) = (transaction.record(), &self.lanes);
        let fits = transaction.changes_only_items() && LENGTH_BYTES + record.len() <= CREDIT_BYTES;
        let journal = self.journal.as_ref();
        let needs_order = journal.is_some_and(|journal| !journal.takes_any_order());
        if !fits || needs_order || self.state.check_writable().is_err() {
            return false;
        }
        let lane = &lanes[wappa::sync::lane() % LANES];
        if lane.lock().add(sequence, cx, journal, record) {
            return true;
        }
        let mut pending = self.pending.lock();
        if !pending.can_promise(CREDIT_BYTES, self.layout().max_payload_bytes()) {
            return false;
        }
        if pending.promised_bytes == 0 {
            sequence.store(pending.sequence.get(), Relaxed);
        }
        self.notifying_worker(&mut pending, |pending| pending.promised_bytes += CREDIT_BYTES);
        let mut lane = lane.lock();
        lane.credit += CREDIT_BYTES;
        lane.add(sequence, cx, journal, record)
    }

    /// With all lanes locked, no number is taken but missing from its lane.
    #[inline(never)]
    fn merge_lanes(&self, view: &View, pending: &mut Pending) {
        let lanes = self.lanes.lanes.iter().map(|lane| (lane.lock(), 0));
        let mut lanes: ArrayVec<_, LANES> = lanes.collect();
        lanes.iter_mut().for_each(|(lane, _)| lane.credit = 0);
        pending.promised_bytes = 0;
        lanes.retain(|(lane, _)| !lane.index.is_empty());
        while let Some((record, position)) = lanes.iter_mut().find_map(|(lane, position)| {
            Some((lane.record(*position, pending.sequence.get() + 1)?, position))
        }) {
            pending.add_record(view, record);
            *position += 1;
        }
        for (lane, position) in &mut lanes {
            assert_eq!(*position, lane.index.len(), "the lanes' numbers have no gap");
            lane.index.clear();
            lane.records.clear();
            lane.records.shrink_to(KEPT_BYTES);
        }
    }
}
