//! The trait that a policy implements.

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{Context, Cpu, Failure, Handover, Schedulable, Setup, Takeover, Task, TaskId};

/// Why a task waits for a CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reason {
    /// It is new, or its sleep has ended.
    Woken,
    /// It has lost its CPU.
    Preempted,
    /// It has given its CPU up.
    Yielded,
    /// It was waiting already, but its priority, affinity or CPU has changed.
    Changed,
}

/// Why a task has left its CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stop {
    /// It sleeps, or has exited.
    Blocked,
    /// The policy or the kernel has taken the CPU.
    Preempted,
    /// It has called `sched_yield`.
    Yielded,
}

/// Why a task is no longer the policy's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum End {
    /// It has gone to another scheduler, such as the real-time one.
    Departed,
    /// It has exited.
    Dead,
}

/// The task that wakes another, on the CPU of the call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Waker {
    /// The task.
    pub id: TaskId,
    /// Whether it expects to sleep next, as the writer to a pipe does.
    pub will_sleep: bool,
}

/// The task that has a CPU, and could go on running.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Current {
    /// The task.
    pub task: Task,
    /// Whether it would rather let others run.
    pub has_yielded: bool,
}

/// What a CPU does next. A slice is at most a second, and ends at the first tick after it has run
/// out. For exact timing, use [`Context::set_timer`].
#[derive(Debug)]
#[expect(missing_docs, reason = "the variants explain their fields")]
#[repr(u64)]
pub enum Pick {
    /// Runs a waiting task, moving it here if it waits elsewhere.
    Run { token: Schedulable, slice_ns: u64 },
    /// Lets the current task go on. With none, it is the same as `Idle`.
    Keep { slice_ns: u64 },
    /// Runs nothing. A current task is preempted, and the CPU then picks once more.
    Idle,
}

/// A decision that was not carried out.
#[derive(Debug)]
#[expect(missing_docs, reason = "the variants explain their fields")]
pub enum Refusal {
    /// The picked token had been withdrawn. If its task still waits, the policy has a newer token
    /// for it.
    Stale { task: TaskId },
    /// The picked task may not run on that CPU. The policy gets the token back.
    WrongCpu { token: Schedulable, cpu: Cpu },
    /// The task could not go where `select_cpu` sent it.
    MoveFailed { task: TaskId, to: Cpu },
}

/// A scheduling policy.
///
/// ```text
///                            task_runnable          pick, task_running
///  task_new ──▶ asleep ──────────────────▶ waiting ───────────────────▶ running
///                 ▲      (after select_cpu)   ▲                            │
///                 │                           └──── task_runnable ─────────┤ task_stopped
///                 └────────────────────────────────────────────────────────┘
/// ```
///
/// A policy holds one token, a [`Schedulable`], for each task that waits for a CPU, and none for
/// other tasks. It may keep a token anywhere, and any CPU that the task is allowed on may pick it.
///
/// - A pick is only a request, and `task_running` reports what really runs. A picked task may come
///   back through `task_runnable` without having run. The kernel also runs a few tasks without a
///   pick, such as exiting ones. On each CPU, `task_running` and `task_stopped` always alternate.
/// - `pick` comes before the current task stops, so that task has no token yet.
/// - An idle CPU picks when a task becomes runnable on it. To make another idle CPU pick, call
///   [`Context::wake`].
///
/// Calls run on all CPUs at once, with interrupts off, so they must be short. One that takes
/// too many steps, or too much stack, ends the policy as a panic does. Calls about one task
/// never overlap, except that `hint` may overlap any call but `task_new` and `task_ended`. Share
/// state only through [`SpinLock`](crate::SpinLock) and [`Gauge`](crate::Gauge), or a recording
/// will not replay.
#[expect(unused_variables, reason = "the defaults ignore their arguments")]
pub trait Scheduler: Sized + Send + Sync + 'static {
    /// Names the policy to users and clients. An upgrade keeps it.
    const NAME: &'static str;
    /// What an application can tell the policy. Its encoding must fit in 31 bytes.
    type Hint: Serialize + DeserializeOwned;
    /// What the policy can tell an application, within the same limit.
    type Notice: Serialize + DeserializeOwned;

    /// Makes a policy with no tasks.
    fn init(setup: &Setup) -> Result<Self, Failure>;

    /// A task has come under the policy.
    fn task_new(&self, cx: &Context<Self>, task: &Task) {}

    /// Chooses the CPU on which a waking task will wait. It is not called if the task may run on
    /// only one.
    fn select_cpu(&self, cx: &Context<Self>, task: &Task, waker: Option<Waker>) -> Cpu {
        if task.allowed.contains(task.cpu) {
            return task.cpu;
        }
        task.allowed.iter().next().unwrap_or(task.cpu)
    }

    /// A task waits for a CPU.
    fn task_runnable(&self, cx: &Context<Self>, token: Schedulable, why: Reason);

    /// A task's token has become invalid. Return the token, or `None` if another CPU has just
    /// picked it.
    ///
    /// `task.cpu` is the same as in the token. `task_runnable`, `task_running` or `task_ended`
    /// follows.
    fn task_withdrawn(&self, cx: &Context<Self>, task: &Task) -> Option<Schedulable>;

    /// Decides what `cpu` runs next. It is called when the CPU's task has stopped or used up its
    /// slice, and when the CPU was woken.
    fn pick(&self, cx: &Context<Self>, cpu: Cpu, current: Option<&Current>) -> Pick;

    /// Looks for work elsewhere, such as in other CPUs' queues, when `pick` would leave `cpu` idle.
    fn balance(&self, cx: &Context<Self>, cpu: Cpu) -> Pick {
        Pick::Idle
    }

    /// A task has started to run on `task.cpu`. This is not called again after [`Pick::Keep`].
    fn task_running(&self, cx: &Context<Self>, task: &Task) {}

    /// A task has left `task.cpu`.
    fn task_stopped(&self, cx: &Context<Self>, task: &Task, why: Stop) {}

    /// A task is on another CPU than before. `task_runnable` or `task_running` follows.
    fn task_migrated(&self, cx: &Context<Self>, task: &Task, from: Cpu) {}

    /// `task.nice` has changed.
    fn priority_changed(&self, cx: &Context<Self>, task: &Task) {}

    /// `task.allowed` may have changed.
    fn affinity_changed(&self, cx: &Context<Self>, task: &Task) {}

    /// A task is gone, and its id is free. It was neither waiting nor running.
    fn task_ended(&self, cx: &Context<Self>, task: &Task, why: End) {}

    /// The clock has ticked while a task ran, as it does every 1 to 10 ms.
    fn tick(&self, cx: &Context<Self>, task: &Task) {}

    /// The timer of [`cx.cpu()`](Context::cpu) has expired.
    fn timer(&self, cx: &Context<Self>) {}

    /// A decision was not carried out. After a refused pick, the CPU picks again.
    fn refused(&self, cx: &Context<Self>, refusal: Refusal) {
        if let Refusal::WrongCpu { token, .. } = refusal {
            self.task_runnable(cx, token, Reason::Changed);
        }
    }

    /// Handles a hint from a process about one of its own tasks. Returns whether the hint is
    /// accepted.
    fn hint(&self, cx: &Context<Self>, task: &Task, hint: Self::Hint) -> bool {
        false
    }

    /// Saves the state for an upgrade. It must change nothing, since the upgrade may still fail. No
    /// CPU schedules until `take_over` has returned, so leave out whatever the successor can do
    /// without.
    fn hand_over(&self, to: &mut Handover) -> Result<(), Failure> {
        Err(Failure::new("the running version cannot hand its state over"))
    }

    /// Loads the state from `hand_over` into a policy that has had only `init` and perhaps
    /// `take_over_early`. `task_new` is not called for the existing tasks.
    fn take_over(&mut self, from: &mut Takeover) -> Result<(), Failure> {
        Err(Failure::new("the new version cannot take state over"))
    }

    /// Shortens an upgrade's pause, by [giving](Handover::give) away a few of the waiting tasks that
    /// would run last. It is called before the pause, while other calls go on, and again until it
    /// gives no task. The policy then has no token to return if such a task is withdrawn.
    ///
    /// A failure after a task has been given ends the policy.
    fn hand_over_early(&self, to: &mut Handover) -> Result<(), Failure> {
        Ok(())
    }

    /// Queues the tasks from one call of `hand_over_early`. Their tokens may be stale.
    ///
    /// The new version gets these calls before `take_over`. If it refuses one, the upgrade starts
    /// again without them. If the upgrade fails, the old version gets them, while other calls go on,
    /// and must not refuse.
    fn take_over_early(&self, from: &mut Takeover) -> Result<(), Failure> {
        Err(Failure::new("this version takes no tasks before the pause"))
    }
}
