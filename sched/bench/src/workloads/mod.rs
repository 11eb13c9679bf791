//! The list of workloads, and what they share.

mod barriers;
mod cores;
mod dispersive;
mod pipe;
mod programs;
mod shares;
mod wakeup;

use std::fmt;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use tempfile::TempDir;

pub use self::cores::serve;
use crate::subject::Subject;
use crate::threads::Burner;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Workload {
    /// `perf bench sched pipe`, and a strict round trip.
    Pipe,
    /// A parallel build, zstd, Redis, RocksDB and hackbench.
    Programs,
    /// Parallel kernels whose threads meet at barriers.
    Barriers,
    /// How closely CPU shares follow nice weights.
    Shares,
    /// Requests of 4 µs with a few of 10 ms, alone and beside a batch job.
    Dispersive,
    /// Wake-up latency with 2 and with 40 workers.
    Wakeup,
    /// Two request servers whose loads change places. It needs three CPUs.
    Cores,
}

impl Workload {
    /// Those that were `named`, or else all that can run on `cpus`.
    pub fn choose(named: &[Self], cpus: usize) -> Result<Vec<Self>> {
        let fits = |workload: &Self| *workload != Self::Cores || cpus >= cores::MIN_CPUS;
        ensure!(named.iter().all(fits), "cores needs {} CPUs; try --cpus 4", cores::MIN_CPUS);
        let wanted = if named.is_empty() { Self::value_variants() } else { named };
        Ok(wanted.iter().copied().filter(fits).collect())
    }

    pub fn policies(self) -> &'static [&'static str] {
        match self {
            Self::Pipe | Self::Programs | Self::Barriers | Self::Shares => &["wfq"],
            Self::Dispersive => &["shinjuku"],
            Self::Wakeup => &["wfq", "shinjuku", "locality", "arbiter"],
            Self::Cores => &["arbiter"],
        }
    }

    /// The Debian packages that must be added to the guest.
    pub fn packages(self) -> &'static [&'static str] {
        if self == Self::Programs { &["redis-server", "rocksdb-tools"] } else { &[] }
    }

    /// Makes the inputs and warms the caches.
    pub fn prepare(self, setting: &Setting) -> Result<()> {
        match self {
            Self::Pipe => pipe::run(setting).map(drop),
            Self::Programs => programs::prepare(setting),
            _ => Ok(()),
        }
    }

    pub fn run(self, setting: &Setting, subject: &Subject) -> Result<Vec<Figure>> {
        match self {
            Self::Pipe => pipe::run(setting),
            Self::Programs => programs::run(setting),
            Self::Barriers => barriers::run(setting),
            Self::Shares => shares::run(setting),
            Self::Dispersive => dispersive::run(setting),
            Self::Wakeup => wakeup::run(setting, subject.hinted),
            Self::Cores => cores::run(setting, subject.name == "arbiter"),
        }
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// What is the same for every subject.
pub struct Setting {
    cpus: usize,
    stretch: u32,
    quick: bool,
    burner: Burner,
    scratch: TempDir,
}

impl Setting {
    pub fn new(cpus: usize, stretch: u32, quick: bool, shared_clock: bool) -> Result<Self> {
        let scratch = tempfile::tempdir().context("cannot make a temporary directory")?;
        Ok(Self { cpus, stretch, quick, burner: Burner::calibrate(shared_clock), scratch })
    }

    /// Scales a count down for a quick run. `full` is the count for a real measurement.
    fn amount(&self, full: usize) -> usize {
        if self.quick { full.div_ceil(20) } else { full }
    }
}

pub struct Figure {
    pub name: String,
    pub value: f64,
    pub unit: &'static str,
}

impl Figure {
    pub fn new(name: impl Into<String>, value: f64, unit: &'static str) -> Self {
        Self { name: name.into(), value, unit }
    }
}

/// Runs `command`, which must succeed, and returns what it printed.
pub fn output(command: &mut Command) -> Result<String> {
    let ended = command.stdin(Stdio::null()).output();
    let name = command.get_program().display();
    let ended = ended.with_context(|| format!("cannot run {name}"))?;
    let complaint = String::from_utf8_lossy(&ended.stderr);
    ensure!(ended.status.success(), "{name} failed ({}): {complaint}", ended.status);
    Ok(String::from_utf8_lossy(&ended.stdout).into_owned())
}
