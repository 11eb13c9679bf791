//! The policy against a model of clients and workers, for more CPUs than the machine has.
//!
//! Every client and worker has a CPU of its own. A client has one request under way, and thinks
//! between two. A worker serves requests in the order of their arrival, and does not wait for the
//! device. The model has no locks, no CPU caches, and no limit to the device's throughput.

mod machine;

use self::machine::Machine;

/// Each client goes through this many loads.
pub const PHASES: usize = 6;
/// A client has this many files of its own.
pub const FILES: usize = 8;

/// What one client does for a while: reads from random places.
#[derive(Clone, Copy, Debug)]
pub struct Load {
    /// Whether they go to the device.
    pub cold: bool,
    /// The size of each.
    pub request_kib: u64,
    /// The mean time that the client computes between two.
    pub think_ns: u64,
    /// How many of its files it uses.
    pub hot_files: usize,
}

impl Load {
    /// The load of a client after `progress`, from 0 to 1, of a run. The clients change in turn.
    /// `wappa bench` runs the same loads on a real mount.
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

/// What things take, in nanoseconds.
#[derive(Clone, Copy, Debug)]
pub struct Costs {
    /// A worker's time for any request.
    pub worker_ns: u64,
    /// And for each KiB.
    pub worker_kib_ns: u64,
    /// And for starting and ending a read from the device.
    pub worker_cold_ns: u64,
    /// The time of that read, in which the worker is free.
    pub device_ns: u64,
    /// A client's time for any request, with the way there and back.
    pub client_ns: u64,
    /// And for each KiB.
    pub client_kib_ns: u64,
    /// How long a move holds up the client, enough to wake a worker that sleeps.
    pub move_ns: u64,
}

impl Costs {
    /// Estimates for a present server and NVMe drive, for when nothing has been measured.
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
    /// Clients are dealt out to so many workers, and stay there.
    RoundRobin(usize),
}

/// One experiment. The same one always has the same outcome.
#[derive(Clone, Copy, Debug)]
pub struct Scenario {
    /// How many.
    pub clients: usize,
    /// Chooses the loads.
    pub seed: u64,
    /// Of the whole run, in simulated time.
    pub duration_ns: u64,
    /// Of the machine.
    pub costs: Costs,
}

/// What a run achieved.
#[derive(Clone, Debug, PartialEq)]
pub struct Outcome {
    /// By client.
    pub requests: Vec<u64>,
    /// The active workers, over time.
    pub mean_workers: f64,
    /// Of clients and files.
    pub moves: u64,
}

/// The manager and its two rivals under the same loads.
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

    /// Runs it in three ways.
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
    /// All requests, as a share of those of `other`.
    pub fn throughput_against(&self, other: &Outcome) -> f64 {
        self.requests.iter().sum::<u64>() as f64 / other.requests.iter().sum::<u64>() as f64
    }

    /// The same share for the client that fares worst.
    pub fn worst_client_against(&self, other: &Outcome) -> f64 {
        let shares = self.requests.iter().zip(&other.requests).map(|(&a, &b)| a as f64 / b as f64);
        shares.fold(f64::INFINITY, f64::min)
    }
}
