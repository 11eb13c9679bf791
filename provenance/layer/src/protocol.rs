//! The control ioctl, which works on any directory of the mount. Its buffer holds a [`Request`] on
//! entry and that request's answer on return, both in postcard's wire format.

use alloc::vec::Vec;

use serde::{Deserialize, Serialize};

use crate::event::FileId;

pub const BUFFER_BYTES: usize = 16_000;
/// `_IOWR(0xb9, 0x70, char[BUFFER_BYTES])`.
pub const COMMAND: u32 = 3 << 30 | (BUFFER_BYTES as u32) << 16 | 0xb9 << 8 | 0x70;
/// The most bytes of events in a request or an answer.
pub const MAX_EVENT_BYTES: usize = BUFFER_BYTES - 128;
pub const MAX_INODES: usize = 1000;

#[derive(Debug, Serialize, Deserialize)]
pub enum Request<'a> {
    /// Reads the events from this position on. The answer is a [`Page`].
    Read(u64),
    /// Identifies these inodes. The answer is [`Identities`].
    Identify(Vec<u64>),
    /// Adds the tracker's events. Only root may do this.
    Append(#[serde(with = "serde_bytes")] &'a [u8]),
    /// Notes durably whether later mounts must record. Only root and the user who mounted may do
    /// this.
    Remember(bool),
}

/// `None` where there is no such file, or the caller may not read it.
pub type Identities = Vec<Option<FileId>>;

#[derive(Debug, Serialize, Deserialize)]
pub struct Page<'a> {
    /// Differs each time that recording starts. A position means nothing in another session, since a
    /// crash may have taken it back.
    pub session: u64,
    /// The events before this position have been dropped.
    pub kept_from: u64,
    /// Where the next page begins.
    pub next: u64,
    /// Where the record ends. Reading stops short of that while a recorded call is running.
    pub end: u64,
    /// Whether something was left out that the caller may not see.
    pub is_filtered: bool,
    #[serde(with = "serde_bytes")]
    pub events: &'a [u8],
}
