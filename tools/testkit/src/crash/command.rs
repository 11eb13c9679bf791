//! The explorer's command line.

use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;

use clap::{Parser, value_parser};
use wappa::{Declaration, Options};

use super::{Explorer, Tally};
use crate::model::Rig;

const LONG_STEPS: usize = 60;
const WORKLOADS_BETWEEN_REPORTS: u64 = 64;

/// The arguments of `wappa crashtest`.
#[derive(Debug, PartialEq, Parser)]
#[group(skip)]
pub struct Args {
    /// Try every sequence of up to this many operations.
    #[arg(long, default_value_t = 2, value_name = "N", value_parser = value_parser!(u8).range(1..=2))]
    depth: u8,
    /// Then so many longer, random ones.
    #[arg(long, default_value_t = 100, value_name = "N", value_parser = value_parser!(u32).range(..=10_000_000))]
    long: u32,
    /// Run only about one in N workloads.
    #[arg(long, default_value_t = 1, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    one_in: u32,
    /// Picks those workloads, and the writes that each cut loses.
    #[arg(long, default_value_t = 0, value_name = "N")]
    seed: u32,
    /// Run only the workload that a failure named.
    #[arg(long, value_name = "NUMBER")]
    workload: Option<u32>,
    /// The file system's mount options, separated by commas.
    #[arg(long, short, default_value = "", hide_default_value = true, value_name = "OPTS")]
    options: String,
    /// The version of the disk format [default: the newest].
    #[arg(long, value_name = "VERSION")]
    format: Option<u32>,
    /// Convert the volume to the newest format during the longer workloads.
    #[arg(long, requires = "format")]
    upgrade_format: bool,
    /// The size of the simulated disk. On a small one the log soon wraps.
    #[arg(long, default_value_t = 16, value_name = "MIB", value_parser = value_parser!(u32).range(1..))]
    disk_mib: u32,
    /// How many workloads run at once [default: one for each processor].
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
}

/// The `main` of a program that explores one file system.
pub fn main(declaration: &'static Declaration) -> ExitCode {
    Args::parse().run(declaration)
}

impl Args {
    /// Explores, and prints the tally or the first fault.
    pub fn run(&self, declaration: &'static Declaration) -> ExitCode {
        let (status, written) = match self.explore(declaration) {
            Ok(Tally { workloads, states }) => {
                let line = format!("{workloads} workloads and {states} crash states passed");
                (ExitCode::SUCCESS, writeln!(io::stdout(), "{line}"))
            }
            Err(why) => (ExitCode::FAILURE, writeln!(io::stderr(), "wappa: {}", why.trim_end())),
        };
        written.map_or(ExitCode::FAILURE, |()| status)
    }

    /// The command line that gives these arguments to [`main`].
    pub fn to_arguments(&self) -> Vec<String> {
        let Args {
            depth,
            long,
            one_in,
            seed,
            workload,
            options,
            disk_mib,
            threads,
            format,
            upgrade_format,
        } = self;
        let mut arguments = vec![
            format!("--depth={depth}"),
            format!("--long={long}"),
            format!("--one-in={one_in}"),
            format!("--seed={seed}"),
            format!("--options={options}"),
            format!("--disk-mib={disk_mib}"),
        ];
        arguments.extend(workload.map(|number| format!("--workload={number}")));
        arguments.extend(format.map(|version| format!("--format={version}")));
        arguments.extend(upgrade_format.then(|| "--upgrade-format".into()));
        arguments.extend(threads.map(|count| format!("--threads={count}")));
        arguments
    }

    fn explore(&self, declaration: &'static Declaration) -> Result<Tally, String> {
        if !declaration.needs_device() {
            return Err(format!("{} has no disk; name a file system that has", declaration.name()));
        }
        declaration.check_options(&Options::new(&*self.options)).map_err(|why| why.to_string())?;
        let mut rig = Rig::new(declaration);
        (rig.disk_bytes, rig.steps) = (u64::from(self.disk_mib) << 20, LONG_STEPS);
        rig.options = self.options.clone();
        (rig.format, rig.upgrades_format) = (self.format, self.upgrade_format);
        (rig.shares_blocks, rig.subvolumes) = (true, true);
        rig.try_mounting()?;

        let mut explorer = Explorer::new(&rig);
        (explorer.depth, explorer.long) = (self.depth, self.long.into());
        (explorer.one_in, explorer.seed) = (self.one_in.into(), self.seed.into());
        explorer.threads = self.threads.map_or(explorer.threads, usize::from);
        let numbers = self.workload.map_or_else(|| explorer.chosen(), |only| vec![only.into()]);
        if numbers.is_empty() {
            return Err("that picks no workload; give --one-in a smaller number".into());
        }
        let on_terminal = io::stderr().is_terminal();
        let outcome = explorer.run_these(&numbers, &|Tally { workloads, states }| {
            if on_terminal && workloads.is_multiple_of(WORKLOADS_BETWEEN_REPORTS) {
                eprint!("\r{workloads} of {} workloads, {states} crash states", numbers.len());
            }
        });
        if on_terminal {
            eprint!("\r\x1b[K");
        }
        outcome.map_err(|fault| fault.to_string())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arguments_survive_the_trip_through_a_command_line() {
        let args = Args::parse_from(["x", "--one-in", "9", "-o", "a=b,-c d", "--workload", "3"]);
        assert_eq!(Args::parse_from([vec!["x".into()], args.to_arguments()].concat()), args);
    }
}
