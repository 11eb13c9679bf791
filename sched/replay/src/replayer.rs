//! A thread that repeats recorded calls, and compares each step with the recording.

use std::any::Any;
use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::rc::Rc;
use std::sync::Arc;

use anyhow::anyhow;
use parking_lot::Mutex;
use wappa_sched::Declaration;
use wappa_sched::host::trace::{Entry, Step};
use wappa_sched::host::watchdog::watch;
use wappa_sched::host::{Action, Driver, Observer, set_observer};

use crate::recording::describe;
use crate::sequencer::Sequencer;

const ADVICE: &str = "; if the policy has changed since the recording, give the recorded version's \
                      crate with --sched, or read the recording with --list";

/// The code under test, and the instance of it that was started last.
pub struct Policy {
    declaration: Declaration,
    driver: Mutex<Option<Arc<Driver>>>,
}

impl Policy {
    pub fn new(declaration: &Declaration) -> Self {
        Self { declaration: *declaration, driver: Mutex::default() }
    }
}

/// A panic payload that unwinds a call out of the policy.
enum Halt {
    /// Another thread has ended the replay.
    Over,
    /// The policy did something other than what was recorded, as described here.
    Differs(String),
}

impl Halt {
    fn now(self) -> ! {
        panic::resume_unwind(Box::new(self))
    }
}

pub struct Replayer {
    sequencer: Arc<Sequencer>,
    /// The index of the entry being replayed, and that of its next step.
    position: Cell<(usize, usize)>,
}

impl Replayer {
    /// Replays entries until the replay ends, and returns the number of calls that this thread
    /// completed.
    pub fn run(sequencer: Arc<Sequencer>) -> u64 {
        let replayer =
            Rc::new(Self { sequencer: Arc::clone(&sequencer), position: Cell::default() });
        let (earlier, mut calls) = (set_observer(None), 0);
        while let Some(position) = sequencer.claim_entry() {
            let entry = &sequencer.recording.entries[position];
            replayer.position.set((position, 0));
            match panic::catch_unwind(AssertUnwindSafe(|| replayer.repeat(entry))) {
                Ok(()) => {
                    calls += u64::from(matches!(entry, Entry::Call { .. }));
                    sequencer.end_turn();
                }
                Err(cause) => replayer.explain(entry, &*cause),
            }
        }
        set_observer(earlier);
        calls
    }

    fn repeat(self: &Rc<Self>, entry: &Entry) {
        let Policy { declaration, driver } = &self.sequencer.policy;
        match entry {
            Entry::Start { setup, state, .. } => {
                set_observer(None);
                let started = Driver::start(declaration, setup).and_then(|mut driver| {
                    state.iter().try_for_each(|state| driver.take_over(state)).map(|()| driver)
                });
                let refuses = |failure| Halt::Differs(format!("refuses ({failure})")).now();
                *driver.lock() = Some(Arc::new(started.unwrap_or_else(refuses)));
            }
            Entry::Call { call, answer: recorded, .. } => {
                let Some(driver) = driver.lock().clone() else { return };
                set_observer(Some(self.clone()));
                let answer = watch(|| driver.call(call, &|action| self.did(action)));
                if let Some(step) = self.next_step() {
                    Halt::Differs(format!("returns in place of {step:?}")).now();
                }
                if Some(answer) != *recorded {
                    Halt::Differs(format!("answers {answer:?}")).now();
                }
            }
            Entry::End { .. } => {}
        }
    }

    fn explain(&self, entry: &Entry, cause: &(dyn Any + Send)) {
        let what = match (cause.downcast_ref(), entry) {
            (Some(Halt::Over), _) => return,
            (Some(Halt::Differs(what)), _) => what,
            // The panic hook has printed the message and the position.
            (None, Entry::Call { answer: None, .. }) => "fails again",
            (None, _) => "panics",
        };
        let (turn, recorded) = (entry.turn(), describe(entry));
        let advice = if cause.is::<Halt>() { ADVICE } else { "" };
        let error = anyhow!("in turn {turn} the policy {what}; recorded: {recorded}{advice}");
        self.sequencer.fail(error);
    }

    fn entry(&self) -> &Entry<'static> {
        &self.sequencer.recording.entries[self.position.get().0]
    }

    fn next_step(&self) -> Option<Step> {
        let (entry, step) = self.position.get();
        self.position.set((entry, step + 1));
        let Entry::Call { steps, .. } = self.entry() else { return None };
        steps.get(step).copied()
    }

    fn did(&self, action: Action) {
        match self.next_step() {
            Some(Step::Did(recorded)) if recorded == action => {}
            other => differs(&format!("asks for {action:?}"), other),
        }
    }
}

/// Aborts the call because of a difference. During unwinding it does nothing, since a second panic
/// from a destructor would abort the process.
fn differs(what: &str, recorded: Option<Step>) {
    if !std::thread::panicking() {
        let recorded = recorded.map_or("returning".into(), |step| format!("{step:?}"));
        Halt::Differs(format!("{what} in place of {recorded}")).now();
    }
}

impl Observer for Replayer {
    fn acquiring(&self) {
        match self.next_step() {
            Some(Step::Locked(turn)) if !std::thread::panicking() => {
                if !self.sequencer.skip_to(turn) {
                    Halt::Over.now();
                }
            }
            // The recorded call never got this lock, so there is no step for it. Trying to take it
            // reproduces the deadlock.
            None if matches!(self.entry(), Entry::Call { answer: None, .. }) => {}
            other => differs("takes a lock", other),
        }
    }

    fn read(&self, value: u64) -> u64 {
        match self.next_step() {
            Some(Step::Read(recorded)) => return recorded,
            other => differs("reads a gauge", other),
        }
        value
    }
}
