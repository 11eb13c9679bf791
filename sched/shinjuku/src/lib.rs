//! First come, first served, in slices so short that a long request cannot hold up a short one.
//!
//! The idea is Shinjuku's (Kaffes and others, NSDI 2019). All CPUs serve the same queues, under one
//! lock, and a task whose slice has ended goes to the back. A timer is set only while a task waits.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod lines;

use alloc::vec::Vec;
use core::mem;

use serde::{Deserialize, Serialize};
use wappa_sched::{
    Context, Cpu, CpuSet, Current, Declaration, Failure, Handover, Nothing, PerCpu, Pick, Reason,
    Schedulable, Scheduler, Setup, SpinLock, Stop, Takeover, Task, Waker,
};
use wappa_sched_parts::IdleCpus;

use crate::lines::{Class, Lines, SavedLines};

/// Describes the policy to hosts and tools.
pub static SCHEDULER: Declaration =
    Declaration::new::<Shinjuku>(env!("CARGO_PKG_VERSION")).with_options(&["slice_us"]);

const DEFAULT_SLICE_US: u64 = 10;
/// While only long requests wait, a task runs for this many slices. Switching between them sooner
/// would gain nothing, and would often catch a short request that is just over its slice.
const SLICES_AMONG_LONG: u64 = 25;
/// A task that has just woken runs for this many slices. Most requests are short, and one that is
/// preempted just before its end would wait behind the long ones.
const FIRST_SLICES: u64 = 10;

const LAYOUT: u32 = 2;
type Saved = (SavedLines, Vec<Slice>, CpuSet);
const BATCH_LAYOUT: u32 = 3;

struct Shinjuku {
    slice_ns: u64,
    state: SpinLock<State>,
    idle: IdleCpus,
}

struct State {
    lines: Lines,
    slices: PerCpu<Slice>,
}

/// A CPU's current slice.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Slice {
    /// When its task began to run, or `None` if it has no task or is already being preempted.
    since_ns: Option<u64>,
    /// Whether its task has been preempted before, or is a batch task.
    is_long: bool,
    /// The class of the waiting task for which its timer is set.
    timer_for: Option<Class>,
}

impl Shinjuku {
    fn long_slice_ns(&self) -> u64 {
        SLICES_AMONG_LONG * self.slice_ns
    }

    /// For how long a CPU's task may run while a fresh task waits.
    fn length_ns(&self, slice: &Slice) -> u64 {
        if slice.is_long { self.slice_ns } else { FIRST_SLICES * self.slice_ns }
    }

    /// Among the CPUs where `task` may run and that are not already due to take a fresh task, takes
    /// the one whose slice ends first, and makes sure that it is preempted then. Of those whose slices
    /// are over it takes the nearest, since the task's own CPU needs no interrupt and no migration.
    fn make_room(&self, cx: &Context<Self>, slices: &mut PerCpu<Slice>, task: &Task) {
        let cpus = self.idle.around(task.cpu).filter(|&cpu| task.allowed.contains(cpu));
        let open_ended = cpus.filter(|&cpu| slices[cpu].timer_for != Some(Class::Fresh));
        let left_ns = |cpu: Cpu| {
            let end_ns = slices[cpu].since_ns? + self.length_ns(&slices[cpu]);
            Some((end_ns.saturating_sub(cx.now_ns()), cpu))
        };
        let soonest = open_ended.filter_map(left_ns).min_by_key(|&(left_ns, _)| left_ns);
        let Some((left_ns, cpu)) = soonest else { return };
        match left_ns {
            0 => {
                slices[cpu].since_ns = None;
                cx.preempt(cpu);
            }
            left_ns => {
                slices[cpu].timer_for = Some(Class::Fresh);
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
        let slices = PerCpu::new(&setup.topology, |_| Slice::default());
        Ok(Self {
            slice_ns: slice_us * 1000,
            state: SpinLock::new(State { lines: Lines::default(), slices }),
            idle: IdleCpus::new(&setup.topology),
        })
    }

    fn select_cpu(&self, _: &Context<Self>, task: &Task, _: Option<Waker>) -> Cpu {
        self.idle.choose(task)
    }

    fn task_runnable(&self, cx: &Context<Self>, token: Schedulable, why: Reason) {
        let (task, State { lines, slices }) = (*token.task(), &mut *self.state.lock());
        let class = Class::of(&task, why);
        lines.push(class, token, cx.now_ns());
        // A task that has just had a slice must not preempt another, or the CPUs would preempt each
        // other without end.
        if !self.idle.announce(cx, &task) && class == Class::Fresh {
            self.make_room(cx, slices, &task);
        }
    }

    fn task_withdrawn(&self, _: &Context<Self>, task: &Task) -> Option<Schedulable> {
        self.state.lock().lines.withdraw(task.id)
    }

    fn pick(&self, cx: &Context<Self>, cpu: Cpu, current: Option<&Current>) -> Pick {
        let (State { lines, slices }, slice_ns) = (&mut *self.state.lock(), self.slice_ns);
        let is_spare = current.is_none_or(|it| it.has_yielded || lines::is_batch(&it.task));
        let (since_ns, length_ns) = (slices[cpu].since_ns, self.length_ns(&slices[cpu]));
        let is_due = |&(class, arrival_ns): &(Class, u64)| {
            // A tick, or a preemption that was meant for the last task, must not cut a slice short.
            let is_over = |slice_ns| since_ns.is_none_or(|it| it + slice_ns <= cx.now_ns());
            is_spare
                || match class {
                    Class::Fresh => is_over(length_ns),
                    Class::Long => is_over(self.long_slice_ns()),
                    Class::Batch => is_over(length_ns) && arrival_ns <= cx.now_ns(),
                }
        };
        let next = lines.next(cpu).filter(is_due).and_then(|(class, _)| {
            slices[cpu].is_long = class != Class::Fresh;
            lines.take(class, cpu)
        });
        match (next, current) {
            (Some(token), _) => return Pick::Run { token, slice_ns },
            // Another CPU may have taken the task for which this one was preempted. Mark the
            // current task as running again, and as past its slice.
            (None, Some(_)) => slices[cpu].since_ns = slices[cpu].since_ns.or(Some(0)),
            (None, None) => self.idle.enter(cpu),
        }
        Pick::Keep { slice_ns }
    }

    fn task_running(&self, cx: &Context<Self>, task: &Task) {
        let (cpu, mut state) = (task.cpu, self.state.lock());
        self.idle.leave(cpu);
        let timer_for = state.lines.first_request_for(cpu);
        state.slices[cpu].since_ns = Some(cx.now_ns());
        match (timer_for, mem::replace(&mut state.slices[cpu].timer_for, timer_for)) {
            (Some(Class::Fresh), _) => cx.set_timer(cpu, self.length_ns(&state.slices[cpu])),
            (Some(_), _) if lines::is_batch(task) => cx.set_timer(cpu, self.slice_ns),
            (Some(_), _) => cx.set_timer(cpu, self.long_slice_ns()),
            (None, Some(_)) => cx.cancel_timer(cpu),
            (None, None) => {}
        }
    }

    fn task_stopped(&self, _: &Context<Self>, task: &Task, _: Stop) {
        self.state.lock().slices[task.cpu].since_ns = None;
    }

    fn timer(&self, cx: &Context<Self>) {
        let (cpu, State { lines, slices }) = (cx.cpu(), &mut *self.state.lock());
        match (slices[cpu].timer_for.take(), lines.first_request_for(cpu)) {
            (None, _) | (_, None) => {}
            // Another CPU has taken the fresh task.
            (Some(Class::Fresh), Some(Class::Long)) => {
                slices[cpu].timer_for = Some(Class::Long);
                cx.set_timer(cpu, self.long_slice_ns() - self.length_ns(&slices[cpu]));
            }
            _ => {
                slices[cpu].since_ns = None;
                cx.preempt(cpu);
            }
        }
    }

    fn tick(&self, cx: &Context<Self>, _: &Task) {
        let State { lines, .. } = &*self.state.lock();
        if !lines.is_empty() {
            self.idle.summon(cx, |cpu| lines.next(cpu).is_some());
        }
    }

    fn hand_over(&self, to: &mut Handover) -> Result<(), Failure> {
        let State { lines, slices } = &*self.state.lock();
        let slices = slices.iter().map(|(_, slice)| *slice).collect();
        let saved: Saved = (lines.save(to), slices, self.idle.save());
        to.put(LAYOUT, &saved)
    }

    fn take_over(&mut self, from: &mut Takeover) -> Result<(), Failure> {
        let (lines, slices, busy): Saved = from.get(LAYOUT)?;
        let state = self.state.get_mut();
        (0..).map(Cpu).zip(slices).for_each(|(cpu, slice)| state.slices[cpu] = slice);
        self.idle.restore(busy);
        state.lines.restore(lines, from)
    }

    fn hand_over_early(&self, to: &mut Handover) -> Result<(), Failure> {
        let batch = self.state.lock().lines.give_last(to);
        batch.map_or(Ok(()), |batch| to.put(BATCH_LAYOUT, &batch))
    }

    fn take_over_early(&self, from: &mut Takeover) -> Result<(), Failure> {
        let batch = from.get(BATCH_LAYOUT)?;
        self.state.lock().lines.restore_early(batch, from)
    }
}
