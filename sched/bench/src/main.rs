//! `wappa-sched-bench`: runs workloads under several schedulers, in the lab's guest or on this
//! machine.
//!
//! A *subject* is the default scheduler or a policy. In a *round* each subject runs a workload
//! once, which yields a few *figures*. The table sets each figure beside the default scheduler's
//! from the same rounds. `docs/reference/policies.md` has the method.

mod guest;
mod rocksdb;
mod subject;
mod table;
mod threads;
mod workloads;

use std::io::{self, Write};
use std::process::ExitCode;
use std::thread;

use anyhow::{Context, Result};
use clap::Parser;

use crate::subject::Subject;
use crate::table::Table;
use crate::workloads::{Setting, Workload};

/// Measure scheduling policies against the default scheduler, in the lab's guest.
#[derive(Parser)]
#[command(version)]
struct Options {
    /// What to run [default: all that the machine has enough CPUs for]
    #[arg(value_enum)]
    workloads: Vec<Workload>,
    /// The policies to measure [default: those that each workload is meant for]
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    policies: Vec<String>,
    /// How often each scheduler runs each workload.
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Give the guest this many CPUs and use the wall clock [default: one, counting instructions]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=64))]
    cpus: Option<u32>,
    /// Count instructions on those CPUs too. The clock then advances for the work of any of them.
    #[arg(long, requires = "cpus")]
    icount: bool,
    /// Emulate those CPUs on one thread. It distorts latencies, but avoids a crash of old QEMUs.
    #[arg(long, requires = "cpus")]
    take_turns: bool,
    /// Boot no guest, and switch the schedulers of this machine.
    #[arg(long, conflicts_with = "cpus")]
    here: bool,
    /// Make requests, their gaps and shinjuku's slice this many times longer, for a slow machine.
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=1000))]
    stretch: u32,
    /// Do a twentieth of the work: enough to see that it runs, and too little to measure.
    #[arg(long)]
    quick: bool,
    /// Print every sample, as JSON.
    #[arg(long)]
    json: bool,
    /// Inside the guest: one counted clock serves several CPUs.
    #[arg(long, hide = true)]
    shared_clock: bool,
    /// Be one of the two servers of `cores`.
    #[arg(long, hide = true)]
    serve: Option<String>,
}

fn main() -> ExitCode {
    let options = Options::parse();
    let outcome = match &options.serve {
        Some(json) => workloads::serve(json),
        None if options.here => measure(&options),
        None => guest::measure(&options),
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    say(&format!("{error:#}"));
    ExitCode::FAILURE
}

fn say(text: &str) {
    // Ignore errors: the measurement is worth finishing even if standard error is closed.
    let _ = writeln!(io::stderr(), "wappa-sched-bench: {}", text.trim().replace('\n', "; "));
}

fn measure(options: &Options) -> Result<()> {
    let cpus = thread::available_parallelism()?.get();
    let workloads = Workload::choose(&options.workloads, cpus)?;
    subject::check_ready()?;
    let setting = Setting::new(cpus, options.stretch, options.quick, options.shared_clock)?;
    let mut table = Table::new(cpus, options.rounds);
    for workload in workloads {
        let mut subjects = Subject::list(workload, &options.policies);
        workload.prepare(&setting).with_context(|| format!("cannot prepare {workload}"))?;
        for round in 1..=options.rounds {
            say(&format!("{workload}, round {round} of {}", options.rounds));
            for subject in &subjects {
                let figures =
                    subject.with_scheduler(options.stretch, || workload.run(&setting, subject));
                table.add(subject, figures.with_context(|| format!("{workload} on {subject}"))?);
            }
            // Alternate the order, so that a machine that slows down or speeds up favours no
            // subject.
            subjects.reverse();
        }
    }
    let text = if options.json { serde_json::to_string(&table)? } else { table.to_string() };
    Ok(writeln!(io::stdout(), "{}", text.trim_end())?)
}
