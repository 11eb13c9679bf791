//! `wappa vm`.

use std::env;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use wappa_lab::{Kernel, Lab, Payload, VmOptions};
use wappa_server::report;

use crate::file_systems::BUILT_IN;
use crate::{prov, sched};

/// As with `env` and `timeout`, this status says that the fault is not the command's.
const OWN_FAILURE: u8 = 125;

#[derive(clap::Args)]
pub struct Args {
    /// Also build and install the module of this file system crate.
    #[arg(long, value_name = "CRATE_DIR")]
    fs: Vec<PathBuf>,
    /// Also build and install the module of this scheduler crate. It needs `--kernel latest`.
    #[arg(long, value_name = "CRATE_DIR")]
    sched: Vec<PathBuf>,
    #[command(flatten)]
    machine: VmOptions,
}

pub fn run(args: &Args) -> ExitCode {
    ExitCode::from(boot(args).unwrap_or_else(|error| {
        report::error(&error);
        OWN_FAILURE
    }))
}

fn boot(args: &Args) -> Result<u8> {
    let lab = Lab::new()?;
    let kernel = args.machine.kernel;
    // This goes first, so that a scheduler for the wrong kernel is refused at once.
    let schedulers = sched::payload(&lab, kernel, &args.sched)?;
    let mut payload = payload(&lab, kernel, &args.fs)?;
    payload.modules.extend(schedulers.modules);
    payload.helpers.extend(schedulers.helpers);
    lab.run(&args.machine, &payload)
}

/// Builds what a guest gets: this program, the tracker, and modules of the built-in file systems and of `crates`.
pub fn payload(lab: &Lab, kernel: Kernel, crates: &[PathBuf]) -> Result<Payload> {
    let built_in = BUILT_IN.iter().map(|built_in| lab.source_dir().join(built_in.crate_dir));
    let mut modules = vec![lab.host_module(kernel)?];
    for crate_dir in built_in.chain(crates.iter().cloned()) {
        let module = lab.file_system_module(&crate_dir, kernel)?;
        // A crate of the user's takes the place of a built-in one with its name.
        modules.retain(|earlier| earlier.file_name() != module.file_name());
        modules.push(module);
    }
    Ok(Payload {
        wappa: Some(env::current_exe()?),
        helpers: vec![prov::tracker_program()?],
        modules,
    })
}
