//! Serves a Wappa file system through FUSE.
//!
//! [`mount`] makes the mount, and a [`Session`] joins its [`Connection`] to a file system:
//!
//! ```text
//! connection   what the kernel and we have agreed on, and so must outlive any one server:
//!              settings, `references` to inodes, `open_files`, `lock_waits`
//! pool         the threads, and which of them waits for the next request
//! session      from a request's bytes (`abi`, `request`) to its `reply`, and the end of it all
//! calls        what each request means, under `inode_locks` and the rules of `wappa::posix`
//! callers      what `/proc` adds to the little that a request says of its caller
//! free_space   when cached writes need a reservation, for the `system_call` behind them
//! sampling     which of them are checked before that
//! idle_commit  what stands in for `sync` where the kernel does not pass that on
//! handover     passing the connection to a successor, once the `door` is closed
//! succession   taking it from a server that has died, with each request's earlier `attempt`
//! sharing      taking turns with another door, whose requests each make a `visit`
//! watchers     who may be watching an inode, of which that door has to know
//! notifier     what the file system has to tell the kernel's caches
//! ```
//!
//! `docs/reference/semantics.md` lists what the protocol cannot carry.

#![forbid(unsafe_code)]

mod abi;
mod attempt;
mod callers;
mod calls;
mod clock;
mod connection;
mod descriptor;
mod door;
mod free_space;
#[cfg(test)]
mod fuzz;
mod handover;
mod idle_commit;
mod inode_locks;
mod kernel;
mod latencies;
mod lock_waits;
mod mounting;
mod notifier;
mod open_files;
mod pool;
mod references;
mod reply;
mod request;
mod sampling;
mod session;
mod sharing;
mod succession;
mod system_call;
mod visit;
mod watchers;

pub use abi::op as opcodes;
pub use abi::op::name as opcode_name;
pub use calls::open_flags;
pub use connection::{Connection, Settings, has_requests, mount};
pub use mounting::{MountRequest, Unmount, unmount};
pub use notifier::Notifier;
pub use session::Session;
pub use sharing::{Footprint, OtherDoor, Turn};
pub use succession::{as_shadow, forget_id, refuse_all, waits_for_others};
pub use visit::{Pin, Visit, Visitor};
pub use watchers::Watcher;
