//! Shared blocks. The shadow reads no counts of owners: on a volume that has any, it takes all data
//! for shared, and leaves its releases for wappafs to count.

use wappa::{Ino, Result};

use crate::change::{Run, key, keys_from, keys_of, split};
use crate::draft::Draft;

const SHARES: Ino = Ino(3 << 56);
const DEFERRED: u8 = 2;

impl Draft<'_> {
    /// Counts that were removed lately may come back after a power cut.
    pub fn may_share(&self) -> Result<bool> {
        let is_recent = self.volume.overlay.range(keys_of(SHARES)).next().is_some();
        Ok(is_recent || self.first(keys_of(SHARES))?.is_some())
    }

    /// Gives up a file's blocks.
    pub fn release(&mut self, run: Run) -> Result<()> {
        if !self.may_share()? {
            self.step.releases.push(run);
            return Ok(());
        }
        let keys = keys_from(SHARES, DEFERRED, 0);
        let last = match self.step.items.range(keys.clone()).next_back() {
            Some((&key, _)) => Some(key),
            None => self.scan(keys).last().transpose()?.map(|(key, _)| key),
        };
        let value = [&run.start.to_le_bytes()[..], &((run.end - run.start) as u32).to_le_bytes()];
        self.put(key(SHARES, DEFERRED, last.map_or(0, |key| split(key).2 + 1)), &value.concat());
        Ok(())
    }
}
