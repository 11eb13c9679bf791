//! Detects a policy's faults: lost tasks, starvation, and CPUs that idle while tasks wait.

use std::fmt;
use std::time::Duration;

use wappa_sched::host::{Answer, Event};
use wappa_sched::{Cpu, Failure, Task, TaskId};

use crate::machine::{Machine, State};
use crate::nanoseconds;

/// How long a bad state may last before it counts as a fault. The simulator checks every half
/// millisecond.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The longest that a task may wait for a CPU. The default is two seconds.
    pub wait: Duration,
    /// The longest that a CPU may idle while a task that it could run waits. The default is 10 ms,
    /// which is over two ticks.
    pub idle: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self { wait: Duration::from_secs(2), idle: Duration::from_millis(10) }
    }
}

/// What a policy has done wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FaultKind {
    /// A task waits, and no CPU would pick it even with nothing else to do.
    LostTask,
    /// A task has waited too long, because others were preferred.
    Starvation,
    /// A CPU has idled too long while a task that it could run waited.
    IdleCpu,
    /// The policy has panicked, or deadlocked on its own lock.
    Panic,
    /// It has refused to start, or to be upgraded.
    Failure,
    /// A call has not returned, because of an endless loop or recursion.
    Endless,
}

/// A fault, with a description from which it can be reproduced.
pub struct Fault {
    /// Its kind.
    pub kind: FaultKind,
    pub(crate) story: String,
}

impl From<Failure> for Fault {
    fn from(failure: Failure) -> Self {
        Self { kind: FaultKind::Failure, story: failure.to_string() }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.story)
    }
}

/// The test harness prints a returned error with `Debug`, so this is readable too.
impl fmt::Debug for Fault {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{:?}: {self}", self.kind)
    }
}

impl std::error::Error for Fault {}

impl Machine {
    pub(crate) fn audit(&mut self) -> Result<(), Fault> {
        let mut waiting: Vec<(u64, Task)> = Vec::new();
        for thread in &self.threads {
            if let State::Waiting { since_ns, .. } = thread.state {
                waiting.push((since_ns, thread.task));
            }
        }
        let longest_on = |cpu| {
            let allowed = waiting.iter().filter(|(_, task)| task.allowed.contains(cpu));
            allowed.min_by_key(|(since_ns, _)| since_ns).map(|(_, task)| task.id)
        };
        let (now_ns, Limits { wait, idle }) = (self.now_ns, self.limits);

        if let Some((_, task)) = waiting.iter().find(|it| now_ns - it.0 > nanoseconds(wait)) {
            let story = format!("task {} at nice {} has waited {wait:?}", task.id.0, task.nice);
            return Err(self.diagnose(task.id, FaultKind::Starvation, story));
        }
        for cpu in self.online.iter() {
            let core = self.core(cpu);
            let is_idle = core.current.is_none() && !core.is_borrowed;
            let Some(task) = is_idle.then(|| longest_on(cpu)).flatten() else {
                core.wasted_since_ns = None;
                continue;
            };
            if now_ns - *core.wasted_since_ns.get_or_insert(now_ns) > nanoseconds(idle) {
                let story = format!("CPU {} has idled {idle:?}, and task {} waits", cpu.0, task.0);
                return Err(self.diagnose(task, FaultKind::IdleCpu, story));
            }
        }
        Ok(())
    }

    /// A lost task first appears as starvation or an idle CPU. To tell them apart, this drains the
    /// policy's queues, so the machine cannot be used afterwards.
    fn diagnose(&mut self, task: TaskId, kind: FaultKind, story: String) -> Fault {
        let story = format!("after {:?}, {story}", Duration::from_nanos(self.now_ns));
        if self.online.iter().any(|cpu| self.ever_picks(cpu, task)) {
            return Fault { kind, story };
        }
        Fault { kind: FaultKind::LostTask, story: story + ", and no CPU would ever pick it" }
    }

    fn ever_picks(&mut self, cpu: Cpu, wanted: TaskId) -> bool {
        while let Answer::Run { task, serial, .. } =
            self.call(cpu, Event::Pick { cpu, current: None })
        {
            if task == wanted && self.thread(task).waits_under(serial) {
                return true;
            }
        }
        false
    }
}
