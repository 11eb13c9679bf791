//! What a policy can know and do during a call.

use core::marker::PhantomData;

use serde::{Deserialize, Serialize};

use crate::host::{Action, GroupField, Host, Message};
use crate::{Cpu, CpuSet, Group, GroupId, Limit, ProcessId, Scheduler, sys};

/// The `Hint` or `Notice` of a policy that has none.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Nothing {}

/// The context of one call to the policy `S`. Its methods panic if they are given a CPU that the
/// machine does not have.
pub struct Context<'a, S> {
    pub(crate) cpu: Cpu,
    pub(crate) now_ns: u64,
    pub(crate) online: &'a CpuSet,
    pub(crate) host: &'a dyn Host,
    pub(crate) policy: PhantomData<fn(S)>,
}

impl<S: Scheduler> Context<'_, S> {
    /// The CPU that makes the call. It may differ from the CPU that the call is about.
    pub fn cpu(&self) -> Cpu {
        self.cpu
    }

    /// The time at the start of the call, or just before. Another CPU's clock may be slightly
    /// ahead.
    pub fn now_ns(&self) -> u64 {
        self.now_ns
    }

    /// The group of the task that the call is about, which in `pick` is the current task. It is the
    /// root if there is no such task. A task that changes its group stops or is withdrawn first.
    #[inline(always)]
    pub fn group(&self) -> GroupId {
        GroupId(sys::observe(self.host.group().0.into()) as u32)
    }

    /// The settings of a group, unless it is the root or has been removed.
    pub fn group_settings(&self, group: GroupId) -> Option<Group> {
        let read = |field| sys::observe(self.host.read_group(group, field));
        let weight = Some(read(GroupField::Weight) as u32).filter(|&weight| weight > 0)?;
        let quota_ns = read(GroupField::Quota);
        let limit = (quota_ns > 0).then(|| Limit { quota_ns, period_ns: read(GroupField::Period) });
        Some(Group { parent: GroupId(read(GroupField::Parent) as u32), weight, limit })
    }

    /// Makes `cpu` call `pick` soon, if it is idle or about to be.
    #[track_caller]
    pub fn wake(&self, cpu: Cpu) {
        self.host.act(Action::Wake(self.checked(cpu)));
    }

    /// Ends the current slice on `cpu`, so that it calls `pick` soon, whether or not it is idle.
    #[track_caller]
    pub fn preempt(&self, cpu: Cpu) {
        self.host.act(Action::Preempt(self.checked(cpu)));
    }

    /// Sets the timer of `cpu`. Each CPU has one, and it stays set through task switches and
    /// upgrades.
    #[track_caller]
    pub fn set_timer(&self, cpu: Cpu, after_ns: u64) {
        self.host.act(Action::SetTimer { cpu: self.checked(cpu), after_ns });
    }

    /// Cancels the timer of `cpu`. When this is called from another CPU, the timer may still fire.
    #[track_caller]
    pub fn cancel_timer(&self, cpu: Cpu) {
        self.host.act(Action::CancelTimer(self.checked(cpu)));
    }

    /// Queues a notice for each [`Client`](crate::Client) that `process` has open. If a queue is
    /// full, its oldest notice is dropped.
    #[track_caller]
    pub fn notify(&self, process: ProcessId, notice: &S::Notice) {
        let Some(message) = Message::encode(notice) else {
            panic!("a notice takes more than {} bytes", Message::CAPACITY);
        };
        self.host.act(Action::Notify { process, message });
    }

    #[track_caller]
    fn checked(&self, cpu: Cpu) -> Cpu {
        assert!(self.online.contains(cpu), "there is no CPU {}", cpu.0);
        cpu
    }
}
