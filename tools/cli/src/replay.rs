//! `wappa replay`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use wappa_server::{Job, ReplayArgs};

use crate::file_systems::Choice;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    job: ReplayArgs,
    /// The file system to run: a built-in one, a server program or a crate [default: the recorded one]
    #[arg(long, value_name = "NAME|PATH")]
    fs: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let choice = match args.fs {
        Some(fs) => Choice { fs },
        None if args.job.list => Choice { fs: "wappafs".into() },
        None => {
            // A trace may come from anywhere, so it never chooses a program.
            let name = args.job.file_system()?;
            let choice = Choice { fs: name.clone().into() };
            ensure!(
                choice.built_in().is_some(),
                "the trace is of {name:?}; give its crate or its server program with --fs"
            );
            choice
        }
    };
    Ok(choice.run(&Job::Replay(args.job)))
}
