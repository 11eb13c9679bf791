//! The calls behind the changes. A successor needs only the changes; these are for the shadow to
//! check, and for the report.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use wappa::host::Observer;
use wappa::op::{ContextRecord, Message, Op, Record, Reply};
use wappa::{Caller, Context, Errno, FileSystem, Recorder, Result, Timestamp};

use crate::ring::{Damaged, Entry, Kind, Ring};
use crate::{OpLog, faults};

/// Nearly every call fits.
const SMALL_BYTES: usize = 512;
/// A death leaves at most one change of each thread missing. Many more are a sign of damage.
const MAX_MISSING: u64 = 4096;

/// The bytes of a [`Kind::Call`].
#[derive(Serialize, Deserialize)]
struct Step<Numbers, Call> {
    /// The change with which the call began.
    first: u64,
    /// How many it has made before this one.
    earlier: usize,
    caller: Caller,
    now: Timestamp,
    chosen: Numbers,
    op: Call,
    /// How much data the op had.
    elided: usize,
}

/// Logs each call that makes a change, at the moment when it does.
pub struct CallLogger(pub Arc<OpLog>);

struct Running<'a> {
    ring: &'a Ring,
    outer: &'a Context<'a>,
    op: &'a Op<'a>,
    chosen: RefCell<Vec<u64>>,
    first: Cell<u64>,
    steps: Cell<usize>,
}

impl Observer for CallLogger {
    fn wants_reads(&self) -> bool {
        false
    }

    fn observe(&self, fs: &dyn FileSystem, cx: &Context, op: &Op) -> Result<Reply> {
        let (chosen, first, steps) = Default::default();
        let call = Running { ring: &self.0.ring, outer: cx, op, chosen, first, steps };
        let result = op.apply(fs, &cx.recorded_by(&call));
        if call.steps.get() > 0 {
            append(call.ring, Kind::Return, call.first.get(), &(call.steps.get(), &result));
        }
        faults::point();
        result
    }
}

impl Recorder for Running<'_> {
    fn choose(&self, proposed: u64) -> u64 {
        let number = self.outer.fresh(proposed);
        self.chosen.borrow_mut().push(number);
        number
    }

    fn publish(&self, sequence: u64) {
        self.outer.publish(sequence);
        let earlier = self.steps.replace(self.steps.get() + 1);
        if earlier == 0 {
            self.first.set(sequence);
        }
        let bare = with_data(self.op, &[]);
        let (op, elided) = bare.as_ref().map_or((self.op, 0), |(op, len)| (op, *len));
        let (first, caller, now) = (self.first.get(), self.outer.caller(), self.outer.now());
        let chosen = &self.chosen.borrow()[..];
        let step = Step { first, earlier, caller, now, chosen, op, elided };
        append(self.ring, Kind::Call, sequence, &step);
    }
}

/// An op that carries data, with other data; and how much it had.
fn with_data<'a>(op: &Op, data: &'a [u8]) -> Option<(Op<'a>, usize)> {
    match *op {
        Op::Write { ino, offset, data: old } => Some((Op::Write { ino, offset, data }, old.len())),
        Op::WriteInline { ino, data: old } => Some((Op::WriteInline { ino, data }, old.len())),
        Op::Ioctl { ino, command, data: old } => {
            Some((Op::Ioctl { ino, command, data }, old.len()))
        }
        _ => None,
    }
}

/// Recovery does without an entry for which there is no room.
fn append(ring: &Ring, kind: Kind, number: u64, value: &impl Serialize) {
    if let Ok(bytes) = postcard::to_slice(value, &mut [0; SMALL_BYTES]) {
        ring.append(kind, number, &[bytes]);
    } else if let Ok(bytes) = postcard::to_extend(value, Vec::new()) {
        ring.append(kind, number, &[&bytes]);
    }
}

/// What a dead server has left in the ring.
pub struct History {
    /// The changes that follow those on the volume, in order. One that was not kept in time is empty.
    pub changes: Vec<Vec<u8>>,
    /// The answers that wait for a commit, by request.
    pub answers: HashMap<u64, Vec<u8>>,
    /// The calls, each with the index of the change that it then made, in that order; and the returns.
    rest: Vec<(Entry, usize)>,
}

/// A call all of whose changes are in a [`History`].
pub struct LoggedCall {
    /// The encoded [`Record`], with zeros for data.
    pub record: Vec<u8>,
    /// Without a return, the record's result means nothing.
    pub has_returned: bool,
    /// Indices into the history's.
    pub changes: Vec<usize>,
}

impl History {
    /// Reads what follows the change `durable`, for a server that starts. It fails unless that is all there.
    pub fn read(ring: &Ring, durable: u64) -> Result<History, Damaged> {
        let (mut kept, mut calls) = (BTreeMap::new(), HashMap::new());
        let (mut answers, mut returns) = (HashMap::new(), Vec::new());
        for entry in ring.entries()? {
            match entry.kind {
                Kind::Change if entry.number > durable => {
                    drop(kept.insert(entry.number, entry.bytes))
                }
                Kind::Call => drop(calls.insert(entry.number, entry)),
                Kind::Return => returns.push((entry, 0)),
                Kind::Answer => drop(answers.insert(entry.number, entry.bytes)),
                Kind::Change | Kind::Segment => {}
            }
        }
        let last = kept.last_key_value().map_or(durable, |(&last, _)| last);
        let missing = last - durable - kept.len() as u64;
        let allowed = if ring.durable().is_some() { MAX_MISSING } else { 0 };
        if ring.durable() > Some(durable) || ring.last()? > last || missing > allowed {
            return Err(Damaged);
        }
        ring.resume(durable, last);
        let step = |number| Some((calls.remove(number)?, (number - durable - 1) as usize));
        let rest = kept.keys().filter_map(step).chain(returns).collect();
        let changes = (durable + 1..=last).map(|it| kept.remove(&it).unwrap_or_default()).collect();
        Ok(History { changes, answers, rest })
    }

    /// The calls, in the order of their last changes.
    pub fn calls(&self) -> Vec<LoggedCall> {
        struct Found<'a> {
            step: Step<Vec<u64>, Op<'a>>,
            changes: Vec<usize>,
            result: Option<Result<Reply>>,
        }
        let mut found = HashMap::<u64, Found>::new();
        for (Entry { kind, number, bytes }, index) in &self.rest {
            if *kind == Kind::Return {
                let returned = postcard::from_bytes::<(usize, _)>(bytes);
                if let (Some(call), Ok((steps, result))) = (found.get_mut(number), returned) {
                    call.result = Some(result).filter(|_| steps == call.changes.len());
                }
            } else if let Ok(step) = postcard::from_bytes::<Step<_, _>>(bytes) {
                let mut changes = found.remove(&step.first).map_or(Vec::new(), |it| it.changes);
                if changes.len() == step.earlier {
                    changes.push(*index);
                    found.insert(step.first, Found { step, changes, result: None });
                }
            }
        }
        let describe = |Found { step, changes, result }| {
            let (zeros, mut context) = (vec![0; step.elided], ContextRecord::default());
            (context.caller, context.now, context.chosen) = (step.caller, step.now, step.chosen);
            let op = with_data(&step.op, &zeros).map_or(step.op, |(op, _)| op);
            let has_returned = result.is_some();
            let record = Record::new(context, op, result.unwrap_or(Err(Errno::EINTR)));
            Some(LoggedCall { record: record.encode().ok()?, has_returned, changes })
        };
        let mut calls: Vec<_> = found.into_values().filter_map(describe).collect();
        calls.sort_by_key(|call| call.changes.last().copied());
        calls
    }
}
