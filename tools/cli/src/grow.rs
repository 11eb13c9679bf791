//! `wappa grow`.

use std::process::ExitCode;

use wappa_server::{GrowArgs, Job};

use crate::file_systems::Choice;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    job: GrowArgs,
    #[command(flatten)]
    choice: Choice,
}

pub fn run(args: Args) -> ExitCode {
    args.choice.run(&Job::Grow(args.job))
}
