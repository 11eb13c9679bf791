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
//! A mount is four processes of such a program. The supervisor (`supervisor.rs`) holds the mount,
//! and has a standby supervisor to follow it (`succession.rs`).
//! The server (`server.rs`) runs the file system until an upgrade or a recovery (`recovery.rs`)
//! replaces it. The standby is a second server that waits to take over. The supervisor talks to each
//! server over a socket (`link.rs`), and to the `wappa` command over another ([`control`]).

mod blame;
mod call_report;
mod child;
mod command_line;
mod detach;
mod device;
mod isolated;
mod job;
mod journal;
mod launch;
mod link;
mod mount;
mod oom;
mod options;
mod process;
mod recovery;
mod server;
mod signals;
mod standby_supervisor;
mod stateless;
#[cfg(debug_assertions)]
mod stress;
mod succession;
mod supervisor;
mod totals;
mod warm_up;
mod watchdog;

pub mod control;
pub mod reports;
pub mod source;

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
