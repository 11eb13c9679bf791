//! Waiting tasks, by virtual runtime.

use alloc::collections::BinaryHeap;
use core::{cmp::Ordering, mem};

use serde::{Deserialize, Serialize};
use wappa_sched::{GroupId, Schedulable};

use crate::time::{VirtualTime, Weight};

/// The initial capacity, which keeps the scheduling path and an upgrade's pause from allocating in
/// most cases.
const ROOM: usize = 32;

pub struct Waiters {
    heap: BinaryHeap<Waiter>,
    /// The sum of their weights.
    weight: u64,
}

/// The state that a task carries from the queue to when it runs.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Rank {
    pub vruntime: VirtualTime,
    /// Its weight, with its group's taken into account.
    pub weight: Weight,
    pub group: GroupId,
    pub was_preempted: bool,
}

pub struct Waiter {
    pub rank: Rank,
    pub since_ns: u64,
    pub token: Schedulable,
}

impl Waiters {
    pub fn new() -> Self {
        Self { heap: BinaryHeap::with_capacity(ROOM), weight: 0 }
    }

    pub fn weight(&self) -> u64 {
        self.weight
    }

    pub fn first(&self) -> Option<&Waiter> {
        self.heap.peek()
    }

    /// All of them, in no order.
    pub fn iter(&self) -> impl Iterator<Item = &Waiter> {
        self.heap.iter()
    }

    pub fn reserve(&mut self, count: usize) {
        self.heap.reserve(count);
    }

    pub fn insert(&mut self, waiter: Waiter) {
        self.weight += waiter.rank.weight.get();
        self.heap.push(waiter);
    }

    /// Takes out the first waiter that `fits`.
    #[inline(always)]
    pub fn take(&mut self, fits: impl Fn(&Waiter) -> bool) -> Option<Waiter> {
        let waiter =
            if fits(self.heap.peek()?) { self.heap.pop() } else { self.search_and_remove(fits) }?;
        self.weight -= waiter.rank.weight.get();
        Some(waiter)
    }

    /// Changes each of them. This takes linear time.
    pub fn update(&mut self, change: impl FnMut(&mut Waiter)) {
        let mut waiters = mem::take(&mut self.heap).into_vec();
        waiters.iter_mut().for_each(change);
        self.weight = waiters.iter().map(|waiter| waiter.rank.weight.get()).sum();
        self.heap = waiters.into();
    }

    /// Removes the first fitting waiter when that is not the heap's top. This takes linear time.
    #[cold]
    fn search_and_remove(&mut self, fits: impl Fn(&Waiter) -> bool) -> Option<Waiter> {
        let fitting = self.heap.iter().enumerate().filter(|(_, waiter)| fits(waiter));
        let (place, _) = fitting.max_by_key(|(_, waiter)| *waiter)?;
        let mut waiters = mem::take(&mut self.heap).into_vec();
        let waiter = waiters.swap_remove(place);
        self.heap = waiters.into();
        Some(waiter)
    }
}

/// The greatest, which the heap has on top, is the one to run first.
impl Ord for Waiter {
    fn cmp(&self, other: &Self) -> Ordering {
        (other.rank.vruntime, other.since_ns).cmp(&(self.rank.vruntime, self.since_ns))
    }
}

impl PartialOrd for Waiter {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Waiter {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Waiter {}
