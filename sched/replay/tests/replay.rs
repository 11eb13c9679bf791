//! Replays of simulated runs, and of overlapping calls written out by hand.

use std::time::Duration;

use anyhow::{Context as _, Result};
use wappa_sched::host::trace::{self, Entry, MAGIC, Step};
use wappa_sched::host::{Action, Answer, Call, Event};
use wappa_sched::{
    Context, Cpu, Current, Declaration, Failure, Gauge, Nothing, Pick, Reason, Schedulable,
    Scheduler, Setup, SpinLock, Task, Topology,
};
use wappa_sched_replay::Recording;
use wappa_sched_sim::{Job, Machine};

const MS: Duration = Duration::from_millis(1);

fn simulated(policy: &Declaration) -> Result<Vec<u8>> {
    let mut machine = Machine::recorded(policy, Setup::new(Topology::flat(2), ""), 1)?;
    for job in [Job::HOG, Job::periodic(MS, MS), Job::periodic(MS / 10, MS), Job::HOG] {
        let task = machine.spawn(job);
        machine.hint(task, &locality::Hint::Join(1));
        machine.run_for(10 * MS)?;
        machine.upgrade(policy)?;
    }
    machine.recording().context("there is no recording")
}

fn file_of(entries: &[Entry]) -> Vec<u8> {
    let frame = |entry: &Entry| entry.frame(&mut [0; 4096]).expect("it fits").to_vec();
    MAGIC.into_iter().chain(entries.iter().flat_map(frame)).collect()
}

fn replay(entries: &[Entry], policy: &Declaration) -> Result<u64> {
    Recording::parse(&file_of(entries))?.replay(policy)
}

#[track_caller]
fn assert_fails(outcome: Result<u64>, words: &str) {
    assert!(outcome.as_ref().is_err_and(|it| it.to_string().contains(words)), "{outcome:?}");
}

#[test]
fn a_run_with_hints_and_upgrades_replays() -> Result<()> {
    for policy in [&wfq::SCHEDULER, &shinjuku::SCHEDULER, &locality::SCHEDULER] {
        let file = simulated(policy)?;
        let calls =
            trace::parse(&file)?.iter().filter(|it| matches!(it, Entry::Call { .. })).count();
        assert!(calls > 100);
        assert_eq!(Recording::parse(&file)?.replay(policy)?, calls as u64);
    }
    Ok(())
}

#[test]
fn it_stops_at_the_first_difference() -> Result<()> {
    let (mut entries, mut changed) = (trace::parse(&simulated(&wfq::SCHEDULER)?)?, Vec::new());
    for entry in &mut entries[100..] {
        if let Entry::Call { turn, answer: Some(Answer::Run { slice_ns, .. }), .. } = entry {
            *slice_ns += 1;
            changed.push(*turn);
        }
    }
    let words = format!("in turn {} the policy answers Run", changed[0]);
    assert_fails(replay(&entries, &wfq::SCHEDULER), &words);
    assert_fails(
        replay(&entries, &wfq::SCHEDULER),
        "if the policy has changed since the recording",
    );
    assert_fails(replay(&entries, &shinjuku::SCHEDULER), "not of shinjuku");
    Ok(())
}

#[test]
fn damage_neither_hangs_nor_crashes_it() -> Result<()> {
    let mut file = simulated(&wfq::SCHEDULER)?;
    file.truncate(2000);
    let replay = |file: &[u8]| Recording::parse(file)?.replay(&wfq::SCHEDULER);
    let intact = replay(&file)?;
    let noticed = (0..file.len()).filter(|&place| {
        let mut damaged = file.clone();
        damaged[place] ^= 3;
        replay(&damaged).ok() != Some(intact)
    });
    assert!(intact > 10 && noticed.count() > 500);
    Ok(())
}

static COUNTER: Declaration = Declaration::new::<Counter>("1");

/// Its timer takes two numbers from a locked counter and reports both, which reveals the order of
/// the locks.
#[derive(Default)]
struct Counter {
    next: SpinLock<u64>,
    must_deadlock: Gauge,
}

impl Scheduler for Counter {
    const NAME: &str = "counter";
    type Hint = Nothing;
    type Notice = Nothing;

    fn init(_: &Setup) -> Result<Self, Failure> {
        Ok(Self::default())
    }

    fn timer(&self, cx: &Context<Self>) {
        let _held = (self.must_deadlock.get() == 1).then(|| self.next.lock());
        for _ in 0..2 {
            let mut next = self.next.lock();
            cx.set_timer(cx.cpu(), *next);
            *next += 1;
        }
    }

    fn task_runnable(&self, _: &Context<Self>, _: Schedulable, _: Reason) {}

    fn task_withdrawn(&self, _: &Context<Self>, _: &Task) -> Option<Schedulable> {
        None
    }

    fn pick(&self, _: &Context<Self>, _: Cpu, _: Option<&Current>) -> Pick {
        Pick::Idle
    }
}

fn start() -> Entry<'static> {
    let (name, version, setup) = ("counter".into(), "1".into(), Setup::new(Topology::flat(3), ""));
    Entry::Start { turn: 0, name, version, setup, state: None }
}

/// A timer call. Each of `draws` is a lock's turn, and the number drawn under it.
fn timer(cpu: u16, turn: u64, draws: [(u64, u64); 2]) -> Entry<'static> {
    let call = Call { cpu: Cpu(cpu), now_ns: 0, event: Event::Timer };
    let draw = |(turn, after_ns)| {
        [Step::Locked(turn), Step::Did(Action::SetTimer { cpu: call.cpu, after_ns })]
    };
    let steps = [Step::Read(0)].into_iter().chain(draws.into_iter().flat_map(draw)).collect();
    Entry::Call { turn, call, steps, answer: Some(Answer::Done) }
}

#[test]
fn overlapping_calls_take_their_locks_in_the_recorded_order() -> Result<()> {
    let (first, second) = (timer(0, 1, [(5, 1), (8, 4)]), timer(1, 2, [(4, 0), (7, 3)]));
    let with = |third| [start(), first.clone(), second.clone(), third];
    assert_eq!(replay(&with(timer(2, 3, [(6, 2), (9, 5)])), &COUNTER)?, 3);
    assert_fails(
        replay(&with(timer(2, 3, [(6, 5), (9, 2)])), &COUNTER),
        "in turn 3 the policy asks",
    );
    assert_fails(replay(&with(timer(2, 3, [(6, 2), (8, 5)])), &COUNTER), "a turn twice");
    // As after an overrun, turn 8 is missing.
    let gapped = [start(), timer(0, 1, [(5, 1), (10, 4)]), second, timer(2, 3, [(6, 2), (9, 5)])];
    assert_eq!(replay(&gapped, &COUNTER)?, 1);
    Ok(())
}

#[test]
fn a_recorded_deadlock_happens_again() {
    let call = Call { cpu: Cpu(0), now_ns: 0, event: Event::Timer };
    let steps = vec![Step::Read(1), Step::Locked(2)].into();
    let entries = [start(), Entry::Call { turn: 1, call, steps, answer: None }];
    assert_fails(replay(&entries, &COUNTER), "in turn 1 the policy fails again");
}
