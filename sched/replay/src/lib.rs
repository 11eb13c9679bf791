//! Runs a recording of a scheduling policy again in user space, and stops at the first difference.
//!
//! The policy gets the recorded calls, takes its locks in the recorded order, and reads the recorded
//! values from its gauges. Its steps and answers must then be the recorded ones.

mod recording;
mod replayer;
mod sequencer;

use std::env;
use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result};
use wappa_sched::Declaration;

pub use crate::recording::Recording;

/// Replays `recording` under `policy`, and prints the verdict. A difference is an error.
pub fn run(recording: Recording, policy: &Declaration) -> Result<()> {
    let caveat = recording.caveat();
    let calls = recording.replay(policy)?;
    Ok(writeln!(io::stdout(), "{caveat}{calls} calls went as recorded")?)
}

/// The whole of a program that replays the file named by its argument.
pub fn main(policy: &Declaration) -> ExitCode {
    let path = env::args_os().nth(1).context("name the recording to replay");
    let Err(error) = path.and_then(|path| run(Recording::open(Path::new(&path))?, policy)) else {
        return ExitCode::SUCCESS;
    };
    let _ = writeln!(io::stderr(), "wappa: {error:#}");
    ExitCode::FAILURE
}
