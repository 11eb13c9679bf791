//! Model tests: random operations on a file system, compared with a small reference model.
//!
//! ```
//! use wappa_testkit::model::Rig;
//!
//! Rig::new(&memfs::FILE_SYSTEM).test(2);
//! ```
//!
//! A generator makes [`Step`]s. The host turns each into calls on the volume, and keeps the model
//! in step. The history remembers each state of the model, to judge what a power cut leaves.

macro_rules! bail {
    ($($message:tt)*) => { return Err(format!($($message)*)) };
}

macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {
        match $condition {
            true => {}
            false => bail!($($message)*),
        }
    };
}

mod bytes;
mod failures;
pub(crate) mod generate;
mod history;
mod host;
mod run;
pub(crate) mod shrink;
mod step;
mod survey;
mod threads;
mod transport;
mod tree;
mod volume;

use std::{env, ops::Range, sync::Arc};

use wappa::{Declaration, sync::Mutex};

pub use self::failures::Failing;
pub(crate) use self::run::{Origin, Run};
pub use self::shrink::Fault;
pub use self::step::{At, Id, Label, Step, Writing};

/// Success, or what was wrong.
pub type Verdict<T = ()> = Result<T, String>;

/// How a mapped file system's data is moved. For a streamed one it makes no difference.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Driving {
    /// As in a server: at once, by [`wappa::Streamed`].
    Mover,
    /// As in the kernel: reserved first, placed later, and completed in any order.
    PageCache,
}

/// A file system, and the conditions to test it under.
///
/// If it has a shadow, the mover drives it and it has no workers, then the steps include
/// [`Step::Shadow`].
#[derive(Clone)]
pub struct Rig {
    declaration: &'static Declaration,
    /// The size of the disk, if the file system needs one. The default is 256 MiB.
    pub disk_bytes: u64,
    /// The disk's sector. The default is 512.
    pub sector_bytes: u32,
    /// See [`wappa::Mount::cache_bytes`]. The default is 64 MiB.
    pub cache_bytes: u64,
    /// The mount options.
    pub options: String,
    /// The version of the format that the volume starts with. The default is the newest.
    pub format: Option<u32>,
    /// Whether the steps convert the volume to the newest format.
    pub upgrades_format: bool,
    /// Whether the steps have files share blocks.
    pub shares_blocks: bool,
    /// Whether the steps make, copy, compare, limit and delete subvolumes, and make lists of moves.
    pub subvolumes: bool,
    /// Whether the file system may start workers, with which a run no longer repeats exactly.
    pub background: bool,
    /// The default is the mover.
    pub driving: Driving,
    /// The steps for each seed. The default is 300.
    pub steps: usize,
    /// Whether the steps fill the volume. Otherwise `ENOSPC` is a fault.
    pub fills: bool,
    /// Whether the steps cut the power.
    pub power_cuts: bool,
    /// Whether the steps upgrade the file system to itself. It takes no workers and one thread.
    pub upgrades: bool,
    /// Whether the steps include [`Step::Fail`]. They then include no [`Step::Shadow`].
    pub failures: bool,
    /// How many earlier moments each [`Step::PowerCut`] examines. The default is 6.
    pub cuts: usize,
    /// By how much the free space of an emptied volume may differ from that of a new one.
    pub slack_blocks: u64,
    trace: Option<Arc<Mutex<Vec<String>>>>,
}

impl Rig {
    /// The default conditions.
    pub fn new(declaration: &'static Declaration) -> Rig {
        Rig {
            declaration,
            disk_bytes: 256 << 20,
            sector_bytes: 512,
            cache_bytes: 64 << 20,
            options: String::new(),
            format: None,
            upgrades_format: false,
            shares_blocks: false,
            subvolumes: false,
            background: false,
            driving: Driving::Mover,
            steps: 300,
            fills: false,
            power_cuts: false,
            upgrades: false,
            failures: false,
            cuts: 6,
            slack_blocks: 0,
            trace: None,
        }
    }

    fn shadow(&self) -> Option<Declaration> {
        let is_possible = self.driving == Driving::Mover && !self.background && !self.failures;
        self.declaration.shadow().filter(|_| is_possible)
    }

    /// Fails if the file system refuses the disk or the options.
    pub(crate) fn try_mounting(&self) -> Verdict {
        shrink::guarded(|| Run::new(self, 0).map(drop))
    }

    /// Takes random steps from each of so many seeds.
    ///
    /// `WAPPA_SOAK=N` in the environment multiplies the seeds by N, and `WAPPA_SEED=S` runs only S.
    ///
    /// # Panics
    ///
    /// At the first fault, with its seed and the shrunk steps.
    #[track_caller]
    pub fn test(&self, seeds: u64) {
        if let Err(fault) = self.search(chosen(seeds)) {
            panic!("{fault}");
        }
    }

    /// Like [`test`](Self::test), from several threads: each takes steps below a directory of its
    /// own, and then all share one file. A fault may not repeat, and is not shrunk.
    #[track_caller]
    pub fn test_threads(&self, seeds: u64, threads: u64) {
        let streamed = Rig { driving: Driving::Mover, ..self.clone() };
        for seed in chosen(seeds) {
            let outcome = threads::side_by_side(self, seed, threads)
                .and_then(|()| threads::on_one_file(&streamed, seed, threads));
            if let Err(message) = outcome {
                panic!("{}", Fault::new(seed, Vec::new(), message));
            }
        }
    }

    /// Fails the first, the second and every later read, write, flush and allocation of each kind
    /// of call, each on a volume of its own. It then goes on using that volume, remounts and checks
    /// it. Returns how many failures that was. The file system needs a device.
    ///
    /// # Panics
    ///
    /// At the first fault, with its steps.
    #[track_caller]
    pub fn test_failures(&self) -> u64 {
        match failures::fail_each(&Rig { failures: true, ..self.clone() }) {
            Ok(count) => count,
            Err(fault) => panic!("{fault}"),
        }
    }

    /// Takes random steps from each seed, and returns the first fault, shrunk.
    pub fn search(&self, seeds: Range<u64>) -> Result<(), Fault> {
        let outcome = seeds.into_iter().try_for_each(|seed| shrink::search(self, seed));
        outcome.map_err(|fault| shrink::shrink(self, fault, shrink::replay))
    }

    /// Takes the given steps on a new volume and then deletes everything. A fault is shrunk.
    pub fn replay(&self, seed: u64, steps: &[Step]) -> Result<(), Fault> {
        shrink::replay(self, seed, steps).map_err(|message| {
            shrink::shrink(self, Fault::new(seed, steps.into(), message), shrink::replay)
        })
    }
}

fn chosen(seeds: u64) -> Range<u64> {
    let number = |variable: &str| {
        let text = env::var_os(variable)?;
        let number = text.to_str().and_then(|text| text.parse::<u64>().ok());
        Some(number.unwrap_or_else(|| panic!("{variable} takes a whole number, not {text:?}")))
    };
    match number("WAPPA_SEED") {
        Some(seed) => seed..seed.saturating_add(1),
        None => 0..seeds.saturating_mul(number("WAPPA_SOAK").unwrap_or(1).max(1)),
    }
}
