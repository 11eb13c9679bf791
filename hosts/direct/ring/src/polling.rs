//! Polling pays only while the other side has a processor of its own.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

const MAX_PAUSE: u32 = 256;

/// Polling in vain is given up for twice as many waits each time. Threads may share this, and then
/// its counts are rough.
#[derive(Default)]
pub struct Polling {
    pause: AtomicU32,
    to_skip: AtomicU32,
}

impl Polling {
    /// Whether to poll in this wait.
    #[inline]
    pub fn is_worth_it(&self) -> bool {
        self.to_skip.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_err()
    }

    /// Hears how that went.
    #[inline]
    pub fn note(&self, has_paid: bool) {
        let pause = self.pause.load(Relaxed);
        if !has_paid {
            self.to_skip.store(pause, Relaxed);
            self.pause.store((2 * pause).clamp(1, MAX_PAUSE), Relaxed);
        } else if pause > 0 {
            self.pause.store(pause / 2, Relaxed);
        }
    }
}
