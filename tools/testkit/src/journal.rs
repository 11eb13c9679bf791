//! A host's journal, in memory.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use wappa::host::{Observer, observed};
use wappa::op::{ContextRecord, Message, Op, Record, Reply};
use wappa::{
    Backlog, CompletedCall, Context, Errno, Failure, FileSystem, Journal, Recorder, Result,
    sync::Mutex,
};

/// A [`Journal`] for one mount, which any number of file systems can resume from in turn.
///
/// It panics if a change is kept out of order.
#[derive(Default)]
pub struct MemoryJournal(Mutex<State>);

#[derive(Default)]
struct State {
    durable: u64,
    /// The number of the last change.
    last: u64,
    changes: BTreeMap<u64, Vec<u8>>,
    /// Each encoded record, by the numbers of its changes.
    calls: BTreeMap<Vec<u64>, Vec<u8>>,
    disputes: Vec<String>,
}

impl MemoryJournal {
    /// Records the calls on `fs` that make changes, for a shadow to replay.
    pub fn observe(self: &Arc<Self>, fs: Box<dyn FileSystem>) -> Box<dyn FileSystem> {
        observed(fs, Scribe(self.clone()))
    }

    /// What shadows have disputed so far.
    pub fn disputes(&self) -> Vec<String> {
        self.0.lock().disputes.clone()
    }
}

impl Journal for MemoryJournal {
    fn resume(&self, sequence: u64) -> Result<Backlog, Failure> {
        let (mut state, mut backlog) = (self.0.lock(), Backlog::default());
        if sequence < state.durable {
            let message = format!("the volume ends at {sequence}, before {}", state.durable);
            return Err(Failure::new(Errno::EUCLEAN, message));
        }
        if sequence > state.last {
            (state.durable, state.last) = (sequence, sequence);
        }
        backlog.changes.extend(state.changes.range(sequence + 1..).map(|(_, it)| it.clone()));
        for (numbers, record) in state.calls.range(vec![sequence + 1]..) {
            let mut call = CompletedCall::default();
            call.record = record.clone();
            call.changes = numbers.iter().map(|number| (number - sequence - 1) as usize).collect();
            backlog.calls.push(call);
        }
        Ok(backlog)
    }

    fn keep(&self, sequence: u64, change: &[u8]) {
        let mut state = self.0.lock();
        if sequence > state.last {
            assert_eq!(sequence, state.last + 1, "a change was kept out of order");
            state.last = sequence;
            state.changes.insert(sequence, change.into());
        }
    }

    fn durable(&self, sequence: u64) {
        let state = &mut *self.0.lock();
        state.durable = state.durable.max(sequence);
        state.changes = state.changes.split_off(&(sequence + 1));
        state.calls = state.calls.split_off(&vec![sequence + 1]);
    }

    fn dispute(&self, finding: &str) {
        self.0.lock().disputes.push(finding.into());
    }
}

struct Scribe(Arc<MemoryJournal>);

impl Observer for Scribe {
    fn wants_reads(&self) -> bool {
        false
    }

    fn observe(&self, fs: &dyn FileSystem, cx: &Context, op: &Op) -> Result<Reply> {
        let ear = Ear { outer: cx, published: RefCell::default() };
        let (result, context) = ContextRecord::record(&cx.recorded_by(&ear), |cx| op.apply(fs, cx));
        let numbers = ear.published.take();
        if !numbers.is_empty() {
            let record = Record::new(context, op.clone(), result.clone()).encode()?;
            self.0.0.lock().calls.insert(numbers, record);
        }
        result
    }
}

/// Notes the numbers of one call's changes.
struct Ear<'a> {
    outer: &'a Context<'a>,
    published: RefCell<Vec<u64>>,
}

impl Recorder for Ear<'_> {
    fn choose(&self, proposed: u64) -> u64 {
        self.outer.fresh(proposed)
    }

    fn publish(&self, sequence: u64) {
        self.published.borrow_mut().push(sequence);
        self.outer.publish(sequence);
    }
}
