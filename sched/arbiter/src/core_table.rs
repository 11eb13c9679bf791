//! The table of the processes' requests for cores, and of the cores granted to them.

use alloc::vec::Vec;
use core::cmp::Reverse;

use serde::{Deserialize, Serialize};
use wappa_sched::{Cpu, CpuSet, ProcessId, Task, TaskId};

use crate::Notice;

/// Bounds the time for which `rebalance` blocks all scheduling.
const MAX_REQUESTS: usize = 64;

/// This type is part of the upgrade state, so changing it needs a new `LAYOUT`.
#[derive(Clone, Serialize, Deserialize)]
pub struct CoreTable {
    /// The CPU that is never granted.
    shared: Cpu,
    free: CpuSet,
    grants: Vec<Grant>,
    /// One for each process.
    requests: Vec<Request>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Request {
    process: ProcessId,
    /// The thread that made the request. The request is dropped when it exits.
    requester: TaskId,
    cores: u16,
    priority: u8,
}

#[derive(Clone, Serialize, Deserialize)]
struct Grant {
    cpu: Cpu,
    process: ProcessId,
    occupant: Option<TaskId>,
    is_reclaimed: bool,
}

impl Grant {
    fn is_kept_by(&self, process: ProcessId) -> bool {
        self.process == process && !self.is_reclaimed
    }
}

impl CoreTable {
    pub fn new(mut cpus: CpuSet) -> Self {
        let shared = cpus.iter().next().unwrap_or(Cpu(0));
        cpus.remove(shared);
        Self { shared, free: cpus, grants: Vec::new(), requests: Vec::new() }
    }

    /// The core that a task occupies, for as long as its affinity allows that.
    pub fn occupied_core(&self, task: &Task) -> Option<Cpu> {
        let grant = self.grants.iter().find(|grant| grant.occupant == Some(task.id))?;
        task.allowed.contains(grant.cpu).then_some(grant.cpu)
    }

    pub fn is_occupied(&self, cpu: Cpu) -> bool {
        self.grants.iter().any(|grant| grant.cpu == cpu && grant.occupant.is_some())
    }

    pub fn holds_core(&self, process: ProcessId) -> bool {
        self.grants.iter().any(|grant| grant.process == process)
    }

    /// Whether `task` may use `cpu` while no occupant is running there.
    pub fn may_borrow(&self, task: &Task, cpu: Cpu) -> bool {
        task.allowed.contains(cpu) && self.occupied_core(task).is_none()
    }

    /// Whether `task` may run on some CPU that is not granted.
    pub fn has_shared_cpu(&self, task: &Task) -> bool {
        task.allowed.contains(self.shared) || !task.allowed.intersection(&self.free).is_empty()
    }

    /// The CPU that is never granted, if it is the only one left and `task` may run there.
    pub fn last_shared_cpu(&self, task: &Task) -> Option<Cpu> {
        let is_last = self.free.is_empty() && !self.grants.is_empty();
        (is_last && task.allowed.contains(self.shared)).then_some(self.shared)
    }

    /// Sets the request of the task's process. Returns false if the table is full.
    pub fn want(&mut self, task: &Task, cores: u16, priority: u8) -> bool {
        let request = Request { process: task.process, requester: task.id, cores, priority };
        match self.requests.iter().position(|it| it.process == task.process) {
            Some(place) => self.requests[place] = request,
            None if self.requests.len() == MAX_REQUESTS => return false,
            None => self.requests.push(request),
        }
        true
    }

    /// Makes the task the occupant of `cpu`, in place of any other core. Returns false if the core
    /// is not its process's, or its affinity forbids it.
    pub fn occupy(&mut self, task: &Task, cpu: Cpu) -> bool {
        let grant = self.grants.iter().position(|it| it.cpu == cpu && it.process == task.process);
        let Some(place) = grant.filter(|_| task.allowed.contains(cpu)) else { return false };
        self.vacate(task.id);
        self.grants[place].occupant = Some(task.id);
        true
    }

    /// Frees a core that the process gives back. Returns false if the process did not have it.
    pub fn release(&mut self, process: ProcessId, cpu: Cpu) -> bool {
        self.free_if(|grant| grant.cpu == cpu && grant.process == process)
    }

    /// Frees a reclaimed core whose grace period has ended. Returns false if it was released in
    /// time.
    pub fn revoke(&mut self, cpu: Cpu) -> bool {
        self.free_if(|grant| grant.cpu == cpu && grant.is_reclaimed)
    }

    /// Forgets a task that has ended, and returns whether a request has ended with it.
    pub fn forget(&mut self, task: TaskId) -> bool {
        self.vacate(task);
        let Some(place) = self.requests.iter().position(|it| it.requester == task) else {
            return false;
        };
        // The process has most likely exited, so free its cores without a grace period.
        let Request { process, .. } = self.requests.remove(place);
        self.free_if(|grant| grant.process == process);
        true
    }

    /// Reclaims what a process has beyond its share, and grants free cores to those below theirs.
    pub fn rebalance(&mut self, mut tell: impl FnMut(ProcessId, Notice)) {
        for (process, held, due) in self.shares() {
            for _ in due..held {
                let kept = self.grants.iter_mut().rev().filter(|it| it.is_kept_by(process));
                if let Some(grant) = kept.min_by_key(|grant| grant.occupant.is_some()) {
                    grant.is_reclaimed = true;
                    tell(process, Notice::Reclaimed(grant.cpu));
                }
            }
            for cpu in self.free.iter().take(due.saturating_sub(held)) {
                self.free.remove(cpu);
                self.grants.push(Grant { cpu, process, occupant: None, is_reclaimed: false });
                tell(process, Notice::Granted(cpu));
            }
        }
    }

    /// For each process, the number of cores that it holds and the number that it is due, highest
    /// priority first.
    fn shares(&self) -> Vec<(ProcessId, usize, usize)> {
        let held = |process| self.grants.iter().filter(|it| it.is_kept_by(process)).count();
        let mut shares: Vec<_> = self.requests.iter().map(|it| (it, held(it.process), 0)).collect();
        // Among equal priorities, the process that holds more keeps the leftover core, so that the
        // core does not move back and forth.
        shares.sort_unstable_by_key(|&(it, held, _)| Reverse((it.priority, held)));
        for _ in 0..self.free.len() + self.grants.len() {
            let unsatisfied = shares.iter_mut().filter(|(it, _, due)| *due < it.cores.into());
            match unsatisfied.min_by_key(|(it, _, due)| (Reverse(it.priority), *due)) {
                Some((_, _, due)) => *due += 1,
                None => break,
            }
        }
        shares.into_iter().map(|(request, held, due)| (request.process, held, due)).collect()
    }

    fn vacate(&mut self, task: TaskId) {
        self.grants.iter_mut().for_each(|grant| _ = grant.occupant.take_if(|it| *it == task));
    }

    fn free_if(&mut self, is_over: impl Fn(&Grant) -> bool) -> bool {
        let before = self.grants.len();
        self.grants.extract_if(.., |grant| is_over(grant)).for_each(|it| self.free.insert(it.cpu));
        self.grants.len() < before
    }
}
