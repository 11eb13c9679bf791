//! What no policy may do, and the watch for it.

use std::fmt;
use std::time::Duration;

use wappa_sched::host::{Answer, Event};
use wappa_sched::{Cpu, Failure, Task, TaskId};

use crate::machine::{Machine, State};
use crate::nanoseconds;

/// How long the bad may last before it is a fault. It is looked for twice in a millisecond.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// A task's wait for a CPU. The default is two seconds.
    pub wait: Duration,
    /// A CPU's idling while tasks wait that it may run. The default is 10 ms, or over two ticks.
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
    /// A CPU has idled too long beside work.
    IdleCpu,
    /// The policy has panicked, or deadlocked on its own lock.
    Panic,
    /// It has refused to start, or to be upgraded.
    Failure,
}

/// A fault, with what is needed to find it again.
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

/// A test that returns a fault shows it this way.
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

    /// A lost task shows first as one of the other faults. This empties the policy's queues to
    /// tell them apart, after which the machine is of no more use.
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
