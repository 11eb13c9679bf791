//! Averages the samples of a few ticks. A single tick says more about the CPU scheduler than about
//! the load.

use std::collections::BTreeMap;

use crate::{Sample, WorkerLoad};

pub const WINDOW_TICKS: u32 = 4;
/// A file that takes less than this share of a worker moves only with its client. That bounds the
/// work of a decision, however many files there are.
const MIN_FILE_BUSY: f32 = 0.02;

/// The load, averaged over the ticks of a window.
pub struct Load {
    pub workers: Vec<WorkerLoad>,
    /// Sorted by client.
    pub streams: Vec<Stream>,
}

/// The mean of a [`Flow`](crate::Flow).
#[derive(Clone, Copy)]
pub struct Stream {
    pub client: u32,
    pub file: Option<u64>,
    pub worker: usize,
    pub demand: Demand,
}

/// The requests of one tick, and the share of it that they take.
#[derive(Clone, Copy, Debug, Default)]
pub struct Demand {
    pub busy: f32,
    pub requests: f32,
}

impl std::ops::AddAssign for Demand {
    fn add_assign(&mut self, other: Demand) {
        self.busy += other.busy;
        self.requests += other.requests;
    }
}

#[derive(Clone, Debug, Default)]
pub struct Window {
    ticks: u32,
    workers: Vec<WorkerLoad>,
    /// By client, file and worker.
    demands: BTreeMap<(u32, Option<u64>, usize), Demand>,
}

impl Window {
    /// Adds a tick's sample. At the last tick of a window, returns the window's load and starts a
    /// new one.
    pub fn add(&mut self, sample: &Sample) -> Option<Load> {
        let workers = sample.workers.len();
        if self.workers.len() != workers {
            *self = Window { workers: vec![WorkerLoad::default(); workers], ..Window::default() };
        }
        let part = |value: f32| if value.is_finite() { value / WINDOW_TICKS as f32 } else { 0.0 };
        for (mean, worker) in self.workers.iter_mut().zip(&sample.workers) {
            mean.busy += part(worker.busy);
            mean.queueing += part(worker.queueing);
        }
        // A worker that was just parked may still report its last requests.
        for flow in sample.flows.iter().filter(|flow| flow.worker < workers) {
            let demand =
                Demand { busy: part(flow.busy), requests: part(flow.requests.max(1) as f32) };
            *self.demands.entry((flow.client, flow.file, flow.worker)).or_default() += demand;
        }
        self.ticks += 1;
        (self.ticks == WINDOW_TICKS).then(|| std::mem::take(self).into_load())
    }

    fn into_load(self) -> Load {
        let mut demands = BTreeMap::<_, Demand>::new();
        for ((client, file, worker), demand) in self.demands {
            let file = file.filter(|_| demand.busy >= MIN_FILE_BUSY);
            *demands.entry((client, file, worker)).or_default() += demand;
        }
        let stream = |((client, file, worker), demand)| Stream { client, file, worker, demand };
        Load { workers: self.workers, streams: demands.into_iter().map(stream).collect() }
    }
}
