//! Recording. The steps of each call are collected, and go to the host's ring as one entry.

use alloc::{vec, vec::Vec};
use core::ptr;
use core::sync::atomic::Ordering::Relaxed;

use wappa_sched::host::trace::{Entry, Step};
use wappa_sched::host::{Action, Answer, Call, Driver};
use wappa_sched::{Declaration, Setup};

use crate::abi::{self, Request};

/// A call with more steps, or a larger entry, counts as an overrun.
const MAX_STEPS: usize = 1024;
const MAX_ENTRY_BYTES: usize = 16 << 10;

/// One CPU's call in progress. It never allocates after `new`, so using it cannot panic.
pub struct Journal {
    call: Option<(u64, Call)>,
    steps: Vec<Step>,
    buffer: Vec<u8>,
}

impl Journal {
    pub fn new() -> Journal {
        Journal {
            call: None,
            steps: Vec::with_capacity(MAX_STEPS),
            buffer: vec![0; MAX_ENTRY_BYTES],
        }
    }
}

pub fn is_recording() -> bool {
    abi::wappa_sched_is_recording.load(Relaxed)
}

/// Makes a call and records it.
///
/// # Safety
///
/// The request and the journal must be the calling CPU's.
#[inline(never)]
pub unsafe fn record(
    request: &Request,
    journal: *mut Journal,
    driver: &Driver,
    call: &Call,
) -> Answer {
    request.journal.set(journal);
    with_journal(|journal| journal.call = Some((abi::wappa_sched_take_turn(), *call)));
    let answer = driver.call(call, request);
    finish(Some(answer));
    request.journal.set(ptr::null_mut());
    answer
}

fn with_journal(change: impl FnOnce(&mut Journal)) {
    // SAFETY: the request is this CPU's, and its journal is null outside `record`. No `change` in
    // this file runs the policy or panics, so the borrows cannot nest.
    if let Some(journal) = unsafe { (*abi::wappa_sched_request()).journal.get().as_mut() } {
        change(journal);
    }
}

fn note(step: impl FnOnce() -> Step) {
    with_journal(|journal| {
        if journal.steps.len() < MAX_STEPS {
            journal.steps.push(step());
        } else {
            journal.call = None;
        }
    });
}

#[inline(never)]
pub fn note_action(action: Action) {
    note(|| Step::Did(action));
}

/// Writes out the call that is being recorded, if there is one.
#[inline(never)]
pub fn finish(answer: Option<Answer>) {
    with_journal(|Journal { call, steps, buffer }| {
        let entry = |(turn, call)| Entry::Call { turn, call, steps: steps[..].into(), answer };
        append(call.take().and_then(|call| entry(call).frame(buffer)));
        steps.clear();
    });
}

#[inline(never)]
pub fn start(declaration: &Declaration, setup: &Setup, state: Option<&[u8]>) {
    let mut buffer = vec![0; MAX_ENTRY_BYTES + state.map_or(0, <[u8]>::len)];
    let (name, version) = (declaration.name().into(), declaration.version().into());
    let (setup, state) = (setup.clone(), state.map(Vec::from));
    let turn = abi::wappa_sched_take_turn();
    append(Entry::Start { turn, name, version, setup, state }.frame(&mut buffer));
}

#[inline(never)]
pub fn end(is_overrun: bool) {
    append(Entry::End { is_overrun }.frame(&mut [0; 8]));
}

fn append(entry: Option<&[u8]>) {
    let (start, len) = entry.map_or((ptr::null(), 0), |entry| (entry.as_ptr(), entry.len()));
    // SAFETY: the bytes are valid, or else null.
    unsafe { abi::wappa_sched_record(start, len) }
}

// The locks and gauges of `wappa_sched` call these two.

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn wappa_sched_note_lock() {
    note(|| Step::Locked(abi::wappa_sched_take_turn()));
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn wappa_sched_note_read(value: u64) {
    note(|| Step::Read(value));
}
