//! A queue of tasks in the order of their arrival.

use alloc::{collections::VecDeque, vec::Vec};

use serde::{Deserialize, Serialize};
use wappa_sched::{Failure, Handover, Schedulable, Takeover, Task, Ticket};

use crate::BATCH;

/// A first-in, first-out queue of waiting tasks. A search takes time in proportion to the tasks
/// that it skips.
#[derive(Default)]
pub struct Line(VecDeque<(u64, Schedulable)>);

/// A [`Line`] in the state of an upgrade.
#[derive(Serialize, Deserialize)]
pub struct SavedLine(Vec<(u64, Ticket)>);

impl Line {
    /// Adds a task at the back.
    #[inline]
    pub fn push(&mut self, token: Schedulable, arrival_ns: u64) {
        self.0.push_back((arrival_ns, token));
    }

    /// How many wait.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether none does.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The arrival time of the first task for which `fits` is true.
    pub fn first_arrival_ns(&self, fits: impl Fn(&Task) -> bool) -> Option<u64> {
        self.0.iter().find(|(_, token)| fits(token.task())).map(|(arrival_ns, _)| *arrival_ns)
    }

    /// Whether any task `fits`.
    pub fn has(&self, fits: impl Fn(&Task) -> bool) -> bool {
        self.first_arrival_ns(fits).is_some()
    }

    /// Takes out the first task that `fits`.
    #[inline]
    pub fn take(&mut self, fits: impl Fn(&Task) -> bool) -> Option<Schedulable> {
        if fits(self.0.front()?.1.task()) {
            return self.0.pop_front().map(|(_, token)| token);
        }
        let place = self.0.iter().position(|(_, token)| fits(token.task()))?;
        self.0.remove(place).map(|(_, token)| token)
    }

    /// Lends all the tokens to a successor.
    pub fn save(&self, to: &mut Handover) -> SavedLine {
        SavedLine(self.0.iter().map(|(arrival_ns, token)| (*arrival_ns, to.lend(token))).collect())
    }

    /// Gives a batch of tasks from the back to a successor, unless at most one task waits.
    pub fn give_last(&mut self, to: &mut Handover) -> Option<SavedLine> {
        let kept = self.0.len().saturating_sub(BATCH).max(1);
        let give = |(arrival_ns, token)| (arrival_ns, to.give(token));
        (kept < self.0.len()).then(|| SavedLine(self.0.drain(kept..).map(give).collect()))
    }

    /// Redeems what a predecessor has lent or given, and places the tasks by their arrival.
    pub fn restore(&mut self, saved: SavedLine, from: &mut Takeover) -> Result<(), Failure> {
        for (arrival_ns, ticket) in saved.0.into_iter().rev() {
            let place = self.0.partition_point(|(other_ns, _)| *other_ns < arrival_ns);
            self.0.insert(place, (arrival_ns, from.redeem(ticket)?));
        }
        Ok(())
    }

    /// Restores a batch, and makes room so that a long line need not grow in the pause.
    pub fn restore_early(&mut self, saved: SavedLine, from: &mut Takeover) -> Result<(), Failure> {
        self.0.reserve(2 * BATCH);
        self.restore(saved, from)
    }
}
