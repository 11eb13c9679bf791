//! A value for each CPU, and one for each task.

use alloc::{boxed::Box, vec::Vec};
use core::ops::{Index, IndexMut};

use crate::{Cpu, SpinLock, TaskId, Topology};

/// Gives a value its own cache line, to avoid false sharing.
#[derive(Default)]
#[repr(align(64))]
struct Apart<T>(T);

/// A value for each CPU, indexed by [`Cpu`].
pub struct PerCpu<T>(Box<[Apart<T>]>);

impl<T> PerCpu<T> {
    /// Makes a value for every number up to the machine's highest.
    pub fn new(topology: &Topology, mut make: impl FnMut(Cpu) -> T) -> PerCpu<T> {
        let end = topology.cpus().iter().last().map_or(0, |cpu| cpu.0 + 1);
        PerCpu((0..end).map(|number| Apart(make(Cpu(number)))).collect())
    }

    /// The values, in the order of their CPUs.
    pub fn iter(&self) -> impl Iterator<Item = (Cpu, &T)> {
        self.0.iter().enumerate().map(|(number, value)| (Cpu(number as u16), &value.0))
    }
}

impl<T> Index<Cpu> for PerCpu<T> {
    type Output = T;

    #[track_caller]
    fn index(&self, cpu: Cpu) -> &T {
        &self.0[cpu.index()].0
    }
}

impl<T> IndexMut<Cpu> for PerCpu<T> {
    #[track_caller]
    fn index_mut(&mut self, cpu: Cpu) -> &mut T {
        &mut self.0[cpu.index()].0
    }
}

const SHARDS: usize = 64;

/// A value for each task, found in constant time and with no lock that all tasks share.
///
/// A task that was never seen has the default value. Task ids are reused, so [`take`](Self::take)
/// the value when its task ends.
pub struct TaskMap<T>(Box<[Apart<SpinLock<Vec<T>>>]>);

impl<T> Default for TaskMap<T> {
    fn default() -> TaskMap<T> {
        TaskMap((0..SHARDS).map(|_| Apart::default()).collect())
    }
}

#[cold]
fn grow<T: Default>(values: &mut Vec<T>, len: usize) {
    values.resize_with(len, T::default);
}

impl<T: Default> TaskMap<T> {
    /// Calls `visit` on the task's value. It runs under a lock, so it must not use this map.
    #[inline(always)]
    #[track_caller]
    pub fn with<R>(&self, task: TaskId, visit: impl FnOnce(&mut T) -> R) -> R {
        let (row, shard) = (task.0 as usize / SHARDS, task.0 as usize % SHARDS);
        let mut values = self.0[shard].0.lock();
        if row >= values.len() {
            grow(&mut values, row + 1);
        }
        visit(&mut values[row])
    }

    /// Returns the task's value, and leaves the default.
    #[track_caller]
    pub fn take(&self, task: TaskId) -> T {
        self.with(task, core::mem::take)
    }

    /// Calls `visit` on every value, some of which are only defaults.
    pub fn for_each(&self, mut visit: impl FnMut(TaskId, &T)) {
        for (shard, values) in self.0.iter().enumerate() {
            for (row, value) in values.0.lock().iter().enumerate() {
                visit(TaskId((row * SHARDS + shard) as u32), value);
            }
        }
    }
}
