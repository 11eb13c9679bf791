//! The background worker, which commits and takes checkpoints when enough changes are pending or
//! enough time has passed. When nothing is left to write, it sleeps until the next transaction.

use core::sync::atomic::Ordering::Relaxed;
use core::time::Duration;

use wappa::Instant;

use crate::engine::Engine;
use crate::error::Result;
use crate::log::Pending;

/// The longest that a checkpoint is put off, unless commits are put off for longer.
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(30);

/// How long the worker stays idle after a handover is announced, so that the handover need not wait
/// for its I/O. The pause is bounded because the handover may never come.
const HANDOVER_PAUSE: Duration = Duration::from_millis(500);

/// Since when the worker has been waiting to do each of its jobs.
#[derive(Default)]
pub(crate) struct Timers {
    commit: Option<Instant>,
    checkpoint: Option<Instant>,
}

impl Engine {
    /// Whether enough records are pending for a commit to start early.
    pub fn commit_is_filling(&self, pending: &Pending) -> bool {
        pending.record_bytes() >= self.layout().max_payload_bytes() / 2
    }

    /// Makes a change that adds records, and wakes the worker if that is news to it.
    #[inline]
    pub fn notifying_worker(&self, pending: &mut Pending, add: impl FnOnce(&mut Pending)) {
        let was_filling = self.commit_is_filling(pending);
        add(pending);
        if !pending.worker_notified || self.commit_is_filling(pending) != was_filling {
            pending.worker_notified = true;
            self.doorbell.ring();
        }
    }

    /// Does what is due, and returns how long the worker may sleep.
    pub fn background_step(&self, timers: &mut Timers) -> Option<Duration> {
        if let Some(rest) = self
            .handover_announced
            .lock()
            .and_then(|since| HANDOVER_PAUSE.checked_sub(since.elapsed()))
        {
            return Some(rest);
        }
        self.evict_deferred();
        let interval = Duration::from_millis(self.commit_interval_ms.load(Relaxed));
        // A failure has been logged, and has made the store read-only.
        let working = self.do_what_is_due(timers, interval).is_ok();
        let next_discard = self.discard_step();
        let view = self.pages.shared();
        self.count_evictable(&view);
        let mut pending = self.pending.lock();
        pending.worker_notified = working && !self.is_settled(&view, &pending);
        if !pending.worker_notified {
            *timers = Timers::default();
            return next_discard;
        }
        let rest =
            interval.saturating_sub(timers.commit.get_or_insert_with(Instant::now).elapsed());
        Some(next_discard.map_or(rest, |it| it.min(rest)))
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
            let pending = self.pending.lock();
            let is_waiting = pending.record_bytes() > 0 || self.has_postponed_commit();
            self.commit_is_filling(&pending) || commit_is_late && is_waiting
        };
        if commit {
            self.commit()?;
        }
        self.checkpoint_if(|| {
            let due = self.log_is_filling()
                || self.evaluate(Engine::needs_checkpoint)
                || commit_is_late && self.has_much_to_discard()
                || commit_is_late && checkpoint_is_late && !self.evaluate(Engine::is_settled);
            if due {
                timers.checkpoint = None;
            }
            due
        })
    }
}
