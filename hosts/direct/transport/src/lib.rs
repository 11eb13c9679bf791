//! The direct transport: serves a mount's applications through shared memory, beside FUSE.
//!
//! It serves the common, plain cases through [`wappa_core`], and declines the rest. The client then
//! asks the kernel, which knows every rule. `docs/internals/direct.md` explains the design.
//!
//! ```text
//! listener       in the supervisor: admits clients, checks each `peer` and its `confinement`, and
//!                keeps their rings
//! transport      in the server: owns all of the below
//! connections    hears from the listener which clients there are
//! client         one process, and its `handles`, which the `handle_table` keeps for a successor
//! worker         a thread that polls the rings; the `blocking_pool` takes what would hold it up
//! stalls         passes on the requests that wait behind a worker that is held up all the same
//! worker_pool    which workers run, and which of them has each file; the `manager` decides
//! calls          from each request to a call of the core, for its `origin` and along `paths`
//! watches        the inodes that are left to the kernel, since inotify may be watching them
//! yielded        the directories that are left to the kernel for a moment
//! write_caches   what clients have written and the file system has not yet heard of
//! ```
//!
//! Locks are taken in this order: a handle, the core's tree lock, its inode locks, a write cache.

#![deny(unsafe_code)]

mod blocking_pool;
mod calls;
mod client;
mod confinement;
mod connections;
mod counters;
mod handle_table;
mod handles;
mod listener;
mod manager;
mod options;
mod origin;
mod paths;
mod peer;
mod stalls;
mod transport;
mod unchanged;
mod watches;
mod worker;
mod worker_pool;
mod write_caches;
mod yielded;

pub use listener::{Listener, Setup};
pub use options::Options;
pub use transport::Transport;
