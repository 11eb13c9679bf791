//! First come, first served, in slices so short that a long request cannot hold up a short one.
//!
//! The idea is Shinjuku's (Kaffes and others, NSDI 2019). All CPUs serve one line, under one lock,
//! and a task whose slice has ended goes to the back. A timer is set only while somebody waits.
//!
//! *Batch* tasks, those with a nice value of 10 or more, have a second line and get what is left.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

use alloc::vec::Vec;
use core::mem;

use serde::{Deserialize, Serialize};
use wappa_sched::{
    Context, Cpu, CpuSet, Current, Declaration, Failure, Handover, Nothing, PerCpu, Pick, Reason,
    Schedulable, Scheduler, Setup, SpinLock, Stop, Takeover, Task, Waker,
};
use wappa_sched_parts::{IdleCpus, Line, SavedLine};

/// The policy, for hosts and tools.
pub static SCHEDULER: Declaration =
    Declaration::new::<Shinjuku>(env!("CARGO_PKG_VERSION")).with_options(&["slice_us"]);

const DEFAULT_SLICE_US: u64 = 10;
const BATCH_NICE: i8 = 10;
/// A batch task that has waited so long gets one slice, since it may hold a lock that others need.
const BATCH_PATIENCE_NS: u64 = 100_000_000;

const LAYOUT: u32 = 1;
type Saved = (SavedLine, SavedLine, Vec<Turn>, CpuSet);

struct Shinjuku {
    slice_ns: u64,
    state: SpinLock<State>,
    idle: IdleCpus,
}

struct State {
    requests: Line,
    batch: Line,
    turns: PerCpu<Turn>,
}

/// What a CPU is doing.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Turn {
    /// When its task began to run, if it has one that is not being preempted already.
    since_ns: Option<u64>,
    has_timer: bool,
}

fn is_batch(task: &Task) -> bool {
    task.nice >= BATCH_NICE
}

fn allowed_on(cpu: Cpu) -> impl Fn(&Task) -> bool + Copy {
    move |task| task.allowed.contains(cpu)
}

impl Shinjuku {
    /// Sees to it that the longest turn which `task` could have ends with its slice.
    fn make_room(&self, cx: &Context<Self>, turns: &mut PerCpu<Turn>, task: &Task) {
        let cpus = self.idle.around(task.cpu).filter(|&cpu| task.allowed.contains(cpu));
        let open_ended = cpus.filter(|&cpu| !turns[cpu].has_timer);
        let longest = open_ended.filter_map(|cpu| Some((turns[cpu].since_ns?, cpu))).min();
        let Some((since_ns, cpu)) = longest else { return };
        match (since_ns + self.slice_ns).saturating_sub(cx.now_ns()) {
            0 => {
                turns[cpu].since_ns = None;
                cx.preempt(cpu);
            }
            left_ns => {
                turns[cpu].has_timer = true;
                cx.set_timer(cpu, left_ns);
            }
        }
    }
}

impl Scheduler for Shinjuku {
    const NAME: &str = "shinjuku";
    type Hint = Nothing;
    type Notice = Nothing;

    fn init(setup: &Setup) -> Result<Self, Failure> {
        let slice_us = setup.option("slice_us")?.unwrap_or(DEFAULT_SLICE_US);
        if !(1..=100_000).contains(&slice_us) {
            return Err(Failure::new("slice_us must be from 1 to 100000"));
        }
        let turns = PerCpu::new(&setup.topology, |_| Turn::default());
        Ok(Self {
            slice_ns: slice_us * 1000,
            state: SpinLock::new(State {
                requests: Line::default(),
                batch: Line::default(),
                turns,
            }),
            idle: IdleCpus::new(&setup.topology),
        })
    }

    fn select_cpu(&self, _: &Context<Self>, task: &Task, _: Option<Waker>) -> Cpu {
        self.idle.choose(task)
    }

    fn task_runnable(&self, cx: &Context<Self>, token: Schedulable, why: Reason) {
        let (task, state) = (*token.task(), &mut *self.state.lock());
        let line = if is_batch(&task) { &mut state.batch } else { &mut state.requests };
        line.push(token, cx.now_ns());
        // One that has just had its turn must not end another's, or the CPUs would never settle.
        let is_newcomer = matches!(why, Reason::Woken | Reason::Changed);
        if !self.idle.announce(cx, &task) && is_newcomer && !is_batch(&task) {
            self.make_room(cx, &mut state.turns, &task);
        }
    }

    fn task_withdrawn(&self, _: &Context<Self>, task: &Task) -> Option<Schedulable> {
        let (is_it, mut state) = (|other: &Task| other.id == task.id, self.state.lock());
        state.requests.take(is_it).or_else(|| state.batch.take(is_it))
    }

    fn pick(&self, cx: &Context<Self>, cpu: Cpu, current: Option<&Current>) -> Pick {
        let State { requests, batch, turns } = &mut *self.state.lock();
        let (fits, slice_ns) = (allowed_on(cpu), self.slice_ns);
        let is_overdue = |arrival_ns| arrival_ns + BATCH_PATIENCE_NS < cx.now_ns();
        let is_spare = current.is_none_or(|it| is_batch(&it.task) || it.has_yielded);
        let next = if batch.first_arrival_ns(fits).is_some_and(is_overdue) {
            batch.take(fits)
        } else {
            requests.take(fits).or_else(|| is_spare.then(|| batch.take(fits))?)
        };
        match (next, current) {
            (Some(token), _) => return Pick::Run { token, slice_ns },
            // If another CPU has taken the task for which this one was preempted, the turn is
            // open again, and is past its slice.
            (None, Some(_)) => turns[cpu].since_ns = turns[cpu].since_ns.or(Some(0)),
            (None, None) => self.idle.enter(cpu),
        }
        Pick::Keep { slice_ns }
    }

    fn task_running(&self, cx: &Context<Self>, task: &Task) {
        let (cpu, mut state) = (task.cpu, self.state.lock());
        self.idle.leave(cpu);
        let has_timer = state.requests.has(allowed_on(cpu));
        let last =
            mem::replace(&mut state.turns[cpu], Turn { since_ns: Some(cx.now_ns()), has_timer });
        if has_timer {
            cx.set_timer(cpu, self.slice_ns);
        } else if last.has_timer {
            cx.cancel_timer(cpu);
        }
    }

    fn task_stopped(&self, _: &Context<Self>, task: &Task, _: Stop) {
        self.state.lock().turns[task.cpu].since_ns = None;
    }

    fn timer(&self, cx: &Context<Self>) {
        let (cpu, State { requests, turns, .. }) = (cx.cpu(), &mut *self.state.lock());
        if mem::take(&mut turns[cpu].has_timer) && requests.has(allowed_on(cpu)) {
            turns[cpu].since_ns = None;
            cx.preempt(cpu);
        }
    }

    fn tick(&self, cx: &Context<Self>, _: &Task) {
        let State { requests, batch, .. } = &*self.state.lock();
        if !requests.is_empty() || !batch.is_empty() {
            self.idle.summon(cx, |cpu| requests.has(allowed_on(cpu)) || batch.has(allowed_on(cpu)));
        }
    }

    fn hand_over(&self, to: &mut Handover) -> Result<(), Failure> {
        let State { requests, batch, turns } = &*self.state.lock();
        let turns = turns.iter().map(|(_, turn)| *turn).collect();
        let saved: Saved = (requests.save(to), batch.save(to), turns, self.idle.save());
        to.put(LAYOUT, &saved)
    }

    fn take_over(&mut self, from: &mut Takeover) -> Result<(), Failure> {
        let (requests, batch, turns, busy): Saved = from.get(LAYOUT)?;
        let state = self.state.get_mut();
        (0..).map(Cpu).zip(turns).for_each(|(cpu, turn)| state.turns[cpu] = turn);
        self.idle.restore(busy);
        state.requests.restore(requests, from)?;
        state.batch.restore(batch, from)
    }
}
