//! One CPU's tasks, by virtual runtime.

use alloc::{collections::BinaryHeap, vec::Vec};
use core::{cmp::Ordering, mem};

use serde::{Deserialize, Serialize};
use wappa_sched::{Cpu, Current, Failure, Handover, Schedulable, Takeover, Task, TaskId, Ticket};

use crate::time::VirtualTime;

/// However long a task has slept, it comes back at most this far behind the clock.
const CREDIT_NS: i64 = 3_000_000;
/// A woken task preempts one that is this far ahead of it.
const PREEMPTION_LEAD_NS: i64 = 1_000_000;
/// But not before that has run this long. A server that preempted its client at each request would
/// never get a batch of them.
const LEAST_TURN_NS: u64 = 500_000;
/// After such a wait a task goes to the front. Weights differ by 30,000 times, so a fair turn could
/// otherwise come long after the kernel's watchdog.
const PATIENCE_NS: u64 = 1_000_000_000;
const RESCUE_PERIOD_NS: u64 = 100_000_000;
const EVENING_PERIOD_NS: u64 = 16_000_000;
/// So many tasks fit before the scheduling path, or an upgrade's pause, has to allocate.
const ROOM: usize = 32;

pub struct Queue {
    waiting: BinaryHeap<Waiter>,
    waiting_weight: u64,
    /// The last pick, until it runs.
    picked: Option<(TaskId, VirtualTime)>,
    running: Option<Runner>,
    /// Follows the least virtual runtime here, and never goes back.
    clock: VirtualTime,
    has_timer: bool,
    next_rescue_ns: u64,
    next_evening_ns: u64,
}

struct Waiter {
    vruntime: VirtualTime,
    since_ns: u64,
    token: Schedulable,
}

/// The running task, as of the last time that it was charged.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Runner {
    vruntime: VirtualTime,
    runtime_ns: u64,
    charged_at_ns: u64,
    started_at_ns: u64,
    weight: u32,
}

#[derive(Serialize, Deserialize)]
pub struct SavedQueue {
    waiting: Vec<(VirtualTime, u64, Ticket)>,
    running: Option<Runner>,
    clock: VirtualTime,
}

impl Queue {
    pub fn new() -> Self {
        Self {
            waiting: BinaryHeap::with_capacity(ROOM),
            waiting_weight: 0,
            picked: None,
            running: None,
            clock: VirtualTime::default(),
            has_timer: false,
            next_rescue_ns: 0,
            next_evening_ns: 0,
        }
    }

    pub fn clock(&self) -> VirtualTime {
        self.clock
    }

    pub fn waiting_weight(&self) -> u64 {
        self.waiting_weight
    }

    pub fn has_work_for(&self, cpu: Cpu) -> bool {
        self.waiting.iter().any(|waiter| waiter.token.may_run_on(cpu))
    }

    pub fn push(&mut self, token: Schedulable, vruntime: Option<VirtualTime>, now_ns: u64) {
        self.insert(Waiter { vruntime: self.limit_credit(vruntime), since_ns: now_ns, token });
    }

    /// How soon the running task must make way, if it must and no timer sees to that yet. The
    /// caller sets the timer.
    #[inline]
    pub fn plan_preemption(&mut self, now_ns: u64) -> Option<u64> {
        let (runner, first) = (self.running.as_ref()?, self.waiting.peek()?);
        let ran_ns = now_ns.saturating_sub(runner.charged_at_ns);
        if runner.vruntime.after(ran_ns, runner.weight) - first.vruntime <= PREEMPTION_LEAD_NS {
            return None;
        }
        let left_ns = (runner.started_at_ns + LEAST_TURN_NS).saturating_sub(now_ns);
        (left_ns == 0 || !mem::replace(&mut self.has_timer, true)).then_some(left_ns)
    }

    pub fn timer_has_expired(&mut self) {
        self.has_timer = false;
    }

    pub fn withdraw(&mut self, task: TaskId) -> Option<(Schedulable, VirtualTime)> {
        self.take(|waiter| waiter.token.task().id == task).map(|it| (it.token, it.vruntime))
    }

    /// The task to run next, unless that is the current one.
    #[inline]
    pub fn pick(
        &mut self,
        cpu: Cpu,
        current: Option<&Current>,
        now_ns: u64,
    ) -> Option<Schedulable> {
        // A pick that has come to nothing must not hold the clock back.
        self.picked = None;
        let rival = current.filter(|it| !it.has_yielded).map(|it| self.charge(&it.task, now_ns));
        let first = self.waiting.peek()?;
        if rival.is_some_and(|rival| rival <= first.vruntime) {
            return None;
        }
        let Waiter { token, vruntime, .. } = self.take(|waiter| waiter.token.may_run_on(cpu))?;
        self.picked = Some((token.task().id, vruntime));
        Some(token)
    }

    /// All the weight here, if it is time to compare that with other CPUs'.
    pub fn weight_to_even_out(&mut self, now_ns: u64) -> Option<u64> {
        is_time(&mut self.next_evening_ns, EVENING_PERIOD_NS, now_ns).then(|| self.weight())
    }

    /// Gives up a task for a CPU that bears `thief_weight`, with its lead over the clock.
    pub fn give_away(&mut self, thief: Cpu, thief_weight: u64) -> Option<(Schedulable, i64)> {
        let excess = self.weight().saturating_sub(thief_weight);
        let evens_out = |task: &Task| thief_weight == 0 || u64::from(task.weight()) < excess;
        let waiter = self.take(|it| it.token.may_run_on(thief) && evens_out(it.token.task()))?;
        Some((waiter.token, waiter.vruntime - self.clock))
    }

    /// Counts a task that another queue has given away as this one's pick.
    pub fn adopt(&mut self, task: &Task, lead_ns: i64) {
        self.picked = Some((task.id, self.clock + lead_ns));
    }

    /// Starts `task` if it is the last pick, and returns whether it is.
    pub fn start_picked(&mut self, task: &Task, now_ns: u64) -> bool {
        let picked = self.picked.take_if(|(id, _)| *id == task.id);
        picked.inspect(|&(_, vruntime)| self.start(task, vruntime, now_ns)).is_some()
    }

    pub fn start_unpicked(&mut self, task: &Task, vruntime: Option<VirtualTime>, now_ns: u64) {
        self.start(task, self.limit_credit(vruntime), now_ns);
    }

    /// Returns the virtual runtime with which the running task leaves.
    pub fn stop(&mut self, task: &Task, now_ns: u64) -> VirtualTime {
        let vruntime = self.charge(task, now_ns);
        self.running = None;
        vruntime
    }

    pub fn tick(&mut self, task: &Task, now_ns: u64) {
        self.charge(task, now_ns);
        if is_time(&mut self.next_rescue_ns, RESCUE_PERIOD_NS, now_ns) {
            let mut waiters = mem::take(&mut self.waiting).into_vec();
            for waiter in waiters.iter_mut().filter(|it| it.since_ns + PATIENCE_NS < now_ns) {
                waiter.vruntime = self.limit_credit(None);
            }
            self.waiting = waiters.into();
        }
    }

    pub fn save(&self, to: &mut Handover) -> SavedQueue {
        let waiting = self.waiting.iter().map(|it| (it.vruntime, it.since_ns, to.lend(&it.token)));
        SavedQueue { waiting: waiting.collect(), running: self.running, clock: self.clock }
    }

    pub fn restore(&mut self, saved: SavedQueue, from: &mut Takeover) -> Result<(), Failure> {
        (self.running, self.clock) = (saved.running, saved.clock);
        for (vruntime, since_ns, ticket) in saved.waiting {
            self.insert(Waiter { vruntime, since_ns, token: from.redeem(ticket)? });
        }
        Ok(())
    }

    fn weight(&self) -> u64 {
        self.waiting_weight + self.running.map_or(0, |runner| runner.weight.into())
    }

    /// A task of which nothing is known counts as a long sleeper.
    fn limit_credit(&self, vruntime: Option<VirtualTime>) -> VirtualTime {
        let floor = self.clock + -CREDIT_NS;
        vruntime.map_or(floor, |vruntime| vruntime.max(floor))
    }

    fn start(&mut self, task: &Task, vruntime: VirtualTime, now_ns: u64) {
        let (runtime_ns, weight) = (task.runtime_ns, task.weight());
        self.running = Some(Runner {
            vruntime,
            runtime_ns,
            charged_at_ns: now_ns,
            started_at_ns: now_ns,
            weight,
        });
    }

    /// Brings the running task's virtual runtime up to date, and returns it.
    fn charge(&mut self, task: &Task, now_ns: u64) -> VirtualTime {
        let Some(runner) = &mut self.running else { return self.clock };
        let ran_ns = task.runtime_ns.saturating_sub(runner.runtime_ns);
        let vruntime = runner.vruntime.after(ran_ns, runner.weight);
        *runner =
            Runner { vruntime, runtime_ns: task.runtime_ns, charged_at_ns: now_ns, ..*runner };

        let mut least = self.waiting.peek().map_or(vruntime, |it| it.vruntime.min(vruntime));
        if let Some((_, picked)) = self.picked {
            least = least.min(picked);
        }
        self.clock = self.clock.max(least);
        vruntime
    }

    fn insert(&mut self, waiter: Waiter) {
        self.waiting_weight += u64::from(waiter.token.task().weight());
        self.waiting.push(waiter);
    }

    /// Takes out the first waiter that `fits`.
    #[inline]
    fn take(&mut self, fits: impl Fn(&Waiter) -> bool) -> Option<Waiter> {
        let waiter =
            if fits(self.waiting.peek()?) { self.waiting.pop() } else { self.dig_out(fits) }?;
        self.waiting_weight -= u64::from(waiter.token.task().weight());
        Some(waiter)
    }

    /// Takes a waiter from within the heap, which costs a look at all of them.
    #[cold]
    fn dig_out(&mut self, fits: impl Fn(&Waiter) -> bool) -> Option<Waiter> {
        let fitting = self.waiting.iter().enumerate().filter(|(_, waiter)| fits(waiter));
        let (place, _) = fitting.max_by_key(|(_, waiter)| *waiter)?;
        let mut waiters = mem::take(&mut self.waiting).into_vec();
        let waiter = waiters.swap_remove(place);
        self.waiting = waiters.into();
        Some(waiter)
    }
}

/// Says yes once in each period.
fn is_time(next_ns: &mut u64, period_ns: u64, now_ns: u64) -> bool {
    let is_time = now_ns >= *next_ns;
    if is_time {
        *next_ns = now_ns + period_ns;
    }
    is_time
}

/// The greatest, which the heap has on top, is the one to run first.
impl Ord for Waiter {
    fn cmp(&self, other: &Self) -> Ordering {
        (other.vruntime, other.since_ns).cmp(&(self.vruntime, self.since_ns))
    }
}

impl PartialOrd for Waiter {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Waiter {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Waiter {}
