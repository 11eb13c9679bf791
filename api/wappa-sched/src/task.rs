//! Tasks, and the token that stands for one that waits for a CPU.

use serde::{Deserialize, Serialize};

use crate::{Cpu, CpuSet};

/// Identifies a task while it is under the policy. Ids are small, and are reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[repr(transparent)]
pub struct TaskId(pub u32);

/// A process, by its id in the initial pid namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[repr(transparent)]
pub struct ProcessId(pub u32);

/// A snapshot of a task at the time of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[repr(C)]
pub struct Task {
    /// The task.
    pub id: TaskId,
    /// Its process.
    pub process: ProcessId,
    /// All the CPU time that it has had. For a running task this may lag by a tick, except in
    /// `pick`, `tick` and `task_stopped`.
    pub runtime_ns: u64,
    /// Where it may run.
    pub allowed: CpuSet,
    /// The CPU where it runs, waits or last ran. Just after a change of affinity, this can be
    /// outside `allowed`.
    pub cpu: Cpu,
    /// From -20 to 19, and 20 for `SCHED_IDLE`.
    pub nice: i8,
    /// Whether it is one of the kernel's own threads, on which others may depend.
    pub is_kernel: bool,
}

impl Task {
    /// The weight at nice 0.
    pub const NORMAL_WEIGHT: u32 = 1024;

    /// The task's weight. Each step of `nice` changes it by a factor of 1.25, as in Linux.
    pub fn weight(&self) -> u32 {
        const WEIGHTS: [u32; 40] = {
            let mut weights = [0; 40];
            let mut exact =
                Task::NORMAL_WEIGHT as f64 * (5u64.pow(20) as f64 / 4u64.pow(20) as f64);
            let mut step = 0;
            while step < weights.len() {
                weights[step] = (exact + 0.5) as u32;
                (exact, step) = (exact / 1.25, step + 1);
            }
            weights
        };
        const IDLE_WEIGHT: u32 = 3;
        WEIGHTS.get((i32::from(self.nice) + 20) as usize).copied().unwrap_or(IDLE_WEIGHT)
    }
}

/// A token that gives the right to run a task that waits for a CPU. A policy can neither copy nor
/// create one.
///
/// Never drop one: give it back from `pick`, `balance` or `task_withdrawn`. A token that was not
/// given back when it was withdrawn is *stale*, and picking it is harmless.
///
/// ```compile_fail
/// fn copy(token: &wappa_sched::Schedulable) -> wappa_sched::Schedulable {
///     token.clone()
/// }
/// ```
#[derive(Debug)]
#[must_use = "a task whose token is dropped never runs again"]
pub struct Schedulable {
    pub(crate) task: Task,
    /// Distinguishes this token from the task's earlier and later ones.
    pub(crate) serial: u32,
    _niche: Niche,
}

/// Gives an `Option` a place for its tag in a token's padding. The compiler would otherwise use a
/// byte inside the task, and copy the task around it in unaligned pieces.
#[derive(Debug)]
#[repr(u32)]
enum Niche {
    Zero,
}

impl Schedulable {
    pub(crate) fn new(task: Task, serial: u32) -> Schedulable {
        Schedulable { task, serial, _niche: Niche::Zero }
    }

    /// The task as it was when it began to wait. If that changes, the token is withdrawn.
    pub fn task(&self) -> &Task {
        &self.task
    }

    /// Whether `cpu` may pick it.
    pub fn may_run_on(&self, cpu: Cpu) -> bool {
        self.task.allowed.contains(cpu)
    }
}
