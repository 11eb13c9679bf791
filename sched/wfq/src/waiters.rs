//! Waiting tasks, by virtual runtime.

use alloc::vec::Vec;

use serde::{Deserialize, Serialize};
use wappa_sched::{GroupId, Schedulable};

use crate::time::{VirtualTime, Weight};

/// The initial capacity, which keeps the scheduling path and an upgrade's pause from allocating in
/// most cases.
const ROOM: usize = 32;

pub struct Waiters {
    /// A binary heap, with the waiter to run first at index 0. `BinaryHeap` would take linear time
    /// to remove any other.
    heap: Vec<Waiter>,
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
        Self { heap: Vec::with_capacity(ROOM), weight: 0 }
    }

    pub fn weight(&self) -> u64 {
        self.weight
    }

    pub fn first(&self) -> Option<&Waiter> {
        self.heap.first()
    }

    /// All of them, in no order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &Waiter> {
        self.heap.iter()
    }

    pub fn reserve(&mut self, count: usize) {
        self.heap.reserve(count);
    }

    #[inline(always)]
    pub fn insert(&mut self, waiter: Waiter) {
        self.weight += waiter.rank.weight.get();
        self.heap.push(waiter);
        if self.heap.len() > 1 {
            self.sift_up(self.heap.len() - 1);
        }
    }

    /// Takes out the first waiter that `fits`.
    #[inline(always)]
    pub fn take(&mut self, fits: impl Fn(&Waiter) -> bool) -> Option<Waiter> {
        let place = if fits(self.heap.first()?) { 0 } else { self.search(fits)? };
        if place + 1 < self.heap.len() {
            self.move_to_end(place);
        }
        let waiter = self.heap.pop()?;
        self.weight -= waiter.rank.weight.get();
        Some(waiter)
    }

    /// Takes up to `count` waiters from the bottom of the heap, and leaves at least the first.
    pub fn take_leaves(&mut self, count: usize) -> impl Iterator<Item = Waiter> {
        let kept = self.heap.len().saturating_sub(count).max(1).min(self.heap.len());
        self.weight -= total_weight(&self.heap[kept..]);
        self.heap.drain(kept..)
    }

    /// Changes each of them. This takes linear time.
    pub fn update(&mut self, change: impl FnMut(&mut Waiter)) {
        self.heap.iter_mut().for_each(change);
        self.weight = total_weight(&self.heap);
        (0..self.heap.len() / 2).rev().for_each(|place| sift_down(&mut self.heap, place));
    }

    /// The place of the first waiter that `fits`. This takes linear time.
    #[cold]
    fn search(&self, fits: impl Fn(&Waiter) -> bool) -> Option<usize> {
        let fitting = self.heap.iter().enumerate().filter(|(_, waiter)| fits(waiter));
        fitting.min_by_key(|(_, waiter)| waiter.key()).map(|(place, _)| place)
    }

    /// Moves a waiter to the last place, and makes a heap of the others.
    #[inline(never)]
    fn move_to_end(&mut self, place: usize) {
        let end = self.heap.len() - 1;
        self.heap.swap(place, end);
        sift_down(&mut self.heap[..end], place);
        self.sift_up(place);
    }

    #[inline(never)]
    fn sift_up(&mut self, mut place: usize) {
        while place > 0 && self.heap[place].key() < self.heap[(place - 1) / 2].key() {
            self.heap.swap(place, (place - 1) / 2);
            place = (place - 1) / 2;
        }
    }
}

impl Waiter {
    /// The waiter with the least key runs first.
    fn key(&self) -> (VirtualTime, u64) {
        (self.rank.vruntime, self.since_ns)
    }
}

fn sift_down(heap: &mut [Waiter], mut place: usize) {
    while let Some(left) = heap.get(2 * place + 1) {
        let is_right_first = heap.get(2 * place + 2).is_some_and(|right| right.key() < left.key());
        let child = 2 * place + 1 + usize::from(is_right_first);
        if heap[place].key() <= heap[child].key() {
            return;
        }
        heap.swap(place, child);
        place = child;
    }
}

fn total_weight(waiters: &[Waiter]) -> u64 {
    waiters.iter().map(|waiter| waiter.rank.weight.get()).sum()
}
