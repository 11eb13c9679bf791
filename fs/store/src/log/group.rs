//! Group commit. One caller at a time is the *leader*, and its commit serves all who asked before
//! that commit began.

use core::sync::atomic::{AtomicU64, Ordering::SeqCst};

use wappa::guard::Guarded;
use wappa::sync::{Condvar, Mutex, MutexGuard};

use crate::error::Result;
use crate::memory;

/// Where callers wait for a commit. If they queued for the log's lock instead, a caller who has
/// been served could be stuck behind the next leader, and have nothing to add to the commit after
/// that.
pub(crate) struct GroupCommit {
    /// How many commits have begun.
    pub started: AtomicU64,
    progress: Mutex<Guarded<Progress>>,
    ended: Condvar,
}

#[derive(Default, Hash)]
struct Progress {
    has_leader: bool,
    /// The number of the last commit that succeeded.
    finished: u64,
}

impl Default for GroupCommit {
    fn default() -> GroupCommit {
        let progress = Mutex::new(Guarded::new(Progress::default()));
        GroupCommit { started: 0.into(), progress, ended: Condvar::new() }
    }
}

impl GroupCommit {
    /// Waits for a commit that begins after this call, or else becomes the leader and runs `lead`.
    /// That returns the number which it got from [`begin`](Self::begin), if it made a commit.
    #[inline]
    pub fn join(&self, lead: impl FnOnce() -> Result<Option<u64>>) -> Result<()> {
        let started_before = self.started.load(SeqCst);
        let mut progress = self.progress.lock();
        while progress.has_leader && progress.finished <= started_before {
            self.ended.wait(&mut progress);
        }
        memory::verify("the count of commits", || progress.finished <= self.started.load(SeqCst));
        if progress.finished > started_before {
            return Ok(());
        }
        progress.change(|it| it.has_leader = true);
        let outcome = MutexGuard::unlocked(&mut progress, lead);
        let finished = outcome.ok().flatten().unwrap_or(progress.finished);
        progress.change(|it| *it = Progress { has_leader: false, finished });
        drop(progress);
        self.ended.notify_all();
        outcome.map(drop)
    }

    /// Numbers the leader's commit. Callers who arrive from now on need a later one.
    pub fn begin(&self) -> u64 {
        self.started.fetch_add(1, SeqCst) + 1
    }
}
