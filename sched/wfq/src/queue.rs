//! One CPU's tasks and its clock.

use alloc::vec::Vec;
use core::mem;

use serde::{Deserialize, Serialize};
use wappa_sched::{
    Context, Cpu, Current, Failure, GroupId, Handover, Reason, Schedulable, SpinLock, Takeover,
    Task, TaskId, Ticket,
};
use wappa_sched_parts::BATCH;

use crate::Wfq;
use crate::groups::{Loads, SAMPLE_PERIOD_NS, Shares};
use crate::time::{VirtualTime, Weight};
use crate::waiters::{Rank, Waiter, Waiters};

/// However long a task has slept, it comes back at most this far behind the clock.
const CREDIT_NS: i64 = 3_000_000;
/// A woken task preempts one whose virtual runtime is higher by more than this. Two tasks that wake
/// each other are nearly level, and would otherwise switch before the waker has finished.
const PREEMPTION_LEAD_NS: i64 = 1_000_000;
/// When a preempted task resumes, it is protected from preemption for this long. Otherwise a server
/// would preempt its client at each request, and never get a batch of them.
const MIN_RUN_NS: u64 = 500_000;
/// A task that has waited this long goes to the front. Weights differ by a factor of up to 30,000,
/// so a light task's fair share could otherwise come long after the kernel's watchdog has fired.
const STARVATION_NS: u64 = 1_000_000_000;
const STARVATION_CHECK_PERIOD_NS: u64 = 100_000_000;
const BALANCE_PERIOD_NS: u64 = 16_000_000;
/// Whole tasks can seldom be divided evenly, so the clocks of busy CPUs drift apart. When a CPU's
/// tasks together are owed this much time, a CPU that is ahead takes one and pays it its part.
const DEBT_NS: u64 = 16_000_000;
/// More than this is forgiven. It comes from idle time, or from tasks that could not move.
const MAX_DEBT_NS: u64 = 3 * DEBT_NS;

/// A busy CPU that looks for a task.
#[derive(Clone, Copy)]
pub struct Demand {
    weight: u64,
    pub progress: VirtualTime,
}

/// A task that one queue has given to another.
pub struct Transfer {
    token: Schedulable,
    rank: Rank,
    /// How far ahead of its new queue's clock it is to be.
    lead_ns: i64,
}

pub struct Queue {
    waiting: Waiters,
    /// The last pick, until it runs.
    picked: Option<(TaskId, Rank)>,
    running: Option<Runner>,
    /// Follows the least virtual runtime here, and never goes back.
    clock: VirtualTime,
    /// Added to the clock, it gives the *progress*, which can be compared with other CPUs'.
    forgiven_ns: i64,
    shares: Shares,
    has_timer: bool,
    next_starvation_check_ns: u64,
    next_balance_ns: u64,
    next_sample_ns: u64,
}

/// The running task, as of the last time that it was charged.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Runner {
    vruntime: VirtualTime,
    runtime_ns: u64,
    charged_at_ns: u64,
    min_run_end_ns: u64,
    weight: Weight,
    /// Its group, and its weight within that.
    member: (GroupId, u32),
}

pub type SavedWaiters = Vec<(Rank, u64, Ticket)>;

#[derive(Serialize, Deserialize)]
pub struct SavedQueue {
    waiting: SavedWaiters,
    running: Option<Runner>,
    clock: VirtualTime,
}

impl Queue {
    pub fn new() -> Self {
        Self {
            waiting: Waiters::new(),
            picked: None,
            running: None,
            clock: VirtualTime::default(),
            forgiven_ns: 0,
            shares: Shares::default(),
            has_timer: false,
            next_starvation_check_ns: 0,
            next_balance_ns: 0,
            next_sample_ns: 0,
        }
    }

    pub fn clock(&self) -> VirtualTime {
        self.clock
    }

    pub fn waiting_weight(&self) -> u64 {
        self.waiting.weight()
    }

    pub fn waiting_count(&self) -> usize {
        self.waiting.iter().len()
    }

    pub fn has_work_for(&self, cpu: Cpu) -> bool {
        self.waiting.iter().any(|waiter| waiter.token.may_run_on(cpu))
    }

    /// The rank of the task that the call is about. A task of which nothing is known counts as a
    /// long sleeper.
    #[inline(always)]
    pub fn rank(
        &mut self,
        cx: &Context<Wfq>,
        loads: &SpinLock<Loads>,
        task: &Task,
        vruntime: Option<VirtualTime>,
        why: Reason,
    ) -> Rank {
        let (group, mut weight, mut floor) = (cx.group(), Weight::of(task.weight()), self.floor());
        if group != GroupId::ROOT {
            let admitted = self.shares.admit(cx, loads, (group, task.weight()), floor);
            weight = admitted.0;
            if why == Reason::Woken {
                floor = floor.max(admitted.1 + -CREDIT_NS);
            }
        }
        // A preempted task may still be owed time from another CPU.
        let was_preempted = why == Reason::Preempted;
        let vruntime = vruntime.filter(|&it| it > floor || was_preempted).unwrap_or(floor);
        Rank { vruntime, weight, group, was_preempted }
    }

    #[inline(always)]
    pub fn push(&mut self, token: Schedulable, rank: Rank, now_ns: u64) {
        self.waiting.insert(Waiter { rank, since_ns: now_ns, token });
    }

    /// In how many nanoseconds the running task must be preempted, or `None` if it need not be or a
    /// timer is already set. The caller sets the timer.
    #[inline(always)]
    pub fn plan_preemption(&mut self, now_ns: u64) -> Option<u64> {
        let (runner, first) = (self.running.as_ref()?, self.waiting.first()?);
        let ran_ns = now_ns.saturating_sub(runner.charged_at_ns);
        if runner.vruntime.after(ran_ns, runner.weight) <= first.rank.vruntime + PREEMPTION_LEAD_NS
        {
            return None;
        }
        let left_ns = runner.min_run_end_ns.saturating_sub(now_ns);
        (left_ns == 0 || !mem::replace(&mut self.has_timer, true)).then_some(left_ns)
    }

    pub fn timer_has_expired(&mut self) {
        self.has_timer = false;
    }

    pub fn withdraw(&mut self, task: TaskId) -> Option<(Schedulable, VirtualTime)> {
        self.waiting
            .take(|waiter| waiter.token.task().id == task)
            .map(|it| (it.token, it.rank.vruntime))
    }

    /// The task to run next, unless that is the current one.
    #[inline(always)]
    pub fn pick(
        &mut self,
        cpu: Cpu,
        current: Option<&Current>,
        now_ns: u64,
    ) -> Option<Schedulable> {
        // An earlier pick that never ran must not hold the clock back.
        self.picked = None;
        let rival = current.filter(|it| !it.has_yielded).map(|it| self.charge(&it.task, now_ns));
        let first = self.waiting.first()?;
        if rival.is_some_and(|rival| rival <= first.rank.vruntime) {
            return None;
        }
        let Waiter { token, rank, .. } =
            self.waiting.take(|waiter| waiter.token.may_run_on(cpu))?;
        self.picked = Some((token.task().id, rank));
        Some(token)
    }

    /// What this CPU would take, if it is time to compare it with others.
    pub fn demand_if_due(&mut self, now_ns: u64) -> Option<Demand> {
        is_time(&mut self.next_balance_ns, BALANCE_PERIOD_NS, now_ns)
            .then(|| Demand { weight: self.weight(), progress: self.clock + self.forgiven_ns })
    }

    pub fn give_to_idle(&mut self, thief: Cpu) -> Option<Transfer> {
        let Waiter { token, rank, .. } = self.waiting.take(|it| it.token.may_run_on(thief))?;
        Some(Transfer { token, rank, lead_ns: rank.vruntime - self.clock })
    }

    /// Gives a task to a lighter CPU, if that makes the two more even or this one is in debt.
    pub fn give_to_busy(&mut self, thief: Cpu, demand: Demand) -> Option<Transfer> {
        let weight = self.weight();
        let excess = weight.checked_sub(demand.weight).filter(|&excess| excess > 0)?;
        let behind_ns = demand.progress - (self.clock + self.forgiven_ns);
        let is_in_debt = behind_ns > VirtualTime::span(DEBT_NS, weight);
        let fits = |it: &Waiter| it.token.may_run_on(thief);
        let evens_out = |it: &Waiter| fits(it) && it.rank.weight.get() < excess;
        let Waiter { token, rank, .. } = match self.waiting.take(evens_out) {
            None if is_in_debt => self.waiting.take(fits),
            taken => taken,
        }?;
        let most_ns = VirtualTime::span(MAX_DEBT_NS, demand.weight.max(rank.weight.get()));
        let owed_ns = behind_ns.clamp(-most_ns, most_ns);
        self.forgiven_ns = self.forgiven_ns.wrapping_add(behind_ns.wrapping_sub(owed_ns));
        let lead_ns = (rank.vruntime - self.clock).saturating_sub(owed_ns).max(-most_ns);
        Some(Transfer { token, rank, lead_ns })
    }

    /// Counts a task from another queue as this one's pick.
    pub fn adopt(&mut self, Transfer { token, rank, lead_ns }: Transfer) -> Schedulable {
        let rank = Rank { vruntime: self.clock + lead_ns, was_preempted: false, ..rank };
        self.picked = Some((token.task().id, rank));
        token
    }

    /// Starts `task` if it is the last pick, and returns whether it is.
    #[inline(always)]
    pub fn start_picked(&mut self, task: &Task, now_ns: u64) -> bool {
        let picked = self.picked.take_if(|(id, _)| *id == task.id);
        picked.inspect(|&(_, rank)| self.start(task, rank, now_ns)).is_some()
    }

    /// Returns the virtual runtime with which the running task leaves.
    #[inline(always)]
    pub fn stop(&mut self, task: &Task, now_ns: u64) -> VirtualTime {
        let vruntime = self.charge(task, now_ns);
        self.running = None;
        vruntime
    }

    pub fn tick(&mut self, cx: &Context<Wfq>, loads: &SpinLock<Loads>, task: &Task) {
        let now_ns = cx.now_ns();
        self.charge(task, now_ns);
        if is_time(&mut self.next_sample_ns, SAMPLE_PERIOD_NS, now_ns) {
            self.sample(cx, loads);
        }
        if is_time(&mut self.next_starvation_check_ns, STARVATION_CHECK_PERIOD_NS, now_ns) {
            let (cutoff_ns, floor) = (now_ns.saturating_sub(STARVATION_NS), self.floor());
            self.waiting.update(|waiter| {
                if waiter.since_ns < cutoff_ns {
                    waiter.rank.vruntime = floor;
                }
            });
        }
    }

    /// An idle CPU has no ticks, so it takes its tasks out of the groups' loads now.
    #[inline]
    pub fn become_idle(&mut self, cx: &Context<Wfq>, loads: &SpinLock<Loads>) {
        if self.shares.is_counted() {
            self.sample(cx, loads);
        }
    }

    /// Counts the tasks here into the groups' loads, and gives them the weights that result.
    #[inline(never)]
    fn sample(&mut self, cx: &Context<Wfq>, loads: &SpinLock<Loads>) {
        let member = |it: &Waiter| (it.rank.group, it.token.task().weight());
        let tasks = self.waiting.iter().map(member).chain(self.running.map(|it| it.member));
        let floor = self.floor();
        if self.shares.sample(cx, loads, tasks, floor) {
            self.waiting.update(|waiter| waiter.rank.weight = self.shares.weight(member(waiter)));
            self.running.iter_mut().for_each(|it| it.weight = self.shares.weight(it.member));
        }
    }

    pub fn save(&self, to: &mut Handover) -> SavedQueue {
        let waiting = self.waiting.iter().map(|it| (it.rank, it.since_ns, to.lend(&it.token)));
        SavedQueue { waiting: waiting.collect(), running: self.running, clock: self.clock }
    }

    pub fn restore(&mut self, saved: SavedQueue, from: &mut Takeover) -> Result<(), Failure> {
        (self.running, self.clock) = (saved.running, saved.clock);
        self.insert_saved(saved.waiting, from)
    }

    /// Gives a batch of tasks to a successor, but never the one that would run next.
    pub fn give_last(&mut self, to: &mut Handover) -> SavedWaiters {
        let batch = self.waiting.take_leaves(BATCH);
        batch.map(|it| (it.rank, it.since_ns, to.give(it.token))).collect()
    }

    /// Restores a batch, and makes room so that a long queue need not grow in the pause.
    pub fn restore_early(
        &mut self,
        saved: SavedWaiters,
        from: &mut Takeover,
    ) -> Result<(), Failure> {
        self.waiting.reserve(2 * BATCH);
        self.insert_saved(saved, from)
    }

    fn insert_saved(&mut self, saved: SavedWaiters, from: &mut Takeover) -> Result<(), Failure> {
        self.waiting.reserve(saved.len());
        for (rank, since_ns, ticket) in saved {
            self.waiting.insert(Waiter { rank, since_ns, token: from.redeem(ticket)? });
        }
        Ok(())
    }

    fn weight(&self) -> u64 {
        self.waiting.weight() + self.running.map_or(0, |runner| runner.weight.get())
    }

    /// The least virtual runtime that a task may arrive with.
    fn floor(&self) -> VirtualTime {
        self.running.as_ref().map_or(self.clock, |it| it.vruntime.min(self.clock)) + -CREDIT_NS
    }

    #[inline(always)]
    pub fn start(&mut self, task: &Task, rank: Rank, now_ns: u64) {
        self.running = Some(Runner {
            vruntime: rank.vruntime,
            runtime_ns: task.runtime_ns,
            charged_at_ns: now_ns,
            min_run_end_ns: if rank.was_preempted { now_ns + MIN_RUN_NS } else { 0 },
            weight: rank.weight,
            member: (rank.group, task.weight()),
        });
    }

    /// Brings the running task's virtual runtime up to date, and returns it.
    #[inline(always)]
    fn charge(&mut self, task: &Task, now_ns: u64) -> VirtualTime {
        let Some(runner) = &mut self.running else { return self.clock };
        let ran_ns = task.runtime_ns.saturating_sub(runner.runtime_ns);
        let vruntime = runner.vruntime.after(ran_ns, runner.weight);
        if runner.member.0 != GroupId::ROOT {
            self.shares.charge(runner.member, ran_ns);
        }
        *runner =
            Runner { vruntime, runtime_ns: task.runtime_ns, charged_at_ns: now_ns, ..*runner };

        let first = self.waiting.first().map_or(vruntime, |first| first.rank.vruntime);
        let picked = self.picked.map_or(vruntime, |(_, picked)| picked.vruntime);
        self.clock = self.clock.max(vruntime.min(first).min(picked));
        vruntime
    }
}

/// Returns true once in each period.
fn is_time(next_ns: &mut u64, period_ns: u64, now_ns: u64) -> bool {
    let is_time = now_ns >= *next_ns;
    if is_time {
        *next_ns = now_ns + period_ns;
    }
    is_time
}
