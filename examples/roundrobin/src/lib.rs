//! A round-robin scheduling policy. All tasks wait in one first-in, first-out queue, and each runs
//! for one time slice before it goes to the back.

#![no_std]
#![forbid(unsafe_code)]

use wappa_sched::{
    Context, Cpu, CpuSet, Current, Declaration, Failure, Handover, Nothing, Pick, Reason,
    Schedulable, Scheduler, Setup, SpinLock, Takeover, Task, Waker,
};
use wappa_sched_parts::{IdleCpus, Line, SavedLine};

/// Describes the policy to hosts and tools.
pub static SCHEDULER: Declaration = Declaration::new::<Policy>(env!("CARGO_PKG_VERSION"));

const SLICE_NS: u64 = 3_000_000;

/// The state that a live upgrade passes to the next version. If you change it, change `LAYOUT` too.
type Saved = (SavedLine, CpuSet);
const LAYOUT: u32 = 1;

struct Policy {
    line: SpinLock<Line>,
    idle: IdleCpus,
}

impl Scheduler for Policy {
    const NAME: &str = "roundrobin";
    type Hint = Nothing;
    type Notice = Nothing;

    fn init(setup: &Setup) -> Result<Self, Failure> {
        Ok(Self { line: SpinLock::default(), idle: IdleCpus::new(&setup.topology) })
    }

    fn select_cpu(&self, _: &Context<Self>, task: &Task, _: Option<Waker>) -> Cpu {
        self.idle.choose(task)
    }

    fn task_runnable(&self, cx: &Context<Self>, token: Schedulable, _: Reason) {
        let (task, mut line) = (*token.task(), self.line.lock());
        line.push(token, cx.now_ns());
        self.idle.announce(cx, &task);
    }

    fn task_withdrawn(&self, _: &Context<Self>, task: &Task) -> Option<Schedulable> {
        self.line.lock().take(|waiting| waiting.id == task.id)
    }

    fn pick(&self, _: &Context<Self>, cpu: Cpu, current: Option<&Current>) -> Pick {
        let mut line = self.line.lock();
        if let Some(token) = line.take(|task| task.allowed.contains(cpu)) {
            return Pick::Run { token, slice_ns: SLICE_NS };
        }
        if current.is_none() {
            self.idle.enter(cpu);
        }
        Pick::Keep { slice_ns: SLICE_NS }
    }

    fn task_running(&self, _: &Context<Self>, task: &Task) {
        self.idle.leave(task.cpu);
    }

    /// An idle CPU that was woken for a task may have picked another one. So at each tick, wake an
    /// idle CPU if a task that it can run is still waiting.
    fn tick(&self, cx: &Context<Self>, _: &Task) {
        let line = self.line.lock();
        self.idle.summon(cx, |cpu| line.has(|task| task.allowed.contains(cpu)));
    }

    fn hand_over(&self, to: &mut Handover) -> Result<(), Failure> {
        let saved: Saved = (self.line.lock().save(to), self.idle.save());
        to.put(LAYOUT, &saved)
    }

    fn take_over(&mut self, from: &mut Takeover) -> Result<(), Failure> {
        let (line, busy): Saved = from.get(LAYOUT)?;
        self.idle.restore(busy);
        self.line.get_mut().restore(line, from)
    }
}
