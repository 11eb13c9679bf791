//! Keeps tasks that work together on one CPU, where they find each other's data in the cache and
//! wake each other with no interrupt.
//!
//! A process puts its threads into groups by [`Hint`]s, and each group gets a *home* CPU. A member
//! that wakes waits there even while other CPUs are idle, unless the home is overloaded: many tasks
//! wait there already, or the member has used up a slice while others waited. Other tasks go
//! wherever there is room. Each CPU runs its tasks in turn, whatever their nice values.
//!
//! A member that wakes another at their home *hands off* the CPU to it, if no other task waits there.
//!
//! Each CPU's queue has its own lock. The registry of groups is locked only to join or leave a
//! group, and before the task's entry in `memberships`.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod groups;

use alloc::vec::Vec;

use serde::{Deserialize, Serialize};
use wappa_sched::{
    Context, Cpu, CpuSet, Current, Declaration, End, Failure, Gauge, Handover, Nothing, PerCpu,
    Pick, Reason, Schedulable, Scheduler, Setup, SpinLock, Takeover, Task, TaskId, Waker,
};
use wappa_sched_parts::{IdleCpus, Line, SavedLine};

use crate::groups::{Groups, SavedGroups};

/// Describes the policy to hosts and tools.
pub static SCHEDULER: Declaration =
    Declaration::new::<Locality>(env!("CARGO_PKG_VERSION")).with_options(&["overload", "handoff"]);

/// A CPU is overloaded when this many tasks wait for it.
const DEFAULT_OVERLOAD: u64 = 8;
const SLICE_NS: u64 = 1_000_000;

const LAYOUT: u32 = 1;
type Saved = (Vec<(SavedLine, SavedLine)>, SavedGroups, CpuSet);
const BATCH_LAYOUT: u32 = 2;
type Batch = (Cpu, Option<SavedLine>, Option<SavedLine>);

/// What a process can say about one of its threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Hint {
    /// It belongs with the others of this process that have the same number.
    Join(u32),
    /// It belongs to no group.
    Leave,
}

/// The policy. Clients name this type to connect to it.
pub struct Locality {
    overload: u64,
    hands_off: bool,
    queues: PerCpu<SpinLock<Queue>>,
    lengths: PerCpu<Lengths>,
    groups: Groups,
    idle: IdleCpus,
}

#[derive(Default)]
struct Queue {
    /// Tasks that wait on their home CPU, and may not be stolen.
    settled: Line,
    /// Tasks that an idle CPU may take.
    loose: Line,
    /// The running task, if it is being preempted for one that it has woken.
    handing_off: Option<TaskId>,
}

#[derive(Default)]
struct Lengths {
    all: Gauge,
    loose: Gauge,
}

impl Locality {
    /// Changes a queue, and publishes its new lengths.
    #[inline(always)]
    fn change<R>(&self, cpu: Cpu, change: impl FnOnce(&mut Queue) -> R) -> R {
        let mut queue = self.queues[cpu].lock();
        let result = change(&mut queue);
        self.lengths[cpu].all.set((queue.settled.len() + queue.loose.len()) as u64);
        self.lengths[cpu].loose.set(queue.loose.len() as u64);
        result
    }

    /// The task's home, if it has one that it may run on and that is not overloaded.
    #[inline(always)]
    fn open_home(&self, task: &Task) -> Option<Cpu> {
        let home = self.groups.home(task.id).filter(|&home| task.allowed.contains(home))?;
        (self.lengths[home].all.get() < self.overload).then_some(home)
    }

    /// Preempts the waker on `home`, if it is at home too and the woken task would run next.
    fn hand_off(&self, cx: &Context<Self>, home: Cpu, waker: Waker) {
        let is_next = home == cx.cpu() && self.lengths[home].all.get() == 0;
        if is_next && !waker.will_sleep && self.groups.home(waker.id) == Some(home) {
            self.queues[home].lock().handing_off = Some(waker.id);
            cx.preempt(home);
        }
    }
}

impl Scheduler for Locality {
    const NAME: &str = "locality";
    type Hint = Hint;
    type Notice = Nothing;

    fn init(setup: &Setup) -> Result<Self, Failure> {
        Ok(Self {
            overload: setup.option("overload")?.unwrap_or(DEFAULT_OVERLOAD),
            hands_off: setup.option("handoff")? != Some(0),
            queues: PerCpu::new(&setup.topology, |_| SpinLock::default()),
            lengths: PerCpu::new(&setup.topology, |_| Lengths::default()),
            groups: Groups::new(&setup.topology),
            idle: IdleCpus::new(&setup.topology),
        })
    }

    fn select_cpu(&self, cx: &Context<Self>, task: &Task, waker: Option<Waker>) -> Cpu {
        if let Some(home) = self.open_home(task) {
            if let Some(waker) = waker.filter(|_| self.hands_off) {
                self.hand_off(cx, home, waker);
            }
            return home;
        }
        let allowed = self.idle.around(task.cpu).filter(|&cpu| task.allowed.contains(cpu));
        let shortest = || allowed.min_by_key(|&cpu| self.lengths[cpu].all.get());
        self.idle.find(task).or_else(shortest).unwrap_or(task.cpu)
    }

    #[inline(always)]
    fn task_runnable(&self, cx: &Context<Self>, token: Schedulable, why: Reason) {
        let task = *token.task();
        let has_handed_off = || self.queues[task.cpu].lock().handing_off.take() == Some(task.id);
        let has_had_its_turn = match why {
            Reason::Woken | Reason::Changed => false,
            Reason::Preempted => !has_handed_off(),
            Reason::Yielded => true,
        };
        if !has_had_its_turn && self.open_home(&task) == Some(task.cpu) {
            self.change(task.cpu, |queue| queue.settled.push(token, cx.now_ns()));
            self.idle.leave(task.cpu);
        } else {
            self.change(task.cpu, |queue| queue.loose.push(token, cx.now_ns()));
            self.idle.announce(cx, &task);
        }
    }

    fn task_withdrawn(&self, _: &Context<Self>, task: &Task) -> Option<Schedulable> {
        let is_it = |other: &Task| other.id == task.id;
        self.change(task.cpu, |queue| queue.settled.take(is_it).or_else(|| queue.loose.take(is_it)))
    }

    #[inline(always)]
    fn pick(&self, _: &Context<Self>, cpu: Cpu, _: Option<&Current>) -> Pick {
        let fits = |task: &Task| task.allowed.contains(cpu);
        let next = self.change(cpu, |Queue { settled, loose, .. }| {
            let arrival_ns = |line: &Line| line.first_arrival_ns(fits).unwrap_or(u64::MAX);
            if arrival_ns(settled) <= arrival_ns(loose) { settled } else { loose }.take(fits)
        });
        match next {
            Some(token) => Pick::Run { token, slice_ns: SLICE_NS },
            None => Pick::Keep { slice_ns: SLICE_NS },
        }
    }

    fn balance(&self, _: &Context<Self>, cpu: Cpu) -> Pick {
        self.idle.enter(cpu);
        let mut victims = self.idle.around(cpu).filter(|&it| self.lengths[it].loose.get() > 0);
        let steal = |queue: &mut Queue| queue.loose.take(|task| task.allowed.contains(cpu));
        let stolen = victims.find_map(|victim| self.change(victim, steal));
        stolen.map_or(Pick::Idle, |token| Pick::Run { token, slice_ns: SLICE_NS })
    }

    #[inline(always)]
    fn task_running(&self, _: &Context<Self>, task: &Task) {
        self.idle.leave(task.cpu);
    }

    fn tick(&self, cx: &Context<Self>, task: &Task) {
        let Queue { loose, .. } = &*self.queues[task.cpu].lock();
        if !loose.is_empty() {
            self.idle.summon(cx, |cpu| loose.has(|task| task.allowed.contains(cpu)));
        }
    }

    fn task_ended(&self, _: &Context<Self>, task: &Task, _: End) {
        if self.groups.home(task.id).is_some() {
            self.groups.assign(task, None);
        }
    }

    fn hint(&self, _: &Context<Self>, task: &Task, hint: Hint) -> bool {
        match hint {
            Hint::Join(number) => self.groups.assign(task, Some(number)),
            Hint::Leave => self.groups.assign(task, None),
        }
        true
    }

    fn hand_over(&self, to: &mut Handover) -> Result<(), Failure> {
        let save = |(_, queue): (_, &SpinLock<Queue>)| {
            let queue = queue.lock();
            (queue.settled.save(to), queue.loose.save(to))
        };
        let saved: Saved =
            (self.queues.iter().map(save).collect(), self.groups.save(), self.idle.save());
        to.put(LAYOUT, &saved)
    }

    fn take_over(&mut self, from: &mut Takeover) -> Result<(), Failure> {
        let (queues, groups, busy): Saved = from.get(LAYOUT)?;
        self.groups.restore(groups);
        self.idle.restore(busy);
        (0..).map(Cpu).zip(queues).try_for_each(|(cpu, (settled, loose))| {
            self.change(cpu, |queue| {
                queue.settled.restore(settled, from)?;
                queue.loose.restore(loose, from)
            })
        })
    }

    fn hand_over_early(&self, to: &mut Handover) -> Result<(), Failure> {
        let longest = self.lengths.iter().max_by_key(|(_, lengths)| lengths.all.get());
        let Some((cpu, _)) = longest else { return Ok(()) };
        let give =
            |queue: &mut Queue| (cpu, queue.settled.give_last(to), queue.loose.give_last(to));
        let batch: Batch = self.change(cpu, give);
        to.put(BATCH_LAYOUT, &batch)
    }

    fn take_over_early(&self, from: &mut Takeover) -> Result<(), Failure> {
        let (cpu, settled, loose): Batch = from.get(BATCH_LAYOUT)?;
        self.change(cpu, |queue| {
            settled.map_or(Ok(()), |saved| queue.settled.restore_early(saved, from))?;
            loose.map_or(Ok(()), |saved| queue.loose.restore_early(saved, from))
        })
    }
}
