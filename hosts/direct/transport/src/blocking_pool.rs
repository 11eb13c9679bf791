//! Threads for what waits for a commit or the device, so that no worker has to.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Instant;

use wappa::sync::{Condvar, Mutex, MutexGuard};
use wappa_core::Core;
use wappa_ring::{Error, SLOTS};

use crate::Transport;
use crate::calls::{Scratch, Served};
use crate::client::{Client, Ticket};

/// Enough for a group commit to be worth its name.
const MAX_THREADS: usize = 64;

type Job = Box<dyn FnOnce(&mut Scratch) + Send>;

/// The threads last as long as the process.
#[derive(Clone, Default)]
pub struct BlockingPool(Arc<(Mutex<State>, Condvar)>);

#[derive(Default)]
struct State {
    jobs: VecDeque<Job>,
    threads: usize,
    idle: usize,
}

impl BlockingPool {
    /// Starts the first thread, so that there always is one.
    pub fn start(&self) -> std::io::Result<()> {
        self.grow(&mut self.0.0.lock())
    }

    pub fn submit(&self, job: impl FnOnce(&mut Scratch) + Send + 'static) {
        let mut state = self.0.0.lock();
        if state.jobs.len() >= state.idle && state.threads < MAX_THREADS {
            // Without another the job only waits longer.
            let _ = self.grow(&mut state);
        }
        state.jobs.push_back(Box::new(job));
        drop(state);
        self.0.1.notify_one();
    }

    fn grow(&self, state: &mut State) -> std::io::Result<()> {
        let pool = self.clone();
        thread::Builder::new().name("blocking".into()).spawn(move || pool.work())?;
        state.threads += 1;
        Ok(())
    }

    fn work(&self) {
        let (mut state, mut scratch) = (self.0.0.lock(), Scratch::default());
        loop {
            if let Some(job) = state.jobs.pop_front() {
                MutexGuard::unlocked(&mut state, || job(&mut scratch));
            } else {
                state.idle += 1;
                self.0.1.wait(&mut state);
                state.idle -= 1;
            }
        }
    }
}

impl Transport {
    /// Has a blocking thread serve a request, which counts as `worker`'s.
    pub(crate) fn pass_on(
        self: &Arc<Self>,
        core: &Arc<Core>,
        worker: usize,
        client: &Arc<Client>,
        ticket: Ticket,
        started: Instant,
    ) {
        // Only a client that does not wait for its answers gets here.
        if client.waiting.fetch_add(1, Relaxed) >= 2 * SLOTS {
            client.waiting.fetch_sub(1, Relaxed);
            return client.answer(ticket, &Err(Error::Declined));
        }
        self.pool.workers[worker].counters.passed_on.fetch_add(1, Relaxed);
        let (transport, core, client) = (self.clone(), core.clone(), client.clone());
        self.blocking_pool.submit(move |scratch| {
            // A blocking thread has no device queue, and so always gets to an answer.
            if let Served::Answered(outcome) =
                core.gate.inside(|| transport.serve_slot(&core, &client, ticket, scratch))
            {
                transport.pool.workers[worker].note_end(outcome.err(), started);
            }
            client.waiting.fetch_sub(1, Relaxed);
        });
    }
}
