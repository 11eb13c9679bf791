//! Serves a Wappa file system through FUSE.
//!
//! This is a transport over [`wappa_core`]. It decodes the kernel's requests, has the core carry them
//! out, and keeps the kernel's caches right. [`mount`] makes the mount, and a [`Session`] joins its
//! [`Connection`] to a file system.
//!
//! ```text
//! connection   what the kernel and we have agreed on, which must outlive any one server
//! pool         the threads, and which of them waits for the next request
//! session      from a request's bytes (`abi`, `request`) to its `reply`, and the end of it all
//! calls        from each kind of request to a call of the core, and back
//! parked       the requests that wait without a thread
//! passthrough  the backing files, whose data the kernel moves by itself
//! pollers      the open files on which programs wait in `poll`
//! free_space   when cached writes need a reservation, for the `system_call` behind them
//! sampling     which of them are checked before that
//! notifier     tells the kernel to drop what it has cached
//! handover     passes the connection to a successor, in an upgrade
//! recovery     takes it over from a server that has died
//! null         a server that does nothing, for the benchmark
//! ```
//!
//! `docs/reference/semantics.md` lists what the protocol cannot carry.

#![deny(unsafe_code)]

mod abi;
mod calls;
mod connection;
mod descriptor;
mod free_space;
#[cfg(test)]
mod fuzz;
mod handover;
mod latencies;
mod leaks;
mod mounting;
mod notifier;
mod null;
mod parked;
mod passthrough;
mod pollers;
mod pool;
mod recovery;
mod reply;
mod request;
mod sampling;
mod session;
mod system_call;

pub use calls::{opcode_name, waits_for_others};
pub use connection::{Connection, Settings, has_requests, mount};
pub use mounting::{MountRequest, Unmount, unmount};
pub use notifier::Notifier;
pub use null::serve_null;
pub use pool::prepare_buffers;
pub use recovery::{as_shadow, refuse_all};
pub use session::{Served, Session};
