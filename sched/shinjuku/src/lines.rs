//! The queues of waiting tasks.

use serde::{Deserialize, Serialize};
use wappa_sched::{Cpu, Failure, Handover, Reason, Schedulable, Takeover, Task, TaskId};
use wappa_sched_parts::{Line, SavedLine};

pub fn is_batch(task: &Task) -> bool {
    task.nice >= 10
}

/// Tasks are served in order of arrival, but each class adds a penalty to its tasks' arrival times.
/// That gives the classes an order of priority without starving any.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Class {
    /// It has just woken, and may well be done within a slice.
    Fresh,
    /// It has had a slice, and that was not enough.
    Long,
    /// It has a nice value of 10 or more. It gets idle time, and an occasional slice besides, since
    /// it may hold a lock that others need.
    Batch,
}

const CLASSES: [Class; 3] = [Class::Fresh, Class::Long, Class::Batch];

impl Class {
    pub fn of(task: &Task, why: Reason) -> Self {
        match why {
            _ if is_batch(task) => Self::Batch,
            Reason::Woken | Reason::Changed => Self::Fresh,
            Reason::Preempted | Reason::Yielded => Self::Long,
        }
    }

    fn penalty_ns(self) -> u64 {
        match self {
            Self::Fresh => 0,
            Self::Long => 1_000_000,
            Self::Batch => 100_000_000,
        }
    }
}

/// One queue for each class.
#[derive(Default)]
pub struct Lines([Line; 3]);

pub type SavedLines = [SavedLine; 3];

fn allowed_on(cpu: Cpu) -> impl Fn(&Task) -> bool {
    move |task| task.allowed.contains(cpu)
}

impl Lines {
    pub fn push(&mut self, class: Class, token: Schedulable, now_ns: u64) {
        self.0[class as usize].push(token, now_ns + class.penalty_ns());
    }

    /// The class of the task that `cpu` would serve next, and that task's arrival time including
    /// its penalty.
    pub fn next(&self, cpu: Cpu) -> Option<(Class, u64)> {
        let first =
            |class| Some((class, self.0[class as usize].first_arrival_ns(allowed_on(cpu))?));
        CLASSES.into_iter().filter_map(first).min_by_key(|&(_, arrival_ns)| arrival_ns)
    }

    pub fn take(&mut self, class: Class, cpu: Cpu) -> Option<Schedulable> {
        self.0[class as usize].take(allowed_on(cpu))
    }

    /// The first class, other than `Batch`, in which a task waits that may run on `cpu`. The slice
    /// there must then end on time.
    pub fn first_request_for(&self, cpu: Cpu) -> Option<Class> {
        let has_one = |&class: &Class| self.0[class as usize].has(allowed_on(cpu));
        [Class::Fresh, Class::Long].into_iter().find(has_one)
    }

    pub fn is_empty(&self) -> bool {
        self.0.iter().all(Line::is_empty)
    }

    pub fn withdraw(&mut self, task: TaskId) -> Option<Schedulable> {
        self.0.iter_mut().find_map(|line| line.take(|other| other.id == task))
    }

    pub fn save(&self, to: &mut Handover) -> SavedLines {
        self.0.each_ref().map(|line| line.save(to))
    }

    pub fn restore(&mut self, saved: SavedLines, from: &mut Takeover) -> Result<(), Failure> {
        self.0.iter_mut().zip(saved).try_for_each(|(line, saved)| line.restore(saved, from))
    }

    pub fn give_last(&mut self, to: &mut Handover) -> Option<(Class, SavedLine)> {
        let give = |class| Some((class, self.0[class as usize].give_last(to)?));
        CLASSES.into_iter().rev().find_map(give)
    }

    pub fn restore_early(
        &mut self,
        (class, saved): (Class, SavedLine),
        from: &mut Takeover,
    ) -> Result<(), Failure> {
        self.0[class as usize].restore_early(saved, from)
    }
}
