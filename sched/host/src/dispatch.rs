//! Translates the C host's requests into calls to the driver, and its answers and actions back.

use alloc::{boxed::Box, string::String, vec::Vec};
use core::cell::UnsafeCell;

use wappa_sched::host::{Action, Answer, Call, Driver, Event, GroupField, Host};
use wappa_sched::{
    Current, Declaration, End, Failure, GroupId, PerCpu, Reason, Setup, Stop, Topology, Waker,
};

use crate::abi::{self, Op, Outcome, Request, Slice, Why};
use crate::journal::{self, Journal};
use crate::runtime;

/// One version of a policy. It is never dropped: the host frees its whole heap.
pub struct Instance {
    driver: Driver,
    setup: Setup,
    /// The state that it last handed over, kept here until the successor has read it.
    state: Vec<u8>,
    /// The tasks that it has given early, kept in case the upgrade fails. Only `move_batch` uses it.
    batches: UnsafeCell<Vec<Vec<u8>>>,
    /// Present if the run is recorded. Each journal is touched only by its CPU.
    journals: Option<PerCpu<UnsafeCell<Journal>>>,
}

/// Serves one request.
///
/// # Safety
///
/// `request` must be the calling CPU's, and be filled in as `abi.h` says.
#[inline(always)]
pub unsafe fn serve(declaration: &Declaration, request: *const Request) -> i64 {
    // SAFETY: the caller guarantees a valid request. A module has one declaration, so every
    // instance was made from this one.
    unsafe {
        let request = &*request;
        // Every task switch has these four events. Passing the op as a constant lets the compiler
        // specialize the code for each.
        (match request.op {
            _ if journal::is_recording() => serve_any(declaration, request),
            Op::Runnable => serve_event(declaration, request, Op::Runnable),
            Op::Stopped => serve_event(declaration, request, Op::Stopped),
            Op::Pick => serve_event(declaration, request, Op::Pick),
            Op::Running => serve_event(declaration, request, Op::Running),
            _ => serve_any(declaration, request),
        }) as i64
    }
}

/// # Safety
///
/// As for [`serve`].
#[inline(always)]
unsafe fn serve_event(declaration: &Declaration, request: &Request, op: Op) -> Outcome {
    let Some(call) = &call(request, op) else { return Outcome::Refused };
    // SAFETY: the host sends events only to an instance that `Init` made from this declaration, and
    // not while `manage` runs on it.
    reply(request, unsafe {
        (*request.instance.get()).driver.call_directly(declaration, call, request)
    })
}

/// # Safety
///
/// As for [`serve`].
#[inline(never)]
unsafe fn serve_any(declaration: &Declaration, request: &Request) -> Outcome {
    let Some(call) = &call(request, request.op) else {
        // SAFETY: the conditions are the same.
        return unsafe {
            match request.op {
                Op::HandOverEarly | Op::TakeOverEarly | Op::TakeBack => move_batch(request),
                _ => manage(declaration, request),
            }
        };
    };
    // SAFETY: as in `serve_event`.
    let instance = unsafe { &*request.instance.get() };
    let answer = match &instance.journals {
        Some(journals) if journal::is_recording() => {
            // SAFETY: it is this CPU's journal.
            unsafe { journal::record(request, journals[call.cpu].get(), &instance.driver, call) }
        }
        _ => instance.driver.call(call, request),
    };
    reply(request, answer)
}

#[inline(always)]
fn call(request: &Request, op: Op) -> Option<Call> {
    let (task, why) = (&request.task, request.why);
    let event = match op {
        Op::New => Event::New(*task),
        Op::SelectCpu => {
            let waker = Waker { id: request.other_task.get(), will_sleep: request.flag };
            Event::SelectCpu { task: *task, waker: request.has_task.then_some(waker) }
        }
        Op::Runnable => {
            let why = match why {
                Why::Woken => Reason::Woken,
                Why::Preempted => Reason::Preempted,
                Why::Yielded => Reason::Yielded,
                Why::Changed => Reason::Changed,
            };
            Event::Runnable { task: *task, serial: request.serial.get(), why }
        }
        Op::Withdrawn => Event::Withdrawn(*task),
        Op::Pick => {
            let current = || Current { task: *task, has_yielded: why == Why::Yielded };
            Event::Pick { cpu: request.other_cpu.get(), current: request.has_task.then(current) }
        }
        Op::Running => Event::Running(*task),
        Op::Stopped => {
            let why = match why {
                Why::Woken => Stop::Blocked,
                Why::Preempted | Why::Changed => Stop::Preempted,
                Why::Yielded => Stop::Yielded,
            };
            Event::Stopped { task: *task, why }
        }
        Op::Migrated => Event::Migrated { task: *task, from: request.other_cpu.get() },
        Op::PriorityChanged => Event::PriorityChanged(*task),
        Op::AffinityChanged => Event::AffinityChanged(*task),
        Op::Ended => {
            Event::Ended { task: *task, why: if request.flag { End::Dead } else { End::Departed } }
        }
        Op::Tick => Event::Tick(*task),
        Op::Timer => Event::Timer,
        Op::Stale => Event::Stale(request.other_task.get()),
        Op::MoveFailed => Event::MoveFailed { task: task.id, to: request.other_cpu.get() },
        Op::Hint => Event::Hint { task: *task, message: request.message },
        Op::HandOverEarly | Op::TakeOverEarly | Op::TakeBack => return None,
        Op::Init | Op::HandOver | Op::TakeOver | Op::Begin | Op::EndRecording => return None,
    };
    Some(Call { cpu: request.cpu, now_ns: request.now_ns, event })
}

#[inline(always)]
fn reply(request: &Request, answer: Answer) -> Outcome {
    match answer {
        Answer::Done | Answer::Idle | Answer::Accepted(true) => Outcome::Done,
        Answer::Accepted(false) => Outcome::Refused,
        Answer::Cpu(cpu) => {
            request.other_cpu.set(cpu);
            Outcome::Done
        }
        Answer::Run { task, serial, slice_ns } => {
            request.other_task.set(task);
            request.serial.set(serial);
            request.slice_ns.set(slice_ns);
            Outcome::Run
        }
        Answer::Keep { slice_ns } => {
            request.slice_ns.set(slice_ns);
            Outcome::Keep
        }
    }
}

impl Host for Request {
    fn act(&self, action: Action) {
        if journal::is_recording() {
            journal::note_action(action);
        }
        match action {
            Action::Wake(cpu) => abi::wappa_sched_reschedule(cpu, false),
            Action::Preempt(cpu) => abi::wappa_sched_reschedule(cpu, true),
            Action::SetTimer { cpu, after_ns } => abi::wappa_sched_set_timer(cpu, after_ns),
            Action::CancelTimer(cpu) => abi::wappa_sched_cancel_timer(cpu),
            Action::Notify { process, message } => abi::wappa_sched_notify(process, &message),
        }
    }

    #[inline(always)]
    fn group(&self) -> GroupId {
        match self.op {
            Op::Timer | Op::Stale => GroupId::ROOT,
            Op::Pick if !self.has_task => GroupId::ROOT,
            _ => self.group,
        }
    }

    fn read_group(&self, group: GroupId, field: GroupField) -> u64 {
        abi::wappa_sched_read_group(group, field)
    }
}

/// Moves one batch of waiting tasks. It refuses if there is none, or if the policy does.
///
/// # Safety
///
/// As for [`serve`].
#[cold]
#[inline(never)]
unsafe fn move_batch(request: &Request) -> Outcome {
    // SAFETY: these ops go to an instance that `Init` made, and not while `manage` runs on it.
    let Instance { driver, batches, .. } = unsafe { &*request.instance.get() };
    // SAFETY: only one of these ops runs at a time.
    let batches = unsafe { &mut *batches.get() };
    let moved = match request.op {
        Op::HandOverEarly => driver.hand_over_early().map(|batch| {
            request.state.set(Slice::of(&batch));
            batches.push(batch);
        }),
        Op::TakeOverEarly => {
            let batch = request.state.get();
            // SAFETY: this op reads it.
            driver.take_over_early(unsafe { batch.get() }).ok()
        }
        _ => batches.pop().map(|batch| driver.take_back(&batch)),
    };
    moved.map_or(Outcome::Refused, |()| Outcome::Done)
}

/// Serves a request that is not an event, but manages an instance.
///
/// # Safety
///
/// As for [`serve`].
#[cold]
#[inline(never)]
unsafe fn manage(declaration: &Declaration, request: &Request) -> Outcome {
    // SAFETY: the ops that use it go to an instance that `Init` made, while no other call runs on
    // it.
    let instance = || unsafe { &mut *request.instance.get() };
    let outcome = match request.op {
        Op::Init => {
            // SAFETY: this op reads them.
            let (places, options) = unsafe { (request.places.get(), request.options.get()) };
            let setup = Setup::new(Topology::new(places.into()), &String::from_utf8_lossy(options));
            request.name.set(Slice::of(declaration.name().as_bytes()));
            request.version.set(Slice::of(declaration.version().as_bytes()));
            Instance::new(declaration, setup).map(|it| request.instance.set(Box::into_raw(it)))
        }
        Op::HandOver => instance().hand_over().map(|state| request.state.set(Slice::of(state))),
        Op::TakeOver => {
            let state = request.state.get();
            // SAFETY: this op reads it.
            instance().begin(declaration, Some(unsafe { state.get() }))
        }
        Op::Begin => instance().begin(declaration, None),
        _ => {
            journal::end(request.flag);
            Ok(())
        }
    };
    match outcome {
        Ok(()) => Outcome::Done,
        Err(failure) => {
            runtime::explain(&failure);
            Outcome::Refused
        }
    }
}

impl Instance {
    #[inline(never)]
    fn new(declaration: &Declaration, setup: Setup) -> Result<Box<Instance>, Failure> {
        let driver = Driver::start(declaration, &setup)?;
        let journals = || PerCpu::new(&setup.topology, |_| Journal::new().into());
        let journals = journal::is_recording().then(journals);
        let (state, batches) = Default::default();
        Ok(Box::new(Instance { driver, setup, state, batches, journals }))
    }

    fn hand_over(&mut self) -> Result<&[u8], Failure> {
        self.state = self.driver.hand_over()?;
        Ok(&self.state)
    }

    fn begin(&mut self, declaration: &Declaration, state: Option<&[u8]>) -> Result<(), Failure> {
        state.map_or(Ok(()), |state| self.driver.take_over(state))?;
        if journal::is_recording() {
            journal::start(declaration, &self.setup, state);
        }
        Ok(())
    }
}
