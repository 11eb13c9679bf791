//! The load manager's policy: which worker serves which client or file, and how many workers there
//! are.
//!
//! [`decide`] is a pure function. It judges a placement by its *loss*, which is the share of their
//! time that clients spend queued behind other clients. That is also the share of throughput that
//! they lose, compared with having a worker each. Once in each window of a few ticks, it does the
//! first of these that applies:
//!
//! 1. Parks the last worker, if the others could have carried the load for several windows in a
//!    row.
//! 2. Moves clients or files, as long as each move lowers the loss enough to be worth it.
//! 3. Also adds a worker, if the loss stays high and the new worker would lower it.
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

/// A worker is added above the first loss, and parked only if the loss then stays below the second.
/// The gap is hysteresis: it keeps a steady load from adding and parking in turn.
const ADD_ABOVE_LOSS: f32 = 0.045;
const PARK_BELOW_LOSS: f32 = 0.03;
/// A worker is parked only after it has been unnecessary for this many windows in a row.
const LOW_LOAD_WINDOWS: u32 = 3;

/// The measurements of one tick.
#[derive(Clone, Debug, Default)]
pub struct Sample {
    /// Every active worker.
    pub workers: Vec<WorkerLoad>,
    /// The requests that they served.
    pub flows: Vec<Flow>,
}

/// One worker's tick.
#[derive(Clone, Copy, Debug, Default)]
pub struct WorkerLoad {
    /// The share of the tick spent on requests, as opposed to polling or sleeping.
    pub busy: f32,
    /// The mean number of other requests that were queued when one was served.
    pub queueing: f32,
}

/// The requests of one client for one file, at one worker.
#[derive(Clone, Copy, Debug)]
pub struct Flow {
    /// The client that made the requests.
    pub client: u32,
    /// The file, or `None` for calls by path, which go to the client's home worker.
    pub file: Option<u64>,
    /// The worker that served them.
    pub worker: usize,
    /// The share of the tick that they took.
    pub busy: f32,
    /// How many there were. Short requests lose most by sharing a worker with long ones.
    pub requests: u32,
}

/// An action to carry out. Actions must be carried out in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Starts one more worker.
    AddWorker,
    /// Changes a client's home worker, and moves the files that it uses there.
    MoveClient {
        /// As in [`Flow::client`].
        client: u32,
        /// The destination worker.
        to: usize,
    },
    /// Moves one file, for all its clients.
    MoveFile {
        /// As in [`Flow::file`].
        file: u64,
        /// The destination worker.
        to: usize,
    },
    /// Stops the last worker. Any clients and files that it still has are idle, and may go to any
    /// other worker.
    ParkWorker,
}

/// The state that is carried from one decision to the next.
#[derive(Clone, Debug, Default)]
pub struct Memory {
    window: Window,
    low_load_windows: u32,
    /// Clients whose requests were seen to queue behind each other. They have several threads, so
    /// spreading their files over workers helps them.
    threaded: BTreeSet<u32>,
}

/// What to do after the tick that `sample` describes, with no more than `max_workers` workers.
pub fn decide(mut memory: Memory, max_workers: usize, sample: &Sample) -> (Memory, Vec<Action>) {
    let actions = memory.window.add(sample).map(|load| memory.choose_actions(&load, max_workers));
    (memory, actions.unwrap_or_default())
}

impl Memory {
    fn choose_actions(&mut self, load: &Load, max_workers: usize) -> Vec<Action> {
        self.threaded = loss::threaded_clients(load, &self.threaded);
        let present = Plan::new(load, &self.threaded);

        let has_too_many = present.workers() > max_workers;
        let smaller = present.with_one_worker_less();
        let smaller = smaller.filter(|plan| has_too_many || plan.loss() < PARK_BELOW_LOSS);
        self.low_load_windows = if smaller.is_some() { self.low_load_windows + 1 } else { 0 };
        if let Some(plan) = smaller.filter(|_| self.low_load_windows >= LOW_LOAD_WINDOWS) {
            self.low_load_windows = 0;
            return plan.into_actions();
        }

        // Do not act on the estimate alone: some request must really have been queued.
        if load.workers.iter().all(|worker| worker.queueing == 0.0) {
            return Vec::new();
        }
        let mut plan = present.balanced();
        if plan.loss() > ADD_ABOVE_LOSS && plan.workers() < max_workers {
            plan = plan.with_one_worker_more().unwrap_or(plan);
        }
        plan.into_actions()
    }
}
