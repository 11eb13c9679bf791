//! The kernel host's writes to new blocks, which the device goes on with after a panic.
//!
//! The steps are those of `map_write` and `finish` in `hosts/kernel/module/checked.c`, and of
//! `recover` in `recovery.c`. Each file is one block, and takes the lowest that seems free.

use stateright::{Model, Property};

use crate::{assert_correct, assert_violates};

const FILES: usize = 2;
const PANICS: u8 = 2;
const INTACT: &str = "a file's block holds its data";

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    ResumesUndrained,
    ChecksBeforeCounting,
    IgnoresEarlierRecovery,
    ReportsToSuccessor,
}

/// A write's next step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Hash)]
enum Step {
    #[default]
    ReadRecoveries,
    Allocate,
    Count,
    Check,
    ReachDevice,
    Uncount,
    Report,
    Return,
    Done,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Hash)]
struct Write {
    step: Step,
    recoveries: u8,
    block: usize,
    is_counted: bool,
}

/// A recovery's next step. The gate is held as long as there is one.
#[derive(Clone, Copy, Debug, PartialEq, Hash)]
enum Recovery {
    Drain,
    Count,
    Release,
}

#[derive(Clone, Debug, Default, PartialEq, Hash)]
struct State {
    writes: [Write; FILES],
    /// Whose data each block holds.
    device: [Option<usize>; FILES],
    /// Each file's block, by the changes in the journal.
    owned: [Option<usize>; FILES],
    /// The blocks given to writes that are not yet reported. A panic loses this.
    placed: [Option<usize>; FILES],
    recovery: Option<Recovery>,
    recoveries: u8,
    panics: u8,
    has_written_again: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Action {
    Write(usize),
    Panic,
    Recover,
}

struct Writes(Option<Fault>);

impl Writes {
    fn has(&self, fault: Fault) -> bool {
        self.0 == Some(fault)
    }

    /// Returns the step after this one, unless the write has to wait.
    fn advance(&self, state: &mut State, file: usize) -> Option<Step> {
        let (write, is_held) = (&mut state.writes[file], state.recovery.is_some());
        let is_stale = write.recoveries != state.recoveries;
        let checks_first = self.has(Fault::ChecksBeforeCounting);
        Some(match write.step {
            Step::Allocate | Step::Report if is_held => return None,
            Step::ReadRecoveries => {
                write.recoveries = state.recoveries;
                Step::Allocate
            }
            Step::Allocate => {
                let is_free = |&it: &usize| {
                    !state.owned.iter().chain(&state.placed).any(|&taken| taken == Some(it))
                };
                write.block =
                    state.owned[file].or(state.placed[file]).or((0..FILES).find(is_free))?;
                state.placed[file] = Some(write.block);
                if checks_first { Step::Check } else { Step::Count }
            }
            Step::Count => {
                write.is_counted = true;
                if checks_first { Step::ReachDevice } else { Step::Check }
            }
            Step::Check if is_held || is_stale && !self.has(Fault::IgnoresEarlierRecovery) => {
                write.is_counted = false;
                Step::ReadRecoveries
            }
            Step::Check if checks_first => Step::Count,
            Step::Check => Step::ReachDevice,
            Step::ReachDevice => {
                state.device[write.block] = Some(file);
                Step::Uncount
            }
            Step::Uncount => {
                write.is_counted = false;
                Step::Report
            }
            Step::Report if is_stale && !self.has(Fault::ReportsToSuccessor) => {
                state.has_written_again |= state.owned[file].is_some();
                Step::ReadRecoveries
            }
            Step::Report => {
                state.owned[file] = state.owned[file].or(state.placed[file].take());
                Step::Return
            }
            Step::Return => Step::Done,
            Step::Done => return None,
        })
    }
}

impl Model for Writes {
    type State = State;
    type Action = Action;

    fn init_states(&self) -> Vec<State> {
        vec![State::default()]
    }

    fn actions(&self, _: &State, actions: &mut Vec<Action>) {
        actions.extend((0..FILES).map(Action::Write).chain([Action::Panic, Action::Recover]));
    }

    fn next_state(&self, state: &State, action: Action) -> Option<State> {
        let mut state = state.clone();
        let is_drained = state.writes.iter().all(|write| !write.is_counted);
        match (action, state.recovery) {
            (Action::Write(file), _) => state.writes[file].step = self.advance(&mut state, file)?,
            (Action::Panic, None) if state.panics < PANICS => {
                (state.recovery, state.panics) = (Some(Recovery::Drain), state.panics + 1);
                // A report that is cut short is attempted again, though it has taken effect.
                let unreturned = state.writes.iter_mut().filter(|it| it.step == Step::Return);
                unreturned.for_each(|write| write.step = Step::Report);
            }
            (Action::Recover, Some(Recovery::Drain))
                if is_drained || self.has(Fault::ResumesUndrained) =>
            {
                (state.placed, state.recovery) = (Default::default(), Some(Recovery::Count));
            }
            (Action::Recover, Some(Recovery::Count)) => {
                (state.recoveries, state.recovery) =
                    (state.recoveries + 1, Some(Recovery::Release));
            }
            (Action::Recover, Some(Recovery::Release)) => state.recovery = None,
            _ => return None,
        }
        Some(state)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::always(INTACT, |_, state: &State| {
                (0..FILES).all(|file| match state.owned[file] {
                    Some(block) => state.device[block] == Some(file),
                    None => state.writes[file].step != Step::Done,
                })
            }),
            Property::eventually("every write ends", |_, state: &State| {
                state.writes.iter().all(|write| write.step == Step::Done)
            }),
            Property::sometimes("a reported write is made again", |_, state: &State| {
                state.has_written_again
            }),
        ]
    }
}

#[test]
fn no_write_lands_in_another_file() {
    assert_correct(Writes(None));
}

#[test]
fn planted_faults_are_found() {
    use Fault::*;
    for fault in
        [ResumesUndrained, ChecksBeforeCounting, IgnoresEarlierRecovery, ReportsToSuccessor]
    {
        assert_violates(Writes(Some(fault)), INTACT);
    }
}
