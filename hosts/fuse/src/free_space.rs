//! Whether the volume has room for all that the kernel may cache without asking.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use wappa::StatFs;

use wappa_core::kernel;

/// Linux cuts a `write` to less than this.
pub const MAX_WRITE_BYTES: u64 = 2 << 30;
/// With more to spare, not even several of the largest writes at once can fill the volume.
const AMPLE_BYTES: u64 = 8 * MAX_WRITE_BYTES;

#[derive(Default)]
pub struct FreeSpace {
    /// How much may be used before the file system has to be asked again.
    credit: AtomicU64,
    is_low: AtomicBool,
    is_limited: AtomicBool,
    /// Whether the kernel may still hold writes from before space ran low, with no reservation.
    pub has_unreserved_writes: AtomicBool,
    /// The most that writes may need which were admitted since then, also with no reservation.
    pub admitted: AtomicU64,
    dirty_bytes: OnceLock<u64>,
}

impl FreeSpace {
    /// Whether every write has to be checked, as of the last [`update`](Self::update).
    pub fn is_low(&self) -> bool {
        self.is_low.load(SeqCst)
    }

    /// Whether a few very large writes might not fit, or soon might not.
    pub fn is_limited(&self) -> bool {
        self.is_limited.load(SeqCst)
    }

    /// Takes `bytes` from the credit. If that is too little, it is time for an update.
    pub fn has_credit_for(&self, bytes: u64) -> bool {
        self.credit.fetch_update(SeqCst, SeqCst, |credit| credit.checked_sub(bytes)).is_ok()
    }

    /// Takes the file system's figures, of which `bytes` are about to be used. Returns whether space
    /// has just run low.
    pub fn update(&self, usage: &StatFs, block_bytes: u64, bytes: u64) -> bool {
        let free = match usage.blocks {
            0 => u64::MAX,
            _ => usage.blocks_available.saturating_mul(block_bytes).saturating_sub(bytes),
        };
        // A `write` that has begun cannot be failed, and the kernel enforces its limit loosely.
        let for_one_write = usage.blocks.saturating_mul(block_bytes) / 8;
        let margin = for_one_write.clamp(16 << 20, MAX_WRITE_BYTES)
            + 2 * self.dirty_bytes.get_or_init(kernel::dirty_bytes_per_mount);
        // Running low drops cached data, so it should not happen again and again.
        let needed = if self.is_low() { margin + margin / 8 } else { margin };
        let (is_low, spare) = (free < needed, free.saturating_sub(needed));
        self.credit.store(spare.min(MAX_WRITE_BYTES), SeqCst);
        self.is_limited.store(spare < AMPLE_BYTES, SeqCst);
        let has_run_low = is_low && !self.is_low();
        self.has_unreserved_writes.fetch_or(has_run_low, SeqCst);
        self.is_low.store(is_low, SeqCst);
        has_run_low
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn space_runs_low_once_and_recovers_later() {
        let space = FreeSpace { dirty_bytes: (36 << 20).into(), ..FreeSpace::default() };
        let update = |blocks, blocks_available| {
            let mut usage = StatFs::default();
            (usage.blocks, usage.blocks_available) = (blocks, blocks_available);
            (space.update(&usage, 1 << 20, 0), space.is_low())
        };
        assert_eq!(update(1024, 210), (false, false));
        assert!(space.has_credit_for(10 << 20) && !space.has_credit_for(1));
        assert_eq!(update(1024, 199), (true, true));
        assert_eq!(update(1024, 210), (false, true));
        assert_eq!(update(1024, 230), (false, false));
        assert_eq!(update(0, 0), (false, false), "a volume of no stated size is never full");
    }
}
