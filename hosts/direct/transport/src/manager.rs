//! The load manager's hands. Its head is `wappa_balance`.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use hashbrown::HashSet;
use wappa::Ino;
use wappa_balance::{Action, Flow, Memory, Sample, WorkerLoad};
use wappa_fuse::{Session, Visit};

use crate::Door;
use crate::relief::Watch;

const TICK: Duration = Duration::from_nanos(wappa_balance::TICK_NS);

impl Door {
    /// Runs until the mount ends. `hire` starts a worker's thread, and returns whether it could.
    pub(crate) fn manage(self: &Arc<Self>, session: &Arc<Session>, hire: impl Fn(usize) -> bool) {
        let (crew, mut memory, mut last) = (&self.crew, Memory::default(), Instant::now());
        let (mut hired, mut most) = (crew.active(), crew.posts.len());
        let mut watch = Watch::default();
        while !crew.has_ended() {
            self.relieve_for(session, &mut watch, TICK);
            let sample = self.sample(mem::replace(&mut last, Instant::now()).elapsed());
            if self.setup.options.workers.is_none() {
                let actions;
                (memory, actions) = wappa_balance::decide(memory, most, &sample);
                for action in actions {
                    if matches!(action, Action::AddWorker) && crew.active() == hired {
                        if !hire(hired) {
                            most = hired;
                            break;
                        }
                        hired += 1;
                    }
                    self.carry_out(action);
                }
            }
            if self.setup.options.shuffle {
                self.move_all(|worker| (worker + 1) % crew.active());
            }
            self.hand_out_chores(session);
            let is_least = crew.active() == self.setup.options.workers.unwrap_or(1);
            if sample.flows.is_empty() && is_least {
                let is_serving = || crew.posts.iter().any(|post| post.pulse.is_serving());
                crew.rest_until_request(|| !is_serving() && self.write_caches.count() == 0);
                last = Instant::now();
            }
        }
    }

    fn sample(&self, tick: Duration) -> Sample {
        let mut sample = Sample { workers: Vec::new(), flows: Vec::new() };
        let share = |ns: u64| (ns as f32 / tick.as_nanos() as f32).min(1.0);
        for (worker, post) in self.crew.posts.iter().enumerate() {
            let load = mem::take(&mut *post.load.lock());
            if worker < self.crew.active() {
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
        let (crew, active) = (&self.crew, self.crew.active());
        match action {
            Action::AddWorker => {
                crew.added.fetch_add(1, Relaxed);
                crew.set_active(active + 1);
            }
            Action::MoveClient { client, to } => {
                let Some(client) = self.clients.get(client) else { return };
                let files: HashSet<Ino> =
                    client.handles.lock().iter().flatten().map(|it| it.1.ino).collect();
                client.set_home(to);
                crew.move_files(|ino, from| if files.contains(&ino) { to } else { from });
            }
            Action::MoveFile { file, to } => {
                crew.move_files(|ino, from| if ino.0 == file { to } else { from })
            }
            Action::ParkWorker => {
                crew.parked.fetch_add(1, Relaxed);
                crew.set_active(active - 1);
                // What was idle is in no sample.
                self.move_all(|worker| worker % (active - 1));
            }
        }
    }

    fn move_all(&self, choose: impl Fn(usize) -> usize) {
        self.clients.all().iter().for_each(|client| client.set_home(choose(client.home())));
        self.crew.move_files(|_, from| choose(from));
    }

    /// They may wait for whatever holds a worker up, which the manager must not.
    fn hand_out_chores(self: &Arc<Self>, session: &Arc<Session>) {
        let overdue = self.write_caches.overdue();
        let is_due =
            !overdue.is_empty() || self.paths.needs_clearing() || self.watches.needs_review();
        if is_due && !self.crew.has_chores.swap(true, Acquire) {
            let (door, session) = (self.clone(), session.clone());
            self.waiters.give(move |_| {
                session.inside(|| door.visit_for_all(&session, |it| door.do_chores(it, &overdue)));
                if door.watches.needs_review() {
                    door.review_marks(&session);
                }
                door.crew.has_chores.store(false, Release);
            });
        }
    }

    fn do_chores(&self, visit: Visit, overdue: &[Ino]) {
        overdue.iter().for_each(|&ino| self.recall(visit.fs(), ino));
        if self.paths.needs_clearing() {
            let _shape = self.turns.shape.write();
            self.paths.clear(&visit);
        }
    }
}
