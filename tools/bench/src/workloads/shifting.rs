//! Loads for the direct host's manager: the simulation's, a surge that ends in rest, and those that
//! measure the simulation's costs.

use std::fs::File;
use std::hint;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::fs::{CWD, OFlags};
use serde::{Deserialize, Serialize};
use wappa_balance::simulation::{FILES, Load};

use super::client_group::{self, ClientGroup, ClientTask};
use super::contents::{BLOCK_BYTES, Check};
use super::files::{self, Reader};
use super::{Contents, Needs, Script, Sizes, Unit, Workload};
use crate::trial::Trial;

struct Case {
    workload: Workload,
    clients: u64,
    /// None for loads that shift.
    steady: Option<Load>,
}

const fn shifting(name: &'static str, clients: u64) -> Case {
    Case { workload: Workload::plain(name, Unit::Operation), clients, steady: None }
}

const fn steady(name: &'static str, clients: u64, request_kib: u64, cold: bool) -> Case {
    Case {
        steady: Some(Load { cold, request_kib, think_ns: 0, hot_files: 1 }),
        ..shifting(name, clients)
    }
}

static CASES: [Case; 9] = [
    shifting("shifting-x6", 6),
    shifting("shifting-x7", 7),
    shifting("shifting-x8", 8),
    shifting("shifting-x9", 9),
    shifting("shifting-x10", 10),
    steady("surge", 4, 256, false),
    steady("cost-4k", 1, 4, false),
    steady("cost-64k", 1, 64, false),
    steady("cost-cold", 1, 4, true),
];

/// The simulation's first.
const LOAD_SEED: u64 = 0;
const FILE_BYTES: u64 = 1 << 20;
/// Otherwise cached reads would never reach a worker.
const NO_LEASES: &str = "leases=off";

pub fn script() -> Script {
    let workloads = CASES.iter().map(|case| &case.workload).collect::<Vec<_>>().leak();
    Script::new(workloads, loads).needing(Needs::DIRECT_HOST)
}

fn loads(trial: &mut Trial, sizes: &Sizes, contents: &Contents) -> Result<()> {
    let cases: Vec<_> = CASES.iter().filter(|case| trial.includes(&case.workload)).collect();
    let most_clients = cases.iter().map(|case| case.clients).max().unwrap_or(0);
    for (number, name) in (0..).zip(files::names("file", most_clients * FILES as u64)?) {
        files::write(&files::create(trial.dir()?, &name)?, contents, number, 0..FILE_BYTES)?;
    }
    let (seed, duration) = (contents.seed(), Duration::from_secs(sizes.load_seconds));
    for &Case { ref workload, clients, .. } in cases {
        trial.remount_for(clients, NO_LEASES)?;
        let task = |client| ClientTask::Reads(Reads { workload, seed, client, duration });
        let group = ClientGroup::prepare(trial.path(), (0..clients).map(task))?;
        trial.watching_workers(|trial| trial.count(workload, |_| group.run()))?;
    }
    Ok(())
}

/// One client's part.
#[derive(Serialize, Deserialize)]
pub struct Reads {
    workload: &'static Workload,
    seed: u64,
    client: u64,
    duration: Duration,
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
        let case =
            CASES.iter().find(|case| case.workload == *self.workload).context("no such load")?;
        let shifted =
            |progress| Load::at(progress, self.client as usize, case.clients as usize, LOAD_SEED);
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

        client_group::await_start()?;
        let (started, mut random) = (Instant::now(), fastrand::Rng::with_seed(self.client));
        let mut requests = 0;
        while let progress @ ..1.0 = started.elapsed().div_duration_f64(self.duration) {
            let load = case.steady.unwrap_or_else(|| shifted(progress));
            let (opened, len) = (&own[random.usize(..load.hot_files)], load.request_kib << 10);
            let file = if load.cold { &opened.cold } else { &opened.cached };
            let offset = random.u64(..=FILE_BYTES - len) / BLOCK_BYTES as u64 * BLOCK_BYTES as u64;
            let got = reader.part(file, opened.number, offset, len as usize, Check::Sampled)?;
            ensure!(got as u64 == len, "the read at {offset} gave only {got} bytes");
            think(Duration::from_nanos(random.u64(load.think_ns / 2..=load.think_ns * 3 / 2)));
            requests += 1;
        }
        Ok(requests)
    }
}

/// Spins, because a sleep cannot be this short.
fn think(time: Duration) {
    let until = (!time.is_zero()).then(|| Instant::now() + time);
    while until.is_some_and(|until| Instant::now() < until) {
        hint::spin_loop();
    }
}
