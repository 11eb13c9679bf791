//! Recording what a call took from its context, and giving it the same again.

use alloc::vec::Vec;
use core::cell::{Cell, RefCell};

use serde::{Deserialize, Serialize};

use super::{Op, Reply};
use crate::{Caller, Context, FileSystem, PrivateChange, Recorder, Result, Timestamp};

/// A [`Context`] as plain data.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ContextRecord<'a> {
    /// Who called.
    pub caller: Caller,
    /// When.
    pub now: Timestamp,
    /// The random and fresh numbers that the call used, in order.
    pub chosen: Vec<u64>,
    /// What a layer asked to be committed with the call.
    #[serde(borrow)]
    pub private: Vec<PrivateChange<'a>>,
}

impl<'a> ContextRecord<'a> {
    /// Runs `call` in `cx`, whose own recorder still hears everything, and notes what it took.
    pub fn record<T>(cx: &Context<'a>, call: impl FnOnce(&Context) -> T) -> (T, Self) {
        let recording = Recording { outer: cx, chosen: RefCell::default() };
        let result = call(&cx.recorded_by(&recording));
        let (chosen, private) = (recording.chosen.into_inner(), cx.private().to_vec());
        (result, ContextRecord { caller: cx.caller(), now: cx.now(), chosen, private })
    }

    /// Runs `call` in the recorded context, and says whether it took exactly the recorded numbers.
    /// `publish` hears of the changes that it makes, as [`Recorder::publish`] would.
    pub fn replay<T>(&self, publish: &dyn Fn(u64), call: impl FnOnce(&Context) -> T) -> (T, bool) {
        let replaying = Replaying { chosen: &self.chosen, taken: Cell::new(0), publish };
        let cx = Context::new(self.caller, self.now).carrying(&self.private);
        (call(&cx.recorded_by(&replaying)), replaying.taken.get() == self.chosen.len())
    }
}

/// A whole call: one entry of a trace.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Record<'a> {
    /// What it took from its context.
    #[serde(borrow)]
    pub context: ContextRecord<'a>,
    /// What was asked.
    #[serde(borrow)]
    pub op: Op<'a>,
    /// What was answered.
    pub result: Result<Reply>,
}

impl<'a> Record<'a> {
    /// The record with these parts.
    pub fn new(context: ContextRecord<'a>, op: Op<'a>, result: Result<Reply>) -> Record<'a> {
        Record { context, op, result }
    }

    /// Makes the call and records it.
    pub fn capture(op: Op<'a>, fs: &dyn FileSystem, cx: &Context<'a>) -> Record<'a> {
        let (result, context) = ContextRecord::record(cx, |cx| op.apply(fs, cx));
        Record { context, op, result }
    }

    /// Makes the call again, and says whether it went as recorded.
    pub fn repeats_on(&self, fs: &dyn FileSystem) -> bool {
        let (result, in_step) = self.context.replay(&drop, |cx| self.op.apply(fs, cx));
        in_step && result == self.result
    }
}

struct Recording<'a> {
    outer: &'a Context<'a>,
    chosen: RefCell<Vec<u64>>,
}

impl Recorder for Recording<'_> {
    fn choose(&self, proposed: u64) -> u64 {
        let number = self.outer.fresh(proposed);
        self.chosen.borrow_mut().push(number);
        number
    }

    fn publish(&self, sequence: u64) {
        self.outer.publish(sequence);
    }
}

struct Replaying<'a> {
    chosen: &'a [u64],
    taken: Cell<usize>,
    publish: &'a dyn Fn(u64),
}

impl Recorder for Replaying<'_> {
    fn choose(&self, proposed: u64) -> u64 {
        let index = self.taken.replace(self.taken.get() + 1);
        self.chosen.get(index).copied().unwrap_or(proposed)
    }

    fn publish(&self, sequence: u64) {
        (self.publish)(sequence);
    }
}
