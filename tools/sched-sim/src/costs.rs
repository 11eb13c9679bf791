//! The time that the kernel's own work takes, and what a run has cost.

use std::mem;
use std::time::Duration;

use wappa_sched::{Cpu, TaskId};

use crate::machine::Machine;
use crate::nanoseconds;

/// For how long each step of the kernel's keeps a CPU from its task, the policy's calls included.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Costs {
    /// Starting to run a task.
    pub switch: Duration,
    /// Waking a task, on the CPU that does it.
    pub wakeup: Duration,
    /// An interrupt that wakes or preempts the CPU.
    pub interrupt: Duration,
    /// A tick, or the policy's timer.
    pub timer: Duration,
}

impl Costs {
    /// What `wappa-sched-bench --cpus 2 --icount costs` counts under `wfq`, at one nanosecond for
    /// each instruction.
    pub const COUNTED: Self = Self {
        switch: Duration::from_nanos(5500),
        wakeup: Duration::from_nanos(2700),
        interrupt: Duration::from_nanos(3100),
        timer: Duration::from_nanos(6800),
    };
}

/// What has happened on all CPUs together.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Totals {
    /// The CPU time that the [`Costs`] have taken.
    pub overhead: Duration,
    /// How often a task has started to run.
    pub switches: u64,
    /// How often a task has moved to another CPU.
    pub migrations: u64,
    /// The interrupts and timers, other than ticks.
    pub interrupts: u64,
    /// For each burst that has ended with a sleep, its task and the time since that woke.
    pub responses: Vec<(TaskId, Duration)>,
}

impl Machine {
    /// From now on, charges these costs and keeps [totals](Self::take_totals).
    pub fn measure(&mut self, costs: Costs) {
        (self.costs, self.totals) = (costs, Some(Totals::default()));
    }

    /// Returns the totals since the last call or [`measure`](Self::measure), and resets them.
    pub fn take_totals(&mut self) -> Totals {
        self.totals.as_mut().map(mem::take).unwrap_or_default()
    }

    pub(crate) fn count(&mut self, change: impl FnOnce(&mut Totals)) {
        self.totals.as_mut().map(change);
    }

    /// Keeps `cpu` in the kernel for that much longer.
    pub(crate) fn spend(&mut self, cpu: Cpu, cost: Duration) {
        if cost.is_zero() {
            return;
        }
        self.count(|totals| totals.overhead += cost);
        self.charge(cpu);
        self.core(cpu).charged_at_ns += nanoseconds(cost);
        self.plan_burst_end(cpu);
    }
}
