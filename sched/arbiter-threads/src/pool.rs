//! What the workers and the agent share.

use std::collections::VecDeque;
use std::io;

use arbiter::Notice;
use parking_lot::{Condvar, Mutex};

use crate::Thread;

pub type Body = Box<dyn FnOnce(&Thread) + Send>;

#[derive(Default)]
pub struct Pool {
    pub state: Mutex<State>,
    /// Idle workers that may start new threads wait here.
    pub active: Condvar,
    /// The other workers wait here, so that the wakeup for a new thread cannot go to one of them.
    pub standby: Condvar,
}

#[derive(Default)]
pub struct State {
    pub unstarted: VecDeque<Body>,
    /// The number of threads that have not finished, whether started or not.
    pub unfinished: usize,
    /// Notices that their workers have yet to act on.
    pub notices: VecDeque<Notice>,
    pub cores: usize,
    /// How many the agent has asked for.
    pub wanted_cores: usize,
    /// The number of active workers that have nothing to do.
    pub idle_workers: usize,
    pub is_closing: bool,
    pub first_error: Option<io::Error>,
}

impl State {
    pub fn is_over(&self) -> bool {
        self.is_closing && self.unfinished == 0
    }
}

impl Pool {
    pub fn submit(&self, body: Body) {
        let mut state = self.state.lock();
        state.unstarted.push_back(body);
        state.unfinished += 1;
        drop(state);
        self.active.notify_one();
    }

    /// Changes the state, and wakes all workers.
    pub fn announce(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state.lock());
        self.active.notify_all();
        self.standby.notify_all();
    }

    pub fn retire_thread(&self) {
        let mut state = self.state.lock();
        state.unfinished -= 1;
        if state.is_over() {
            drop(state);
            self.announce(|_| {});
        }
    }

    pub fn report(&self, error: io::Error) {
        self.state.lock().first_error.get_or_insert(error);
    }
}
