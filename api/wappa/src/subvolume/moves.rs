//! A list of renames that are made as one.

use alloc::vec::Vec;

use serde::{Deserialize, Serialize};

use crate::{Errno, Ino, Name, Result};

/// One rename of a list. It replaces nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Move<'a> {
    /// The inode that is moved.
    pub ino: Ino,
    /// Its directory and its name.
    #[serde(borrow)]
    pub from: (Ino, Name<'a>),
    /// Where it goes.
    pub to: (Ino, Name<'a>),
}

impl Move<'_> {
    /// Adds it to the bytes of a list.
    #[inline(never)]
    pub fn append_to(&self, list: &mut Vec<u8>) -> Result<()> {
        const MAX_BYTES: usize = 2 * Name::MAX_BYTES + 40;
        let start = list.len();
        list.try_reserve(MAX_BYTES)?;
        list.resize(start + MAX_BYTES, 0);
        let len = postcard::to_slice(self, &mut list[start..]).map(|it| it.len());
        list.truncate(start + len.as_ref().unwrap_or(&0));
        len.map(drop).map_err(|_| Errno::EINVAL)
    }
}

/// The bytes that [`Move::append_to`] has made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Moves<'a>(#[serde(borrow, with = "serde_bytes")] pub &'a [u8]);

impl<'a> Moves<'a> {
    /// Its moves, in order. One that is malformed gives `EINVAL`, and is the last.
    pub fn iter(self) -> impl Iterator<Item = Result<Move<'a>>> {
        let mut rest = self.0;
        core::iter::from_fn(move || {
            let bytes = Some(core::mem::take(&mut rest)).filter(|it| !it.is_empty())?;
            let decoded = postcard::take_from_bytes(bytes).map_err(|_| Errno::EINVAL);
            Some(decoded.map(|(next, after)| {
                rest = after;
                next
            }))
        })
    }
}
