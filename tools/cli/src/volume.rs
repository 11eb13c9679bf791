//! `wappa mkfs`, `fsck`, `grow`, `tune` and `inspect`, which pass a job on to the file system that `--fs` names.

use std::process::ExitCode;

use wappa_server::Job;

use crate::file_systems::Choice;

#[derive(clap::Args)]
pub struct Args<T: clap::Args> {
    #[command(flatten)]
    job: T,
    #[command(flatten)]
    choice: Choice,
}

impl<T: clap::Args> Args<T> {
    pub fn run(self, into_job: fn(T) -> Job) -> ExitCode {
        self.choice.run(&into_job(self.job))
    }
}

#[derive(clap::Args)]
pub struct FsckFlags {
    /// fsck(8) passes these on. They change nothing: a check is always complete, and never asks.
    #[arg(short = 'f', short_aliases = ['a', 'p'], hide = true, action = clap::ArgAction::Count)]
    _ignored: u8,
    #[arg(short = 'n', hide = true, conflicts_with = "repair")]
    _no_changes: bool,
}
