//! The policy under test, and the recording of its calls.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use wappa_sched::host::trace::{Entry, MAGIC, Step};
use wappa_sched::host::watchdog::watch;
use wappa_sched::host::{Action, Answer, Call, Driver, GroupField, Host, Observer, set_observer};
use wappa_sched::{Declaration, Failure, GroupId, Setup};

pub struct Policy {
    driver: Driver,
    setup: Setup,
    recorder: Option<Rc<Recorder>>,
}

#[derive(Default)]
struct Recorder {
    turns: Cell<u64>,
    steps: RefCell<Vec<Step>>,
    entries: RefCell<Vec<Entry<'static>>>,
}

/// A group's settings. Its id is its index plus one.
#[derive(Clone, Copy)]
pub struct Group {
    pub parent: GroupId,
    pub weight: u32,
}

/// What the policy reaches during one call.
struct Surroundings<'a> {
    group: GroupId,
    groups: &'a [Group],
    actions: RefCell<Vec<Action>>,
    recorder: Option<&'a Recorder>,
}

impl Host for Surroundings<'_> {
    fn act(&self, action: Action) {
        self.recorder.inspect(|it| it.steps.borrow_mut().push(Step::Did(action)));
        self.actions.borrow_mut().push(action);
    }

    fn group(&self) -> GroupId {
        self.group
    }

    fn read_group(&self, group: GroupId, field: GroupField) -> u64 {
        let group = self.groups.get((group.0 as usize).wrapping_sub(1));
        group.map_or(0, |group| match field {
            GroupField::Parent => group.parent.0.into(),
            GroupField::Weight => group.weight.into(),
            GroupField::Quota | GroupField::Period => 0,
        })
    }
}

impl Policy {
    pub fn start(declaration: &Declaration, setup: Setup, records: bool) -> Result<Self, Failure> {
        let driver = watch(|| Driver::start(declaration, &setup))?;
        let policy = Self { driver, setup, recorder: records.then(Rc::default) };
        policy.record_start(declaration, None);
        Ok(policy)
    }

    pub fn start_successor(&self, declaration: &Declaration) -> Result<Driver, Failure> {
        watch(|| Driver::start(declaration, &self.setup))
    }

    /// As in the kernel, a recorded policy gives no tasks early.
    pub fn hand_over_early(&self) -> Option<Vec<u8>> {
        self.recorder.is_none().then(|| watch(|| self.driver.hand_over_early()))?
    }

    pub fn take_back(&self, batch: &[u8]) {
        watch(|| self.driver.take_back(batch));
    }

    pub fn replace(&mut self, to: &Declaration, mut successor: Driver) -> Result<(), Failure> {
        let state = watch(|| self.driver.hand_over())?;
        watch(|| successor.take_over(&state))?;
        self.driver = successor;
        self.record_start(to, Some(state));
        Ok(())
    }

    /// `group` is that of the task that the call is about.
    pub fn call(&self, call: Call, group: GroupId, groups: &[Group]) -> (Answer, Vec<Action>) {
        let recorder = self.recorder.as_deref();
        let host = Surroundings { group, groups, actions: RefCell::default(), recorder };
        let Some(recorder) = &self.recorder else {
            return (watch(|| self.driver.call(&call, &host)), host.actions.take());
        };
        let (turn, earlier) = (recorder.next_turn(), set_observer(Some(recorder.clone())));
        let answer = watch(|| self.driver.call(&call, &host));
        set_observer(earlier);
        let steps = recorder.steps.take().into();
        recorder.entries.borrow_mut().push(Entry::Call { turn, call, steps, answer: Some(answer) });
        (answer, host.actions.take())
    }

    pub fn recording(&self) -> Option<Vec<u8>> {
        let entries = self.recorder.as_ref()?.entries.borrow();
        let (mut file, mut buffer) = (MAGIC.to_vec(), vec![0; 1 << 20]);
        for entry in entries.iter().chain([&Entry::End { is_overrun: false }]) {
            file.extend(entry.frame(&mut buffer)?);
        }
        Some(file)
    }

    fn record_start(&self, declaration: &Declaration, state: Option<Vec<u8>>) {
        let Some(recorder) = &self.recorder else { return };
        let (name, version) = (declaration.name().into(), declaration.version().into());
        let (turn, setup) = (recorder.next_turn(), self.setup.clone());
        recorder.entries.borrow_mut().push(Entry::Start { turn, name, version, setup, state });
    }
}

impl Recorder {
    fn next_turn(&self) -> u64 {
        self.turns.replace(self.turns.get() + 1)
    }
}

impl Observer for Recorder {
    fn acquiring(&self) {
        self.steps.borrow_mut().push(Step::Locked(self.next_turn()));
    }

    fn read(&self, value: u64) -> u64 {
        self.steps.borrow_mut().push(Step::Read(value));
        value
    }
}
