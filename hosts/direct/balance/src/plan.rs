//! A placement as it would be after some actions, and the greedy search for good ones.

use std::collections::{BTreeMap, BTreeSet};

use crate::Action;
use crate::loss::loss;
use crate::window::{Load, Stream};

/// A move must lower the loss by both this amount and this share. A smaller gain may be noise.
const MIN_GAIN: f32 = 0.002;
const MIN_GAIN_SHARE: f32 = 0.04;
/// Bounds on the work of one decision: how many moves it makes, how many of the busiest clients or
/// files it tries for each move, and on how many of the least busy workers.
const MAX_MOVES: usize = 4;
const MAX_CANDIDATES: usize = 12;
const MAX_TARGETS: usize = 4;

/// What can move.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Unit {
    Client(u32),
    File(u64),
}

#[derive(Clone)]
pub struct Plan<'a> {
    streams: Vec<Stream>,
    workers: usize,
    threaded: &'a BTreeSet<u32>,
    actions: Vec<Action>,
    loss: f32,
}

impl<'a> Plan<'a> {
    /// The plan to do nothing.
    pub fn new(load: &Load, threaded: &'a BTreeSet<u32>) -> Plan<'a> {
        let (streams, workers) = (load.streams.clone(), load.workers.len());
        let loss = loss(&streams, workers, threaded);
        Plan { streams, workers, threaded, actions: Vec::new(), loss }
    }

    pub fn workers(&self) -> usize {
        self.workers
    }

    pub fn loss(&self) -> f32 {
        self.loss
    }

    pub fn into_actions(self) -> Vec<Action> {
        self.actions
    }

    /// The plan after all worthwhile moves. Moving a whole client keeps it on one ring and in one
    /// CPU's cache, so a single file is moved only when no client move helps.
    pub fn balanced(mut self) -> Plan<'a> {
        for _ in 0..MAX_MOVES {
            let client = || self.best_move(|stream| Some(Unit::Client(stream.client)));
            let file = || self.best_move(|stream| stream.file.map(Unit::File));
            let Some(better) = client().or_else(file) else { break };
            self = better;
        }
        self
    }

    /// The plan with one more worker, or `None` if that worker would get nothing to do.
    pub fn with_one_worker_more(&self) -> Option<Plan<'a>> {
        let mut plan = self.clone();
        plan.workers += 1;
        plan.actions.push(Action::AddWorker);
        let plan = plan.balanced();
        plan.streams.iter().any(|stream| stream.worker == self.workers).then_some(plan)
    }

    /// The plan with the last worker emptied and parked, or `None` if there is only one worker.
    pub fn with_one_worker_less(&self) -> Option<Plan<'a>> {
        let last = self.workers.checked_sub(1).filter(|&last| last > 0)?;
        let mut plan = self.clone();
        let leaving =
            |stream: &Stream| (stream.worker == last).then_some(Unit::Client(stream.client));
        for (rank, client) in self.busiest(leaving).into_iter().enumerate() {
            let tries = if rank < MAX_CANDIDATES { MAX_TARGETS } else { 1 };
            let targets = plan.least_busy(last).into_iter().take(tries);
            plan = best(targets.map(|to| plan.after_move(client, to)))?;
        }
        plan.workers = last;
        let mut plan = plan.balanced();
        plan.actions.push(Action::ParkWorker);
        Some(plan)
    }

    fn best_move(&self, unit_of: impl Fn(&Stream) -> Option<Unit>) -> Option<Plan<'a>> {
        let min_gain = MIN_GAIN.max(self.loss * MIN_GAIN_SHARE);
        if self.loss < min_gain {
            return None;
        }
        let targets = self.least_busy(self.workers);
        let units = self.busiest(unit_of).into_iter().take(MAX_CANDIDATES);
        let moves = units.flat_map(|unit| targets.iter().map(move |&to| self.after_move(unit, to)));
        best(moves).filter(|plan| plan.loss <= self.loss - min_gain)
    }

    fn after_move(&self, unit: Unit, to: usize) -> Plan<'a> {
        let mut plan = self.clone();
        let (client, files): (_, BTreeSet<_>) = match unit {
            Unit::Client(client) => {
                plan.actions.push(Action::MoveClient { client, to });
                let its_own = self.streams.iter().filter(|stream| stream.client == client);
                (Some(client), its_own.filter_map(|stream| stream.file).collect())
            }
            Unit::File(file) => {
                plan.actions.push(Action::MoveFile { file, to });
                (None, [file].into())
            }
        };
        // Each file is served by one worker, so other clients' requests for it move too.
        for stream in &mut plan.streams {
            if Some(stream.client) == client || stream.file.is_some_and(|it| files.contains(&it)) {
                stream.worker = to;
            }
        }
        plan.loss = loss(&plan.streams, plan.workers, plan.threaded);
        plan
    }

    /// The units of all streams, the busiest first.
    fn busiest(&self, unit_of: impl Fn(&Stream) -> Option<Unit>) -> Vec<Unit> {
        let mut busy = BTreeMap::<Unit, f32>::new();
        for stream in &self.streams {
            if let Some(unit) = unit_of(stream) {
                *busy.entry(unit).or_default() += stream.demand.busy;
            }
        }
        let mut units: Vec<_> = busy.keys().copied().collect();
        units.sort_by(|a, b| busy[b].total_cmp(&busy[a]));
        units
    }

    /// A few of the first `workers`, the least busy first.
    fn least_busy(&self, workers: usize) -> Vec<usize> {
        let mut busy = vec![0.0_f32; self.workers];
        self.streams.iter().for_each(|stream| busy[stream.worker] += stream.demand.busy);
        let mut order: Vec<_> = (0..workers).collect();
        order.sort_by(|&a, &b| busy[a].total_cmp(&busy[b]));
        order.truncate(MAX_TARGETS);
        order
    }
}

fn best<'a>(plans: impl Iterator<Item = Plan<'a>>) -> Option<Plan<'a>> {
    plans.min_by(|a, b| a.loss.total_cmp(&b.loss))
}
