//! Pauses all of a process's workers between their steps.

use core::time::Duration;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

struct Workers {
    /// How many are in a step.
    stepping: usize,
    paused: bool,
}

static WORKERS: Mutex<Workers> = Mutex::new(Workers { stepping: 0, paused: false });
static CHANGED: Condvar = Condvar::new();

fn workers() -> MutexGuard<'static, Workers> {
    WORKERS.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn begin_step() {
    let waited = CHANGED.wait_while(workers(), |workers| workers.paused);
    waited.unwrap_or_else(PoisonError::into_inner).stepping += 1;
}

pub(super) fn end_step() {
    let mut workers = workers();
    workers.stepping -= 1;
    if workers.paused {
        CHANGED.notify_all();
    }
}

/// Whether no worker runs, or is going to before [`resume_workers`].
pub(super) fn all_are_paused() -> bool {
    matches!(*workers(), Workers { stepping: 0, paused: true })
}

/// Lets no worker of this process begin a step, and returns whether those under way ended in time.
pub fn pause_workers(timeout: Duration) -> bool {
    let mut workers = workers();
    workers.paused = true;
    let waited = CHANGED.wait_timeout_while(workers, timeout, |workers| workers.stepping > 0);
    waited.unwrap_or_else(PoisonError::into_inner).0.stepping == 0
}

/// Ends that pause.
pub fn resume_workers() {
    workers().paused = false;
    CHANGED.notify_all();
}
