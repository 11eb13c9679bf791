//! What the driver checks, whatever the host.

use std::cell::RefCell;
use std::collections::VecDeque;

use wappa_sched::host::trace::{self, Entry, Step};
use wappa_sched::host::{Action, Answer, Call, Driver, Event, MAX_SLICE_NS, Message};
use wappa_sched::*;

static NAIVE: Declaration = Declaration::new::<Naive>("1").with_options(&["flaw"]);

const LENDS_NOTHING: u64 = 1;
const REDEEMS_NOTHING: u64 = 2;
const REDEEMS_TWICE: u64 = 3;
const READS_ANOTHER_TYPE: u64 = 4;

/// One queue, with no regard for affinity. It reports each token that it picks, and each refusal.
struct Naive {
    queue: SpinLock<VecDeque<Schedulable>>,
    flaw: u64,
}

impl Scheduler for Naive {
    const NAME: &str = "naive";
    type Hint = u16;
    type Notice = (u64, i8, bool, u16, usize);

    fn init(setup: &Setup) -> Result<Naive, Failure> {
        Ok(Naive { queue: SpinLock::default(), flaw: setup.option("flaw")?.unwrap_or(0) })
    }

    fn select_cpu(&self, _: &Context<Self>, _: &Task, _: Option<Waker>) -> Cpu {
        Cpu(1)
    }

    fn task_runnable(&self, _: &Context<Self>, token: Schedulable, _: Reason) {
        self.queue.lock().push_back(token);
    }

    fn task_withdrawn(&self, _: &Context<Self>, _: &Task) -> Option<Schedulable> {
        self.queue.lock().pop_front()
    }

    fn pick(&self, cx: &Context<Self>, _: Cpu, _: Option<&Current>) -> Pick {
        let Some(token) = self.queue.lock().pop_front() else { return Pick::Keep { slice_ns: 0 } };
        let Task { process, runtime_ns, allowed, cpu, nice, is_kernel, .. } = *token.task();
        cx.notify(process, &(runtime_ns, nice, is_kernel, cpu.0, allowed.len()));
        Pick::Run { token, slice_ns: u64::MAX }
    }

    fn hint(&self, cx: &Context<Self>, _: &Task, cpu: u16) -> bool {
        cx.preempt(Cpu(cpu));
        true
    }

    fn hand_over(&self, to: &mut Handover) -> Result<(), Failure> {
        let queue = self.queue.lock();
        let lent = queue.iter().filter(|_| self.flaw != LENDS_NOTHING);
        let tickets: Vec<_> = lent.map(|token| to.lend(token)).collect();
        to.put(1, &tickets)
    }

    fn take_over(&mut self, from: &mut Takeover) -> Result<(), Failure> {
        let tickets: Vec<Ticket> = from.get(1)?;
        let tickets = match self.flaw {
            REDEEMS_NOTHING => Vec::new(),
            REDEEMS_TWICE => tickets.repeat(2),
            READS_ANOTHER_TYPE => vec![from.get(1)?],
            _ => tickets,
        };
        let tokens = tickets.into_iter().map(|ticket| from.redeem(ticket));
        tokens.collect::<Result<_, _>>().map(|tokens| *self.queue.get_mut() = tokens)
    }
}

fn start(flaw: u64) -> Result<Driver, Failure> {
    Driver::start(&NAIVE, &Setup::new(Topology::flat(200), &format!("flaw={flaw}")))
}

fn task(id: u32, allowed: &[u16]) -> Task {
    let (id, process, cpu) = (TaskId(id), ProcessId(70_000), Cpu(allowed[0]));
    let allowed = allowed.iter().copied().map(Cpu).collect();
    Task { id, process, runtime_ns: 1 << 40, allowed, cpu, nice: -3, is_kernel: true }
}

fn tell(driver: &Driver, event: Event) -> (Answer, Vec<Action>) {
    let actions = RefCell::new(Vec::new());
    let call = Call { cpu: Cpu(0), now_ns: 0, event };
    (driver.call(&call, &|action| actions.borrow_mut().push(action)), actions.into_inner())
}

fn wake(driver: &Driver, task: Task) {
    tell(driver, Event::Runnable { task, serial: task.id.0 + 100, why: Reason::Woken });
}

fn pick(cpu: u16) -> Event {
    Event::Pick { cpu: Cpu(cpu), current: None }
}

fn run(id: u32) -> Answer {
    Answer::Run { task: TaskId(id), serial: id + 100, slice_ns: MAX_SLICE_NS }
}

#[test]
fn a_wrong_cpu_is_never_an_answer() {
    let driver = start(0).unwrap();
    wake(&driver, task(1, &[1]));
    wake(&driver, task(2, &[0]));
    assert_eq!(tell(&driver, pick(0)).0, run(2));
    assert_eq!((tell(&driver, pick(0)).0, driver.tokens_held()), (Answer::Idle, 1));
    assert_eq!((tell(&driver, pick(1)).0, driver.tokens_held()), (run(1), 0));

    let select = |task| tell(&driver, Event::SelectCpu { task, waker: None }).0;
    assert_eq!(select(task(1, &[0, 1])), Answer::Cpu(Cpu(1)));
    assert_eq!(select(task(1, &[2, 3])), Answer::Cpu(Cpu(2)));
}

#[test]
#[should_panic = "gave back the token of task 1 for that of task 2"]
fn another_task_s_token_is_not_taken_back() {
    let driver = start(0).unwrap();
    wake(&driver, task(1, &[0]));
    tell(&driver, Event::Withdrawn(task(2, &[0])));
}

#[test]
fn a_hint_reaches_the_policy_only_if_it_has_the_right_type() {
    let driver = start(0).unwrap();
    let hint = |message: Option<Message>| {
        tell(&driver, Event::Hint { task: task(1, &[0]), message: message.unwrap() })
    };
    let obeyed = (Answer::Accepted(true), vec![Action::Preempt(Cpu(7))]);
    assert_eq!(hint(Message::encode(&7u16)), obeyed);
    assert_eq!(hint(Message::encode(&"seven")), (Answer::Accepted(false), vec![]));
    assert_eq!(Message::encode(&[u64::MAX; 4]), None);
}

#[test]
fn an_upgrade_keeps_every_token_as_it_was() {
    let (old, mut new) = (start(0).unwrap(), start(0).unwrap());
    wake(&old, task(1, &[199, 0, 64, 128]));
    wake(&old, task(2, &[0]));
    new.take_over(&old.hand_over().unwrap()).unwrap();
    assert_eq!(new.tokens_held(), 2);
    for id in [1, 2] {
        let outcome = tell(&new, pick(0));
        assert_eq!((outcome.0, &outcome), (run(id), &tell(&old, pick(0))));
    }
}

#[test]
fn an_upgrade_that_would_lose_or_double_a_task_is_refused() {
    for (old_flaw, new_flaw, complaint) in [
        (LENDS_NOTHING, 0, "lends 0 of 1 tokens"),
        (0, REDEEMS_NOTHING, "would lose 1 waiting tasks"),
        (0, REDEEMS_TWICE, "used or unknown"),
        (0, READS_ANOTHER_TYPE, "disagree on layout 1"),
    ] {
        let old = start(old_flaw).unwrap();
        wake(&old, task(1, &[0]));
        let failure = old.hand_over().and_then(|state| start(new_flaw)?.take_over(&state));
        assert!(failure.clone().unwrap_err().to_string().contains(complaint), "{failure:?}");
        assert_eq!(tell(&old, pick(0)).0, run(1));
    }
}

#[test]
#[should_panic = "deadlock"]
fn taking_a_lock_twice_is_a_panic() {
    let lock = SpinLock::new(());
    let _guards = (lock.lock(), lock.lock());
}

#[test]
fn weights_are_close_to_linux_s() {
    for (nice, linux) in [(-20, 88761.0), (-5, 3121.0), (0, 1024.0), (10, 110.0), (19, 15.0)] {
        let weight = f64::from(Task { nice, ..task(1, &[0]) }.weight());
        assert!((weight / linux - 1.0).abs() < 0.01, "nice {nice} weighs {weight}");
    }
}

/// If this fails, old recordings have changed their meaning, and the version must change.
#[test]
fn a_recording_has_these_bytes() {
    let call = Call { cpu: Cpu(1), now_ns: 2, event: Event::Tick(task(3, &[4])) };
    let steps = vec![Step::Locked(6), Step::Read(7), Step::Did(Action::Wake(Cpu(8)))].into();
    let entry = Entry::Call { turn: 5, call, steps, answer: Some(Answer::Done) };
    let bytes = b"\x20\0\0\0\x01\x05\x01\x02\x0b\x03\xf0\xa2\x04\x80\x80\x80\x80\x80\x20\x10\0\0\0\x04\xfd\x01\x03\0\x06\x01\x07\x02\0\x08\x01\0";
    assert_eq!(entry.frame(&mut [0; 64]), Some(&bytes[..]));

    let end = Entry::End { is_overrun: true };
    let file = [&trace::MAGIC, end.frame(&mut [0; 8]).unwrap(), bytes].concat();
    assert_eq!(trace::parse(&file), Ok(vec![entry, end.clone()]));
    assert_eq!(trace::parse(&file[..file.len() - 1]), Ok(vec![end]));
    assert!(trace::parse(&file[1..]).is_err());
}
