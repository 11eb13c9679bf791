//! Workers that are held up inside a request.
//!
//! A worker passes on the waits that it can foresee. It cannot foresee a miss in the metadata cache,
//! the kernel's throttling of writes, or what a streamed file system does. So the manager watches
//! each worker's heartbeat, and while that stands still it passes on the requests that wait behind it.
//!
//! It only claims them, and leaves the doorbells alone. The worker later finds nothing there to do.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::*};
use std::thread;
use std::time::{Duration, Instant};

use wappa_core::Core;
use wappa_ring::SLOTS;

use crate::Transport;
use crate::client::Client;

/// How often the manager looks at the doorbells of a worker that is held up.
const ROUND: Duration = Duration::from_micros(250);

/// Only its worker writes to it.
#[derive(Default)]
pub struct Heartbeat {
    /// Odd during a request.
    beats: AtomicU64,
    /// Whose request that is. The worker has taken this client's doorbell, with its other requests.
    client: AtomicU32,
}

impl Heartbeat {
    #[inline]
    pub fn begin(&self, client: &Client) {
        self.client.store(client.number, Relaxed);
        // A manager that is about to sleep must see this, or be seen sleeping.
        self.beats.fetch_add(1, SeqCst);
    }

    #[inline]
    pub fn end(&self) {
        self.beats.store(self.beats.load(Relaxed) + 1, Release);
    }

    /// Tells the present request from all others.
    fn request(&self) -> Option<u64> {
        Some(self.beats.load(SeqCst)).filter(|beats| beats % 2 == 1)
    }

    pub fn is_serving(&self) -> bool {
        self.request().is_some()
    }
}

/// The request that each worker was at when the manager last looked.
#[derive(Default)]
pub struct LastSeen(Vec<Option<u64>>);

impl Transport {
    /// Lets `time` pass, and meanwhile passes on what waits behind each worker that has not moved since the last call.
    pub(crate) fn watch_for_stalls(
        self: &Arc<Self>,
        core: &Arc<Core>,
        watch: &mut LastSeen,
        time: Duration,
    ) {
        let (workers, started) = (&self.pool.workers, Instant::now());
        let requests = workers.iter().map(|state| state.heartbeat.request()).collect();
        let before = std::mem::replace(&mut watch.0, requests);
        let is_held_up = |&worker: &usize| {
            before[worker].is_some() && before[worker] == workers[worker].heartbeat.request()
        };
        while let Some(left) = time.checked_sub(started.elapsed()) {
            let mut pause = left;
            for worker in (0..before.len()).filter(is_held_up) {
                self.pass_on_waiting(core, worker);
                pause = left.min(ROUND);
            }
            thread::sleep(pause);
        }
    }

    fn pass_on_waiting(self: &Arc<Self>, core: &Arc<Core>, worker: usize) {
        let state = &self.pool.workers[worker];
        let is_behind = |client: &&Arc<Client>| {
            client.ring.doorbell(worker).needs_attention()
                || client.number == state.heartbeat.client.load(Relaxed)
        };
        for client in self.clients.all().iter().filter(is_behind) {
            for ticket in (0..SLOTS).filter_map(|slot| client.claim(slot)) {
                [&client.usage, &state.counters.usage].iter().for_each(|usage| usage.add(0));
                self.pass_on(core, worker, client, ticket, Instant::now());
            }
        }
    }
}
