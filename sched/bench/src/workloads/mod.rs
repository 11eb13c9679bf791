//! The list of workloads, and what they share.

mod barriers;
mod cores;
mod costs;
mod dispersive;
mod pipe;
mod programs;
mod shares;
mod wakeup;

use std::fmt;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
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
    /// The same with RocksDB: gets, with a few range scans of 10 ms.
    Rocksdb,
    /// Wake-up latency with 2 and with 40 workers.
    Wakeup,
    /// Two request servers whose loads change places. It needs three CPUs.
    Cores,
    /// The costs of a switch, a wake-up, an interrupt and a timer. It needs two CPUs.
    Costs,
}

impl Workload {
    /// Those that were `named`, or else all that can run on `cpus`.
    pub fn choose(named: &[Self], cpus: usize) -> Result<Vec<Self>> {
        let fits = |workload: &Self| cpus >= workload.min_cpus();
        if let Some(workload) = named.iter().find(|it| !fits(it)) {
            bail!("{workload} needs {} CPUs; try --cpus 4", workload.min_cpus());
        }
        let wanted = if named.is_empty() { Self::value_variants() } else { named };
        Ok(wanted.iter().copied().filter(fits).collect())
    }

    fn min_cpus(self) -> usize {
        match self {
            Self::Cores => cores::MIN_CPUS,
            Self::Costs => costs::MIN_CPUS,
            _ => 1,
        }
    }

    pub fn policies(self) -> &'static [&'static str] {
        match self {
            Self::Pipe | Self::Programs | Self::Barriers | Self::Shares | Self::Costs => &["wfq"],
            Self::Dispersive | Self::Rocksdb => &["shinjuku"],
            Self::Wakeup => &["wfq", "shinjuku", "locality", "arbiter"],
            Self::Cores => &["arbiter"],
        }
    }

    /// The Debian packages that must be added to the guest.
    pub fn packages(self) -> &'static [&'static str] {
        match self {
            Self::Programs => &["redis-server", "rocksdb-tools"],
            Self::Rocksdb => &["librocksdb-dev"],
            _ => &[],
        }
    }

    /// Makes the inputs, and warms the caches unless the run is quick.
    pub fn prepare(self, setting: &Setting) -> Result<()> {
        match self {
            Self::Pipe if !setting.quick => pipe::run(setting).map(drop),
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
            Self::Rocksdb => dispersive::run_on_rocksdb(setting),
            Self::Costs => costs::run(setting),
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
