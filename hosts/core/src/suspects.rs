//! The requests that were in flight at several deaths. They run one at a time, so that the
//! supervisor can tell which is the cause, and that one fails in the end.

use std::collections::HashMap;
use std::thread::{self, ThreadId};

use wappa::sync::{Condvar, Mutex};
use wappa_oplog::Treatment;

pub struct Suspects {
    treatments: HashMap<u64, Treatment>,
    pub has_failing: bool,
    /// The thread whose suspect runs.
    runner: Mutex<Option<ThreadId>>,
    ended: Condvar,
}

/// Keeps the other suspects waiting until it is dropped.
pub struct Isolation<'a>(&'a Suspects);

impl Suspects {
    pub fn new(treatments: HashMap<u64, Treatment>) -> Suspects {
        let has_failing = treatments.values().any(|it| *it == Treatment::Fail);
        Suspects { treatments, has_failing, runner: None.into(), ended: Condvar::new() }
    }

    pub fn treatment(&self, id: u64) -> Option<Treatment> {
        self.treatments.get(&id).copied()
    }

    pub fn isolate(&self) -> Isolation<'_> {
        let mut runner = self.runner.lock();
        while runner.is_some() {
            self.ended.wait(&mut runner);
        }
        *runner = Some(thread::current().id());
        Isolation(self)
    }

    /// Lets the next suspect run, if this thread has one.
    pub fn end_isolation(&self) {
        if self.runner.lock().take_if(|id| *id == thread::current().id()).is_some() {
            self.ended.notify_one();
        }
    }
}

impl Drop for Isolation<'_> {
    fn drop(&mut self) {
        self.0.end_isolation();
    }
}
