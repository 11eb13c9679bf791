//! What a policy can know and do during a call.

use core::marker::PhantomData;

use serde::{Deserialize, Serialize};

use crate::host::{Action, Message};
use crate::{Cpu, CpuSet, ProcessId, Scheduler};

/// The `Hint` or `Notice` of a policy that has none.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Nothing {}

/// One call to the policy `S`. Naming a CPU that the machine lacks is a panic.
pub struct Context<'a, S> {
    pub(crate) cpu: Cpu,
    pub(crate) now_ns: u64,
    pub(crate) online: &'a CpuSet,
    pub(crate) act: &'a dyn Fn(Action),
    pub(crate) policy: PhantomData<fn(S)>,
}

impl<S: Scheduler> Context<'_, S> {
    /// The CPU that makes the call, which need not be the one that it is about.
    pub fn cpu(&self) -> Cpu {
        self.cpu
    }

    /// The time, as of the start of the call or just before. Another CPU's clock may be slightly
    /// ahead.
    pub fn now_ns(&self) -> u64 {
        self.now_ns
    }

    /// Makes `cpu` pick soon, if it is idle or about to be.
    #[track_caller]
    pub fn wake(&self, cpu: Cpu) {
        (self.act)(Action::Wake(self.checked(cpu)));
    }

    /// Ends the slice on `cpu`, so that it picks soon, idle or not.
    #[track_caller]
    pub fn preempt(&self, cpu: Cpu) {
        (self.act)(Action::Preempt(self.checked(cpu)));
    }

    /// Sets the one timer of `cpu`, which outlasts changes of task and upgrades.
    #[track_caller]
    pub fn set_timer(&self, cpu: Cpu, after_ns: u64) {
        (self.act)(Action::SetTimer { cpu: self.checked(cpu), after_ns });
    }

    /// Stops that timer. From another CPU, this may come too late.
    #[track_caller]
    pub fn cancel_timer(&self, cpu: Cpu) {
        (self.act)(Action::CancelTimer(self.checked(cpu)));
    }

    /// Queues a notice for each [`Client`](crate::Client) that `process` has open. A full queue
    /// loses its oldest.
    #[track_caller]
    pub fn notify(&self, process: ProcessId, notice: &S::Notice) {
        let Some(message) = Message::encode(notice) else {
            panic!("a notice takes more than {} bytes", Message::CAPACITY);
        };
        (self.act)(Action::Notify { process, message });
    }

    #[track_caller]
    fn checked(&self, cpu: Cpu) -> Cpu {
        assert!(self.online.contains(cpu), "there is no CPU {}", cpu.0);
        cpu
    }
}
