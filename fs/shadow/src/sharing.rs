//! Shared blocks. The shadow reads no counts of owners: on a volume that has any, it takes every
//! block of a file for shared.

use wappa::{Ino, Result};

use crate::change::{key, keys_of};
use crate::draft::Draft;

const SHARES: Ino = Ino(3 << 56);
const COUNT: u8 = 1;

impl Draft<'_> {
    /// The log has no counts, so these are the checkpoint's.
    pub fn may_share(&self) -> Result<bool> {
        let counts = key(SHARES, COUNT, 0)..=*keys_of(SHARES).end();
        Ok(self.volume.space.has_shared || self.first(counts)?.is_some())
    }
}
