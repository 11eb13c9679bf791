//! The driver. Every host calls a policy through it, so that all hosts apply the same checks.

use alloc::{boxed::Box, vec::Vec};
use core::marker::PhantomData;
use core::ptr;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::{Answer, Call, Event, Host};
use crate::{
    Context, Cpu, CpuSet, Current, Declaration, Failure, Handover, PerCpu, Pick, Refusal,
    Schedulable, Scheduler, Setup, Takeover, Task, Waker,
};

/// Longer slices are shortened to this, since the kernel has tasks of its own to run.
pub const MAX_SLICE_NS: u64 = 1_000_000_000;

/// The driver gives up after this many consecutive picks of a task that may not run on the CPU.
const PICK_ATTEMPTS: usize = 8;

/// A running policy.
pub struct Driver(Box<dyn Policy>);

impl Driver {
    /// Starts a policy with no tasks.
    pub fn start(declaration: &Declaration, setup: &Setup) -> Result<Driver, Failure> {
        declaration.init(setup).map(Driver)
    }

    /// Makes one call. `host` receives each action that the policy asks for, possibly while the
    /// policy holds its locks.
    #[inline]
    pub fn call(&self, call: &Call, host: &dyn Host) -> Answer {
        self.0.call(call, host)
    }

    /// Like [`call`](Self::call), but without dynamic dispatch. If `declaration` is a constant, the
    /// compiler can inline the policy and need not build the `Call` at all.
    ///
    /// # Safety
    ///
    /// The driver must have been started from `declaration`.
    #[inline(always)]
    pub unsafe fn call_directly(
        &self,
        declaration: &Declaration,
        call: &Call,
        host: &dyn Host,
    ) -> Answer {
        // SAFETY: the caller guarantees that the policy came from this declaration's `init`, and a
        // declaration's `init` and `call` are for the same type.
        unsafe { (declaration.call)(&*self.0, call, host) }
    }

    /// How many tokens the policy has got and not given back.
    pub fn tokens_held(&self) -> usize {
        self.0.tokens_held()
    }

    /// Serializes the state for a successor. If the successor refuses it, this driver can carry on.
    pub fn hand_over(&self) -> Result<Vec<u8>, Failure> {
        self.0.hand_over()
    }

    /// Takes a batch of waiting tasks from the policy, if it gives any. Other calls may go on.
    pub fn hand_over_early(&self) -> Option<Vec<u8>> {
        self.0.hand_over_early()
    }

    /// Gives a predecessor's batch to a driver that has had no call. After a failure, drop it.
    pub fn take_over_early(&self, batch: &[u8]) -> Result<(), Failure> {
        self.0.take_over_early(batch)
    }

    /// Returns one of the driver's own batches to it. Other calls may go on.
    pub fn take_back(&self, batch: &[u8]) {
        if let Err(failure) = self.0.take_over_early(batch) {
            panic!("it does not take back the tasks that it gave early: {failure}");
        }
    }

    /// Gives a predecessor's state to a driver that has had no call. After a failure, drop it.
    pub fn take_over(&mut self, state: &[u8]) -> Result<(), Failure> {
        self.0.take_over(state)
    }
}

/// A [`Checked`] with the policy's type erased.
pub trait Policy: Send + Sync {
    fn call(&self, call: &Call, host: &dyn Host) -> Answer;
    fn tokens_held(&self) -> usize;
    fn hand_over(&self) -> Result<Vec<u8>, Failure>;
    fn take_over(&mut self, state: &[u8]) -> Result<(), Failure>;
    fn hand_over_early(&self) -> Option<Vec<u8>>;
    fn take_over_early(&self, batch: &[u8]) -> Result<(), Failure>;
}

pub fn init<S: Scheduler>(setup: &Setup) -> Result<Box<dyn Policy>, Failure> {
    Ok(Box::new(Checked {
        policy: S::init(setup)?,
        online: setup.topology.cpus(),
        tokens: PerCpu::new(&setup.topology, |_| AtomicUsize::new(0)),
        inherited: AtomicUsize::new(0),
    }))
}

pub type DirectCall = unsafe fn(&dyn Policy, &Call, &dyn Host) -> Answer;

/// # Safety
///
/// `policy` must come from `init::<S>`.
#[inline(always)]
pub unsafe fn call<S: Scheduler>(policy: &dyn Policy, call: &Call, host: &dyn Host) -> Answer {
    // SAFETY: the caller guarantees that `init::<S>` made `policy`, so it is a `Checked<S>`.
    unsafe { &*ptr::from_ref(policy).cast::<Checked<S>>() }.call(call, host)
}

struct Checked<S> {
    policy: S,
    online: CpuSet,
    /// For each CPU, the tokens given out there minus those returned there. Only the wrapping sum
    /// over all CPUs is meaningful.
    tokens: PerCpu<AtomicUsize>,
    /// The part of that sum that is due to upgrades: the tokens taken over, minus those given early.
    inherited: AtomicUsize,
}

impl<S: Scheduler> Checked<S> {
    #[inline(always)]
    fn count_tokens(&self, cpu: Cpu, change: isize) {
        let count = &self.tokens[cpu];
        count.store(count.load(Relaxed).wrapping_add_signed(change), Relaxed);
    }

    fn select_cpu(&self, cx: &Context<S>, task: &Task, waker: Option<Waker>) -> Cpu {
        let to = self.policy.select_cpu(cx, task, waker);
        if task.allowed.contains(to) && self.online.contains(to) {
            return to;
        }
        self.policy.refused(cx, Refusal::MoveFailed { task: task.id, to });
        task.cpu
    }

    #[inline(always)]
    fn pick(&self, cx: &Context<S>, cpu: Cpu, current: Option<&Current>) -> Answer {
        let bounded = |slice_ns: u64| slice_ns.clamp(1, MAX_SLICE_NS);
        for _ in 0..PICK_ATTEMPTS {
            let pick = match self.policy.pick(cx, cpu, current) {
                Pick::Keep { .. } if current.is_none() => self.policy.balance(cx, cpu),
                Pick::Idle => self.policy.balance(cx, cpu),
                pick => pick,
            };
            match pick {
                Pick::Run { token, slice_ns } if token.may_run_on(cpu) => {
                    self.count_tokens(cx.cpu, -1);
                    let (task, serial) = (token.task.id, token.serial);
                    return Answer::Run { task, serial, slice_ns: bounded(slice_ns) };
                }
                Pick::Run { token, .. } => {
                    self.policy.refused(cx, Refusal::WrongCpu { token, cpu })
                }
                Pick::Keep { slice_ns } if current.is_some() => {
                    return Answer::Keep { slice_ns: bounded(slice_ns) };
                }
                Pick::Keep { .. } | Pick::Idle => return Answer::Idle,
            }
        }
        if current.is_some() { Answer::Keep { slice_ns: 1 } } else { Answer::Idle }
    }

    fn withdraw(&self, cx: &Context<S>, task: &Task) {
        if let Some(token) = self.policy.task_withdrawn(cx, task) {
            let (wanted, got) = (task.id.0, token.task.id.0);
            assert!(got == wanted, "gave back the token of task {got} for that of task {wanted}");
            self.count_tokens(cx.cpu, -1);
        }
    }
}

impl<S: Scheduler> Policy for Checked<S> {
    #[inline(always)]
    fn call(&self, call: &Call, host: &dyn Host) -> Answer {
        let (cpu, now_ns, policy) = (call.cpu, call.now_ns, &self.policy);
        let cx = &Context { cpu, now_ns, online: &self.online, host, policy: PhantomData };
        match &call.event {
            Event::SelectCpu { task, waker } => {
                return Answer::Cpu(self.select_cpu(cx, task, *waker));
            }
            Event::Pick { cpu, current } => return self.pick(cx, *cpu, current.as_ref()),
            Event::Hint { task, message } => {
                let hint = message.decode();
                return Answer::Accepted(hint.is_some_and(|hint| policy.hint(cx, task, hint)));
            }
            Event::Runnable { task, serial, why } => {
                self.count_tokens(cpu, 1);
                policy.task_runnable(cx, Schedulable::new(*task, *serial), *why);
            }
            Event::New(task) => policy.task_new(cx, task),
            Event::Withdrawn(task) => self.withdraw(cx, task),
            Event::Running(task) => policy.task_running(cx, task),
            Event::Stopped { task, why } => policy.task_stopped(cx, task, *why),
            Event::Migrated { task, from } => policy.task_migrated(cx, task, *from),
            Event::PriorityChanged(task) => policy.priority_changed(cx, task),
            Event::AffinityChanged(task) => policy.affinity_changed(cx, task),
            Event::Ended { task, why } => policy.task_ended(cx, task, *why),
            Event::Tick(task) => policy.tick(cx, task),
            Event::Timer => policy.timer(cx),
            &Event::Stale(task) => policy.refused(cx, Refusal::Stale { task }),
            &Event::MoveFailed { task, to } => policy.refused(cx, Refusal::MoveFailed { task, to }),
        }
        Answer::Done
    }

    fn tokens_held(&self) -> usize {
        let inherited = self.inherited.load(Relaxed);
        self.tokens.iter().fold(inherited, |sum, (_, count)| sum.wrapping_add(count.load(Relaxed)))
    }

    fn hand_over(&self) -> Result<Vec<u8>, Failure> {
        let tokens = self.tokens_held();
        let mut handover = Handover::new(tokens);
        self.policy.hand_over(&mut handover)?;
        handover.finish(S::NAME, tokens)
    }

    fn take_over(&mut self, state: &[u8]) -> Result<(), Failure> {
        let mut takeover = Takeover::new(S::NAME, state)?;
        self.policy.take_over(&mut takeover)?;
        *self.inherited.get_mut() += takeover.finish()?;
        Ok(())
    }

    fn hand_over_early(&self) -> Option<Vec<u8>> {
        let mut handover = Handover::new(0);
        let outcome = self.policy.hand_over_early(&mut handover);
        let tokens = Some(handover.tokens()).filter(|&tokens| tokens > 0)?;
        self.inherited.fetch_sub(tokens, Relaxed);
        let batch = outcome.and_then(|()| handover.finish(S::NAME, tokens));
        Some(
            batch.unwrap_or_else(|why| panic!("{tokens} tasks that it gave early are lost: {why}")),
        )
    }

    fn take_over_early(&self, batch: &[u8]) -> Result<(), Failure> {
        let mut takeover = Takeover::new(S::NAME, batch)?;
        self.policy.take_over_early(&mut takeover)?;
        self.inherited.fetch_add(takeover.finish()?, Relaxed);
        Ok(())
    }
}
