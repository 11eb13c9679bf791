//! The parts of a run that are processes of their own.
//!
//! With `--host direct` each trial is a process, so that Wappa's subjects have the preloaded library and their peers do not.

use std::env;
use std::path::PathBuf;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use wappa_os::report;

use crate::device::Device;
use crate::inputs::Inputs;
use crate::options::{Options, Plan};
use crate::results::Sample;
use crate::subject::Subject;
use crate::trial::Trial;
use crate::workloads::{ClientTask, Contents, Sources};
use crate::{cpu, program, rounds};

#[derive(Serialize, Deserialize)]
pub enum Job {
    /// It prints its samples.
    Trial {
        subject: &'static Subject,
        device: PathBuf,
        sources: Option<PathBuf>,
    },
    Client(ClientTask),
    /// The server of the subject `null`, on this directory.
    NullServer(PathBuf),
}

impl Job {
    pub fn argument(&self) -> Result<String> {
        Ok(format!("--job={}", serde_json::to_string(self)?))
    }

    pub fn run(self, options: &Options) -> Result<()> {
        let (subject, device, sources) = match self {
            Job::Trial { subject, device, sources } => (subject, device, sources.map(Sources)),
            Job::Client(task) => return task.run(),
            Job::NullServer(dir) => return wappa_fuse::serve_null(&dir),
        };
        cpu::adopt_orphans()?;
        let (plan, device) = (Plan::new(options)?, Device::open(&device, None)?);
        let (contents, interrupted) = (Contents::fresh(), rounds::catch_interruption()?);
        let inputs = Inputs::of(sources.as_ref());
        let samples = Trial::run(&plan, subject, &device, &contents, &inputs, &interrupted);
        Ok(report::print([serde_json::to_string(&samples.context(subject.name)?)?])?)
    }
}

/// Runs this program again, with the same arguments, for one trial.
pub fn run_trial(
    subject: &'static Subject,
    device: &Device,
    sources: Option<&Sources>,
) -> Result<Vec<Sample>> {
    let mut command = program::wappa()?;
    if subject.file_system().is_some() {
        command.args(["run", "--"]).arg(env::current_exe()?);
    }
    let (device, sources) = (device.path().into(), sources.map(|Sources(dir)| dir.clone()));
    command.args(env::args_os().skip(1)).arg(Job::Trial { subject, device, sources }.argument()?);
    let output = command.stdin(Stdio::null()).stderr(Stdio::inherit()).output()?;
    ensure!(output.status.success(), "the trial of {} failed ({})", subject.name, output.status);
    serde_json::from_slice(&output.stdout).context("cannot read a trial's samples")
}
