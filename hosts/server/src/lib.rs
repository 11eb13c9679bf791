//! Makes a program of a file system.
//!
//! ```no_run
//! # fn example(declaration: &wappa::Declaration) -> std::process::ExitCode {
//! wappa_server::main(declaration)
//! # }
//! ```
//!
//! That program has the subcommands of [`Job`], and is what `wappa --fs PATH`
//! runs. For the file systems built into it, `wappa` calls [`Job::run`] instead.
//!
//! A mount is three processes of such programs: a `supervisor` that stays, a `server` that runs the
//! file system until an upgrade or a `recovery` replaces it, and a standby. They talk over a `link`.

mod apart;
mod child;
mod command_line;
mod detach;
mod device;
mod job;
mod journal;
mod launch;
mod link;
mod mount;
mod oom;
mod options;
mod recovery;
mod server;
mod signals;
mod supervisor;
mod vigil;

pub mod control;
pub mod reports;

use std::process::ExitCode;

pub use command_line::parse_arguments;
pub use detach::is_detached;
pub use job::Job;
pub use mount::{MountArgs, mount_point};
pub use options::{MountOptions, split_options};

/// Runs the job that the command line names, for this file system.
pub fn main(declaration: &wappa::Declaration) -> ExitCode {
    parse_arguments::<Job>(std::env::args_os().collect())
        .map_or_else(|status| status, |job| job.run(declaration))
}
