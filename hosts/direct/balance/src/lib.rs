//! The load manager's policy: which worker serves what, and how many workers there are.
//!
//! [`decide`] is a pure function. It judges a placement by its *loss*: the share of their time that
//! clients spend waiting behind others, and so of the throughput that a worker each would give them.
//! Once in a window of a few ticks it does the first of these that applies:
//!
//! 1. Parks the last worker, if the rest could have carried the load for several windows in a row.
//! 2. Moves clients or files, while that lowers the loss by enough to be worth a move.
//! 3. Adds a worker too, if the loss stays high and the new worker would lower it.
//!
//! Workers `0..n` are active, and the one that is added or parked is always the last.

#![forbid(unsafe_code)]

mod loss;
mod plan;
pub mod simulation;
#[cfg(test)]
mod tests;
mod window;

use std::collections::BTreeSet;

use crate::plan::Plan;
use crate::window::{Load, Window};

/// The time between two samples.
pub const TICK_NS: u64 = 4_000_000;

/// A worker is added above the first loss, and parked only if that leaves less than the second.
/// The gap keeps a steady load from doing each in turn.
const ADD_ABOVE_LOSS: f32 = 0.045;
const PARK_BELOW_LOSS: f32 = 0.03;
/// The windows in a row in which a worker must be needless before it is parked.
const CALM_WINDOWS: u32 = 3;

/// What happened in one tick.
#[derive(Clone, Debug, Default)]
pub struct Sample {
    /// Every active worker.
    pub workers: Vec<WorkerLoad>,
    /// Whatever kept them busy.
    pub flows: Vec<Flow>,
}

/// One worker's tick.
#[derive(Clone, Copy, Debug, Default)]
pub struct WorkerLoad {
    /// The share of the tick that went on requests, and not on polling or sleep.
    pub busy: f32,
    /// The mean number of requests found waiting behind each.
    pub queueing: f32,
}

/// The requests of one client for one file, at one worker.
#[derive(Clone, Copy, Debug)]
pub struct Flow {
    /// Who made them.
    pub client: u32,
    /// None for calls by name, which go to the client's home worker.
    pub file: Option<u64>,
    /// Who served them.
    pub worker: usize,
    /// The share of the tick that they took.
    pub busy: f32,
    /// How many there were. Short requests lose most by sharing a worker with long ones.
    pub requests: u32,
}

/// A step to take. Steps are taken in their order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Starts one more worker.
    AddWorker,
    /// Moves a client's home, and the files that it uses.
    MoveClient {
        /// As in [`Flow::client`].
        client: u32,
        /// A worker.
        to: usize,
    },
    /// Moves one file, for all its clients.
    MoveFile {
        /// As in [`Flow::file`].
        file: u64,
        /// A worker.
        to: usize,
    },
    /// Stops the last worker. What it still has is idle, and may go to any other.
    ParkWorker,
}

/// What one decision leaves to the next.
#[derive(Clone, Debug, Default)]
pub struct Memory {
    window: Window,
    calm_windows: u32,
    /// Clients that were seen to wait behind themselves, so that spreading their files helps them.
    threaded: BTreeSet<u32>,
}

/// What to do after the tick that `sample` describes, with no more than `most_workers` workers.
pub fn decide(mut memory: Memory, most_workers: usize, sample: &Sample) -> (Memory, Vec<Action>) {
    let actions = memory.window.add(sample).map(|load| memory.judge(&load, most_workers));
    (memory, actions.unwrap_or_default())
}

impl Memory {
    fn judge(&mut self, load: &Load, most_workers: usize) -> Vec<Action> {
        self.threaded = loss::threaded_clients(load, &self.threaded);
        let present = Plan::new(load, &self.threaded);

        let has_too_many = present.workers() > most_workers;
        let smaller = present.with_one_worker_less();
        let smaller = smaller.filter(|plan| has_too_many || plan.loss() < PARK_BELOW_LOSS);
        self.calm_windows = if smaller.is_some() { self.calm_windows + 1 } else { 0 };
        if let Some(plan) = smaller.filter(|_| self.calm_windows >= CALM_WINDOWS) {
            self.calm_windows = 0;
            return plan.into_actions();
        }

        // The estimate alone moves nothing: somebody must have been seen to wait.
        if load.workers.iter().all(|worker| worker.queueing == 0.0) {
            return Vec::new();
        }
        let mut plan = present.balanced();
        if plan.loss() > ADD_ABOVE_LOSS && plan.workers() < most_workers {
            plan = plan.with_one_worker_more().unwrap_or(plan);
        }
        plan.into_actions()
    }
}
