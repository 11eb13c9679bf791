//! The core of the hosts that run in user space.
//!
//! A transport (FUSE, the direct host's rings, or the test kit) decodes a request and passes it to
//! the mount's [`Core`]. The core gives it a [`Request`], whose methods are the POSIX calls. They
//! take the inode locks, count the references, apply the rules of [`wappa::posix`], and finish the
//! work of a server that died in the middle of the same request.
//!
//! ```text
//! mount        the `Core`: the file system, its policy, and the start and end of a request
//! attempt      one attempt at a request, and the mark that it leaves for a later one
//! request      what a transport holds while it serves one
//! calls        the POSIX calls
//! waits        calls that wait for a future, and the signals that interrupt them
//! inode_locks  the exclusion that the `FileSystem` trait promises
//! references   who refers to each inode, and so when the file system may forget it
//! open_files   the files that the kernel has open
//! direct       what the core needs from the direct transport, if the mount has one
//! gate         holds new requests back during an upgrade
//! recovery     a server's duties after its predecessor has died
//! suspects     the requests that may be what kills the servers
//! idle_commit  stands in for `sync` where the kernel does not pass that on
//! callers      what `/proc` tells of a caller, and `watchers` of its inotify watches
//! clock        the time that the kernel would give a file
//! ```
//!
//! Permissions, file types and rename loops are checked before a call gets here: by the kernel for
//! FUSE, and by the direct transport for the rings.

#![deny(unsafe_code)]

mod attempt;
pub mod callers;
mod calls;
mod clock;
mod direct;
mod gate;
mod idle_commit;
mod inode_locks;
pub mod kernel;
mod mount;
mod open_files;
mod recovery;
mod references;
mod request;
mod suspects;
mod waits;
mod watchers;

pub use attempt::{Attempt, Effect, Header, RESENT};
pub use calls::{Emit, Reference, SetAttrOptions, WriteOptions, Written, open_flags};
pub use direct::DirectTransport;
pub use gate::Gate;
pub use inode_locks::{SharedLock, stripe};
pub use mount::{Core, ENOTCONN, Policy};
pub use open_files::{OpenFile, OpenFiles, Writes};
pub use recovery::forget_id;
pub use references::Holder;
pub use request::Request;
pub use watchers::Watcher;
