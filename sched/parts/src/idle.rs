//! Tracks which CPUs are idle.

use alloc::{boxed::Box, vec::Vec};

use wappa_sched::{Context, Cpu, CpuSet, Gauge, PerCpu, Place, Scheduler, Task, Topology};

/// The CPUs that are idle and have not been woken yet. It takes no lock.
///
/// No wakeup is lost if a CPU calls [`enter`](Self::enter) before its last look for work, and
/// [`announce`](Self::announce) is called after a task is queued. The woken CPU may still pick
/// another task, so a policy should also call [`summon`](Self::summon) at each tick at which tasks
/// wait.
pub struct IdleCpus {
    is_idle: PerCpu<Gauge>,
    nearest_first: PerCpu<Box<[Cpu]>>,
}

impl IdleCpus {
    /// Starts with all CPUs idle.
    pub fn new(topology: &Topology) -> Self {
        Self {
            is_idle: PerCpu::new(topology, |_| Gauge::new(1)),
            nearest_first: PerCpu::new(topology, |cpu| by_distance(topology.places(), cpu)),
        }
    }

    /// Notes that `cpu` has run out of work.
    #[inline]
    pub fn enter(&self, cpu: Cpu) {
        self.is_idle[cpu].set(1);
    }

    /// Notes that `cpu` has work, or is about to pick.
    #[inline]
    pub fn leave(&self, cpu: Cpu) {
        self.is_idle[cpu].set(0);
    }

    /// All CPUs, idle or not: `cpu`, then those that share its cache, its node, and the rest.
    #[inline]
    pub fn around(&self, cpu: Cpu) -> impl Iterator<Item = Cpu> + Clone {
        self.nearest_first[cpu].iter().copied()
    }

    /// The nearest idle CPU on which `task` may run.
    #[inline(always)]
    pub fn find(&self, task: &Task) -> Option<Cpu> {
        self.around(task.cpu).find(|&cpu| task.allowed.contains(cpu) && self.contains(cpu))
    }

    /// The nearest idle CPU on which `task` may run, or else the nearest busy one.
    pub fn choose(&self, task: &Task) -> Cpu {
        let nearest = || self.around(task.cpu).find(|&cpu| task.allowed.contains(cpu));
        self.find(task).or_else(nearest).unwrap_or(task.cpu)
    }

    /// Wakes an idle CPU for a task that has just become runnable. Returns false if none is idle.
    #[inline(always)]
    pub fn announce<S: Scheduler>(&self, cx: &Context<S>, task: &Task) -> bool {
        let Some(cpu) = self.find(task) else { return false };
        self.leave(cpu);
        // The kernel wakes the task's own CPU.
        if cpu != task.cpu {
            cx.wake(cpu);
        }
        true
    }

    /// Wakes the nearest idle CPU for which `has_work` is true.
    pub fn summon<S: Scheduler>(&self, cx: &Context<S>, has_work: impl Fn(Cpu) -> bool) {
        if let Some(cpu) = self.around(cx.cpu()).find(|&cpu| self.contains(cpu) && has_work(cpu)) {
            self.leave(cpu);
            cx.wake(cpu);
        }
    }

    /// The CPUs that are not idle, for an upgrade.
    pub fn save(&self) -> CpuSet {
        self.is_idle.iter().map(|(cpu, _)| cpu).filter(|&cpu| !self.contains(cpu)).collect()
    }

    /// Takes over what a predecessor has saved.
    pub fn restore(&mut self, busy: CpuSet) {
        busy.iter().for_each(|cpu| self.leave(cpu));
    }

    #[inline]
    fn contains(&self, cpu: Cpu) -> bool {
        self.is_idle[cpu].get() != 0
    }
}

fn by_distance(places: &[Place], from: Cpu) -> Box<[Cpu]> {
    let Some(here) = places.iter().find(|place| place.cpu == from) else { return Box::default() };
    let mut others: Vec<_> = places.iter().filter(|place| place.cpu != from).collect();
    // Prefer another core to a sibling hardware thread, which would slow this one down. Among
    // equals, each CPU starts with the next higher number, so that they do not all choose the same.
    others.sort_unstable_by_key(|it| {
        let is_sibling = it.core == here.core;
        (it.node != here.node, it.cache != here.cache, is_sibling, it.cpu.0.wrapping_sub(from.0))
    });
    [from].into_iter().chain(others.iter().map(|place| place.cpu)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cache_comes_before_the_node_and_a_core_before_a_sibling() {
        let place = |n| Place { cpu: Cpu(n), core: n / 2, cache: n / 4, node: n / 8 };
        let places: Vec<_> = (0..10).map(place).collect();
        assert_eq!(*by_distance(&places, Cpu(5)), [5, 6, 7, 4, 0, 1, 2, 3, 8, 9].map(Cpu));
    }
}
