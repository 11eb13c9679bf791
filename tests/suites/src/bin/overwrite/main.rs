//! Overwrites parts of a FUSE server's memory, and counts what reaches applications and the disk.
//!
//! ```text
//! trial      a round of cases, each one overwrite; then fsck and a comparison
//! memory     where in a server to write, and what
//! workload   system calls, each checked against a model
//! volume     an image, its mount and its processes
//! tally      the counts
//! ```
//!
//! It needs root, and `wappa` on the `PATH`. The seed fixes the calls and the draws, but not how a
//! server has laid out its memory.

mod memory;
mod tally;
mod trial;
mod volume;
mod workload;

use std::path::PathBuf;
use std::thread;

use anyhow::{Result, anyhow, ensure};
use clap::Parser;
use wappa::sync::Mutex;

use crate::memory::Kind;
use crate::tally::Tally;
use crate::trial::Trial;

#[derive(Parser)]
struct Arguments {
    /// An empty directory for images and mounts, best in memory.
    dir: PathBuf,
    /// Go on until so many overwrites have had an effect.
    #[arg(long, default_value_t = 3000)]
    effects: u64,
    /// How many wrong answers pass [default: fewer than 0.3% of the effects]
    #[arg(long)]
    tolerate: Option<u64>,
    /// What to overwrite [default: all]
    #[arg(long, value_delimiter = ',')]
    kinds: Vec<Kind>,
    /// How many mounts to work on at once.
    #[arg(long, default_value_t = 3)]
    jobs: u64,
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

fn main() -> Result<()> {
    let Arguments { dir, effects, tolerate, kinds, jobs, seed } = Arguments::parse();
    ensure!(rustix::process::geteuid().is_root(), "run this as root");
    let tally = Mutex::new(Tally::new(if kinds.is_empty() { &Kind::ALL } else { &kinds }, effects));
    let work = |job: u64| {
        let mut rng = fastrand::Rng::with_seed(seed << 16 | job);
        let (dir, mut trial) = (dir.join(format!("job-{job}")), None);
        loop {
            let Some(kind) = tally.lock().next_kind() else { return anyhow::Ok(()) };
            let mut present = trial.take().map_or_else(|| Trial::new(&dir, rng.fork()), Ok)?;
            let counts = present.round(kind)?;
            trial = counts.is_harmless().then_some(present);
            let mut tally = tally.lock();
            let hundreds = tally.total().effects / 100;
            tally.add(kind, counts);
            if tally.total().effects / 100 > hundreds {
                eprintln!("{} effects in {} cases", tally.total().effects, tally.total().cases);
            }
        }
    };
    thread::scope(|scope| {
        let threads = Vec::from_iter((0..jobs).map(|job| scope.spawn(move || work(job))));
        threads.into_iter().try_for_each(|it| it.join().map_err(|_| anyhow!("a job panicked"))?)
    })?;

    let tally = tally.into_inner();
    print!("{tally}");
    let total = tally.total();
    let tolerated = tolerate.unwrap_or((3 * total.effects).saturating_sub(1) / 1000);
    ensure!(total.damaged == 0, "a disk was damaged");
    ensure!(total.wrong <= tolerated, "more than {tolerated} answers were wrong");
    Ok(())
}
