//! The machine's state, and what a test can do to it. `kernel` makes it run.

use std::collections::BTreeMap;
use std::mem;
use std::time::Duration;

use serde::{Serialize, de::DeserializeOwned};
use wappa_sched::host::{Answer, Event, Message};
use wappa_sched::{Cpu, CpuSet, Declaration, Failure, GroupId, ProcessId, Setup, Task, TaskId};

use crate::kernel::{Happening, TICK_NS};
use crate::policy::{Group, Policy};
use crate::{Costs, Fault, Job, Limits, Totals, Usage, nanoseconds};

/// CPUs and tasks under one policy, with a tick of 4 ms.
///
/// A method that takes a task panics if that has never existed.
pub struct Machine {
    /// The limits that [`run_for`](Self::run_for) enforces.
    pub limits: Limits,
    pub(crate) policy: Policy,
    pub(crate) random: fastrand::Rng,
    pub(crate) now_ns: u64,
    /// The pending events, ordered by time and then by when they were scheduled.
    pub(crate) agenda: BTreeMap<(u64, u64), Happening>,
    pub(crate) planned: u64,
    pub(crate) online: CpuSet,
    pub(crate) cores: Vec<Core>,
    pub(crate) threads: Vec<Thread>,
    pub(crate) groups: Vec<Group>,
    pub(crate) serials: u32,
    pub(crate) notices: Vec<(ProcessId, Message)>,
    pub(crate) costs: Costs,
    pub(crate) totals: Option<Totals>,
}

/// An event's key in `Machine::agenda`, with which it can be cancelled.
pub type Appointment = (u64, u64);

#[derive(Clone, Default)]
pub struct Core {
    pub current: Option<TaskId>,
    /// It lies in the future while the CPU is busy in the kernel.
    pub charged_at_ns: u64,
    pub slice_end_ns: u64,
    pub burst_end: Option<Appointment>,
    pub timer: Option<Appointment>,
    /// Whether a higher scheduling class has the CPU.
    pub is_borrowed: bool,
    /// Since when it has been idle while a task that it could run has waited.
    pub wasted_since_ns: Option<u64>,
}

pub struct Thread {
    pub task: Task,
    pub job: Job,
    pub group: GroupId,
    pub state: State,
    /// What is left of the burst.
    pub work_ns: u64,
    pub woken_at_ns: u64,
    pub ready_at_ns: u64,
    pub usage: Usage,
}

#[derive(Clone, Copy, PartialEq)]
pub enum State {
    Asleep(Option<Appointment>),
    Waiting { serial: u32, since_ns: u64 },
    Running,
    Ended,
}

impl Machine {
    /// Starts a policy on a machine with no tasks.
    pub fn new(policy: &Declaration, setup: Setup, seed: u64) -> Result<Self, Failure> {
        Ok(Self::around(setup.topology.cpus(), Policy::start(policy, setup, false)?, seed))
    }

    /// The same, but keeps a [`recording`](Self::recording).
    pub fn recorded(policy: &Declaration, setup: Setup, seed: u64) -> Result<Self, Failure> {
        Ok(Self::around(setup.topology.cpus(), Policy::start(policy, setup, true)?, seed))
    }

    fn around(online: CpuSet, policy: Policy, seed: u64) -> Self {
        let mut machine = Self {
            limits: Limits::default(),
            policy,
            random: fastrand::Rng::with_seed(seed),
            now_ns: 0,
            agenda: BTreeMap::new(),
            planned: 0,
            online,
            cores: vec![Core::default(); CpuSet::CAPACITY],
            threads: Vec::new(),
            groups: Vec::new(),
            serials: 0,
            notices: Vec::new(),
            costs: Costs::default(),
            totals: None,
        };
        for cpu in online.iter() {
            let phase_ns = machine.random.u64(..TICK_NS);
            machine.plan(phase_ns, Happening::Tick(cpu));
        }
        machine
    }

    /// Starts a task, as if it were forked on the first CPU that it is allowed.
    ///
    /// # Panics
    ///
    /// If it is allowed none.
    pub fn spawn(&mut self, job: Job) -> TaskId {
        self.spawn_in(GroupId::ROOT, job)
    }

    /// The same, in a group.
    pub fn spawn_in(&mut self, group: GroupId, job: Job) -> TaskId {
        let allowed = job.allowed.unwrap_or(self.online).intersection(&self.online);
        let cpu = allowed.iter().next().expect("the job is allowed none of the machine's CPUs");
        // Ids are used again, as in the kernel.
        let vacant = self.threads.iter().position(|thread| thread.state == State::Ended);
        let place = vacant.unwrap_or(self.threads.len());
        let (id, Job { process, nice, .. }) = (TaskId(place as u32), job);
        let task = Task { id, process, runtime_ns: 0, allowed, cpu, nice, is_kernel: false };
        let (work_ns, usage) = (self.vary(job.work), Usage::default());
        let state = State::Asleep(None);
        let thread =
            Thread { task, job, group, state, work_ns, woken_at_ns: 0, ready_at_ns: 0, usage };
        match vacant {
            Some(place) => self.threads[place] = thread,
            None => self.threads.push(thread),
        }
        self.call(cpu, Event::New(task));
        self.wake(id);
        id
    }

    /// Makes a group below `parent`, with a `cpu.weight` of 1 to 10,000.
    pub fn add_group(&mut self, parent: GroupId, cpu_weight: u32) -> GroupId {
        let weight = (cpu_weight.clamp(1, 10_000) * Task::NORMAL_WEIGHT + 50) / 100;
        self.groups.push(Group { parent, weight });
        GroupId(self.groups.len() as u32)
    }

    /// Moves a task to a group, whatever it is doing.
    pub fn move_to_group(&mut self, task: TaskId, group: GroupId) {
        self.regroup(task, group);
    }

    /// Lets `time` pass, unless the policy breaks a limit first.
    pub fn run_for(&mut self, time: Duration) -> Result<(), Fault> {
        const AUDIT_PERIOD_NS: u64 = 500_000;
        let end_ns = self.now_ns + nanoseconds(time);
        while self.now_ns < end_ns {
            self.run_until(end_ns.min(self.now_ns + AUDIT_PERIOD_NS));
            self.audit()?;
        }
        Ok(())
    }

    /// Returns a task's usage since the last call, and resets it.
    pub fn take_usage(&mut self, task: TaskId) -> Usage {
        let cpu = self.thread(task).task.cpu;
        self.charge(cpu);
        mem::take(&mut self.thread(task).usage)
    }

    /// Moves a task to another scheduler, whatever it is doing.
    pub fn remove(&mut self, task: TaskId) {
        self.depart(task);
    }

    /// Sends a hint about a task, and returns whether the policy accepts it.
    pub fn hint(&mut self, about: TaskId, hint: &impl Serialize) -> bool {
        Message::encode(hint).is_some_and(|message| self.send(about, message))
    }

    pub(crate) fn send(&mut self, about: TaskId, message: Message) -> bool {
        let Thread { task, state, .. } = *self.thread(about);
        state != State::Ended
            && self.call(task.cpu, Event::Hint { task, message }) == Answer::Accepted(true)
    }

    /// Takes the notices of type `N` that a process has been sent.
    pub fn take_notices<N: DeserializeOwned>(&mut self, process: ProcessId) -> Vec<N> {
        let its_own = self.notices.extract_if(.., |(to, _)| *to == process);
        its_own.filter_map(|(_, message)| message.decode()).collect()
    }

    /// All calls so far as a file for `wappa replay`, if the machine is [`recorded`](Self::recorded).
    pub fn recording(&self) -> Option<Vec<u8>> {
        self.policy.recording()
    }

    pub(crate) fn thread(&mut self, task: TaskId) -> &mut Thread {
        &mut self.threads[task.0 as usize]
    }

    pub(crate) fn core(&mut self, cpu: Cpu) -> &mut Core {
        &mut self.cores[cpu.index()]
    }
}
