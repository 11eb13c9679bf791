//! Simulates a scenario, one request at a time.

use std::mem;

use super::{FILES, Load, Outcome, Placement, Scenario};
use crate::{Action, Flow, Memory, Sample, TICK_NS, WorkerLoad, decide};

pub struct Machine<'a> {
    scenario: &'a Scenario,
    /// None if nothing is managed.
    memory: Option<Memory>,
    clients: Vec<Client>,
    workers: Vec<Worker>,
    moves: u64,
}

struct Client {
    random: fastrand::Rng,
    load: Load,
    files: [File; FILES],
    next_request_ns: u64,
    /// The worker of its latest request, and the time at which that request is finished.
    latest: (usize, u64),
    requests: u64,
}

#[derive(Clone, Copy, Default)]
struct File {
    worker: usize,
    tick: Tally,
}

#[derive(Clone, Default)]
struct Worker {
    free_ns: u64,
    tick: Tally,
}

#[derive(Clone, Copy, Default)]
struct Tally {
    requests: u32,
    busy_ns: u64,
    /// The sum, over the requests, of how many others each found queued on arrival. On average that
    /// equals the number left behind, which a real worker measures.
    queued: usize,
}

impl Tally {
    fn busy(self) -> f32 {
        self.busy_ns as f32 / TICK_NS as f32
    }
}

impl<'a> Machine<'a> {
    pub fn new(scenario: &'a Scenario, placement: Placement) -> Machine<'a> {
        let (memory, workers) = match placement {
            Placement::Managed => (Some(Memory::default()), 1),
            Placement::RoundRobin(workers) => (None, workers.max(1)),
        };
        let client = |index: usize| Client {
            random: fastrand::Rng::with_seed(index as u64),
            load: Load::at(0.0, index, scenario.clients, scenario.seed),
            files: [File { worker: index % workers, ..File::default() }; FILES],
            next_request_ns: 0,
            latest: (0, 0),
            requests: 0,
        };
        let clients = (0..scenario.clients).map(client).collect();
        Machine { scenario, memory, clients, workers: vec![Worker::default(); workers], moves: 0 }
    }

    pub fn run(mut self) -> Outcome {
        let ticks = self.scenario.duration_ns.div_ceil(TICK_NS);
        let mut worker_ticks = 0;
        for tick in 1..=ticks {
            while let Some(client) = self.next_client(tick * TICK_NS) {
                self.request(client);
            }
            worker_ticks += self.workers.len();
            self.manage(tick * TICK_NS);
            let Scenario { clients, seed, .. } = *self.scenario;
            for (index, client) in self.clients.iter_mut().enumerate() {
                client.load = Load::at(tick as f64 / ticks as f64, index, clients, seed);
            }
        }
        Outcome {
            requests: self.clients.iter().map(|client| client.requests).collect(),
            mean_workers: worker_ticks as f64 / ticks as f64,
            moves: self.moves,
        }
    }

    fn next_client(&self, before_ns: u64) -> Option<usize> {
        let times = self.clients.iter().map(|client| client.next_request_ns).zip(0..);
        times.min().filter(|&(time_ns, _)| time_ns < before_ns).map(|(_, client)| client)
    }

    fn request(&mut self, index: usize) {
        let (costs, client) = (self.scenario.costs, &mut self.clients[index]);
        let (load, now_ns) = (client.load, client.next_request_ns);
        let file = client.random.usize(..load.hot_files);
        let at = client.files[file].worker;
        let is_there = |other: &&Client| other.latest.0 == at && other.latest.1 > now_ns;
        let queued = self.clients.iter().filter(is_there).count();

        let (client, worker) = (&mut self.clients[index], &mut self.workers[at]);
        let mut about = |mean_ns: u64| client.random.u64(mean_ns / 2..=mean_ns + mean_ns / 2);
        let if_cold = |ns| if load.cold { ns } else { 0 };
        let copy_ns = costs.worker_kib_ns * load.request_kib;
        let busy_ns = about(costs.worker_ns + copy_ns + if_cold(costs.worker_cold_ns));
        let own_ns = costs.client_ns + costs.client_kib_ns * load.request_kib + load.think_ns;
        worker.free_ns = worker.free_ns.max(now_ns) + busy_ns;
        client.next_request_ns = worker.free_ns + about(if_cold(costs.device_ns)) + about(own_ns);
        client.latest = (at, worker.free_ns);
        client.requests += 1;
        for tally in [&mut worker.tick, &mut client.files[file].tick] {
            tally.requests += 1;
            tally.busy_ns += busy_ns;
            tally.queued += queued;
        }
    }

    fn manage(&mut self, now_ns: u64) {
        let sample = self.take_sample();
        let Some(memory) = self.memory.take() else { return };
        let (memory, actions) = decide(memory, self.clients.len(), &sample);
        self.memory = Some(memory);
        for action in actions {
            match action {
                Action::AddWorker => self.workers.push(Worker::default()),
                Action::MoveClient { client, to } => {
                    self.shift(client as usize, 0..FILES, to, now_ns)
                }
                Action::MoveFile { file, to } => {
                    let (client, file) = (file as usize / FILES, file as usize % FILES);
                    self.shift(client, file..file + 1, to, now_ns);
                }
                Action::ParkWorker => {
                    self.workers.pop();
                    let files = self.clients.iter_mut().flat_map(|client| &mut client.files);
                    files.for_each(|file| file.worker %= self.workers.len());
                }
            }
        }
    }

    fn shift(&mut self, client: usize, files: std::ops::Range<usize>, to: usize, now_ns: u64) {
        let client = &mut self.clients[client];
        client.files[files].iter_mut().for_each(|file| file.worker = to);
        client.next_request_ns = client.next_request_ns.max(now_ns) + self.scenario.costs.move_ns;
        self.moves += 1;
    }

    fn take_sample(&mut self) -> Sample {
        let mut sample = Sample::default();
        for worker in &mut self.workers {
            let tick = mem::take(&mut worker.tick);
            let queueing = tick.queued as f32 / tick.requests.max(1) as f32;
            sample.workers.push(WorkerLoad { busy: tick.busy(), queueing });
        }
        let files = self.clients.iter_mut().flat_map(|client| &mut client.files);
        for (number, file) in files.enumerate().filter(|(_, file)| file.tick.requests > 0) {
            let tick = mem::take(&mut file.tick);
            sample.flows.push(Flow {
                client: (number / FILES) as u32,
                file: Some(number as u64),
                worker: file.worker,
                busy: tick.busy(),
                requests: tick.requests,
            });
        }
        sample
    }
}
