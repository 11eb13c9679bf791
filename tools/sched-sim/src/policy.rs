//! The policy under test, and the recording of its calls.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use wappa_sched::host::trace::{Entry, MAGIC, Step};
use wappa_sched::host::{Action, Answer, Call, Driver, Observer, set_observer};
use wappa_sched::{Declaration, Failure, Setup};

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

impl Policy {
    pub fn start(declaration: &Declaration, setup: Setup, records: bool) -> Result<Self, Failure> {
        let driver = Driver::start(declaration, &setup)?;
        let policy = Self { driver, setup, recorder: records.then(Rc::default) };
        policy.record_start(declaration, None);
        Ok(policy)
    }

    pub fn upgrade(&mut self, declaration: &Declaration) -> Result<(), Failure> {
        let mut successor = Driver::start(declaration, &self.setup)?;
        let state = self.driver.hand_over()?;
        successor.take_over(&state)?;
        self.driver = successor;
        self.record_start(declaration, Some(state));
        Ok(())
    }

    pub fn call(&self, call: Call) -> (Answer, Vec<Action>) {
        let actions = RefCell::new(Vec::new());
        let act = |action| actions.borrow_mut().push(action);
        let Some(recorder) = &self.recorder else {
            return (self.driver.call(&call, &act), actions.take());
        };
        let (turn, earlier) = (recorder.next_turn(), set_observer(Some(recorder.clone())));
        let answer = self.driver.call(&call, &|action| {
            recorder.steps.borrow_mut().push(Step::Did(action));
            act(action);
        });
        set_observer(earlier);
        let steps = recorder.steps.take().into();
        recorder.entries.borrow_mut().push(Entry::Call { turn, call, steps, answer: Some(answer) });
        (answer, actions.take())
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
