//! Calls, their answers and their effects, as plain data.
// The order of the variants is the encoding: add new ones at the end.

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::encoding;
use crate::{Cpu, Current, End, GroupId, ProcessId, Reason, Stop, Task, TaskId, Waker};

/// One call to a policy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Call {
    /// The CPU that makes it.
    pub cpu: Cpu,
    /// When it does.
    pub now_ns: u64,
    /// What it is about.
    pub event: Event,
}

/// What a call is about. Each goes to the method of [`Scheduler`](crate::Scheduler) that is named
/// like it; `Stale` and `MoveFailed` go to `refused`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the trait explains them")]
// An explicit tag. If the compiler hid the tag in a niche of `Task`, tasks would be copied in
// unaligned pieces.
#[repr(u64)]
pub enum Event {
    New(Task),
    SelectCpu { task: Task, waker: Option<Waker> },
    Runnable { task: Task, serial: u32, why: Reason },
    Withdrawn(Task),
    Pick { cpu: Cpu, current: Option<Current> },
    Running(Task),
    Stopped { task: Task, why: Stop },
    Migrated { task: Task, from: Cpu },
    PriorityChanged(Task),
    AffinityChanged(Task),
    Ended { task: Task, why: End },
    Tick(Task),
    Timer,
    Stale(TaskId),
    MoveFailed { task: TaskId, to: Cpu },
    Hint { task: Task, message: Message },
}

/// What a call returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the variants explain their fields")]
pub enum Answer {
    /// There was nothing to decide.
    Done,
    /// To `SelectCpu`: an allowed CPU, or else the task's own.
    Cpu(Cpu),
    /// To `Pick`: a task that was allowed on that CPU when it got this serial.
    Run { task: TaskId, serial: u32, slice_ns: u64 },
    /// To a `Pick` with a current task.
    Keep { slice_ns: u64 },
    /// To `Pick`.
    Idle,
    /// To `Hint`: whether it could be decoded and was accepted.
    Accepted(bool),
}

/// What a policy asks for during a call, through the like-named method of
/// [`Context`](crate::Context). The CPU is always one of the machine's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the context explains them")]
pub enum Action {
    Wake(Cpu),
    Preempt(Cpu),
    SetTimer { cpu: Cpu, after_ns: u64 },
    CancelTimer(Cpu),
    Notify { process: ProcessId, message: Message },
}

/// What a policy reaches during a call. A closure that takes the actions is a host with no groups.
pub trait Host {
    /// Carries out an action.
    fn act(&self, action: Action);

    /// The group of the task that the call is about, or the root if there is none.
    fn group(&self) -> GroupId {
        GroupId::ROOT
    }

    /// One of a group's settings. It is zero for the root, and for a group that does not exist.
    fn read_group(&self, _: GroupId, _: GroupField) -> u64 {
        0
    }
}

impl<F: Fn(Action)> Host for F {
    fn act(&self, action: Action) {
        self(action);
    }
}

/// A number in a [`Group`](crate::Group). Each reading is recorded, as a gauge's is.
#[derive(Clone, Copy)]
#[expect(missing_docs, reason = "the group explains them")]
#[repr(u32)]
pub enum GroupField {
    Parent,
    Weight,
    Quota,
    Period,
}

/// An encoded hint or notice. Any bytes are a valid value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[repr(C)]
pub struct Message {
    pub(crate) len: u8,
    pub(crate) bytes: [u8; Message::CAPACITY],
}

impl Message {
    /// The most bytes that an encoding may take.
    pub const CAPACITY: usize = 31;

    /// Encodes `value`, if it fits.
    pub fn encode(value: &impl Serialize) -> Option<Message> {
        let mut bytes = [0; Message::CAPACITY];
        let len = postcard::to_slice(value, &mut bytes).ok()?.len() as u8;
        Some(Message { len, bytes })
    }

    /// The value, if this is exactly one `T`.
    pub fn decode<T: DeserializeOwned>(&self) -> Option<T> {
        encoding::from_bytes(self.bytes.get(..self.len.into())?)
    }
}
