//! A successor's part of a report: the dead server's calls, and then those that were in flight.
//!
//! Writing the first takes longer than redoing their changes. So unless a call in flight is likely to
//! crash this server too, they are written when it serves again, and the later entries wait in memory.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use wappa::op::trace::{Entry, Sink};
use wappa::op::{ContextRecord, Message, Op, Record};
use wappa::sync::Mutex;
use wappa::{Extent, Mapping};
use wappa_oplog::History;
use wappa_os::trace_file::TraceFile;

pub struct CallReport {
    file: Arc<TraceFile>,
    state: Mutex<State>,
}

enum State {
    Writing,
    /// With the entries that follow the history's calls.
    Deferring(History, Vec<u8>),
    Closed,
}

impl CallReport {
    pub fn new(file: OwnedFd) -> Arc<CallReport> {
        Arc::new(CallReport { file: TraceFile::new(file), state: State::Writing.into() })
    }

    pub fn add_calls(&self, history: History, may_defer: bool) {
        if may_defer {
            *self.state.lock() = State::Deferring(history, Vec::new());
        } else {
            self.append(&encode_calls(&history));
        }
    }

    /// Takes no more entries, and writes what was deferred.
    pub fn close(&self) {
        let state = std::mem::replace(&mut *self.state.lock(), State::Closed);
        if let State::Deferring(history, later) = state {
            self.file.append(&[encode_calls(&history), later].concat());
        }
        self.file.close();
    }
}

impl Sink for CallReport {
    fn is_open(&self) -> bool {
        self.file.is_open() && !matches!(*self.state.lock(), State::Closed)
    }

    fn append(&self, bytes: &[u8]) {
        match &mut *self.state.lock() {
            State::Writing => self.file.append(bytes),
            State::Deferring(_, later) => later.extend_from_slice(bytes),
            State::Closed => {}
        }
    }

    fn abandon(&self) {
        self.file.abandon();
    }
}

fn encode_calls(history: &History) -> Vec<u8> {
    let mut batch = Vec::new();
    for call in history.calls() {
        let Ok(Record { context, op, result, .. }) = Record::decode(&call.record) else { continue };
        // The op log omits `allocate`, which only reserves blocks, but a replay needs that call.
        if let Op::Written { ino, completion } = op {
            let mut bare = ContextRecord::default();
            (bare.caller, bare.now) = (context.caller, context.now);
            let placed = Mapping::new(completion.span, Extent::Unwritten(0));
            let allocate = Op::Allocate { ino, span: completion.span };
            Entry::frame_call(&mut batch, &bare, allocate, Some(Ok(placed.into())));
        }
        Entry::frame_call(&mut batch, &context, op, call.has_returned.then_some(result));
    }
    batch
}
