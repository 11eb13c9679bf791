//! The directories whose names are left to the kernel for a moment.
//!
//! If a client makes a name that the kernel has just found missing, the kernel's call fails with
//! `ESTALE`, and the kernel tries it again once. That second try must not lose the race too.

use std::time::{Duration, Instant};

use wappa::Ino;
use wappa::sync::Mutex;

const DURATION: Duration = Duration::from_millis(250);

/// Each with the time at which that began.
#[derive(Default)]
pub struct Yielded(Mutex<Vec<(Ino, Instant)>>);

impl Yielded {
    pub fn add(&self, dir: Ino) {
        self.0.lock().push((dir, Instant::now()));
    }

    #[inline]
    pub fn has_any_of(&self, dirs: &[Ino]) -> bool {
        let mut yielded = self.0.lock();
        yielded.retain(|(_, since)| since.elapsed() < DURATION);
        yielded.iter().any(|(dir, _)| dirs.contains(dir))
    }
}
