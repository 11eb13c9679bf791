//! Runs the replaying threads in the recorded order of turns.
//!
//! One thread runs at a time, and replays call after call, whichever CPU made them. When a call's
//! next lock has a later turn, its thread blocks and another takes over. So replay needs as many
//! threads as the most calls that overlapped, and a run without overlap needs no thread switches.

use std::sync::Arc;
use std::thread;

use anyhow::{Error, Result};
use parking_lot::{Condvar, Mutex, MutexGuard};
use wappa_sched::Declaration;

use crate::Recording;
use crate::replayer::{Policy, Replayer};

pub struct Sequencer {
    pub recording: Recording,
    pub policy: Policy,
    progress: Mutex<Progress>,
    turn_changed: Condvar,
}

#[derive(Default)]
struct Progress {
    /// The turn that is running, or is about to.
    turn: u64,
    /// The first entry that has not begun.
    next_entry: usize,
    difference: Option<Error>,
}

pub fn run(recording: Recording, declaration: &Declaration) -> Result<u64> {
    let (progress, turn_changed) = Default::default();
    let sequencer =
        Arc::new(Sequencer { recording, policy: Policy::new(declaration), progress, turn_changed });
    let run_replayer = || Replayer::run(Arc::clone(&sequencer));
    let calls = thread::scope(|scope| {
        let others: Vec<_> =
            (1..sequencer.recording.overlap).map(|_| scope.spawn(run_replayer)).collect();
        run_replayer() + others.into_iter().filter_map(|replayer| replayer.join().ok()).sum::<u64>()
    });
    sequencer.progress.lock().difference.take().map_or(Ok(calls), Err)
}

impl Sequencer {
    /// Waits for a turn in which an entry begins, and returns that entry's index, or `None` at the
    /// end of the replay.
    pub fn claim_entry(&self) -> Option<usize> {
        let mut progress = self.progress.lock();
        let begins = |it: &Progress| {
            self.recording.entries.get(it.next_entry).is_some_and(|entry| entry.turn() == it.turn)
        };
        self.wait(&mut progress, begins).then(|| {
            progress.next_entry += 1;
            progress.next_entry - 1
        })
    }

    pub fn end_turn(&self) {
        self.progress.lock().turn += 1;
    }

    /// Ends the caller's turn and waits for its next. Returns false if the replay ends first.
    pub fn skip_to(&self, turn: u64) -> bool {
        let mut progress = self.progress.lock();
        progress.turn += 1;
        self.wait(&mut progress, |it| it.turn == turn)
    }

    /// Ends the replay.
    pub fn fail(&self, difference: Error) {
        self.progress.lock().difference.get_or_insert(difference);
    }

    fn wait(
        &self,
        progress: &mut MutexGuard<Progress>,
        is_mine: impl Fn(&Progress) -> bool,
    ) -> bool {
        let is_over = |it: &Progress| it.difference.is_some() || it.turn >= self.recording.end_turn;
        if is_over(progress) || !is_mine(progress) {
            self.turn_changed.notify_all();
            self.turn_changed.wait_while(progress, |it| !is_over(it) && !is_mine(it));
        }
        !is_over(progress)
    }
}
