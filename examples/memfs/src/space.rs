//! The memory budget. Everything that is stored holds a [`Charge`], and dropping that returns the
//! space to the budget.

use alloc::{format, sync::Arc};
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use wappa::{Errno, Failure, Options, Result, StatFs};

use crate::contents::PAGE_BYTES;

pub struct Space {
    limit_bytes: AtomicU64,
    used_bytes: AtomicU64,
}

impl Space {
    pub fn new(limit_bytes: u64) -> Arc<Space> {
        Arc::new(Space { limit_bytes: limit_bytes.into(), used_bytes: 0.into() })
    }

    /// Takes the limit from the `size` option, if that is given.
    pub fn configure(&self, options: &Options) -> Result<(), Failure> {
        let Some(bytes) = options.bytes("size")? else {
            return Ok(());
        };
        let needed = self.used_bytes.load(Relaxed).max(PAGE_BYTES);
        if bytes < needed {
            let message = format!("size={bytes} is too small; give at least {needed} bytes");
            return Err(Failure::new(Errno::EINVAL, message));
        }
        self.limit_bytes.store(bytes, Relaxed);
        Ok(())
    }

    pub fn limit_bytes(&self) -> u64 {
        self.limit_bytes.load(Relaxed)
    }

    pub fn charge(self: &Arc<Space>, bytes: u64) -> Result<Charge> {
        let mut charge = Charge { space: self.clone(), bytes: 0 };
        charge.grow(bytes)?;
        Ok(charge)
    }

    pub fn statfs(&self) -> StatFs {
        let limit = self.limit_bytes();
        let mut stats = StatFs::default();
        stats.blocks = limit / PAGE_BYTES;
        stats.blocks_free = limit.saturating_sub(self.used_bytes.load(Relaxed)) / PAGE_BYTES;
        stats.blocks_available = stats.blocks_free;
        stats
    }
}

/// A share of the budget.
pub struct Charge {
    space: Arc<Space>,
    bytes: u64,
}

impl Charge {
    /// Grows by `bytes`, or fails with `ENOSPC`.
    pub fn grow(&mut self, bytes: u64) -> Result<()> {
        let limit = self.space.limit_bytes();
        let take = |used: u64| used.checked_add(bytes).filter(|&sum| bytes == 0 || sum <= limit);
        self.space.used_bytes.fetch_update(Relaxed, Relaxed, take).map_err(|_| Errno::ENOSPC)?;
        self.bytes += bytes;
        Ok(())
    }

    pub fn shrink(&mut self, bytes: u64) {
        self.bytes -= bytes;
        self.space.used_bytes.fetch_sub(bytes, Relaxed);
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.shrink(self.bytes);
    }
}
