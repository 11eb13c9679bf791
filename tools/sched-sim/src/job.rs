//! What a simulated task does, and the CPU time that it has received.

use std::time::Duration;

use wappa_sched::{CpuSet, ProcessId};

/// A task that alternates between work and sleep. Each duration varies at random by up to a half.
#[derive(Clone, Copy, Debug)]
pub struct Job {
    /// The CPU time of one burst.
    pub work: Duration,
    /// The sleep after it. With none, the task yields instead.
    pub sleep: Duration,
    /// The task exits after so many bursts.
    pub bursts: u64,
    /// From -20 to 19, and 20 for `SCHED_IDLE`.
    pub nice: i8,
    /// Where it may run, if not everywhere.
    pub allowed: Option<CpuSet>,
    /// Its process.
    pub process: ProcessId,
}

impl Job {
    /// A task that never sleeps.
    pub const HOG: Self = Self::periodic(Duration::MAX, Duration::ZERO);

    /// A task at nice 0, in process 1, that never exits.
    pub const fn periodic(work: Duration, sleep: Duration) -> Self {
        Self { work, sleep, bursts: u64::MAX, nice: 0, allowed: None, process: ProcessId(1) }
    }
}

/// The CPU time and the waits of a task.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// Its CPU time.
    pub runtime: Duration,
    /// The longest of the waits for a CPU that have ended.
    pub longest_wait: Duration,
    /// The CPUs on which it has run.
    pub cpus: CpuSet,
}
