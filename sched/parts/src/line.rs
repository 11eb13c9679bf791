//! A queue of tasks in the order of their arrival.

use alloc::{collections::VecDeque, vec::Vec};

use serde::{Deserialize, Serialize};
use wappa_sched::{Failure, Handover, Schedulable, Takeover, Task, Ticket};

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
    pub fn take(&mut self, fits: impl Fn(&Task) -> bool) -> Option<Schedulable> {
        let place = self.0.iter().position(|(_, token)| fits(token.task()))?;
        self.0.remove(place).map(|(_, token)| token)
    }

    /// Lends all the tokens to a successor.
    pub fn save(&self, to: &mut Handover) -> SavedLine {
        SavedLine(self.0.iter().map(|(arrival_ns, token)| (*arrival_ns, to.lend(token))).collect())
    }

    /// Redeems what a predecessor has lent.
    pub fn restore(&mut self, saved: SavedLine, from: &mut Takeover) -> Result<(), Failure> {
        for (arrival_ns, ticket) in saved.0 {
            self.push(from.redeem(ticket)?, arrival_ns);
        }
        Ok(())
    }
}
