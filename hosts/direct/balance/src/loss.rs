//! A queueing model that estimates how long clients wait under a placement, including one that has
//! not been tried.
//!
//! A *caller* has one request in flight at a time, and so waits only behind other callers. A client
//! counts as one caller. If it is known to have several threads, each of its files counts as one.

use std::collections::BTreeSet;

use crate::window::{Demand, Load, Stream};

/// The least idle share that is assumed for a worker, so that the estimates stay finite.
const MIN_IDLE: f32 = 0.05;
/// A client counts as multi-threaded if the queue is this much longer than single-threaded clients
/// could make it.
const UNEXPLAINED_WAITING: f32 = 0.1;

/// The share of their time that callers spend waiting. It is halfway between the mean over callers
/// and the mean over requests, so that neither a slow client nor a fast one is overlooked.
pub fn loss(streams: &[Stream], workers: usize, threaded: &BTreeSet<u32>) -> f32 {
    let (mut callers, mut requests) = (0.0, 0.0);
    let mut queues = vec![Vec::<(Demand, f32)>::new(); workers];
    let same_caller =
        |a: &Stream, b: &Stream| a.client == b.client && !threaded.contains(&a.client);
    for caller in streams.chunk_by(same_caller) {
        let its_requests: f32 = caller.iter().map(|stream| stream.demand.requests).sum();
        callers += 1.0;
        requests += its_requests;
        for (worker, queue) in queues.iter_mut().enumerate() {
            queue.extend(demand_at(worker, caller).map(|demand| (demand, its_requests)));
        }
    }
    let mut loss = 0.0;
    for queue in &queues {
        let waits = waits(queue.iter().map(|&(demand, _)| demand));
        for (wait, (_, its_requests)) in waits.zip(queue) {
            loss += wait * (1.0 / callers + its_requests / requests) / 2.0;
        }
    }
    loss
}

/// The clients to treat as multi-threaded. Those that were so before stay so while they use several
/// files. New ones are those with several files at workers whose queues are too long for
/// single-threaded clients.
pub fn threaded_clients(load: &Load, before: &BTreeSet<u32>) -> BTreeSet<u32> {
    let clients = || load.streams.chunk_by(|a, b| a.client == b.client);
    let is_overfull = |worker: usize| {
        let demands: Vec<_> = clients().filter_map(|client| demand_at(worker, client)).collect();
        let busy: f32 = demands.iter().map(|demand| demand.busy).sum();
        // A single thread can wait only while somebody else is served.
        let explained: f32 = demands.iter().map(|demand| busy - demand.busy).sum();
        load.workers[worker].queueing * load.workers[worker].busy > explained + UNEXPLAINED_WAITING
    };
    let overfull: Vec<_> = (0..load.workers.len()).map(is_overfull).collect();
    clients()
        .filter(|streams| streams.len() > 1)
        .filter(|streams| {
            before.contains(&streams[0].client)
                || streams.iter().filter(|stream| overfull[stream.worker]).count() > 1
        })
        .map(|streams| streams[0].client)
        .collect()
}

fn demand_at(worker: usize, streams: &[Stream]) -> Option<Demand> {
    let mut sum = Demand::default();
    streams.iter().filter(|stream| stream.worker == worker).for_each(|stream| sum += stream.demand);
    (sum.requests > 0.0).then_some(sum)
}

/// For each caller at one worker, the share of its time that it waits.
fn waits(callers: impl Iterator<Item = Demand> + Clone) -> impl Iterator<Item = f32> {
    // The mean residual service time that a caller causes: half of one of its requests, weighted by
    // the share of time for which it is being served.
    let residue = |caller: Demand| caller.busy * (caller.busy / caller.requests) / 2.0;
    let all_busy: f32 = callers.clone().map(|caller| caller.busy).sum();
    let all_residue: f32 = callers.clone().map(residue).sum();
    callers.map(move |caller| {
        let (busy, residue) = (all_busy - caller.busy, all_residue - residue(caller));
        // The Pollaczek-Khinchine formula, for the queue that the others make.
        let open = caller.requests * residue / (1.0 - busy).max(MIN_IDLE);
        // The system is closed: a waiting caller sends no more requests. So its wait is bounded by
        // the time for which the others are served.
        if open > 0.0 && busy > 0.0 { open * busy / (open + busy) } else { 0.0 }
    })
}
