//! Runs the generic tests of xfstests in the guest. `docs/reference/suites.md` is the user's view.
//!
//! `suite` picks the tests, `snapshot` copies all that a run uses, `guest` feeds tests to a guest
//! and outlives it, and `results` keeps the verdicts.

mod guest;
mod results;
mod snapshot;
mod suite;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum};
use wappa_lab::Kernel;

use crate::guest::Guest;
use crate::results::{Outcome, Results};
use crate::snapshot::Snapshot;
use crate::suite::{Shard, Suite};

/// Runs the generic tests of xfstests in the guest, skipping those that have a result.
#[derive(Parser)]
#[command(name = "xfstests")]
struct Args {
    /// What to test.
    subject: Subject,
    /// Such as 013 or generic/013 [default: the quick group].
    tests: Vec<String>,
    /// A build of xfstests that runs on Debian 13.
    #[arg(long, env = "XFSTESTS_DIR", value_name = "DIR")]
    suite: PathBuf,
    /// Where to keep the verdicts and logs. Several runs may share it at once.
    #[arg(long, env = "XFSTESTS_RESULTS", value_name = "DIR")]
    results: PathBuf,
    /// The kernel to boot.
    #[arg(long, default_value_t)]
    kernel: Kernel,
    /// The number of the guest's CPUs.
    #[arg(long, default_value_t = 1, value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=64))]
    cpus: u32,
    /// Run only the Kth of every N tests.
    #[arg(long, default_value = "1/1", value_name = "K/N")]
    shard: Shard,
    /// How long one test may take.
    #[arg(long, default_value_t = 600, value_name = "SECONDS")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    timeout: u32,
    /// Also run the tests that have one of these verdicts.
    #[arg(long, value_delimiter = ',', value_name = "VERDICTS")]
    again: Vec<results::Verdict>,
    /// Run nothing, and print the summary.
    #[arg(long)]
    summary: bool,
    /// The program to test [default: the `wappa` beside this one].
    #[arg(long, value_name = "PATH")]
    wappa: Option<PathBuf>,
    /// Be the process that boots a guest from this snapshot.
    #[arg(long, hide = true)]
    boot: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Subject {
    /// wappafs on the kernel host.
    Kernel,
    /// wappafs through FUSE.
    Fuse,
    /// ext4, to learn whether a failure is ours.
    Ext4,
    /// dirfs on the kernel host, over ext4.
    Dirfs,
    /// dirfs through FUSE, over ext4.
    DirfsFuse,
    /// overlayfs over ext4, to learn whether a failure is dirfs's.
    Overlay,
}

impl Subject {
    fn name(self) -> &'static str {
        match self {
            Self::Kernel => "kernel",
            Self::Fuse => "fuse",
            Self::Ext4 => "ext4",
            Self::Dirfs => "dirfs",
            Self::DirfsFuse => "dirfs-fuse",
            Self::Overlay => "overlay",
        }
    }

    /// The crate in `fs` whose module the guest needs.
    fn module(self) -> Option<&'static str> {
        match self {
            Self::Kernel => Some("wappafs"),
            Self::Dirfs => Some("dirfs"),
            _ => None,
        }
    }
}

impl Args {
    fn time_limit(&self) -> Duration {
        Duration::from_secs(self.timeout.into())
    }
}

fn main() -> ExitCode {
    run(&Args::parse()).unwrap_or_else(|error| {
        eprintln!("xfstests: {error:#}");
        ExitCode::from(2)
    })
}

fn run(args: &Args) -> Result<ExitCode> {
    let name = format!("{}-{}", args.subject.name(), args.kernel);
    let dir = args.results.join(name);
    if let Some(snapshot) = &args.boot {
        return guest::boot(args, snapshot, &dir).map(ExitCode::from);
    }
    let suite = Suite::open(&args.suite)?;
    let tests = args.shard.of(suite.select(&args.tests)?);
    let results = Results::open(&dir)?;
    if !args.summary {
        run_missing(args, &suite, &tests, &results)?;
    }
    let summary = results.summarize(&tests)?;
    print!("{summary}");
    Ok(if summary.is_success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn run_missing(args: &Args, suite: &Suite, tests: &[String], results: &Results) -> Result<()> {
    let snapshot = Snapshot::take(args, suite).context("cannot prepare the run")?;
    let mut running: Option<Guest> = None;
    for test in tests {
        let Some(claim) = results.claim(test, &args.again)? else { continue };
        let mut guest = running.take().map_or_else(|| Guest::start(&snapshot), Ok)?;
        let started = Instant::now();
        let (verdict, reason) = guest.run(test, args.time_limit());
        let outcome = Outcome { verdict, seconds: started.elapsed().as_secs(), reason };
        if verdict.is_failure() {
            guest.abandon(&results.log(test, "console"))?;
        } else {
            running = Some(guest);
        }
        eprintln!("generic/{test} {outcome}");
        claim.record(&outcome)?;
    }
    running.map_or(Ok(()), Guest::finish)
}
