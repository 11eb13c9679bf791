//! `wappa sched`. `docs/schedulers.md` is the user's view.

mod host;
mod lifecycle;
mod status;

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{self, ExitCode};
use std::{env, io};

use anyhow::{Context, Result};
use wappa_lab::{Kernel, Lab, Payload};
use wappa_server::report;

use self::status::Status;

/// The policies under `sched/`.
pub const BUILT_IN: [&str; 4] = ["wfq", "shinjuku", "locality", "arbiter"];
const ATTACH_PROGRAM: &str = "wappa-sched-attach";

const SCHED_EXT: libc::c_int = 7;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Put the whole system, or only chosen programs, under a policy.
    Start(lifecycle::Start),
    /// Replace the policy with another version of itself, while all tasks keep running.
    Upgrade(lifecycle::Upgrade),
    /// Give every task back to the default scheduler.
    Stop,
    /// Show the policy that runs, or why the last one ended.
    Status {
        /// Print one JSON object.
        #[arg(long)]
        json: bool,
    },
    /// Run a program, and all that it starts, under the policy.
    Run {
        /// The program and its arguments. No shell reads them.
        #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
        command: Vec<OsString>,
    },
}

pub fn run(command: &Command) -> Result<ExitCode> {
    host::require_sched_ext()?;
    match command {
        Command::Start(args) => lifecycle::start(args)?,
        Command::Upgrade(args) => lifecycle::upgrade(args)?,
        Command::Stop => lifecycle::stop()?,
        Command::Status { json } => Status::read()?.print(*json)?,
        Command::Run { command } => return become_under_policy(command),
    }
    Ok(ExitCode::SUCCESS)
}

/// Returns only if the program cannot be run, with the status that a shell gives for that.
fn become_under_policy(command: &[OsString]) -> Result<ExitCode> {
    let (program, arguments) = command.split_first().context("name a program to run")?;
    Status::read()?.require_running()?;
    // SAFETY: the parameters are valid, and the call touches no other memory.
    if unsafe { libc::sched_setscheduler(0, SCHED_EXT, &libc::sched_param { sched_priority: 0 }) }
        < 0
    {
        return Err(io::Error::last_os_error()).context("cannot join the policy");
    }
    let error = process::Command::new(program).args(arguments).exec();
    let status = if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 };
    report::error(&anyhow::Error::new(error).context(format!("cannot run {}", program.display())));
    Ok(status.into())
}

/// The one beside this program, or else one that is built now.
fn attach_program() -> Result<PathBuf> {
    let beside = env::current_exe()?.with_file_name(ATTACH_PROGRAM);
    if beside.exists() { Ok(beside) } else { Lab::new()?.workspace_program(ATTACH_PROGRAM) }
}

/// Builds what a guest needs for the built-in policies and those in `crates`.
pub fn payload(lab: &Lab, kernel: Kernel, crates: &[PathBuf]) -> Result<Payload> {
    if !kernel.has_sched_ext() && crates.is_empty() {
        return Ok(Payload::default());
    }
    let mut modules = vec![lab.policy_host_module(kernel)?];
    let built_in = BUILT_IN.map(|name| lab.source_dir().join("sched").join(name));
    for crate_dir in built_in.iter().chain(crates) {
        let module = lab.policy_module(crate_dir, kernel)?;
        modules.retain(|built_in| built_in.file_name() != module.file_name());
        modules.push(module);
    }
    Ok(Payload { wappa: None, helpers: vec![attach_program()?], modules })
}
