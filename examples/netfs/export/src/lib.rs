//! Serves any Wappa file system to netfs clients. This is a whole program for one:
//!
//! ```no_run
//! fn main() -> std::process::ExitCode {
//!     netfs_export::main(&[&memfs::FILE_SYSTEM])
//! }
//! ```
//!
//! Whoever has the key has every right to the files. `docs/guides/netfs.md` says more of what is
//! trusted.
//!
//! This crate is the exported file system's host. `connections` has the limits on who connects,
//! `server` the sessions, `export` the locking, `references` the references and open files, and
//! `rules` the checks of each call.

#![forbid(unsafe_code)]

mod connections;
mod export;
mod key_file;
mod locks;
mod program;
mod references;
mod rules;
mod server;

pub use program::main;
pub use server::Server;
