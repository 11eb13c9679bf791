//! Bugs on purpose, to test that a host recovers from them. They strike at every attempt.
//!
//! Only a debug build has them, or one with the feature `planted-bugs`.

use core::sync::atomic::{AtomicU8, Ordering::Relaxed};

/// Some bugs strike only where a value holds this.
const TRIGGER: &[u8] = b"planted bug";

#[derive(Clone, Copy)]
pub(crate) enum Bug {
    /// Putting the trigger into a leaf panics.
    Put = 1,
    /// Every split of a node panics.
    Split,
    /// A leaf with the trigger is written with its keys out of order.
    Pack,
    /// A commit with the trigger is a byte short.
    Commit,
    /// Replaying the trigger from the log panics.
    Replay,
    /// A request for 13 blocks gets some that are in use.
    Place,
    /// Redoing a claim of 13 blocks panics.
    Claim,
}

#[cfg(any(debug_assertions, feature = "planted-bugs"))]
const NAMES: [&str; 7] = ["put", "split", "pack", "commit", "replay", "place", "claim"];

static PLANTED: AtomicU8 = AtomicU8::new(0);

/// Gives all stores in this process or module the bug of this name, or none if there is no such bug.
#[cfg(any(debug_assertions, feature = "planted-bugs"))]
pub fn plant(name: &str) {
    PLANTED
        .store(NAMES.iter().position(|it| *it == name).map_or(0, |index| index as u8 + 1), Relaxed);
}

impl Bug {
    #[inline]
    pub(crate) fn is_planted(self) -> bool {
        cfg!(any(debug_assertions, feature = "planted-bugs")) && PLANTED.load(Relaxed) == self as u8
    }

    #[inline]
    pub(crate) fn is_triggered_by(self, bytes: &[u8]) -> bool {
        self.is_planted() && bytes.windows(TRIGGER.len()).any(|it| it == TRIGGER)
    }
}
