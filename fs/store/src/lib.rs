//! An ordered, transactional key-value store on a block device, with an allocator for the rest of
//! the device. A file system that keeps its metadata here is crash-consistent without a journal of
//! its own.
//!
//! A copy-on-write B+tree is the *checkpoint*, and a redo *log* holds the transactions since.
//! After a power cut the store is the last checkpoint plus a prefix of the log, so it is as it was
//! after some transaction, and no earlier than the last [`Store::sync`].
//!
//! Transactions are atomic and ordered, but not isolated: a reader may see one half applied.
//! Whoever reads an item in order to change it must hold a lock of their own.
//!
//! `docs/internals/format.md` has the bytes, and `docs/internals/store.md` the design.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod apply;
mod audit;
mod background;
mod boundaries;
mod cache;
mod census;
mod checkpoint;
mod disk;
mod engine;
mod error;
mod group;
mod grow;
mod handover;
mod identity;
mod inspect;
mod key;
mod keyspaces;
mod layout;
mod log;
mod memory;
mod numbers;
mod open;
#[doc(hidden)]
pub mod planted;
mod salvage;
mod shares;
mod space;
mod store;
mod superblock;
mod transaction;
mod tree;
mod view;
mod walk;

pub use audit::Audit;
pub use group::Group;
pub use key::{Key, Keyspace};
pub use layout::{BLOCK_BYTES, Run};
pub use shares::Sharing;
pub use space::{Need, Usage};
pub use store::Store;
pub use superblock::Schema;
pub use transaction::{Transaction, Tree};
