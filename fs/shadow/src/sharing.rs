//! Shared blocks. The shadow reads no counts of owners: on a volume that has any, it takes every
//! block of a file for shared.

use wappa::{Ino, Result};

use crate::change::{field, key, keys_of, split};
use crate::draft::Draft;

pub const SHARES: Ino = Ino(3 << 56);
const COUNT: u8 = 1;

impl Draft<'_> {
    /// The log has no counts, so these are the checkpoint's.
    pub fn may_share(&self) -> Result<bool> {
        let counts = key(SHARES, COUNT, 0)..=*keys_of(SHARES).end();
        Ok(self.volume.space.has_shared || self.first(counts)?.is_some())
    }

    /// Whether blocks have got an owner more since the checkpoint, or shared ones have lost one.
    pub fn has_changed_owners(&self) -> Result<bool> {
        for run in self.volume.space.releases() {
            let counts = key(SHARES, COUNT, run.start)..=key(SHARES, COUNT + 1, 0) - 1;
            if let Some((last, count)) = self.first(counts)?
                && (split(last).2 + 1).saturating_sub(field(&count, 0, 4)) < run.end
            {
                return Ok(true);
            }
        }
        Ok(self.volume.space.has_shared)
    }
}
