//! Weighted fair queueing: each CPU runs the task that has had the least time for its weight.
//!
//! A task's *virtual runtime* grows as it runs, and more slowly the heavier it is. While the task
//! waits or runs, that number is in a CPU's queue. Otherwise it is kept in `last_runs`.
//!
//! Each queue has its own lock, and no call holds two. Other CPUs see a queue's total weight in a
//! gauge.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod groups;
mod queue;
mod time;
mod waiters;

use alloc::vec::Vec;
use core::cmp::Reverse;

use wappa_sched::{
    Context, Cpu, CpuSet, Current, Declaration, Failure, Gauge, Handover, Nothing, PerCpu, Pick,
    Reason, Schedulable, Scheduler, Setup, SpinLock, Stop, Takeover, Task, TaskMap, Waker,
};
use wappa_sched_parts::IdleCpus;

use crate::groups::Loads;
use crate::queue::{Queue, SavedQueue, SavedWaiters};
use crate::time::VirtualTime;

/// Describes the policy to hosts and tools.
pub static SCHEDULER: Declaration = Declaration::new::<Wfq>(env!("CARGO_PKG_VERSION"));

const SLICE_NS: u64 = 3_000_000;

const LAYOUT: u32 = 2;
/// The upgrade state. `last_runs` is left out, so that sleeping tasks add nothing to the pause.
/// They wake with full credit.
type Saved = (Vec<SavedQueue>, CpuSet);
const BATCH_LAYOUT: u32 = 3;
type Batch = (Cpu, SavedWaiters);

struct Wfq {
    queues: PerCpu<SpinLock<Queue>>,
    /// The weight that waits in each queue.
    lengths: PerCpu<Gauge>,
    /// Each queue's progress in virtual time, as of its last attempt to steal.
    progress: PerCpu<Gauge>,
    loads: SpinLock<Loads>,
    idle: IdleCpus,
    last_runs: TaskMap<Option<LastRun>>,
}

/// A task's virtual runtime when it last left a queue, and the CPU whose virtual clock it is
/// relative to.
#[derive(Clone, Copy)]
struct LastRun {
    vruntime: VirtualTime,
    cpu: Cpu,
}

impl Wfq {
    /// Changes a queue, and publishes its new length.
    #[inline]
    fn change<R>(&self, cpu: Cpu, change: impl FnOnce(&mut Queue) -> R) -> R {
        let mut queue = self.queues[cpu].lock();
        let result = change(&mut queue);
        self.lengths[cpu].set(queue.waiting_weight());
        result
    }

    #[inline(always)]
    fn save_vruntime(&self, task: &Task, vruntime: VirtualTime) {
        self.last_runs.with(task.id, |it| *it = Some(LastRun { vruntime, cpu: task.cpu }));
    }

    /// A task's virtual runtime by the clock of the CPU where it is now.
    #[inline(always)]
    fn last_vruntime(&self, task: &Task) -> Option<VirtualTime> {
        let LastRun { vruntime, cpu } = self.last_runs.with(task.id, |it| *it)?;
        Some(if cpu == task.cpu { vruntime } else { self.convert(vruntime, cpu, task.cpu) })
    }

    #[inline(never)]
    fn convert(&self, vruntime: VirtualTime, from: Cpu, to: Cpu) -> VirtualTime {
        let lead_ns = vruntime - self.clock(from);
        self.clock(to) + lead_ns
    }

    fn clock(&self, cpu: Cpu) -> VirtualTime {
        self.queues[cpu].lock().clock()
    }

    /// The other CPUs at which tasks wait, nearest first, with the weights of those tasks.
    fn victims(&self, thief: Cpu) -> impl Iterator<Item = (Cpu, u64)> + Clone {
        let others = self.idle.around(thief).skip(1);
        others.map(|cpu| (cpu, self.lengths[cpu].get())).filter(|it| it.1 > 0)
    }

    /// Periodically steals a task for a CPU that is busy, from the longest queue or else from the
    /// one that is furthest behind. Otherwise two busy CPUs could keep unequal loads for ever.
    #[inline(never)]
    fn steal_for_busy(&self, thief: Cpu, now_ns: u64) -> Option<Schedulable> {
        let demand = self.queues[thief].lock().demand_if_due(now_ns)?;
        self.progress[thief].set(demand.progress.0);
        let (longest, _) = self.victims(thief).min_by_key(|&(_, length)| Reverse(length))?;
        let lead_ns = |&cpu: &Cpu| VirtualTime(self.progress[cpu].get()) - demand.progress;
        let give = |victim| self.change(victim, |queue| queue.give_to_busy(thief, demand));
        let furthest_behind = || self.victims(thief).map(|it| it.0).min_by_key(lead_ns);
        let transfer = give(longest).or_else(|| furthest_behind().and_then(give))?;
        Some(self.queues[thief].lock().adopt(transfer))
    }

    /// Steals a task from the longest queue, or else from the nearest that has one for `thief`.
    fn steal_for_idle(&self, thief: Cpu) -> Option<Schedulable> {
        let longest = self.victims(thief).min_by_key(|&(_, length)| Reverse(length))?;
        let mut victims = [longest].into_iter().chain(self.victims(thief));
        let transfer =
            victims.find_map(|it| self.change(it.0, |queue| queue.give_to_idle(thief)))?;
        Some(self.queues[thief].lock().adopt(transfer))
    }
}

#[inline(always)]
fn preempt_if_due(cx: &Context<Wfq>, cpu: Cpu, queue: &mut Queue) {
    match queue.plan_preemption(cx.now_ns()) {
        Some(0) => cx.preempt(cpu),
        Some(after_ns) => cx.set_timer(cpu, after_ns),
        None => {}
    }
}

// The four calls of a task switch are inlined into the host, which spares copies of the task.
impl Scheduler for Wfq {
    const NAME: &str = "wfq";
    type Hint = Nothing;
    type Notice = Nothing;

    fn init(Setup { topology, .. }: &Setup) -> Result<Self, Failure> {
        Ok(Self {
            queues: PerCpu::new(topology, |_| SpinLock::new(Queue::new())),
            lengths: PerCpu::new(topology, |_| Gauge::new(0)),
            progress: PerCpu::new(topology, |_| Gauge::new(0)),
            loads: SpinLock::default(),
            idle: IdleCpus::new(topology),
            last_runs: TaskMap::default(),
        })
    }

    /// A new task gets no credit, or forking would be a way to jump the queue.
    fn task_new(&self, _: &Context<Self>, task: &Task) {
        self.save_vruntime(task, self.clock(task.cpu));
    }

    fn select_cpu(&self, cx: &Context<Self>, task: &Task, waker: Option<Waker>) -> Cpu {
        let about_to_be_idle = || {
            let will_sleep = waker.is_some_and(|waker| waker.will_sleep);
            let is_free = |&cpu: &Cpu| task.allowed.contains(cpu) && self.lengths[cpu].get() == 0;
            will_sleep.then_some(cx.cpu()).filter(is_free)
        };
        let nearest = || self.idle.around(task.cpu).find(|&cpu| task.allowed.contains(cpu));
        self.idle.find(task).or_else(about_to_be_idle).or_else(nearest).unwrap_or(task.cpu)
    }

    #[inline(always)]
    fn task_runnable(&self, cx: &Context<Self>, token: Schedulable, why: Reason) {
        let task = *token.task();
        let vruntime = self.last_vruntime(&task);
        let mut queue = self.queues[task.cpu].lock();
        let rank = queue.rank(cx, &self.loads, &task, vruntime, why);
        queue.push(token, rank, cx.now_ns());
        self.lengths[task.cpu].set(queue.waiting_weight());
        if !self.idle.announce(cx, &task) && why == Reason::Woken {
            preempt_if_due(cx, task.cpu, &mut queue);
        }
    }

    fn task_withdrawn(&self, _: &Context<Self>, task: &Task) -> Option<Schedulable> {
        let (token, vruntime) = self.change(task.cpu, |queue| queue.withdraw(task.id))?;
        self.save_vruntime(task, vruntime);
        Some(token)
    }

    #[inline(always)]
    fn pick(&self, cx: &Context<Self>, cpu: Cpu, current: Option<&Current>) -> Pick {
        if current.is_some()
            && let Some(token) = self.steal_for_busy(cpu, cx.now_ns())
        {
            return Pick::Run { token, slice_ns: SLICE_NS };
        }
        let mut queue = self.queues[cpu].lock();
        let Some(token) = queue.pick(cpu, current, cx.now_ns()) else {
            if current.is_none() {
                queue.become_idle(cx, &self.loads);
            }
            return Pick::Keep { slice_ns: SLICE_NS };
        };
        self.lengths[cpu].set(queue.waiting_weight());
        Pick::Run { token, slice_ns: SLICE_NS }
    }

    fn balance(&self, _: &Context<Self>, cpu: Cpu) -> Pick {
        self.idle.enter(cpu);
        self.steal_for_idle(cpu).map_or(Pick::Idle, |token| Pick::Run { token, slice_ns: SLICE_NS })
    }

    #[inline(always)]
    fn task_running(&self, cx: &Context<Self>, task: &Task) {
        self.idle.leave(task.cpu);
        let was_picked = self.queues[task.cpu].lock().start_picked(task, cx.now_ns());
        if !was_picked {
            let vruntime = self.last_vruntime(task);
            let mut queue = self.queues[task.cpu].lock();
            let rank = queue.rank(cx, &self.loads, task, vruntime, Reason::Changed);
            queue.start(task, rank, cx.now_ns());
        }
    }

    #[inline(always)]
    fn task_stopped(&self, cx: &Context<Self>, task: &Task, _: Stop) {
        let vruntime = self.queues[task.cpu].lock().stop(task, cx.now_ns());
        self.save_vruntime(task, vruntime);
    }

    fn tick(&self, cx: &Context<Self>, task: &Task) {
        let mut queue = self.queues[task.cpu].lock();
        queue.tick(cx, &self.loads, task);
        self.lengths[task.cpu].set(queue.waiting_weight());
        if queue.waiting_weight() > 0 {
            self.idle.summon(cx, |cpu| queue.has_work_for(cpu));
        }
    }

    fn timer(&self, cx: &Context<Self>) {
        let mut queue = self.queues[cx.cpu()].lock();
        queue.timer_has_expired();
        preempt_if_due(cx, cx.cpu(), &mut queue);
    }

    fn hand_over(&self, to: &mut Handover) -> Result<(), Failure> {
        let queues = self.queues.iter().map(|(_, queue)| queue.lock().save(to)).collect();
        to.put(LAYOUT, &(queues, self.idle.save()) as &Saved)
    }

    fn take_over(&mut self, from: &mut Takeover) -> Result<(), Failure> {
        let (queues, busy): Saved = from.get(LAYOUT)?;
        self.idle.restore(busy);
        (0..)
            .map(Cpu)
            .zip(queues)
            .try_for_each(|(cpu, saved)| self.change(cpu, |queue| queue.restore(saved, from)))
    }

    fn hand_over_early(&self, to: &mut Handover) -> Result<(), Failure> {
        let longest = self.queues.iter().max_by_key(|(_, queue)| queue.lock().waiting_count());
        let Some((cpu, _)) = longest else { return Ok(()) };
        let batch: Batch = (cpu, self.change(cpu, |queue| queue.give_last(to)));
        to.put(BATCH_LAYOUT, &batch)
    }

    fn take_over_early(&self, from: &mut Takeover) -> Result<(), Failure> {
        let (cpu, waiting): Batch = from.get(BATCH_LAYOUT)?;
        self.change(cpu, |queue| queue.restore_early(waiting, from))
    }
}
