//! The direct door: serves a mount's applications through shared memory, beside FUSE.
//!
//! It serves the common, plain cases, and declines the rest. The client then asks the kernel, which
//! knows every rule. `docs/guides/direct.md` has the whole story.
//!
//! ```text
//! lobby         in the supervisor: admits clients, checks each `peer` and its `confinement`, and
//!               keeps their rings
//! door          in the server: all of the below, and how it begins and ends
//! reception     hears from the lobby who is there
//! client        one process, and its `handles`, which the `ledger` keeps for a successor
//! worker        a thread that watches the rings; the `waiters` take what would hold it up
//! relief        does the same for those who wait behind a worker that is held up all the same
//! crew          which workers run, and which of them has each file; the `manager` decides
//! calls         what each request means, along `paths` and in its `turns`
//! watches       the inodes that are left to the kernel, since inotify may be watching them
//! write_caches  what clients have written and the file system has not yet heard of
//! ```
//!
//! Locks are taken in this order: a handle, the shape of the tree, inodes' turns, a write cache.

#![deny(unsafe_code)]

mod calls;
mod client;
mod confinement;
mod counters;
mod crew;
mod door;
mod handles;
mod ledger;
mod lobby;
mod manager;
mod options;
mod paths;
mod peer;
mod reception;
mod relief;
mod turns;
mod waiters;
mod watches;
mod worker;
mod write_caches;

pub use door::Door;
pub use lobby::{Lobby, Setup};
pub use options::Options;
