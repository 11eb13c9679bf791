//! What client and server say to each other.
//!
//! ```text
//! client: Hello            Request         Request         …
//! server:        Verdict           Answer          Answer  …
//! ```
//!
//! Each is a [`Message`], in one frame of a [`Channel`](crate::channel::Channel).

use alloc::vec::Vec;

use serde::{Deserialize, Serialize};
use wappa::op::{Message, Op, Reply};
use wappa::{Caller, Config, Errno, Ino, Result, Timestamp};

/// The longest frame.
pub const MAX_FRAME_BYTES: usize = 256 << 10;
/// The most data in one `Read` or `Write`. It is small enough that allocating its frame never fails
/// in the kernel.
pub const MAX_DATA_BYTES: usize = 64 << 10;
/// The most entries that a `Readdir` asks for, and the most removals in an [`Answer`].
pub const MAX_ITEMS: usize = 128;

/// Identifies one mount across its connections. It is random, so that another client cannot guess
/// it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SessionId(pub u128);

/// The first message on a connection.
#[derive(Debug, Serialize, Deserialize)]
pub enum Hello {
    /// A new mount.
    Begin {
        /// Whether it will only read.
        read_only: bool,
    },
    /// A mount that has lost its connection, or has been upgraded.
    Resume(SessionId),
}

/// The server's answer to a [`Hello`].
#[derive(Debug, Serialize, Deserialize)]
pub enum Verdict {
    /// The session, and the description of the exported file system.
    Welcome(SessionId, Config),
    /// `EROFS`, `EBUSY` if it has too many sessions, or `ESTALE` if it does not have this one.
    Refused(Errno),
}

/// A call.
#[derive(Debug, Serialize, Deserialize)]
pub struct Request<'a> {
    /// Increases with each request of a session. The latest request may be sent again, and then
    /// gets the same answer.
    pub number: u64,
    /// Who calls.
    pub caller: Caller,
    /// The client's time, which its host expects to find on the inodes.
    pub now: Timestamp,
    /// `None` is a heartbeat, and `Destroy` ends the session.
    #[serde(borrow)]
    pub op: Option<Op<'a>>,
}

/// A call's result, with any pending notices of removals.
#[derive(Debug, Serialize, Deserialize)]
pub struct Answer {
    /// The result.
    pub result: Result<Reply>,
    /// Names that other clients have removed from files that this client refers to.
    pub removals: Vec<Removal>,
}

/// A regular file has lost a name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Removal {
    /// The file.
    pub ino: Ino,
    /// The directory that had the name.
    pub dir: Ino,
    /// The name.
    pub name: Vec<u8>,
}

impl Message<'_> for Hello {}
impl Message<'_> for Verdict {}
impl<'a> Message<'a> for Request<'a> {}
impl Message<'_> for Answer {}

/// Encodes a message, or fails with `E2BIG`.
pub fn frame<'a>(message: &impl Message<'a>) -> Result<Vec<u8>> {
    let bytes = message.encode()?;
    if bytes.len() > MAX_FRAME_BYTES { Err(Errno::E2BIG) } else { Ok(bytes) }
}
