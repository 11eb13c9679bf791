//! One CPU's tasks and its clock.

use alloc::vec::Vec;
use core::mem;

use serde::{Deserialize, Serialize};
use wappa_sched::{
    Cpu, Current, Failure, Handover, Reason, Schedulable, Takeover, Task, TaskId, Ticket,
};

use crate::time::VirtualTime;
use crate::waiters::{Rank, Waiter, Waiters};

/// However long a task has slept, it comes back at most this far behind the clock.
const CREDIT_NS: i64 = 3_000_000;
/// A woken task preempts one with a higher virtual runtime. When the preempted task resumes, it is
/// protected from preemption for this long. Otherwise a server would preempt its client at each
/// request, and never get a batch of them.
const MIN_RUN_NS: u64 = 500_000;
/// A task that has waited this long goes to the front. Weights differ by a factor of up to 30,000,
/// so a light task's fair share could otherwise come long after the kernel's watchdog has fired.
const STARVATION_NS: u64 = 1_000_000_000;
const STARVATION_CHECK_PERIOD_NS: u64 = 100_000_000;
const BALANCE_PERIOD_NS: u64 = 16_000_000;

pub struct Queue {
    waiting: Waiters,
    /// The last pick, until it runs.
    picked: Option<(TaskId, Rank)>,
    running: Option<Runner>,
    /// Follows the least virtual runtime here, and never goes back.
    clock: VirtualTime,
    has_timer: bool,
    next_starvation_check_ns: u64,
    next_balance_ns: u64,
}

/// The running task, as of the last time that it was charged.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Runner {
    vruntime: VirtualTime,
    runtime_ns: u64,
    charged_at_ns: u64,
    min_run_end_ns: u64,
    weight: u32,
}

#[derive(Serialize, Deserialize)]
pub struct SavedQueue {
    waiting: Vec<(Rank, u64, Ticket)>,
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
            has_timer: false,
            next_starvation_check_ns: 0,
            next_balance_ns: 0,
        }
    }

    pub fn clock(&self) -> VirtualTime {
        self.clock
    }

    pub fn waiting_weight(&self) -> u64 {
        self.waiting.weight()
    }

    pub fn has_work_for(&self, cpu: Cpu) -> bool {
        self.waiting.iter().any(|waiter| waiter.token.may_run_on(cpu))
    }

    pub fn push(
        &mut self,
        token: Schedulable,
        vruntime: Option<VirtualTime>,
        why: Reason,
        now_ns: u64,
    ) {
        let (vruntime, was_preempted) = (self.limit_credit(vruntime), why == Reason::Preempted);
        self.waiting.insert(Waiter {
            rank: Rank { vruntime, was_preempted },
            since_ns: now_ns,
            token,
        });
    }

    /// In how many nanoseconds the running task must be preempted, or `None` if it need not be or a
    /// timer is already set. The caller sets the timer.
    #[inline]
    pub fn plan_preemption(&mut self, now_ns: u64) -> Option<u64> {
        let (runner, first) = (self.running.as_ref()?, self.waiting.first()?);
        let ran_ns = now_ns.saturating_sub(runner.charged_at_ns);
        if runner.vruntime.after(ran_ns, runner.weight) <= first.rank.vruntime {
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
    #[inline]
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

    /// This CPU's total weight, if it is time to compare that with other CPUs'.
    pub fn weight_if_balance_due(&mut self, now_ns: u64) -> Option<u64> {
        is_time(&mut self.next_balance_ns, BALANCE_PERIOD_NS, now_ns).then(|| self.weight())
    }

    /// Removes a task for a CPU whose load is `thief_weight`. Also returns how far its virtual
    /// runtime is ahead of this queue's clock.
    pub fn give_away(&mut self, thief: Cpu, thief_weight: u64) -> Option<(Schedulable, i64)> {
        let excess = self.weight().saturating_sub(thief_weight);
        let evens_out = |task: &Task| thief_weight == 0 || u64::from(task.weight()) < excess;
        let waiter =
            self.waiting.take(|it| it.token.may_run_on(thief) && evens_out(it.token.task()))?;
        Some((waiter.token, waiter.rank.vruntime - self.clock))
    }

    /// Counts a task that another queue has given away as this one's pick.
    pub fn adopt(&mut self, task: &Task, lead_ns: i64) {
        self.picked =
            Some((task.id, Rank { vruntime: self.clock + lead_ns, was_preempted: false }));
    }

    /// Starts `task` if it is the last pick, and returns whether it is.
    pub fn start_picked(&mut self, task: &Task, now_ns: u64) -> bool {
        let picked = self.picked.take_if(|(id, _)| *id == task.id);
        picked.inspect(|&(_, rank)| self.start(task, rank, now_ns)).is_some()
    }

    pub fn start_unpicked(&mut self, task: &Task, vruntime: Option<VirtualTime>, now_ns: u64) {
        let rank = Rank { vruntime: self.limit_credit(vruntime), was_preempted: false };
        self.start(task, rank, now_ns);
    }

    /// Returns the virtual runtime with which the running task leaves.
    pub fn stop(&mut self, task: &Task, now_ns: u64) -> VirtualTime {
        let vruntime = self.charge(task, now_ns);
        self.running = None;
        vruntime
    }

    pub fn tick(&mut self, task: &Task, now_ns: u64) {
        self.charge(task, now_ns);
        if is_time(&mut self.next_starvation_check_ns, STARVATION_CHECK_PERIOD_NS, now_ns) {
            self.waiting.promote(now_ns.saturating_sub(STARVATION_NS), self.limit_credit(None));
        }
    }

    pub fn save(&self, to: &mut Handover) -> SavedQueue {
        let waiting = self.waiting.iter().map(|it| (it.rank, it.since_ns, to.lend(&it.token)));
        SavedQueue { waiting: waiting.collect(), running: self.running, clock: self.clock }
    }

    pub fn restore(&mut self, saved: SavedQueue, from: &mut Takeover) -> Result<(), Failure> {
        (self.running, self.clock) = (saved.running, saved.clock);
        for (rank, since_ns, ticket) in saved.waiting {
            self.waiting.insert(Waiter { rank, since_ns, token: from.redeem(ticket)? });
        }
        Ok(())
    }

    fn weight(&self) -> u64 {
        self.waiting.weight() + self.running.map_or(0, |runner| runner.weight.into())
    }

    /// A task of which nothing is known counts as a long sleeper.
    fn limit_credit(&self, vruntime: Option<VirtualTime>) -> VirtualTime {
        let floor = self.clock + -CREDIT_NS;
        vruntime.map_or(floor, |vruntime| vruntime.max(floor))
    }

    fn start(&mut self, task: &Task, rank: Rank, now_ns: u64) {
        self.running = Some(Runner {
            vruntime: rank.vruntime,
            runtime_ns: task.runtime_ns,
            charged_at_ns: now_ns,
            min_run_end_ns: if rank.was_preempted { now_ns + MIN_RUN_NS } else { 0 },
            weight: task.weight(),
        });
    }

    /// Brings the running task's virtual runtime up to date, and returns it.
    fn charge(&mut self, task: &Task, now_ns: u64) -> VirtualTime {
        let Some(runner) = &mut self.running else { return self.clock };
        let ran_ns = task.runtime_ns.saturating_sub(runner.runtime_ns);
        let vruntime = runner.vruntime.after(ran_ns, runner.weight);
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
