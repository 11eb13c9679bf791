//! wappafs: a general-purpose file system on the mapped data path.
//!
//! Inodes, directory entries, extents and extended attributes are items in a
//! [`Store`](wappa_store::Store), and every call that changes a name is one transaction. So there
//! is no cache, journal or recovery code here, and next to no state.
//!
//! The host serialises changes to a directory. What it does not serialise, such as the end of a
//! write against a `chmod`, is kept apart by a lock for each inode.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod calls;
mod check;
mod checksums;
mod completion;
mod data;
mod directory;
mod extents;
mod format;
mod handover;
mod inline;
mod inodes;
mod inspect;
mod locks;
mod names;
mod numbers;
mod orphans;
mod overwrites;
mod position;
mod preallocated;
mod private;
mod resize;
mod scrub;
mod sharing;
mod subvolumes;
mod sweeper;
mod volume;
mod xattrs;

pub use calls::WappaFs;

/// The declaration of wappafs.
pub static FILE_SYSTEM: wappa::Declaration =
    wappa::Declaration::new::<WappaFs>(format::SCHEMA.name, env!("CARGO_PKG_VERSION"))
        .on_device()
        .with_options(&["commit", "data", "discard", "norecovery"]);
