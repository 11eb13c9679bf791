//! Calls, commits and takeovers, with a crash between any two steps.
//!
//! Four calls overlap: two make the same name, one removes a name, and one exchanges two. None gives
//! the right result if it simply runs twice. What a successor gets to redo is decided by the real ring.

use std::collections::HashMap;

use stateright::{Model, Property};
use wappa::sync::Mutex;
use wappa_oplog::{History, OpLog};

use crate::{assert_correct, assert_violates};

const CRASHES: u8 = 2;
const ONCE: &str = "each call takes effect once";
const RESUMES: &str = "a successor can always resume";

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Make,
    Remove,
    Exchange,
}

/// Calls of one kind use the same names, so the VFS runs them in turn, across crashes too.
const CALLS: [Kind; 4] = [Kind::Make, Kind::Make, Kind::Remove, Kind::Exchange];

/// A change is the index of the call that made it.
type Changes = Vec<u8>;

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    MarksAfterKeeping,
    KeepsAfterAnswering,
    TrimsBeforeWriting,
    NeverLooks,
    LooksWithoutMark,
    ServesBeforeRedoing,
}

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
enum Step {
    Mark,
    Keep,
    Apply,
    Answer,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Hash)]
struct Call {
    has_begun: bool,
    /// Outlives a crash.
    is_marked: bool,
    /// Whether it has succeeded.
    answer: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
enum Commit {
    Taken(usize),
    HalfDone(usize),
}

/// All that a crash loses.
#[derive(Clone, Debug, Default, PartialEq, Hash)]
struct Instance {
    applied: Changes,
    backlog: Changes,
    /// The call that holds the lock which orders changes, and how many steps it has made.
    changing: Option<(usize, usize)>,
    /// The calls that have only their answers left to give.
    results: [Option<bool>; CALLS.len()],
    commit: Option<Commit>,
}

#[derive(Clone, Debug, Default, PartialEq, Hash)]
struct State {
    volume: Changes,
    journal: Changes,
    /// How many of the journal's changes were said to be durable.
    trimmed: usize,
    calls: [Call; CALLS.len()],
    instance: Option<Instance>,
    crashes: u8,
    has_crashed_redoing: bool,
    is_lost: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Action {
    Begin(usize),
    Change,
    Answer(usize),
    Commit,
    Crash,
    Resume,
    Redo,
}

#[derive(Default)]
struct Protocol {
    fault: Option<Fault>,
    backlogs: Mutex<HashMap<(Changes, usize, usize), Option<Changes>>>,
}

fn count(changes: &[u8], is_meant: impl Fn(usize) -> bool) -> usize {
    changes.iter().filter(|&&call| is_meant(call.into())).count()
}

/// Whether the names look as they do after a call of this kind.
fn looks_done(changes: &[u8], kind: Kind) -> bool {
    let made = count(changes, |call| CALLS[call] == kind);
    if kind == Kind::Exchange { made % 2 == 1 } else { made > 0 }
}

impl Protocol {
    fn has(&self, fault: Fault) -> bool {
        self.fault == Some(fault)
    }

    fn steps(&self) -> &[Step] {
        match self.fault {
            Some(Fault::MarksAfterKeeping) => &[Step::Keep, Step::Mark, Step::Apply],
            Some(Fault::KeepsAfterAnswering) => {
                &[Step::Mark, Step::Apply, Step::Answer, Step::Keep]
            }
            _ => &[Step::Mark, Step::Keep, Step::Apply],
        }
    }

    /// What the op log has for a successor, unless it finds a gap.
    fn backlog(&self, state: &State) -> Option<Changes> {
        let read = || {
            let ring = OpLog::new().expect("memory for an op log").ring;
            let run_server = || {
                let changes = state.journal.iter().zip(1..);
                changes.for_each(|(&call, number)| ring.keep(number, &[call]));
                ring.trim(state.trimmed as u64);
                Some(History::read(&ring, state.volume.len() as u64).ok()?.changes.concat())
            };
            // The second stands for a successor that has redone them.
            run_server().and_then(|_| run_server())
        };
        let key = (state.journal.clone(), state.trimmed, state.volume.len());
        self.backlogs.lock().entry(key).or_insert_with(read).clone()
    }

    fn begin(&self, call: &mut Call, index: usize, instance: &mut Instance) {
        let looks =
            call.is_marked && !self.has(Fault::NeverLooks) || self.has(Fault::LooksWithoutMark);
        call.has_begun = true;
        match looks_done(&instance.applied, CALLS[index]) {
            true if looks => instance.results[index] = Some(true),
            true if CALLS[index] != Kind::Exchange => instance.results[index] = Some(false),
            _ => instance.changing = Some((index, 0)),
        }
    }

    fn change(&self, state: &mut State, instance: &mut Instance) -> Option<()> {
        let (index, done) = instance.changing.take()?;
        match self.steps()[done] {
            Step::Mark => state.calls[index].is_marked = true,
            Step::Keep => state.journal.push(index as u8),
            Step::Apply => instance.applied.push(index as u8),
            Step::Answer => state.calls[index].answer = Some(true),
        }
        if done + 1 < self.steps().len() {
            instance.changing = Some((index, done + 1));
        } else if state.calls[index].answer.is_none() {
            instance.results[index] = Some(true);
        }
        Some(())
    }

    /// A commit takes the changes, writes them, and then has the journal drop them.
    fn commit(&self, state: &mut State, instance: &mut Instance) {
        let (taken, is_first_half) = match instance.commit.take() {
            None => return instance.commit = Some(Commit::Taken(instance.applied.len())),
            Some(Commit::Taken(taken)) => (taken, true),
            Some(Commit::HalfDone(taken)) => (taken, false),
        };
        if is_first_half == self.has(Fault::TrimsBeforeWriting) {
            state.trimmed = state.trimmed.max(taken);
        } else {
            state.volume = instance.applied[..taken].to_vec();
        }
        instance.commit = is_first_half.then_some(Commit::HalfDone(taken));
    }
}

impl Model for Protocol {
    type State = State;
    type Action = Action;

    fn init_states(&self) -> Vec<State> {
        vec![State { instance: Some(Instance::default()), ..State::default() }]
    }

    fn actions(&self, state: &State, actions: &mut Vec<Action>) {
        let Some(instance) = &state.instance else {
            return actions.extend((!state.is_lost).then_some(Action::Resume));
        };
        let serves = instance.backlog.is_empty() || self.has(Fault::ServesBeforeRedoing);
        for (index, call) in state.calls.iter().enumerate().filter(|(_, it)| it.answer.is_none()) {
            let is_locked_out = state.calls.iter().zip(CALLS).any(|(other, kind)| {
                kind == CALLS[index] && !call.has_begun && other.has_begun && other.answer.is_none()
            });
            if instance.results[index].is_some() {
                actions.push(Action::Answer(index));
            } else if serves && instance.changing.is_none() && !is_locked_out {
                actions.push(Action::Begin(index));
            }
        }
        let may_commit = instance.applied.len() > state.volume.len() && instance.changing.is_none();
        let others = [
            (Action::Change, instance.changing.is_some()),
            (Action::Commit, may_commit || instance.commit.is_some()),
            (Action::Redo, !instance.backlog.is_empty()),
            (Action::Crash, state.crashes < CRASHES),
        ];
        actions.extend(others.into_iter().filter_map(|(action, may)| may.then_some(action)));
    }

    fn next_state(&self, state: &State, action: Action) -> Option<State> {
        let mut state = state.clone();
        let mut instance = state.instance.take().unwrap_or_default();
        match action {
            Action::Begin(index) => self.begin(&mut state.calls[index], index, &mut instance),
            Action::Change => self.change(&mut state, &mut instance)?,
            Action::Answer(index) => state.calls[index].answer = instance.results[index].take(),
            Action::Commit => self.commit(&mut state, &mut instance),
            Action::Redo => instance.applied.push(instance.backlog.remove(0)),
            Action::Crash => {
                state.has_crashed_redoing |= !instance.backlog.is_empty();
                return Some(State { crashes: state.crashes + 1, ..state });
            }
            Action::Resume => match self.backlog(&state) {
                Some(backlog) => {
                    (instance.applied, instance.backlog) = (state.volume.clone(), backlog)
                }
                None => return Some(State { is_lost: true, ..state }),
            },
        }
        Some(State { instance: Some(instance), ..state })
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::always(ONCE, |_, state: &State| {
                let Some(instance) = &state.instance else { return true };
                let history = [&instance.applied[..], &instance.backlog].concat();
                let makes = count(&history, |call| CALLS[call] == Kind::Make);
                makes <= 1
                    && state.calls.iter().enumerate().all(|(index, call)| {
                        let effects = count(&history, |call| call == index);
                        call.answer.map_or(effects <= 1, |is_ok| effects == usize::from(is_ok))
                    })
            }),
            Property::always(RESUMES, |_, state: &State| !state.is_lost),
            Property::eventually("only the second make fails", |_, state: &State| {
                let answers = state.calls.map(|call| call.answer);
                matches!(answers, [Some(a), Some(b), Some(true), Some(true)] if a != b)
            }),
            Property::sometimes("a takeover crashes under a marked call", |_, state: &State| {
                let is_open = |call: &Call| call.is_marked && call.answer.is_none();
                state.has_crashed_redoing && state.calls.iter().any(is_open)
            }),
        ]
    }
}

#[test]
fn each_call_takes_effect_exactly_once() {
    assert_correct(Protocol::default());
}

#[test]
fn planted_faults_are_found() {
    for (fault, property) in [
        (Fault::MarksAfterKeeping, ONCE),
        (Fault::KeepsAfterAnswering, ONCE),
        (Fault::TrimsBeforeWriting, RESUMES),
        (Fault::NeverLooks, ONCE),
        (Fault::LooksWithoutMark, ONCE),
        (Fault::ServesBeforeRedoing, ONCE),
    ] {
        assert_violates(Protocol { fault: Some(fault), ..Protocol::default() }, property);
    }
}
