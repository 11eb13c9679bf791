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
#[cfg(doc)]
use crate::FileSystem;
use crate::{
    Access, Completion, CopyOptions, Fallocate, Handle, Ino, Lock, Moves, Name, NewInode,
    OpenFlags, Rename, Seek, SetAttr, Span, SyncLevel, Tune, XattrMode,
};

crate::fs::define_op! {
    /// A call on a running [`FileSystem`], whose methods describe the variants.
    ///
    /// Where a method takes a buffer or a callback, `len` or `limit` says how much is wanted. What
    /// sets a mount up (`format`, `check`, `init` and `config`) is not an `Op`.
    #[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
    #[non_exhaustive]
    #[expect(missing_docs, reason = "the fields are the methods' arguments")]
}

impl Op<'_> {
    /// The longest `Read`. A longer one fails with `EINVAL`.
    pub const MAX_READ_BYTES: u32 = 8 << 20;
    /// The most that a `Readdir` or a `PrivateScan` returns, whatever its limit.
    pub const MAX_ITEMS: u32 = 4096;
}
