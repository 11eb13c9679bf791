//! `wappa sched`. `docs/guides/schedulers.md` is the user's view.

mod host;
mod lifecycle;
mod reservation;
mod status;

use std::ffi::OsString;
use std::io;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{self, ExitCode};

use anyhow::{Context, Result};
use wappa_lab::Lab;
use wappa_os::report;

pub use self::status::Status;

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
        Command::Run { command } => return exec_under_policy(command),
    }
    Ok(ExitCode::SUCCESS)
}

/// Returns only if the program cannot be run, with the status that a shell gives for that.
fn exec_under_policy(command: &[OsString]) -> Result<ExitCode> {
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

pub fn attach_program() -> Result<PathBuf> {
    Lab::helper(ATTACH_PROGRAM, ATTACH_PROGRAM)
}

/// The crate of a built-in policy.
pub fn crate_dir(lab: &Lab, name: &str) -> PathBuf {
    lab.source_dir().join("sched").join(name)
}
