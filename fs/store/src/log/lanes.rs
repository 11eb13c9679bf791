//! Records that wait with the CPU that made them, so that threads need not share `pending`.
//!
//! Once threads meet at that lock, each *lane* gets credit: room in the queues and in the next
//! commit. While that lasts, a transaction takes its number from an atomic counter and stays in its
//! lane. Whoever needs the whole order merges the lanes into the queue, which ends all credit.
//!
//! A host's journal wants each transaction at once. While it also wants them in order, no lane gets credit.

use alloc::{boxed::Box, vec::Vec};
use core::hash::{Hash, Hasher};
use core::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use arrayvec::ArrayVec;
use wappa::guard::{Guarded, GuardedMutex, Locked, VERIFIES};
use wappa::pages::View;
use wappa::{Context, Result};

use super::{LENGTH_BYTES, Pending};
use crate::engine::{CacheAligned, Engine};
use crate::transaction::SpaceChange;
use crate::{Transaction, memory};

const LANES: usize = 16;
const CREDIT_BYTES: usize = 8 << 10;
const CREDIT_SPACE_CHANGES: usize = 64;
/// A lane gives back what it has grown to beyond this.
const KEPT_BYTES: usize = 64 << 10;

/// Room for transactions.
#[derive(Clone, Copy, Default, Hash)]
pub(crate) struct Credit {
    pub bytes: usize,
    pub space_changes: usize,
}

impl Credit {
    fn needed_by(transaction: &Transaction) -> Credit {
        let bytes = LENGTH_BYTES + transaction.record().len();
        Credit { bytes, space_changes: transaction.space_changes }
    }

    pub fn plus(self, more: Credit) -> Credit {
        let space_changes = self.space_changes + more.space_changes;
        Credit { bytes: self.bytes + more.bytes, space_changes }
    }

    fn minus(self, used: Credit) -> Option<Credit> {
        let space_changes = self.space_changes.checked_sub(used.space_changes)?;
        Some(Credit { bytes: self.bytes.checked_sub(used.bytes)?, space_changes })
    }
}

/// Where a record lies in its lane.
#[derive(Clone, Copy, Hash)]
struct Entry {
    number: u64,
    end: usize,
    /// Against stray writes.
    crc: u32,
    has_space_changes: bool,
}

#[derive(Default)]
struct Lane {
    index: Vec<Guarded<Entry>>,
    records: Vec<u8>,
    credit: Credit,
    /// The last transaction before any lane got credit.
    base: u64,
    /// Whether the next commit flushes first anyway, so that the lane can take those that expose data.
    after_data: bool,
}

/// The entries guard themselves and the records.
impl Hash for Lane {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        let Lane { index, records, credit, base, after_data } = self;
        (index.len(), records.len(), credit, base, after_data).hash(hasher);
    }
}

impl Lane {
    /// The record at `position`, if that has this number.
    fn record(&self, position: usize, number: u64) -> Option<(&[u8], Entry)> {
        let entry = **self.index.get(position).filter(|entry| entry.number == number)?;
        let start = position.checked_sub(1).map_or(0, |before| self.index[before].end);
        let record = &self.records[start..entry.end];
        memory::verify("a lane", || wappa::crc32c(0, record) == entry.crc);
        Some((record, entry))
    }
}

/// Counts the transactions in the lanes. It does so in both halves of its word, from different
/// starts, which shows a stray write.
struct Counter(AtomicU64);

impl Counter {
    const ZERO: u64 = 0x5a3c_0000 << 32;
    const ONE: u64 = 1 << 32 | 1;

    fn reset(&self) {
        self.0.store(Counter::ZERO, Relaxed);
    }

    fn next(&self) -> u64 {
        let word = self.0.fetch_add(Counter::ONE, Relaxed);
        let count = u64::from(word as u32);
        memory::verify("the lanes' counter", || {
            word.wrapping_sub(Counter::ZERO) == count * Counter::ONE
        });
        count + 1
    }
}

/// A lane's lock is taken after that of `pending`.
pub(crate) struct Lanes {
    lanes: Box<[CacheAligned<GuardedMutex<Lane>>]>,
    counter: CacheAligned<Counter>,
    /// Whether threads have met since the last commit.
    pub is_contended: AtomicBool,
}

impl Default for Lanes {
    fn default() -> Lanes {
        let lanes = (0..LANES).map(|_| CacheAligned(GuardedMutex::default())).collect();
        Lanes { lanes, counter: CacheAligned(Counter(0.into())), is_contended: false.into() }
    }
}

impl Engine {
    /// Locks `pending`, with every transaction in it.
    #[inline]
    pub fn all_pending(&self, view: &View) -> Locked<'_, Pending> {
        let mut pending = self.pending.lock();
        if pending.promised.bytes > 0 {
            self.merge_lanes(view, &mut pending);
        }
        pending
    }

    /// Numbers a transaction and leaves it in this thread's lane, if that is possible and of use.
    #[inline]
    pub fn enqueue_in_lane(
        &self,
        view: &View,
        cx: Option<&Context>,
        transaction: &Transaction,
    ) -> Result<bool> {
        if !self.lanes.is_contended.load(Relaxed) {
            if self.pending.is_locked() {
                self.lanes.is_contended.store(true, Relaxed);
            }
            return Ok(false);
        }
        cx.map_or(Ok(false), |cx| self.enqueue_contended(view, cx, transaction))
    }

    #[inline(never)]
    fn enqueue_contended(
        &self,
        view: &View,
        cx: &Context,
        transaction: &Transaction,
    ) -> Result<bool> {
        let space_changes = if transaction.space_changes > 0 { CREDIT_SPACE_CHANGES } else { 0 };
        let credit = Credit { bytes: CREDIT_BYTES, space_changes };
        let fits = credit.minus(Credit::needed_by(transaction)).is_some();
        if !fits || transaction.is_derived() {
            return Ok(false);
        }
        self.state.check_writable()?;
        let lane = &self.lanes.lanes[wappa::sync::lane() % LANES];
        if self.add_to_lane(view, &mut lane.lock(), cx, transaction)? {
            return Ok(true);
        }
        let mut pending = self.pending.lock();
        // A commit lists only a few blocks. The transactions that expose those take the lock.
        let is_listed = !transaction.expected.is_empty() && !transaction.after_data;
        if is_listed && !pending.after_data
            || self.journal.as_ref().is_some_and(|journal| !journal.takes_any_order())
            || !pending.can_promise(credit, self.layout().max_payload_bytes())
        {
            return Ok(false);
        }
        if pending.promised.bytes == 0 {
            self.lanes.counter.reset();
        }
        self.notifying_worker(&mut pending, |it| it.promised = it.promised.plus(credit));
        pending.after_data |= transaction.after_data;
        let lane = &mut *lane.lock();
        lane.credit = lane.credit.plus(credit);
        (lane.base, lane.after_data) = (pending.sequence.get(), pending.after_data);
        self.add_to_lane(view, lane, cx, transaction)
    }

    /// Returns false if the lane's credit does not cover the transaction.
    fn add_to_lane(
        &self,
        view: &View,
        lane: &mut Lane,
        cx: &Context,
        transaction: &Transaction,
    ) -> Result<bool> {
        let rest = lane.credit.minus(Credit::needed_by(transaction));
        let Some(rest) = rest.filter(|_| lane.after_data || !transaction.exposes_data()) else {
            return Ok(false);
        };
        let (record, has_space_changes) = (transaction.record(), transaction.space_changes > 0);
        if has_space_changes {
            self.enter_in_ledger(view, transaction, true)?;
        }
        let number = lane.base + self.lanes.counter.next();
        cx.publish(number);
        self.journal.as_ref().inspect(|journal| journal.keep(number, record));
        lane.records.extend_from_slice(record);
        let (end, crc) = (lane.records.len(), if VERIFIES { wappa::crc32c(0, record) } else { 0 });
        lane.index.push(Guarded::new(Entry { number, end, crc, has_space_changes }));
        lane.credit = rest;
        Ok(true)
    }

    /// With all lanes locked, no number is taken but missing from its lane.
    #[inline(never)]
    fn merge_lanes(&self, view: &View, pending: &mut Pending) {
        let lanes = self.lanes.lanes.iter().map(|lane| (lane.lock(), 0));
        let mut lanes: ArrayVec<_, LANES> = lanes.collect();
        pending.promised = Credit::default();
        lanes.retain(|(lane, _)| lane.credit.bytes > 0 || !lane.index.is_empty());
        while let Some(((record, entry), position)) =
            lanes.iter_mut().find_map(|(lane, position)| {
                Some((lane.record(*position, pending.sequence.get() + 1)?, position))
            })
        {
            if entry.has_space_changes {
                SpaceChange::all_in(record).for_each(|it| pending.add_space_change(view, it));
            }
            pending.add_record(view, record);
            *position += 1;
        }
        for (lane, position) in &mut lanes {
            assert_eq!(*position, lane.index.len(), "the lanes' numbers have no gap");
            lane.credit = Credit::default();
            lane.index.clear();
            lane.records.clear();
            lane.records.shrink_to(KEPT_BYTES);
        }
    }
}
