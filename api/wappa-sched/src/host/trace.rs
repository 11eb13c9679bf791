//! The format of recordings, which hold every call to a policy, what it read, and what it answered.
//!
//! ```text
//! MAGIC │ length (4 bytes), entry │ length, entry │ …
//! ```
//!
//! A *turn* is a sequence number from one counter that all CPUs share. Each start of a policy, each
//! call and each lock acquisition takes the next one. Between two of its turns, a call depends on
//! other CPUs only through gauges, and their readings are recorded. So replay can reproduce the run
//! by executing those stretches one at a time, in the order of their turns.
//!
//! The entries in the file are not sorted by turn, and after an overrun some turns are missing.

use alloc::{borrow::Cow, string::String, vec::Vec};

use serde::{Deserialize, Serialize};

use super::encoding::{self, VERSION};
use super::{Action, Answer, Call};
use crate::{Failure, Setup};

/// What a recording begins with. The last byte is the version.
pub const MAGIC: [u8; 12] =
    [b'W', b'A', b'P', b'P', b'A', 0, b'S', b'C', b'H', b'E', b'D', VERSION];

/// What happened inside a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Step {
    /// The policy took a lock, in this turn.
    Locked(u64),
    /// The policy read this value from a gauge or a group.
    Read(u64),
    /// The policy asked for this action.
    Did(Action),
}

/// A part of a recording.
// The order of the variants is the encoding: add new ones at the end.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the variants explain their fields")]
pub enum Entry<'a> {
    /// A policy was started, and all later calls went to it. In an upgrade, it took over `state`.
    Start { turn: u64, name: String, version: String, setup: Setup, state: Option<Vec<u8>> },
    /// A call, which has no answer if the policy failed in it.
    Call { turn: u64, call: Call, steps: Cow<'a, [Step]>, answer: Option<Answer> },
    /// The recording was closed. With `is_overrun`, it stopped early because a ring was full.
    End { is_overrun: bool },
}

impl Entry<'_> {
    /// The turn in which it began.
    pub fn turn(&self) -> u64 {
        match self {
            Entry::Start { turn, .. } | Entry::Call { turn, .. } => *turn,
            Entry::End { .. } => u64::MAX,
        }
    }

    /// Writes the entry's length and the entry into `buffer`. Returns the bytes written, or `None`
    /// if they do not fit.
    pub fn frame<'b>(&self, buffer: &'b mut [u8]) -> Option<&'b [u8]> {
        let (length, body) = buffer.split_first_chunk_mut::<4>()?;
        let len = postcard::to_slice(self, body).ok()?.len();
        *length = u32::try_from(len).ok()?.to_le_bytes();
        buffer.get(..size_of::<u32>() + len)
    }
}

/// Parses a recording, and sorts its entries by turn. A truncated recording has no `End`.
pub fn parse(file: &[u8]) -> Result<Vec<Entry<'static>>, Failure> {
    let mut rest = match file.strip_prefix(&MAGIC[..MAGIC.len() - 1]) {
        Some([VERSION, rest @ ..]) => rest,
        Some(_) => return Err(Failure::new("another version of Wappa made this recording")),
        None => return Err(Failure::new("this is not a recording of a scheduler")),
    };
    let mut entries: Vec<Entry> = Vec::new();
    while let Some((length, after)) = rest.split_first_chunk()
        && let Some((body, after)) = after.split_at_checked(u32::from_le_bytes(*length) as usize)
    {
        let at = file.len() - rest.len();
        let damaged = || Failure::new(alloc::format!("the recording is damaged at byte {at}"));
        entries.push(encoding::from_bytes(body).ok_or_else(damaged)?);
        rest = after;
    }
    entries.sort_by_cached_key(Entry::turn);
    Ok(entries)
}
