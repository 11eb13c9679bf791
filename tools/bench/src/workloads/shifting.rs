//! Loads for the direct host's manager: the simulation's, and a surge that ends in rest.

use std::fs::File;
use std::hint;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rustix::fs::{CWD, OFlags};
use serde::{Deserialize, Serialize};
use wappa_balance::simulation::{FILES, Load};

use super::contents::{BLOCK_BYTES, Check};
use super::crowd::{self, Crowd, Errand};
use super::files::{self, Reader};
use super::{Contents, Needs, Script, Sizes, Unit, Workload};
use crate::turn::Turn;

const fn load(name: &'static str) -> Workload {
    Workload::plain(name, Unit::Operation)
}

/// With their clients.
static SHIFTING: [(Workload, u64); 5] = [
    (load("shifting-x6"), 6),
    (load("shifting-x7"), 7),
    (load("shifting-x8"), 8),
    (load("shifting-x9"), 9),
    (load("shifting-x10"), 10),
];
static SURGE: (Workload, u64) = (load("surge"), 4);

/// More than one worker can serve.
const SURGE_LOAD: Load = Load { cold: false, request_kib: 256, think_ns: 0, hot_files: FILES };
/// The simulation's first.
const LOAD_SEED: u64 = 0;
const FILE_BYTES: u64 = 1 << 20;
/// Otherwise cached reads would never reach a worker.
const NO_LEASES: &str = "leases=off";

fn cases() -> impl Iterator<Item = &'static (Workload, u64)> {
    SHIFTING.iter().chain([&SURGE])
}

pub fn script() -> Script {
    let workloads = cases().map(|(workload, _)| workload).collect::<Vec<_>>().leak();
    Script::new(workloads, loads).needing(Needs::DIRECT_HOST)
}

fn loads(turn: &mut Turn, sizes: &Sizes, contents: &Contents) -> Result<()> {
    let cases: Vec<_> = cases().filter(|(workload, _)| turn.includes(workload)).collect();
    let most_clients = cases.iter().map(|&&(_, clients)| clients).max().unwrap_or(0);
    for (number, name) in (0..).zip(files::names("file", most_clients * FILES as u64)?) {
        files::write(&files::create(turn.dir()?, &name)?, contents, number, 0..FILE_BYTES)?;
    }
    for &(ref workload, clients) in cases {
        turn.remount_for(clients, NO_LEASES)?;
        let (seed, duration, surges) =
            (contents.seed(), Duration::from_secs(sizes.load_seconds), *workload == SURGE.0);
        let errand = |client| Errand::Reads(Reads { seed, client, clients, duration, surges });
        let crowd = Crowd::gather(turn.path(), (0..clients).map(errand))?;
        turn.watching_workers(|turn| turn.count(workload, |_| crowd.release()))?;
    }
    Ok(())
}

/// One client's part.
#[derive(Serialize, Deserialize)]
pub struct Reads {
    seed: u64,
    client: u64,
    clients: u64,
    duration: Duration,
    surges: bool,
}

/// One of a client's files.
struct Opened {
    number: u64,
    cached: File,
    /// With `O_DIRECT`.
    cold: File,
}

impl Reads {
    pub fn run(&self) -> Result<u64> {
        let contents = Contents::new(self.seed);
        let (mut reader, mut own) = (Reader::for_large_calls(&contents), Vec::new());
        let first = self.client * FILES as u64;
        for (number, name) in
            (0..).zip(files::names("file", first + FILES as u64)?).skip(first as usize)
        {
            let cached = files::open(CWD, &name, OFlags::RDONLY)?;
            reader.whole(&cached, number, FILE_BYTES, Check::Everything)?;
            let cold = files::open(CWD, &name, OFlags::RDONLY | OFlags::DIRECT)?;
            own.push(Opened { number, cached, cold });
        }

        crowd::await_start()?;
        let (started, mut random) = (Instant::now(), fastrand::Rng::with_seed(self.client));
        let mut requests = 0;
        while let progress @ ..1.0 = started.elapsed().div_duration_f64(self.duration) {
            let load = self.load_at(progress);
            let (opened, len) = (&own[random.usize(..load.hot_files)], load.request_kib << 10);
            let file = if load.cold { &opened.cold } else { &opened.cached };
            let offset = random.u64(..=FILE_BYTES - len) / BLOCK_BYTES as u64 * BLOCK_BYTES as u64;
            let got = reader.part(file, opened.number, offset, len as usize, Check::Spots)?;
            ensure!(got as u64 == len, "the read at {offset} gave only {got} bytes");
            think(Duration::from_nanos(random.u64(load.think_ns / 2..=load.think_ns * 3 / 2)));
            requests += 1;
        }
        Ok(requests)
    }

    fn load_at(&self, progress: f64) -> Load {
        let (client, clients) = (self.client as usize, self.clients as usize);
        if self.surges { SURGE_LOAD } else { Load::at(progress, client, clients, LOAD_SEED) }
    }
}

/// No sleep is so short.
fn think(time: Duration) {
    let started = Instant::now();
    while started.elapsed() < time {
        hint::spin_loop();
    }
}
