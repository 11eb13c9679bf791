//! The background worker: commits and checkpoints when enough has gathered or enough time has
//! passed. Once everything is settled it sleeps until the next transaction.

use core::sync::atomic::Ordering::Relaxed;
use core::time::Duration;

use wappa::Instant;

use crate::engine::Engine;
use crate::error::Result;
use crate::log::Gathered;

/// The longest that a checkpoint is put off, unless commits are put off for longer.
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(30);

/// How long the worker starts nothing after it has heard of a handover, which may never come.
const LULL: Duration = Duration::from_millis(500);

/// Since when the worker has been waiting to do each of its jobs.
#[derive(Default)]
pub(crate) struct Timers {
    commit: Option<Instant>,
    checkpoint: Option<Instant>,
}

impl Engine {
    pub fn commit_is_filling(&self, gathered: &Gathered) -> bool {
        gathered.record_bytes() >= self.layout.max_payload_bytes() / 2
    }

    /// Returns how long to sleep.
    pub fn background_step(&self, timers: &mut Timers) -> Option<Duration> {
        if let Some(rest) = self.lull.lock().and_then(|since| LULL.checked_sub(since.elapsed())) {
            return Some(rest);
        }
        self.evict_deferred();
        let interval = Duration::from_millis(self.commit_interval_ms.load(Relaxed));
        // A failure has been logged, and has made the store read-only.
        let working = self.do_what_is_due(timers, interval).is_ok();
        let view = self.pages.shared();
        self.count_evictable(&view);
        let mut gathered = self.gathered.lock();
        gathered.watched = working && !self.is_settled(&view, &gathered);
        if !gathered.watched {
            *timers = Timers::default();
            return None;
        }
        Some(interval.saturating_sub(timers.commit.get_or_insert_with(Instant::now).elapsed()))
    }

    fn do_what_is_due(&self, timers: &mut Timers, interval: Duration) -> Result<()> {
        self.state.check_writable()?;
        let waited = |since: &mut Option<Instant>| since.get_or_insert_with(Instant::now).elapsed();
        let commit_is_late = waited(&mut timers.commit) >= interval;
        let checkpoint_is_late = waited(&mut timers.checkpoint) >= CHECKPOINT_INTERVAL;
        if commit_is_late {
            timers.commit = None;
        }
        let commit = {
            let gathered = self.gathered.lock();
            self.commit_is_filling(&gathered) || commit_is_late && gathered.record_bytes() > 0
        };
        if commit {
            self.commit()?;
        }
        self.checkpoint_if(|| {
            let due = self.log_is_filling()
                || self.ask(Engine::is_crowded)
                || commit_is_late && checkpoint_is_late && !self.ask(Engine::is_settled);
            if due {
                timers.checkpoint = None;
            }
            due
        })
    }
}
