//! Two-level scheduling: the kernel grants whole cores, and each process decides what runs on them.
//!
//! The idea is Arachne's (Qin and others, OSDI 2018). The `arbiter-threads` crate is a client.
//!
//! ```text
//! process ── Want ──▶          ── Occupy ──▶            ── Release ──▶
//! arbiter          ── Granted ──▶         ── Reclaimed ──▶     (or takes it after a grace period)
//! ```
//!
//! The thread that occupies a core runs nowhere else, and comes first there. All other tasks wait
//! in one queue, under one lock, for any CPU that no occupant is using. The first CPU is never
//! granted, so there always is such a CPU.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod core_table;

use serde::{Deserialize, Serialize};
use wappa_sched::{
    Context, Cpu, CpuSet, Current, Declaration, End, Failure, Handover, Pick, Reason, Schedulable,
    Scheduler, Setup, SpinLock, Takeover, Task, Waker,
};
use wappa_sched_parts::{IdleCpus, Line, SavedLine};

use crate::core_table::CoreTable;

/// Describes the policy to hosts and tools.
pub static SCHEDULER: Declaration =
    Declaration::new::<Arbiter>(env!("CARGO_PKG_VERSION")).with_options(&["grace_ms"]);

const DEFAULT_GRACE_MS: u64 = 50;
const SLICE_NS: u64 = 1_000_000;
/// An occupant's slice. Between two slices, a task that can run only on granted cores gets to run.
const OCCUPANT_SLICE_NS: u64 = 20_000_000;
/// On the shared CPUs, the tasks of a process that holds a core let others go first for this long.
const DEFERENCE_NS: u64 = 4_000_000;

const LAYOUT: u32 = 1;
type Saved = (SavedLine, CoreTable, CpuSet);
const BATCH_LAYOUT: u32 = 2;

/// What a process can say about one of its threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Hint {
    /// Replaces the process's request, which lasts until this thread ends.
    Want {
        /// How many cores it could use.
        cores: u16,
        /// A higher priority is satisfied first. Equal ones share evenly.
        priority: u8,
    },
    /// This thread is to run on a granted core. It is refused if the core is not the process's.
    Occupy(Cpu),
    /// The process gives a core back, and its occupant is an ordinary task again.
    Release(Cpu),
}

/// What the arbiter tells a process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Notice {
    /// The core is the process's.
    Granted(Cpu),
    /// The process must release the core soon, or it will be taken.
    Reclaimed(Cpu),
}

/// The policy. Clients name this type to connect to it.
pub struct Arbiter {
    grace_ns: u64,
    state: SpinLock<State>,
    idle: IdleCpus,
}

struct State {
    /// Occupants wait in this queue too, so that no token has to move when a core changes hands.
    line: Line,
    table: CoreTable,
}

impl Arbiter {
    /// Adjusts the grants to the requests, and notifies the processes.
    fn rebalance(&self, cx: &Context<Self>, table: &mut CoreTable) {
        table.rebalance(|process, notice| {
            if let Notice::Reclaimed(cpu) = notice {
                cx.set_timer(cpu, self.grace_ns);
            }
            cx.notify(process, &notice);
        });
    }
}

impl Scheduler for Arbiter {
    const NAME: &str = "arbiter";
    type Hint = Hint;
    type Notice = Notice;

    fn init(setup: &Setup) -> Result<Self, Failure> {
        let grace_ms = setup.option("grace_ms")?.unwrap_or(DEFAULT_GRACE_MS);
        if !(1..=60_000).contains(&grace_ms) {
            return Err(Failure::new("grace_ms must be from 1 to 60000"));
        }
        let state = State { line: Line::default(), table: CoreTable::new(setup.topology.cpus()) };
        let idle = IdleCpus::new(&setup.topology);
        Ok(Self { grace_ns: grace_ms * 1_000_000, state: SpinLock::new(state), idle })
    }

    fn select_cpu(&self, _: &Context<Self>, task: &Task, _: Option<Waker>) -> Cpu {
        let occupied_core = self.state.lock().table.occupied_core(task);
        occupied_core.unwrap_or_else(|| self.idle.choose(task))
    }

    fn task_runnable(&self, cx: &Context<Self>, token: Schedulable, why: Reason) {
        let (task, mut state) = (*token.task(), self.state.lock());
        state.line.push(token, cx.now_ns());
        match state.table.occupied_core(&task) {
            // The occupant has just given up its core to another task, so do not preempt that task.
            Some(core)
                if core == task.cpu && matches!(why, Reason::Preempted | Reason::Yielded) => {}
            Some(core) => cx.preempt(core),
            None if self.idle.announce(cx, &task) || why != Reason::Woken => {}
            // All other tasks share that CPU with what overflows from the granted cores.
            None => _ = state.table.last_shared_cpu(&task).inspect(|&cpu| cx.preempt(cpu)),
        }
    }

    fn task_withdrawn(&self, _: &Context<Self>, task: &Task) -> Option<Schedulable> {
        self.state.lock().line.take(|other| other.id == task.id)
    }

    fn pick(&self, cx: &Context<Self>, cpu: Cpu, current: Option<&Current>) -> Pick {
        let State { line, table } = &mut *self.state.lock();
        if table.is_occupied(cpu)
            && let Some(token) = line.take(|task| table.occupied_core(task) == Some(cpu))
        {
            return Pick::Run { token, slice_ns: OCCUPANT_SLICE_NS };
        }
        let current_core = current.and_then(|current| table.occupied_core(&current.task));
        let is_in_use = current_core == Some(cpu);
        let fits =
            |task: &Task| table.may_borrow(task, cpu) && !(is_in_use && table.has_shared_cpu(task));
        let has_no_core = |task: &Task| !table.holds_core(task.process);
        let is_overdue =
            line.first_arrival_ns(fits).is_some_and(|it| it + DEFERENCE_NS < cx.now_ns());
        let keeps_turn = current.is_some_and(|it| !it.has_yielded && has_no_core(&it.task));
        let next = match is_overdue {
            true => line.take(fits),
            false => line
                .take(|task| fits(task) && has_no_core(task))
                .or_else(|| line.take(|task| !keeps_turn && fits(task))),
        };
        match next {
            Some(token) => Pick::Run { token, slice_ns: SLICE_NS },
            None if is_in_use => Pick::Keep { slice_ns: OCCUPANT_SLICE_NS },
            None if current.is_some() && current_core.is_none() => {
                Pick::Keep { slice_ns: SLICE_NS }
            }
            None => {
                self.idle.enter(cpu);
                Pick::Idle
            }
        }
    }

    fn task_running(&self, _: &Context<Self>, task: &Task) {
        self.idle.leave(task.cpu);
    }

    fn tick(&self, cx: &Context<Self>, _: &Task) {
        let State { line, table } = &*self.state.lock();
        if !line.is_empty() {
            self.idle.summon(cx, |cpu| line.has(|task| table.may_borrow(task, cpu)));
        }
    }

    /// The grace period of a reclaimed core has ended.
    fn timer(&self, cx: &Context<Self>) {
        let State { table, .. } = &mut *self.state.lock();
        if table.revoke(cx.cpu()) {
            self.rebalance(cx, table);
        }
    }

    fn task_ended(&self, cx: &Context<Self>, task: &Task, _: End) {
        let State { table, .. } = &mut *self.state.lock();
        if table.forget(task.id) {
            self.rebalance(cx, table);
        }
    }

    fn hint(&self, cx: &Context<Self>, task: &Task, hint: Hint) -> bool {
        let State { table, .. } = &mut *self.state.lock();
        let is_accepted = match hint {
            Hint::Want { cores, priority } => table.want(task, cores, priority),
            Hint::Occupy(cpu) => table.occupy(task, cpu),
            Hint::Release(cpu) => table.release(task.process, cpu),
        };
        match hint {
            _ if !is_accepted => {}
            // The thread may be running elsewhere, or waiting.
            Hint::Occupy(cpu) => [task.cpu, cpu].into_iter().for_each(|cpu| cx.preempt(cpu)),
            Hint::Want { .. } | Hint::Release(_) => self.rebalance(cx, table),
        }
        is_accepted
    }

    fn hand_over(&self, to: &mut Handover) -> Result<(), Failure> {
        let State { line, table } = &*self.state.lock();
        let saved: Saved = (line.save(to), table.clone(), self.idle.save());
        to.put(LAYOUT, &saved)
    }

    fn take_over(&mut self, from: &mut Takeover) -> Result<(), Failure> {
        let (line, table, busy): Saved = from.get(LAYOUT)?;
        self.idle.restore(busy);
        self.state.get_mut().table = table;
        self.state.get_mut().line.restore(line, from)
    }

    fn hand_over_early(&self, to: &mut Handover) -> Result<(), Failure> {
        let batch = self.state.lock().line.give_last(to);
        batch.map_or(Ok(()), |batch| to.put(BATCH_LAYOUT, &batch))
    }

    fn take_over_early(&self, from: &mut Takeover) -> Result<(), Failure> {
        let batch = from.get(BATCH_LAYOUT)?;
        self.state.lock().line.restore_early(batch, from)
    }
}
