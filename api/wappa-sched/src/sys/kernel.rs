//! The back end in the kernel, where `sched/host` does the work.

use core::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

unsafe extern "C" {
    safe static wappa_sched_is_recording: AtomicBool;
    safe fn wappa_sched_acquire(holder: &AtomicU32) -> bool;
    safe fn wappa_sched_note_lock();
    safe fn wappa_sched_note_read(value: u64);
}

/// Takes the lock, or returns false if that would deadlock.
#[inline]
pub fn acquire(holder: &AtomicU32) -> bool {
    let is_held = wappa_sched_acquire(holder);
    if is_held && wappa_sched_is_recording.load(Relaxed) {
        wappa_sched_note_lock();
    }
    is_held
}

/// Adds a gauge's reading to the recording, if there is one, and returns it.
#[inline]
pub fn observe(value: u64) -> u64 {
    if wappa_sched_is_recording.load(Relaxed) {
        wappa_sched_note_read(value);
    }
    value
}
