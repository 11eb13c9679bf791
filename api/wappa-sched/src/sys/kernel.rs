//! The back end in the kernel, where `sched/host` does the work.

use core::arch::asm;
use core::sync::atomic::{AtomicBool, AtomicU32, Ordering::Acquire, Ordering::Relaxed};

unsafe extern "C" {
    safe static wappa_sched_is_recording: AtomicBool;
    #[cold]
    safe fn wappa_sched_wait_for_lock(holder: &AtomicU32) -> bool;
    #[cold]
    safe fn wappa_sched_note_lock();
    #[cold]
    safe fn wappa_sched_note_read(value: u64);
}

/// Takes the lock, or returns false if that would deadlock.
#[inline]
pub fn acquire(holder: &AtomicU32) -> bool {
    let me: u32;
    // SAFETY: this only reads the host's variable for this CPU, on which a call stays.
    unsafe {
        asm!(
            "mov {:e}, gs:[rip + wappa_sched_lock_holder]",
            out(reg) me,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    let is_held = holder.compare_exchange(0, me, Acquire, Relaxed).is_ok()
        || wappa_sched_wait_for_lock(holder);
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
