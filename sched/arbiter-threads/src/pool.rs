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
    /// Here wait the workers that may start threads.
    pub on_duty: Condvar,
    /// Here wait the others, so that the news of a thread does not go to one of them.
    pub off_duty: Condvar,
}

#[derive(Default)]
pub struct State {
    pub unstarted: VecDeque<Body>,
    /// All threads, started or not.
    pub unfinished: usize,
    /// Notices that their workers have yet to act on.
    pub notices: VecDeque<Notice>,
    pub cores: usize,
    /// Workers on duty that have nothing to do.
    pub idlers: usize,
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
        self.on_duty.notify_one();
    }

    /// Makes a change that any worker may be waiting for.
    pub fn announce(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state.lock());
        self.on_duty.notify_all();
        self.off_duty.notify_all();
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
