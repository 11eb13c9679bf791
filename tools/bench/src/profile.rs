//! Sampling the whole machine with perf, for the length of one timed phase.
//!
//! The samples are taken by a timer, so in a guest that counts instructions they show where the
//! instructions go.

use std::io::Read;
use std::process::{Child, Stdio};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;
use wappa_os::report;

use crate::program;

/// A prime, so that the timer does not fall in step with a loop.
const PERIOD_NS: &str = "49999";

pub struct Profile {
    perf: Child,
    dir: TempDir,
}

impl Profile {
    /// Returns once samples are being taken.
    pub fn start() -> Result<Self> {
        let dir = tempfile::tempdir()?;
        let mut command = program::command("perf")?;
        command.args(["record", "--quiet", "--all-cpus", "--no-buildid", "--no-bpf-event"]);
        command.args([
            "--event=cpu-clock",
            "--count",
            PERIOD_NS,
            "--mmap-pages=16M",
            "--output=perf.data",
        ]);
        // Perf records while this shell lives: from its one line until its input ends.
        command.args(["--", "sh", "-c", "echo; read -r _ || true"]).current_dir(&dir);
        let mut perf = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let started = perf.stdout.take().and_then(|mut out| out.read_exact(&mut [0]).ok());
        started.context("perf did not start; see its message above")?;
        Ok(Self { perf, dir })
    }

    /// Stops, and prints the share of each function.
    pub fn show(mut self, heading: &str) -> Result<()> {
        ensure!(self.perf.wait()?.success(), "perf failed; see its message above");
        let mut command = program::command("perf")?;
        command.args([
            "report",
            "--stdio",
            "--quiet",
            "--sort=dso,symbol",
            "--kallsyms=/proc/kallsyms",
        ]);
        let shares = program::run(command.arg("--percent-limit=0.3").current_dir(&self.dir))?;
        let shares = shares.lines().map(str::trim_end).filter(|line| !line.is_empty());
        Ok(report::print([heading].into_iter().chain(shares).chain([""]))?)
    }
}
