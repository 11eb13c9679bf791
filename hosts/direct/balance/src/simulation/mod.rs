//! Simulates the policy with a model of clients and workers, for more CPUs than the machine has.
//!
//! Every client and worker has its own CPU. A client has one request in flight, and computes
//! between two requests. A worker serves requests in order of arrival, and does not wait for the
//! device. The model has no locks, no CPU caches, and no limit on the device's throughput.

mod machine;

use self::machine::Machine;

/// Each client goes through this many loads.
pub const PHASES: usize = 6;
/// A client has this many files of its own.
pub const FILES: usize = 8;

/// What one client does during one phase: reads at random offsets.
#[derive(Clone, Copy, Debug)]
pub struct Load {
    /// Whether the reads go to the device.
    pub cold: bool,
    /// The size of each read.
    pub request_kib: u64,
    /// The mean time for which the client computes between two reads.
    pub think_ns: u64,
    /// How many of its files it uses.
    pub hot_files: usize,
}

impl Load {
    /// The load of a client after `progress`, from 0 to 1, of a run. The clients change phase at
    /// staggered times. `wappa bench` runs the same loads on a real mount.
    pub fn at(progress: f64, client: usize, clients: usize, seed: u64) -> Load {
        let lead = client as f64 / clients as f64;
        let phase = (progress * PHASES as f64 + lead) as u64 % PHASES as u64;
        let mut random = fastrand::Rng::with_seed(seed << 32 | (client as u64) << 16 | phase);
        Load {
            cold: random.u8(..3) == 0,
            request_kib: [4, 16, 64][random.usize(..3)],
            think_ns: [2_000, 5_000, 15_000, 50_000][random.usize(..4)],
            hot_files: [1, 2, FILES][random.usize(..3)],
        }
    }
}

/// The cost model, in nanoseconds.
#[derive(Clone, Copy, Debug)]
pub struct Costs {
    /// A worker's time for any request.
    pub worker_ns: u64,
    /// A worker's additional time for each KiB.
    pub worker_kib_ns: u64,
    /// A worker's additional time for submitting and completing a read from the device.
    pub worker_cold_ns: u64,
    /// The time of that read, in which the worker is free.
    pub device_ns: u64,
    /// A client's time for any request, including the round trip.
    pub client_ns: u64,
    /// A client's additional time for each KiB.
    pub client_kib_ns: u64,
    /// How long a move delays the client, which is enough to wake a sleeping worker.
    pub move_ns: u64,
}

impl Costs {
    /// Estimates for a current server with an NVMe drive, for when nothing has been measured.
    pub const USUAL: Costs = Costs {
        worker_ns: 1500,
        worker_kib_ns: 80,
        worker_cold_ns: 4000,
        device_ns: 30_000,
        client_ns: 600,
        client_kib_ns: 50,
        move_ns: 100_000,
    };
}

/// Who decides where a client is served.
#[derive(Clone, Copy, Debug)]
pub enum Placement {
    /// [`decide`](crate::decide), from one worker up to one for each client.
    Managed,
    /// Clients are assigned in turn to this many workers, and stay there.
    RoundRobin(usize),
}

/// One experiment. It is deterministic.
#[derive(Clone, Copy, Debug)]
pub struct Scenario {
    /// The number of clients.
    pub clients: usize,
    /// Chooses the loads.
    pub seed: u64,
    /// The length of the run, in simulated time.
    pub duration_ns: u64,
    /// The machine's costs.
    pub costs: Costs,
}

/// What a run achieved.
#[derive(Clone, Debug, PartialEq)]
pub struct Outcome {
    /// The number of requests that each client completed.
    pub requests: Vec<u64>,
    /// The mean number of active workers.
    pub mean_workers: f64,
    /// The number of moves of clients and files.
    pub moves: u64,
}

/// The manager and two fixed placements, under the same loads.
#[derive(Clone, Debug)]
pub struct Comparison {
    /// A worker for each client.
    pub dedicated: Outcome,
    /// The manager.
    pub managed: Outcome,
    /// Round-robin, on the whole number of workers that is nearest to the manager's mean.
    pub round_robin: Outcome,
}

impl Scenario {
    /// Runs it once.
    pub fn run(&self, placement: Placement) -> Outcome {
        Machine::new(self, placement).run()
    }

    /// Runs it under each of the placements in [`Comparison`].
    pub fn compare(&self) -> Comparison {
        let managed = self.run(Placement::Managed);
        Comparison {
            dedicated: self.run(Placement::RoundRobin(self.clients)),
            round_robin: self.run(Placement::RoundRobin(managed.mean_workers.round() as usize)),
            managed,
        }
    }
}

impl Outcome {
    /// The total number of requests, as a share of that of `other`.
    pub fn throughput_against(&self, other: &Outcome) -> f64 {
        self.requests.iter().sum::<u64>() as f64 / other.requests.iter().sum::<u64>() as f64
    }

    /// The same share for the client that fares worst.
    pub fn worst_client_against(&self, other: &Outcome) -> f64 {
        let shares = self.requests.iter().zip(&other.requests).map(|(&a, &b)| a as f64 / b as f64);
        shares.fold(f64::INFINITY, f64::min)
    }
}
