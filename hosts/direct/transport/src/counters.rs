//! What `wappa status` and `wappa top` show. Everything counts up from the start of this server,
//! and the supervisor adds what earlier servers had counted.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use wappa_queue::Route;

use crate::Transport;

const SHOWN_CLIENTS: usize = 32;

#[derive(Default)]
pub struct Usage {
    pub requests: AtomicU64,
    pub busy_ns: AtomicU64,
}

impl Usage {
    #[inline]
    pub fn add(&self, busy_ns: u64) {
        self.requests.fetch_add(1, Relaxed);
        self.busy_ns.fetch_add(busy_ns, Relaxed);
    }
}

/// One worker's. What it has passed to the blocking pool or to the device is its own too.
#[derive(Default)]
pub struct Counters {
    pub usage: Usage,
    pub declined: AtomicU64,
    pub passed_on: AtomicU64,
    /// By the number of bits in the nanoseconds.
    latencies: [AtomicU64; 32],
    latency_sum_ns: AtomicU64,
    /// By [`Route`].
    pub queued_reads: [AtomicU64; Route::ALL.len()],
}

impl Counters {
    #[inline]
    pub fn note_latency(&self, ns: u64) {
        self.latency_sum_ns.fetch_add(ns, Relaxed);
        let bits = (u64::BITS - ns.leading_zeros()) as usize;
        self.latencies[bits.min(self.latencies.len() - 1)].fetch_add(1, Relaxed);
    }
}

impl Transport {
    /// Reports them.
    pub fn counters(&self, report: &mut dyn FnMut(&str, u64)) {
        let (pool, mut clients) = (&self.pool, self.clients.all().to_vec());
        let mut report = |name: &str, value| report(&format!("direct_{name}"), value);
        let sum = |pick: &dyn Fn(&Counters) -> &AtomicU64| {
            pool.workers.iter().map(|state| pick(&state.counters).load(Relaxed)).sum::<u64>()
        };
        report("workers", pool.active() as u64);
        report("clients", clients.len() as u64);
        report("open_files", clients.iter().map(|it| it.open_files() as u64).sum());
        report("write_caches", self.write_caches.count() as u64);
        report("requests", sum(&|it| &it.usage.requests));
        report("declined", sum(&|it| &it.declined));
        report("passed_on", sum(&|it| &it.passed_on));
        report("moves", pool.moves.load(Relaxed));
        report("workers_added", pool.added.load(Relaxed));
        report("workers_parked", pool.parked.load(Relaxed));
        for route in Route::ALL {
            report(&format!("reads_{}", route.name()), sum(&|it| &it.queued_reads[route as usize]));
        }
        for (index, state) in pool.workers.iter().enumerate() {
            let Usage { requests, busy_ns } = &state.counters.usage;
            if index < pool.active() || requests.load(Relaxed) > 0 {
                let homed = clients.iter().filter(|it| it.home() == index).count();
                report(&format!("worker_{index}_requests"), requests.load(Relaxed));
                report(&format!("worker_{index}_busy_ns"), busy_ns.load(Relaxed));
                report(&format!("worker_{index}_clients"), homed as u64);
            }
        }
        clients.sort_by_cached_key(|it| (it.peer.caller.pid, !it.usage.busy_ns.load(Relaxed)));
        clients.dedup_by_key(|it| it.peer.caller.pid);
        clients.sort_by_cached_key(|it| !it.usage.busy_ns.load(Relaxed));
        for client in clients.iter().take(SHOWN_CLIENTS) {
            let pid = client.peer.caller.pid;
            report(&format!("client_{pid}_requests"), client.usage.requests.load(Relaxed));
            report(&format!("client_{pid}_busy_ns"), client.usage.busy_ns.load(Relaxed));
            report(&format!("client_{pid}_worker"), client.home() as u64);
        }
        report("latency_sum_ns", sum(&|it| &it.latency_sum_ns));
        for bits in 0..32 {
            if let count @ 1.. = sum(&|it| &it.latencies[bits]) {
                report(&format!("latency_under_{}", 1u64 << bits), count);
            }
        }
    }
}
