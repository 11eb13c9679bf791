//! The load manager's thread. It measures the workers, and carries out what `wappa_balance` decides.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::{Duration, Instant};

use hashbrown::HashSet;
use wappa::{Config, Ino};
use wappa_balance::{Action, Flow, Memory, Sample, WorkerLoad};
use wappa_core::{Core, Request};

use crate::Transport;
use crate::origin::Origin;
use crate::stalls::LastSeen;

const TICK: Duration = Duration::from_nanos(wappa_balance::TICK_NS);

/// How long a lease may last on names and attributes that expire. A tick may come late, so there is
/// none for a short lifetime.
pub fn lease_term(config: &Config) -> Option<Duration> {
    let lifetime = [config.entry_lifetime, config.attr_lifetime].into_iter().flatten().min()?;
    Some(lifetime / 2).filter(|&term| term >= 10 * TICK)
}

impl Transport {
    /// Runs until the mount ends. `start_worker` starts a worker's thread, and returns whether it could.
    pub(crate) fn manage(self: &Arc<Self>, core: &Arc<Core>, start_worker: impl Fn(usize) -> bool) {
        let (pool, mut memory, mut last) = (&self.pool, Memory::default(), Instant::now());
        let (mut started, mut most) = (pool.active(), pool.workers.len());
        let (mut watch, mut last_recall) = (LastSeen::default(), Instant::now());
        while !pool.has_ended() {
            self.watch_for_stalls(core, &mut watch, TICK);
            let sample = self.sample(mem::replace(&mut last, Instant::now()).elapsed());
            if self.setup.options.workers.is_none() {
                let actions;
                (memory, actions) = wappa_balance::decide(memory, most, &sample);
                for action in actions {
                    if matches!(action, Action::AddWorker) && pool.active() == started {
                        if !start_worker(started) {
                            most = started;
                            break;
                        }
                        started += 1;
                    }
                    self.carry_out(action);
                }
            }
            if self.setup.options.shuffle {
                self.move_all(|worker| (worker + 1) % pool.active());
            }
            if lease_term(&core.config).is_some_and(|term| last_recall.elapsed() >= term) {
                last_recall = Instant::now();
                if self.has_expiring_leases.swap(false, SeqCst) {
                    self.leases.recall_all();
                }
            }
            self.start_housekeeping(core);
            let is_least = pool.active() == self.setup.options.workers.unwrap_or(1);
            if sample.flows.is_empty() && is_least {
                let is_serving = || pool.workers.iter().any(|state| state.heartbeat.is_serving());
                pool.sleep_until_request(|| {
                    !is_serving()
                        && self.write_caches.count() == 0
                        && !self.has_expiring_leases.load(SeqCst)
                });
                last = Instant::now();
            }
        }
    }

    fn sample(&self, tick: Duration) -> Sample {
        let mut sample = Sample { workers: Vec::new(), flows: Vec::new() };
        let share = |ns: u64| (ns as f32 / tick.as_nanos() as f32).min(1.0);
        for (worker, state) in self.pool.workers.iter().enumerate() {
            let load = mem::take(&mut *state.load.lock());
            if worker < self.pool.active() {
                let requests: f32 = load.flows.values().map(|flow| flow.0 as f32).sum();
                let busy = share(load.flows.values().map(|flow| flow.1).sum());
                sample
                    .workers
                    .push(WorkerLoad { busy, queueing: load.behind as f32 / requests.max(1.0) });
                sample.flows.extend(load.flows.into_iter().map(
                    |((client, file), (requests, ns))| Flow {
                        client,
                        file: file.map(|ino| ino.0),
                        worker,
                        requests,
                        busy: share(ns),
                    },
                ));
            }
        }
        sample
    }

    fn carry_out(&self, action: Action) {
        let (pool, active) = (&self.pool, self.pool.active());
        match action {
            Action::AddWorker => {
                pool.added.fetch_add(1, Relaxed);
                pool.set_active(active + 1);
            }
            Action::MoveClient { client, to } => {
                let Some(client) = self.clients.get(client) else { return };
                let files: HashSet<Ino> =
                    client.handles.lock().iter().flatten().map(|it| it.1.ino).collect();
                client.set_home(to);
                pool.move_files(|ino, from| if files.contains(&ino) { to } else { from });
            }
            Action::MoveFile { file, to } => {
                pool.move_files(|ino, from| if ino.0 == file { to } else { from })
            }
            Action::ParkWorker => {
                pool.parked.fetch_add(1, Relaxed);
                pool.set_active(active - 1);
                // What was idle is in no sample.
                self.move_all(|worker| worker % (active - 1));
            }
        }
    }

    fn move_all(&self, choose: impl Fn(usize) -> usize) {
        self.clients.all().iter().for_each(|client| client.set_home(choose(client.home())));
        self.pool.move_files(|_, from| choose(from));
    }

    /// They may wait for whatever holds a worker up, which the manager must not.
    fn start_housekeeping(self: &Arc<Self>, core: &Arc<Core>) {
        let overdue = self.write_caches.overdue();
        let is_due =
            !overdue.is_empty() || self.paths.needs_clearing() || self.watches.needs_review();
        if is_due && !self.pool.is_housekeeping.swap(true, Acquire) {
            let (transport, core) = (self.clone(), core.clone());
            self.blocking_pool.submit(move |_| {
                let _ = core.gate.inside(|| {
                    Origin::serve_own(&core, Ino(0), |it| transport.do_housekeeping(it, &overdue))
                });
                if transport.watches.needs_review() {
                    transport.review_marks(&core);
                }
                transport.pool.is_housekeeping.store(false, Release);
            });
        }
    }

    fn do_housekeeping(&self, request: Request, overdue: &[Ino]) {
        overdue.iter().for_each(|&ino| self.recall_cache(request.fs, ino));
        if self.paths.needs_clearing() {
            request.lock_tree();
            self.paths.clear(&request);
        }
    }
}
