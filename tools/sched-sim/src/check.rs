//! The standard loads that every policy must handle.

use std::panic::{self, AssertUnwindSafe};
use std::time::Duration;

use serde::Serialize;
use wappa_sched::host::{Message, watchdog};
use wappa_sched::{Cpu, CpuSet, Declaration, GroupId, Place, ProcessId, Setup, TaskId, Topology};

use crate::machine::State;
use crate::{Fault, FaultKind, Job, Limits, Machine};

const CPU_COUNTS: [u16; 6] = [2, 3, 4, 8, 24, 80];

const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Load {
    /// One CPU-bound task for each CPU, all forked on the first, so that any imbalance leaves a CPU
    /// idle.
    Exact,
    /// Three hogs for each CPU, from the highest priority to the lowest.
    Crowd,
    /// Hogs beside enough short tasks to fill the machine, which a policy may favour for ever.
    Sleepers,
    /// Hogs and sleepers that may each run on only a few CPUs.
    Pinned,
    /// Tasks of every kind come, go and change, and other schedulers borrow CPUs.
    Churn,
}

const LOADS: [Load; 5] = [Load::Exact, Load::Crowd, Load::Sleepers, Load::Pinned, Load::Churn];

/// Tests a policy under five loads, each on machines of 2 to 80 CPUs.
pub struct Check<'a> {
    policy: &'a Declaration,
    options: &'a str,
    limits: Limits,
    has_upgrades: bool,
    hints: Vec<Message>,
    seed: u64,
}

impl<'a> Check<'a> {
    /// A check with no options, upgrades or hints, and with the default limits.
    pub fn new(policy: &'a Declaration) -> Self {
        let (limits, hints) = (Limits::default(), Vec::new());
        Self { policy, options: "", limits, has_upgrades: false, hints, seed: 0 }
    }

    /// Starts the policy with these, as in `slice_us=100`.
    pub fn with_options(self, options: &'a str) -> Self {
        Self { options, ..self }
    }

    /// Holds the policy to other limits.
    pub fn with_limits(self, limits: Limits) -> Self {
        Self { limits, ..self }
    }

    /// Upgrades the policy to itself every so often.
    pub fn with_upgrades(self) -> Self {
        Self { has_upgrades: true, ..self }
    }

    /// Sends these hints at random, about random tasks of three processes.
    pub fn with_hints(self, hints: &[impl Serialize]) -> Self {
        Self { hints: hints.iter().filter_map(Message::encode).collect(), ..self }
    }

    /// Sets the seed of all random choices.
    pub fn with_seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Runs the check. It stops at the first fault, and tries smaller machines first.
    pub fn run(&self) -> Result<(), Fault> {
        for cpus in CPU_COUNTS {
            for load in LOADS {
                self.supervise(load, cpus).map_err(|Fault { kind, story }| {
                    let story = format!("{load:?} on {cpus} CPUs with seed {}: {story}", self.seed);
                    Fault { kind, story }
                })?;
            }
        }
        Ok(())
    }

    /// Runs a load on a thread of its own, which is abandoned if a call does not return.
    fn supervise(&self, load: Load, cpus: u16) -> Result<(), Fault> {
        let Self { limits, has_upgrades, seed, .. } = *self;
        let (policy, options, hints) = (*self.policy, self.options.to_owned(), self.hints.clone());
        let bear = move || {
            let (policy, options) = (&policy, &options[..]);
            Check { policy, options, limits, has_upgrades, hints, seed }.bear(load, cpus)
        };
        let (kind, story) =
            match panic::catch_unwind(AssertUnwindSafe(|| watchdog::supervise(bear))) {
                Ok(Ok(Ok(outcome))) => return outcome,
                Ok(Ok(Err(why))) => (FaultKind::Endless, why),
                Ok(Err(error)) => (FaultKind::Failure, format!("cannot start a thread: {error}")),
                Err(_) => (FaultKind::Panic, "see above".into()),
            };
        Err(Fault { kind, story })
    }

    fn bear(&self, load: Load, cpus: u16) -> Result<(), Fault> {
        const STEP: Duration = millis(5);
        let place = |n| Place { cpu: Cpu(n), core: n / 2, cache: n / 10, node: n / 40 };
        let setup = Setup::new(Topology::new((0..cpus).map(place).collect()), self.options);
        let mut machine = Machine::new(self.policy, setup, self.seed)?;
        machine.limits = self.limits;

        let count = usize::from(cpus) * if load == Load::Exact { 1 } else { 3 };
        let mut elapsed = Duration::ZERO;
        // Run for 4/3 of the limit, so that a wait that begins in the first quarter of the run can
        // exceed it.
        while elapsed < self.limits.wait.min(Duration::from_secs(60)) * 4 / 3 {
            let mut alive = machine.alive();
            for number in alive.len()..count {
                let job = machine.invent(load, number);
                let is_grouped = matches!(load, Load::Pinned | Load::Churn);
                let group = if is_grouped { machine.group_for(number) } else { GroupId::ROOT };
                alive.push(machine.spawn_in(group, job));
            }
            let task = alive[machine.random.usize(..alive.len())];
            if let Some(&message) = machine.random.choice(&self.hints) {
                machine.send(task, message);
            }
            if load == Load::Churn {
                machine.disturb(task);
            }
            if self.has_upgrades && machine.random.u32(..20) == 0 {
                machine.upgrade(self.policy)?;
            }
            machine.run_for(STEP)?;
            elapsed += STEP;
        }
        Ok(())
    }
}

impl Machine {
    fn alive(&self) -> Vec<TaskId> {
        let alive = self.threads.iter().filter(|thread| thread.state != State::Ended);
        alive.map(|thread| thread.task.id).collect()
    }

    fn invent(&mut self, load: Load, number: usize) -> Job {
        let sleeper = Job::periodic(millis(2), millis(1));
        let hog_in = |count| if number.is_multiple_of(count) { Job::HOG } else { sleeper };
        let job = match load {
            Load::Exact => Job::HOG,
            Load::Crowd => Job { nice: [-20, 0, 20, -20, 19][number % 5], ..Job::HOG },
            Load::Sleepers => Job { sleep: Duration::from_micros(50), ..hog_in(10) },
            Load::Pinned => Job { allowed: Some(self.a_few_cpus()), ..hog_in(3) },
            Load::Churn => {
                let work = Duration::from_micros(self.random.u64(10..4000));
                let sleep = millis([0, 1, 20, 50][self.random.usize(..4)]);
                Job { bursts: self.random.u64(1..30), ..Job::periodic(work, sleep) }
            }
        };
        Job { process: ProcessId(self.random.u32(1..=3)), ..job }
    }

    fn a_few_cpus(&mut self) -> CpuSet {
        (0..self.random.u32(1..=3)).map(|_| self.any_of(self.online)).collect()
    }

    /// One of the root and four nested groups. It draws no random number, so that a seed gives the
    /// same run as it would without groups.
    fn group_for(&mut self, number: usize) -> GroupId {
        const WEIGHTS: [u32; 4] = [100, 1, 10_000, 30];
        while let Some(&weight) = WEIGHTS.get(self.groups.len()) {
            self.add_group(GroupId(self.groups.len() as u32 / 2), weight);
        }
        GroupId((number % (WEIGHTS.len() + 1)) as u32)
    }

    fn disturb(&mut self, task: TaskId) {
        let (cpu, nice) = (self.thread(task).task.cpu, self.random.i8(-20..=20));
        match self.random.u32(..4) {
            0 => self.remove(task),
            1 => self.borrow(cpu, 1_000_000),
            2 => self.change(task, nice, self.online),
            _ => {
                let allowed = self.a_few_cpus();
                self.change(task, 0, allowed);
            }
        }
    }
}
