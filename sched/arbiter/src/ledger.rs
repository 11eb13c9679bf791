//! Who wants cores, and who has them.

use alloc::vec::Vec;
use core::cmp::Reverse;

use serde::{Deserialize, Serialize};
use wappa_sched::{Cpu, CpuSet, ProcessId, Task, TaskId};

use crate::Notice;

/// Bounds the time for which `settle` holds up all scheduling.
const MAX_REQUESTS: usize = 64;

/// It passes through an upgrade as it is, so a change here needs a new layout.
#[derive(Clone, Serialize, Deserialize)]
pub struct Ledger {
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
    /// The thread with which it ends.
    sponsor: TaskId,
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

impl Ledger {
    pub fn new(mut cpus: CpuSet) -> Self {
        let shared = cpus.iter().next().unwrap_or(Cpu(0));
        cpus.remove(shared);
        Self { shared, free: cpus, grants: Vec::new(), requests: Vec::new() }
    }

    /// The core that a task occupies, for as long as its affinity allows that.
    pub fn seat(&self, task: &Task) -> Option<Cpu> {
        let grant = self.grants.iter().find(|grant| grant.occupant == Some(task.id))?;
        task.allowed.contains(grant.cpu).then_some(grant.cpu)
    }

    pub fn is_occupied(&self, cpu: Cpu) -> bool {
        self.grants.iter().any(|grant| grant.cpu == cpu && grant.occupant.is_some())
    }

    /// Whether `task` may use `cpu` while no occupant does.
    pub fn may_visit(&self, task: &Task, cpu: Cpu) -> bool {
        task.allowed.contains(cpu) && self.seat(task).is_none()
    }

    /// Whether `task` can get by without any granted core.
    pub fn has_shared_cpu(&self, task: &Task) -> bool {
        task.allowed.contains(self.shared) || !task.allowed.intersection(&self.free).is_empty()
    }

    /// Returns whether there is room for the request.
    pub fn want(&mut self, task: &Task, cores: u16, priority: u8) -> bool {
        let request = Request { process: task.process, sponsor: task.id, cores, priority };
        match self.requests.iter().position(|it| it.process == task.process) {
            Some(place) => self.requests[place] = request,
            None if self.requests.len() == MAX_REQUESTS => return false,
            None => self.requests.push(request),
        }
        true
    }

    /// Returns whether the task may have that core. It leaves any other.
    pub fn occupy(&mut self, task: &Task, cpu: Cpu) -> bool {
        let grant = self.grants.iter().position(|it| it.cpu == cpu && it.process == task.process);
        let Some(place) = grant.filter(|_| task.allowed.contains(cpu)) else { return false };
        self.unseat(task.id);
        self.grants[place].occupant = Some(task.id);
        true
    }

    /// Returns whether the process had that core.
    pub fn release(&mut self, process: ProcessId, cpu: Cpu) -> bool {
        self.free_if(|grant| grant.cpu == cpu && grant.process == process)
    }

    /// Takes a core that was reclaimed, and returns whether that was necessary.
    pub fn seize(&mut self, cpu: Cpu) -> bool {
        self.free_if(|grant| grant.cpu == cpu && grant.is_reclaimed)
    }

    /// Forgets a task that has ended, and returns whether a request has ended with it.
    pub fn forget(&mut self, task: TaskId) -> bool {
        self.unseat(task);
        let Some(place) = self.requests.iter().position(|it| it.sponsor == task) else {
            return false;
        };
        // Most likely the process is gone, so its cores get no grace.
        let Request { process, .. } = self.requests.remove(place);
        self.free_if(|grant| grant.process == process);
        true
    }

    /// Reclaims what a process has beyond its share, and grants free cores to those below theirs.
    pub fn settle(&mut self, mut tell: impl FnMut(ProcessId, Notice)) {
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

    /// Each process with the cores that it holds and those that it is due, by falling priority.
    fn shares(&self) -> Vec<(ProcessId, usize, usize)> {
        let held = |process| self.grants.iter().filter(|it| it.is_kept_by(process)).count();
        let mut shares: Vec<_> = self.requests.iter().map(|it| (it, held(it.process), 0)).collect();
        // Of equals, the one that holds more keeps the odd core, so that it does not wander.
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

    fn unseat(&mut self, task: TaskId) {
        self.grants.iter_mut().for_each(|grant| _ = grant.occupant.take_if(|it| *it == task));
    }

    fn free_if(&mut self, is_over: impl Fn(&Grant) -> bool) -> bool {
        let before = self.grants.len();
        self.grants.extract_if(.., |grant| is_over(grant)).for_each(|it| self.free.insert(it.cpu));
        self.grants.len() < before
    }
}
