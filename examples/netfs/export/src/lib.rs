//! Serves any Wappa file system to netfs clients. This is a whole program for one:
//!
//! ```no_run
//! fn main() -> std::process::ExitCode {
//!     netfs_export::main(&[&memfs::FILE_SYSTEM])
//! }
//! ```
//!
//! Whoever can connect has every right to the files. `docs/netfs.md` says more of what is trusted.
//!
//! To the exported file system, this is the host. `server` has the connections and sessions, `export`
//! the locking, `holdings` the references and open files, and `rules` the checks of each call.

#![forbid(unsafe_code)]

mod export;
mod holdings;
mod program;
mod rules;
mod server;

pub use program::main;
pub use server::Server;
