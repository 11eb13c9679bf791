//! The mount options of the direct host.

use serde::{Deserialize, Serialize};
use wappa_ring::MAX_WORKERS;

/// What clients may cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd, Serialize, Deserialize)]
pub(crate) enum Leases {
    Off,
    /// All but writes.
    Read,
    #[default]
    On,
}

/// How the transport is to work.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Options {
    /// A fixed number, in place of the manager's.
    pub(crate) workers: Option<usize>,
    /// The processor of each worker, in turn.
    pub(crate) pin: Vec<usize>,
    pub(crate) leases: Leases,
    /// Whether to move every file and client all the time, for tests.
    pub(crate) shuffle: bool,
}

impl Options {
    /// Takes an option, and returns whether it is one of these. A refusal is advice.
    pub fn set(&mut self, name: &str, value: &str) -> Result<bool, String> {
        match (name, value) {
            ("workers", _) => {
                let count = value.parse().ok().filter(|count| (1..=MAX_WORKERS).contains(count));
                self.workers = Some(count.ok_or(format!("give 1 to {MAX_WORKERS}"))?);
            }
            ("pin", _) => {
                let usable = rustix::thread::sched_getaffinity(None).unwrap_or_default();
                let is_usable =
                    |&cpu: &usize| cpu < rustix::thread::CpuSet::MAX_CPU && usable.is_set(cpu);
                let cpus: Option<_> =
                    value.split(':').map(|it| it.parse().ok().filter(is_usable)).collect();
                self.pin =
                    cpus.ok_or("give numbers of processors that may be used, such as 0:1")?;
            }
            ("leases", "on") => self.leases = Leases::On,
            ("leases", "read") => self.leases = Leases::Read,
            ("leases", "off") => self.leases = Leases::Off,
            ("leases", _) => return Err("give on, read or off".into()),
            ("shuffle", "") => self.shuffle = true,
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// How many workers may run.
    pub(crate) fn most_workers(&self) -> usize {
        let processors = || std::thread::available_parallelism().map_or(1, usize::from);
        let pinned = Some(self.pin.len()).filter(|&count| count > 0);
        self.workers.or(pinned).unwrap_or_else(processors).min(MAX_WORKERS)
    }
}
