//! The op log, as a file system sees it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use wappa::op::trace::{Entry, Tracer};
use wappa::sync::Mutex;
use wappa::{Backlog, CompletedCall, Errno, Failure};
use wappa_oplog::{History, LoggedCall, OpLog};

use crate::link::{RecoveryPlan, monotonic_ns};

pub struct Journal {
    log: Arc<OpLog>,
    is_for_shadow: bool,
    needs_checkpoint: bool,
    reporter: Option<Tracer>,
    /// The last transaction that is known to be durable.
    durable: AtomicU64,
    /// The contents of the op log when the file system called `resume`.
    history: Mutex<Option<History>>,
}

impl Journal {
    pub fn new(log: Arc<OpLog>) -> Journal {
        let (durable, history) = Default::default();
        Journal {
            log,
            is_for_shadow: false,
            needs_checkpoint: false,
            reporter: None,
            durable,
            history,
        }
    }

    pub fn inherited(log: Arc<OpLog>, plan: &RecoveryPlan, reporter: Option<Tracer>) -> Journal {
        let RecoveryPlan { is_shadow, needs_checkpoint, .. } = *plan;
        Journal { is_for_shadow: is_shadow, needs_checkpoint, reporter, ..Journal::new(log) }
    }

    /// Whether the file system uses the journal, without which it cannot be recovered.
    pub fn is_used(&self) -> bool {
        self.history.lock().is_some()
    }

    pub fn history(&self) -> Option<History> {
        self.history.lock().take()
    }
}

impl wappa::Journal for Journal {
    fn resume(&self, sequence: u64) -> Result<Backlog, Failure> {
        self.durable.store(sequence, Relaxed);
        let history = History::read(&self.log.ring, sequence);
        let mut history = history.map_err(|it| Failure::new(Errno::EUCLEAN, it.to_string()))?;
        let mut backlog = Backlog::default();
        backlog.changes = std::mem::take(&mut history.changes);
        if self.is_for_shadow {
            backlog.needs_checkpoint = self.needs_checkpoint;
            let completed = history.calls().into_iter().filter(|call| call.has_returned);
            backlog.calls.extend(completed.map(|LoggedCall { record, changes, .. }| {
                let mut call = CompletedCall::default();
                (call.record, call.changes) = (record, changes);
                call
            }));
        }
        *self.history.lock() = Some(history);
        Ok(backlog)
    }

    fn keep(&self, sequence: u64, change: &[u8]) {
        self.log.ring.keep(sequence, change);
        if self.log.uncommitted_since_ns().load(Relaxed) == 0 {
            self.log.uncommitted_since_ns().store(monotonic_ns(), Relaxed);
        }
    }

    fn durable(&self, sequence: u64) {
        self.log.ring.trim(sequence);
        if self.durable.fetch_max(sequence, Relaxed) < sequence {
            let since_ns = if self.log.ring.bytes() == 0 { 0 } else { monotonic_ns() };
            self.log.uncommitted_since_ns().store(since_ns, Relaxed);
        }
    }

    fn takes_any_order(&self) -> bool {
        self.log.ring.takes_any_order()
    }

    fn dispute(&self, finding: &str) {
        let note = format!("the shadow disagrees: {finding}");
        log::warn!("{note}");
        self.reporter.iter().for_each(|reporter| reporter.write(&Entry::Note(&note)));
    }
}
