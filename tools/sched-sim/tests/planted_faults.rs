//! The check passes a sound policy, and names the fault in each of its broken variants.

use std::collections::VecDeque;
use std::env;
use std::hint::black_box;
use std::process::Command;
use std::time::Duration;

use wappa_sched::{
    Context, Cpu, CpuSet, Current, Declaration, Failure, Gauge, Nothing, Pick, Reason, Schedulable,
    Scheduler, Setup, SpinLock, Task, Topology,
};
use wappa_sched_sim::{Check, FaultKind, Job, Machine};

static PLANTED: Declaration = Declaration::new::<Planted>("1").with_options(&["bug"]);

#[derive(Clone, Copy)]
enum Bug {
    None,
    DropsOneToken,
    DropsChangedTasks,
    FavoursSleepers,
    IgnoresLowPriority,
    NeverSteals,
    WakesNobody,
    ForgetsCpusPast64,
    LocksTwice,
    Loops,
    LoopsAndAllocates,
    Recurses,
}

fn descend(depth: u64) -> u64 {
    if black_box(depth) == u64::MAX { 0 } else { black_box(descend(depth + 1)) + 1 }
}

/// One line for all CPUs.
struct Planted {
    bug: u64,
    cpus: CpuSet,
    line: SpinLock<VecDeque<Schedulable>>,
    arrivals: Gauge,
}

impl Planted {
    fn has(&self, bug: Bug) -> bool {
        self.bug == bug as u64
    }
}

impl Scheduler for Planted {
    const NAME: &str = "planted";
    type Hint = Nothing;
    type Notice = Nothing;

    fn init(setup: &Setup) -> Result<Self, Failure> {
        let (bug, cpus) = (setup.option("bug")?.unwrap_or(0), setup.topology.cpus());
        Ok(Self { bug, cpus, line: SpinLock::default(), arrivals: Gauge::new(0) })
    }

    fn task_runnable(&self, cx: &Context<Self>, token: Schedulable, why: Reason) {
        self.arrivals.add(1);
        let mut line = self.line.lock();
        match why {
            _ if self.has(Bug::DropsOneToken) && self.arrivals.get() == 500 => drop(token),
            Reason::Changed if self.has(Bug::DropsChangedTasks) => drop(token),
            Reason::Yielded if self.has(Bug::LocksTwice) => self.line.lock().push_back(token),
            Reason::Preempted if self.has(Bug::Loops) => while black_box(true) {},
            Reason::Preempted if self.has(Bug::LoopsAndAllocates) => loop {
                black_box(vec![0u8; 5000]);
            },
            Reason::Preempted if self.has(Bug::Recurses) => _ = descend(0),
            Reason::Woken if self.has(Bug::FavoursSleepers) => line.push_front(token),
            _ => line.push_back(token),
        }
        let is_remembered = |cpu: &Cpu| cpu.0 < 64 || !self.has(Bug::ForgetsCpusPast64);
        if !self.has(Bug::WakesNobody) {
            self.cpus.iter().filter(is_remembered).for_each(|cpu| cx.wake(cpu));
        }
    }

    fn task_withdrawn(&self, _: &Context<Self>, task: &Task) -> Option<Schedulable> {
        let mut line = self.line.lock();
        let place = line.iter().position(|token| token.task().id == task.id)?;
        line.remove(place)
    }

    fn pick(&self, _: &Context<Self>, cpu: Cpu, current: Option<&Current>) -> Pick {
        let fits = |token: &Schedulable| {
            let is_elsewhere = self.has(Bug::NeverSteals) && token.task().cpu != cpu;
            let is_outranked = self.has(Bug::IgnoresLowPriority)
                && current.is_some_and(|current| current.task.nice < token.task().nice);
            token.may_run_on(cpu) && !is_elsewhere && !is_outranked
        };
        let (mut line, slice_ns) = (self.line.lock(), 20_000_000);
        match line.iter().position(fits).and_then(|place| line.remove(place)) {
            Some(token) => Pick::Run { token, slice_ns },
            None => Pick::Keep { slice_ns },
        }
    }
}

#[track_caller]
fn is_caught(bug: Bug, kind: FaultKind, story: &str) {
    let options = format!("bug={}", bug as u64);
    let fault = Check::new(&PLANTED).with_options(&options).run().expect_err("it went unnoticed");
    assert!(fault.kind == kind && fault.to_string().contains(story), "{fault:?}");
}

#[test]
fn a_sound_policy_passes() {
    let options = format!("bug={}", Bug::None as u64);
    Check::new(&PLANTED).with_options(&options).run().expect("a false alarm");
}

#[test]
fn lost_tasks_are_caught() {
    is_caught(Bug::DropsOneToken, FaultKind::LostTask, "on 2 CPUs");
    is_caught(Bug::DropsChangedTasks, FaultKind::LostTask, "on 2 CPUs");
}

#[test]
fn starvation_is_caught() {
    is_caught(Bug::FavoursSleepers, FaultKind::Starvation, "Sleepers");
    is_caught(Bug::IgnoresLowPriority, FaultKind::Starvation, "Crowd");
}

#[test]
fn idle_cpus_are_caught() {
    is_caught(Bug::NeverSteals, FaultKind::IdleCpu, "on 2 CPUs");
    is_caught(Bug::WakesNobody, FaultKind::IdleCpu, "on 2 CPUs");
}

#[test]
fn a_fault_of_large_machines_is_caught() {
    is_caught(Bug::ForgetsCpusPast64, FaultKind::IdleCpu, "on 80 CPUs");
}

#[test]
fn a_deadlock_is_caught() {
    is_caught(Bug::LocksTwice, FaultKind::Panic, "Churn");
}

#[test]
fn endless_calls_are_caught_with_their_place() {
    for (bug, cause) in [
        (Bug::Loops, "endless loop"),
        (Bug::LoopsAndAllocates, "endless loop"),
        (Bug::Recurses, "endless recursion"),
    ] {
        let options = format!("bug={}", bug as u64);
        let fault = Check::new(&PLANTED).with_options(&options).run().expect_err("it returned");
        let is_named =
            [cause, "planted_faults.rs:"].iter().all(|it| fault.to_string().contains(it));
        assert!(fault.kind == FaultKind::Endless && is_named, "{fault:?}");
    }
}

#[test]
fn an_endless_call_outside_a_check_ends_the_program() {
    const IS_CHILD: &str = "PLANTED_LOOP";
    if env::var_os(IS_CHILD).is_some() {
        let setup = Setup::new(Topology::flat(1), &format!("bug={}", Bug::Loops as u64));
        let mut machine = Machine::new(&PLANTED, setup, 0).expect("it starts");
        _ = [Job::HOG; 2].map(|job| machine.spawn(job));
        return machine.run_for(Duration::from_secs(1)).expect("only the loop is wrong");
    }
    let mut child = Command::new(env::current_exe().expect("it has a path"));
    let ended = child.arg("outside_a_check").env(IS_CHILD, "").output().expect("it runs");
    let said = String::from_utf8_lossy(&ended.stderr);
    assert!(!ended.status.success() && said.contains("endless loop"), "{ended:?}");
    assert!(said.contains("planted_faults.rs:"), "{said}");
}

#[test]
fn a_failed_upgrade_is_caught() {
    let fault = Check::new(&PLANTED).with_upgrades().run().expect_err("it has no state to give");
    assert_eq!(fault.kind, FaultKind::Failure);
}

#[test]
fn the_seed_decides_the_whole_run() {
    let run = |seed| {
        let setup = Setup::new(Topology::flat(4), "");
        let mut machine = Machine::recorded(&PLANTED, setup, seed).expect("it starts");
        for _ in 0..9 {
            machine.spawn(Job::periodic(Duration::from_millis(1), Duration::from_millis(1)));
        }
        machine.run_for(Duration::from_millis(100)).expect("it is sound");
        machine.recording().expect("it is recorded")
    };
    assert!(run(1) == run(1) && run(1) != run(2));
}
