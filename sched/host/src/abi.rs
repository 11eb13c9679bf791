//! The mirror of `module/abi.h`, which documents it.

use core::cell::Cell;
use core::sync::atomic::AtomicBool;

use wappa_sched::host::{GroupField, Message};
use wappa_sched::{Cpu, GroupId, Place, ProcessId, Task, TaskId};

use crate::dispatch::Instance;
use crate::journal::Journal;

#[derive(Clone, Copy)]
#[repr(u32)]
pub enum Op {
    New,
    SelectCpu,
    Runnable,
    Withdrawn,
    Pick,
    Running,
    Stopped,
    Migrated,
    PriorityChanged,
    AffinityChanged,
    Ended,
    Tick,
    Timer,
    Stale,
    MoveFailed,
    Hint,
    HandOverEarly,
    TakeOverEarly,
    TakeBack,
    Init,
    HandOver,
    TakeOver,
    Begin,
    EndRecording,
}

#[derive(Clone, Copy, PartialEq)]
#[repr(u32)]
pub enum Why {
    Woken,
    Preempted,
    Yielded,
    Changed,
}

pub enum Outcome {
    Done,
    Refused,
    Run,
    Keep,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Slice<T> {
    data: *const T,
    len: usize,
}

impl<T> Slice<T> {
    pub fn of(items: &[T]) -> Slice<T> {
        Slice { data: items.as_ptr(), len: items.len() }
    }

    /// # Safety
    ///
    /// The request's op must be one that reads this field.
    pub unsafe fn get(&self) -> &[T] {
        // SAFETY: for such an op the host has set it, and keeps it valid during the call.
        unsafe { core::slice::from_raw_parts(self.data, self.len) }
    }
}

/// Each CPU has one request, which only that CPU touches. The fields that Rust writes are cells,
/// since the C services read the request in the middle of a call.
#[repr(C)]
pub struct Request {
    pub instance: Cell<*mut Instance>,
    pub now_ns: u64,
    pub task: Task,
    pub slice_ns: Cell<u64>,
    pub op: Op,
    pub serial: Cell<u32>,
    pub why: Why,
    pub other_task: Cell<TaskId>,
    pub group: GroupId,
    pub cpu: Cpu,
    pub other_cpu: Cell<Cpu>,
    pub has_task: bool,
    pub flag: bool,
    pub message: Message,
    pub places: Slice<Place>,
    pub options: Slice<u8>,
    pub name: Cell<Slice<u8>>,
    pub version: Cell<Slice<u8>>,
    pub state: Cell<Slice<u8>>,
    pub journal: Cell<*mut Journal>,
}

const _: () = assert!(size_of::<Request>() == 232);

// The safe functions require only that they run within a call from the host, as all of this crate
// does, and that CPU numbers are valid, which the driver has checked.
unsafe extern "C" {
    #[expect(improper_ctypes, reason = "C does not look behind Rust's own pointers")]
    pub safe fn wappa_sched_request() -> *const Request;
    pub safe fn wappa_sched_alloc(size: usize, align: usize) -> *mut u8;
    pub fn wappa_sched_free(block: *mut u8, size: usize, align: usize);
    pub safe fn wappa_sched_read_group(group: GroupId, field: GroupField) -> u64;

    pub safe fn wappa_sched_reschedule(cpu: Cpu, preempt: bool);
    pub safe fn wappa_sched_set_timer(cpu: Cpu, after_ns: u64);
    pub safe fn wappa_sched_cancel_timer(cpu: Cpu);
    pub safe fn wappa_sched_notify(process: ProcessId, message: &Message);

    pub fn wappa_sched_explain(text: *const u8, len: usize);
    pub safe fn wappa_sched_begin_panic() -> bool;
    /// It never returns. It is not declared so, because objtool cannot be told that about a
    /// module's function.
    pub fn wappa_sched_escape();

    pub safe static wappa_sched_is_recording: AtomicBool;
    pub safe fn wappa_sched_take_turn() -> u64;
    pub fn wappa_sched_record(entry: *const u8, len: usize);
}
