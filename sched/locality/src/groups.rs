//! The groups of tasks, and each group's home CPU.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::vec::Vec;

use serde::{Deserialize, Serialize};
use wappa_sched::{Cpu, CpuSet, PerCpu, ProcessId, SpinLock, Task, TaskId, TaskMap, Topology};

/// A group's name includes its process, so that a process cannot join another's group.
type Name = (ProcessId, u32);

pub struct Groups {
    register: SpinLock<Register>,
    /// A copy of each member's home, so that a wakeup need not lock the registry.
    memberships: TaskMap<Option<Membership>>,
}

/// A group lasts for as long as it has members.
struct Register {
    online: CpuSet,
    homes_and_sizes: BTreeMap<Name, (Cpu, u32)>,
    groups_per_cpu: PerCpu<u32>,
    /// So that an upgrade's pause need not visit the tasks that are in no group.
    members: BTreeSet<TaskId>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Membership {
    group: Name,
    home: Cpu,
}

pub type SavedGroups = Vec<(TaskId, Membership)>;

impl Groups {
    pub fn new(topology: &Topology) -> Self {
        let register = Register {
            online: topology.cpus(),
            homes_and_sizes: BTreeMap::new(),
            groups_per_cpu: PerCpu::new(topology, |_| 0),
            members: BTreeSet::new(),
        };
        Self { register: SpinLock::new(register), memberships: TaskMap::default() }
    }

    pub fn home(&self, task: TaskId) -> Option<Cpu> {
        self.memberships.with(task, |it| it.map(|membership| membership.home))
    }

    /// Moves a task to the group of its process with this number, or to none.
    pub fn assign(&self, task: &Task, number: Option<u32>) {
        let mut register = self.register.lock();
        let joined = number.map(|number| {
            let group = (task.process, number);
            let emptiest = register.emptiest(task);
            register.join(Membership { group, home: emptiest })
        });
        match joined {
            Some(_) => register.members.insert(task.id),
            None => register.members.remove(&task.id),
        };
        if let Some(left) = self.memberships.with(task.id, |it| core::mem::replace(it, joined)) {
            register.leave(left);
        }
    }

    pub fn save(&self) -> SavedGroups {
        let membership = |&task| Some((task, self.memberships.with(task, |it| *it)?));
        self.register.lock().members.iter().filter_map(membership).collect()
    }

    pub fn restore(&mut self, saved: SavedGroups) {
        for (task, membership) in saved {
            self.register.get_mut().members.insert(task);
            let joined = self.register.get_mut().join(membership);
            self.memberships.with(task, |it| *it = Some(joined));
        }
    }
}

impl Register {
    /// The allowed CPU with the fewest groups, and the task's own if that is as good as any.
    fn emptiest(&self, task: &Task) -> Cpu {
        let allowed = task.allowed.intersection(&self.online).iter();
        allowed.min_by_key(|&cpu| (self.groups_per_cpu[cpu], cpu != task.cpu)).unwrap_or(task.cpu)
    }

    /// Adds a member to a group. `wish.home` becomes the group's home only if the group is new.
    fn join(&mut self, wish: Membership) -> Membership {
        let (home, size) = self.homes_and_sizes.entry(wish.group).or_insert((wish.home, 0));
        *size += 1;
        if *size == 1 {
            self.groups_per_cpu[*home] += 1;
        }
        Membership { home: *home, ..wish }
    }

    fn leave(&mut self, Membership { group, home }: Membership) {
        match self.homes_and_sizes.get_mut(&group) {
            Some((_, size @ 2..)) => *size -= 1,
            _ => {
                self.homes_and_sizes.remove(&group);
                self.groups_per_cpu[home] -= 1;
            }
        }
    }
}
