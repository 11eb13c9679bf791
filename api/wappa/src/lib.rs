//! Write a Linux file system once, in safe Rust, and run it in the kernel or as a program.
//!
//! Implement [`FileSystem`] in a `no_std` crate and declare it:
//!
//! ```
//! use wappa::{Attr, Context, Declaration, Failure, FileSystem, FileType, Ino, Mode, Mount};
//!
//! struct Empty;
//!
//! impl FileSystem for Empty {
//!     fn init(_: &Context, _: &Mount) -> Result<Self, Failure> {
//!         Ok(Empty)
//!     }
//!
//!     fn getattr(&self, _: &Context, ino: Ino) -> wappa::Result<Attr> {
//!         Ok(Attr::new(ino, Mode::new(FileType::Directory, 0o555)))
//!     }
//! }
//!
//! pub static FILE_SYSTEM: Declaration = Declaration::new::<Empty>("empty", "1.0");
//! ```
//!
//! The tools turn that one declaration into a server program and a kernel module. What a file
//! system needs from its surroundings it takes from the services, which behave alike in both:
//! [`block`], [`pages`], [`guard`], [`sync`], [`worker`], [`net`], [`Instant`], [`crc32c`], [`log`]
//! a backing [`Directory`], and `alloc`. A crate that uses `std` gets only the server program.
//!
//! To work with paths in place of inode numbers, implement [`path::PathFileSystem`].

#![no_std]

extern crate alloc;
#[cfg(not(target_os = "none"))]
extern crate std;

mod abilities;
mod args;
mod attr;
mod checksum;
mod context;
mod crc;
mod declaration;
mod directory;
mod error;
mod fs;
mod handover;
mod ids;
mod ioctl;
mod journal;
#[cfg(not(target_os = "none"))]
mod key_file;
mod layer;
mod maintenance;
mod mapping;
mod mount;
mod name_tree;
mod record_mark;
mod restart;
mod size;
mod streamed;
mod subvolume;
mod sys;
mod time;
mod volume;
mod wait;

pub mod block;
pub mod guard;
pub mod net;
pub mod op;
pub mod pages;
pub mod path;
pub mod posix;
pub mod sync;
pub mod worker;

/// What only hosts need. It may change in any release.
#[doc(hidden)]
pub mod host {
    pub use crate::context::Witness;
    pub use crate::ioctl::{Descriptor, ioctl};
    pub use crate::maintenance::{
        GET_UUID, IOCTL_BYTES, MAINTAIN, Maintenance, SCRUB, TUNE, pack, unpack,
    };
    pub use crate::name_tree::NameTree;
    #[cfg(not(target_os = "none"))]
    pub use crate::net::refusal::{has_wanted_network, refuse_network};
    pub use crate::op::observed::{Observer, observed};
    pub use crate::pages::transfer::Ledger;
    pub use crate::record_mark::{
        RECORD_FORMAT, RECORD_KEYS, RECORD_OFF_KEY, check_recorder, lacks_recorder,
    };
    pub use crate::restart::{Record, Records, Restart};
    pub use crate::size::{SizeError, parse_size};
    pub use crate::subvolume::requests::{
        CHANGE_SUBVOLUME, Change, Changes, HAS_WRITER, Named, PlannedMove, QUERY_SUBVOLUMES, Query,
        RelativePath,
    };
    pub use crate::sys::PageMemory;
    #[cfg(not(any(target_os = "none", feature = "shuttle")))]
    pub use crate::sys::pause::{pause_workers, resume_workers};
    pub use crate::wait::{Outcome, Pending, Waiter, block_on};
    #[cfg(not(target_os = "none"))]
    pub use crate::{key_file::read_key, pages::seals::begin_request, sys::verify_memory};
}

pub use args::{
    Access, Caching, DirEntry, Fallocate, Lock, LockKind, NewInode, OpenFlags, PrivateChange,
    Ready, Rename, RenameMode, Seek, SyncLevel, Xattr, XattrMode,
};
pub use attr::{Attr, FileType, InodeFlags, Mode, SetAttr, StatFs};
pub use checksum::Checksum;
pub use context::{Caller, Context, Process, Recorder};
pub use crc::crc32c;
pub use declaration::Declaration;
pub use directory::{BackingFile, Directory};
pub use error::{Errno, Failure, Result};
pub use fs::FileSystem;
pub use handover::{Handover, State, Takeover};
pub use ids::{DeviceNumber, Handle, Ino, Name};
pub use journal::{Backlog, CompletedCall, Journal};
pub use layer::{Layer, Layered};
pub use log;
pub use maintenance::{Scrubbed, Tune};
pub use mapping::{Completion, Extent, Mapping, Span};
pub use mount::{Config, DataPath, Features, Invalidate, Mount, Options, Start};
pub use streamed::{Streamed, Transform, streamed};
pub use subvolume::{ChangedPaths, CopyOptions, Difference, Move, Moves, Subvolume};
pub use time::{Instant, Timestamp};
pub use volume::{Check, Fact, Format, Grow, Grown, Report};
