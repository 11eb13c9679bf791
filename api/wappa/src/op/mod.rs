//! Calls and their results as plain data, for logs, traces, rings, networks and tests.
//!
//! An [`Op`] is a call, a [`Reply`] its result, and a [`ContextRecord`] everything else that it
//! depended on. Each is a [`Message`], with one versioned encoding.
//!
//! ```
//! use wappa::Ino;
//! use wappa::op::{Message, Op};
//!
//! let op = Op::Write { ino: Ino(7), offset: 0, data: b"hello" };
//! let bytes = op.encode()?;
//! assert_eq!(Op::decode(&bytes)?, op);
//! # Ok::<(), wappa::Errno>(())
//! ```

mod apply;
mod encoding;
pub(crate) mod observed;
mod record;
mod reply;
#[doc(hidden)]
pub mod trace;

use serde::{Deserialize, Serialize};

pub use self::encoding::{Message, VERSION};
pub use self::record::{ContextRecord, Record};
pub use self::reply::{Entry, PrivateItem, Reply};
use crate::{
    Access, Completion, Fallocate, Handle, Ino, Lock, Name, NewInode, OpenFlags, Rename, Seek,
    SetAttr, Span, SyncLevel, XattrMode,
};

/// A call on a running [`FileSystem`](crate::FileSystem), whose methods describe the variants.
///
/// Where a method takes a buffer or a callback, `len` or `limit` says how much is wanted. What
/// sets a mount up (`format`, `check`, `init` and `config`) is not an `Op`.
// The order of the variants is the encoding: add new ones at the end.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
#[expect(missing_docs, reason = "variants and fields are the trait's methods and arguments")]
#[rustfmt::skip]
pub enum Op<'a> {
    Destroy,
    Remount { read_only: bool, options: &'a str },
    Lookup { dir: Ino, name: Name<'a> },
    Parent { ino: Ino },
    Forget { ino: Ino },
    Getattr { ino: Ino },
    Setattr { ino: Ino, changes: SetAttr },
    Readlink { ino: Ino },
    Mknod { dir: Ino, name: Name<'a>, new: NewInode },
    Mkdir { dir: Ino, name: Name<'a>, new: NewInode },
    Symlink { dir: Ino, name: Name<'a>, new: NewInode, target: &'a [u8] },
    Create { dir: Ino, name: Name<'a>, new: NewInode, flags: OpenFlags },
    Tmpfile { dir: Ino, new: NewInode },
    Link { ino: Ino, dir: Ino, name: Name<'a> },
    Unlink { dir: Ino, name: Name<'a> },
    Rmdir { dir: Ino, name: Name<'a> },
    Rename(Rename<'a>),
    Open { ino: Ino, flags: OpenFlags },
    Flush { ino: Ino, handle: Handle },
    Release { ino: Ino, handle: Handle, flags: OpenFlags },
    Fsync { ino: Ino, data_only: bool },
    Opendir { dir: Ino },
    Readdir { dir: Ino, handle: Handle, position: u64, limit: u32 },
    Releasedir { dir: Ino, handle: Handle },
    Fsyncdir { dir: Ino, data_only: bool },
    Sync(SyncLevel),
    Shutdown,
    Statfs,
    Trim { span: Span, min_bytes: u64 },
    Getxattr { ino: Ino, name: &'a [u8] },
    Setxattr {
        ino: Ino,
        name: &'a [u8],
        #[serde(with = "serde_bytes")] value: &'a [u8],
        mode: XattrMode,
    },
    Listxattr { ino: Ino },
    Removexattr { ino: Ino, name: &'a [u8] },
    Access { ino: Ino, wanted: Access },
    Getlk { ino: Ino, lock: Lock },
    Setlk { ino: Ino, lock: Lock },
    Ioctl { ino: Ino, command: u32, #[serde(with = "serde_bytes")] data: &'a [u8] },
    Fallocate { ino: Ino, span: Span, how: Fallocate },
    Read { ino: Ino, offset: u64, len: u32 },
    Write { ino: Ino, offset: u64, #[serde(with = "serde_bytes")] data: &'a [u8] },
    Seek { ino: Ino, offset: u64, target: Seek },
    Map { ino: Ino, span: Span },
    Reserve { ino: Ino, span: Span },
    Unreserve { ino: Ino, span: Span },
    Allocate { ino: Ino, span: Span },
    Written { ino: Ino, completion: Completion },
    PrivateCommit,
    PrivateScan { first: u128, last: u128, limit: u32 },
    Shrink { pages: u64 },
    Counters,
    Thaw,
}

impl Op<'_> {
    /// The longest `Read`. A longer one fails with `EINVAL`.
    pub const MAX_READ_BYTES: u32 = 8 << 20;
    /// The most that a `Readdir` or a `PrivateScan` returns, whatever its limit.
    pub const MAX_ITEMS: u32 = 4096;
}
