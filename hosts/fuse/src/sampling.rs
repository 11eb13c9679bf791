//! Chooses which writes to check while the volume has room, since one of them may not fit.
//!
//! Checking all would cost a round trip each. So each check is paid for with time, and a file that
//! finds none to spare waits for its turn. A large write takes long to prepare or to carry out, so
//! it nearly always finds its file's turn come.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use wappa::Ino;
use wappa::sync::Mutex;

/// A check takes about a hundredth of this.
const INTERVAL: Duration = Duration::from_millis(4);
/// How many checks can be saved up.
const BURST: u32 = 32;

#[derive(Default)]
pub struct Sampling(Mutex<State>);

#[derive(Default)]
struct State {
    /// When the checks that have been granted are paid for.
    paid_at: Option<Instant>,
    waiting: VecDeque<Ino>,
}

impl State {
    /// The new value of `paid_at`, if one more check can be afforded.
    fn price(&self) -> Option<Instant> {
        let now = Instant::now();
        let next = self.paid_at.map_or(now, |it| it.max(now)) + INTERVAL;
        (next <= now + INTERVAL * BURST).then_some(next)
    }
}

impl Sampling {
    /// Whether the file's next write is to be checked. If not, the file waits for its turn.
    pub fn grant(&self, ino: Ino) -> bool {
        let state = &mut *self.0.lock();
        let price = state.price();
        match price {
            Some(_) => state.paid_at = price,
            None => state.waiting.push_back(ino),
        }
        price.is_some()
    }

    /// Offers turns to the files that wait. `accept` declines for one that has been closed. Returns
    /// whether any still wait.
    pub fn rotate(&self, accept: impl Fn(Ino) -> bool) -> bool {
        loop {
            let mut state = self.0.lock();
            let Some(price) = state.price() else { return !state.waiting.is_empty() };
            let Some(ino) = state.waiting.pop_front() else { return false };
            drop(state);
            if accept(ino) {
                self.0.lock().paid_at = Some(price);
            }
        }
    }
}
