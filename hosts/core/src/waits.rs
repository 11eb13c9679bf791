//! Calls that [wait](wappa::Context::wait) for a future, and the signals that interrupt them.

use std::any::Any;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::task::{self, Poll, Waker};
use std::time::{Duration, Instant};

use wappa::host::{Outcome, Pending, Waiter, block_on};
use wappa::sync::Mutex;
use wappa::{Errno, Result};
use wappa_oplog::Slot;
use wappa_os::process;

use crate::{Attempt, Core, RESENT};

/// An interrupt can overtake its request, and most are for requests that never wait. So the latest
/// are remembered, whatever they are for.
const MAX_INTERRUPTS: usize = 4096;

/// Programs get harmless signals all the time, and few expect `EINTR` from a file. So a wait is
/// given up only this long after a signal.
const INTERRUPT_GRACE: Duration = Duration::from_secs(1);

/// A call whose keys never repeat would otherwise be parked for ever.
const MAX_PARKINGS: usize = 64;

#[derive(Default)]
pub struct Waits {
    interrupts: Mutex<VecDeque<(u64, Instant)>>,
    /// How many threads are held by a wait.
    threads: AtomicUsize,
}

/// What a request that can be parked carries from one attempt to the next.
#[derive(Default)]
pub struct Parking {
    outcomes: Vec<Outcome>,
    pending: Option<Pending>,
}

impl Core {
    /// Notes that the program behind a request has got a signal.
    pub fn interrupt(&self, id: u64) {
        let mut interrupts = self.waits.interrupts.lock();
        interrupts.truncate(MAX_INTERRUPTS - 1);
        interrupts.push_front((id & !RESENT, Instant::now()));
    }

    /// If a request has been interrupted, the moment at which its wait is to be given up.
    pub fn interrupt_deadline(&self, id: u64) -> Option<Instant> {
        let interrupts = self.waits.interrupts.lock();
        interrupts.iter().find(|it| it.0 == id & !RESENT).map(|it| it.1 + INTERRUPT_GRACE)
    }

    /// Likewise for a request that is given up only if the thread `caller` is being killed. Until
    /// then, the moment keeps moving on.
    pub fn deadline_for(&self, id: u64, caller: Option<u32>) -> Option<Instant> {
        let (deadline, now) = (self.interrupt_deadline(id)?, Instant::now());
        let goes_on = deadline <= now && caller.is_some_and(process::will_live);
        Some(if goes_on { now + INTERRUPT_GRACE } else { deadline })
    }

    /// How many threads wait for a future. A transport should not count them against its limit.
    pub fn waiting_threads(&self) -> usize {
        self.waits.threads.load(SeqCst)
    }
}

impl Attempt<'_> {
    /// Lets the request's calls fail with `EINPROGRESS` in place of waiting. `outcomes` are those of
    /// the futures for which it has been parked so far.
    #[inline]
    pub fn allow_parking(&self, outcomes: Vec<Outcome>) {
        self.parking.replace(Some(Parking { outcomes, pending: None }));
    }

    /// Lets only a signal that kills the thread `caller` end the request's waits.
    #[inline]
    pub fn outlast_signals_to(&self, caller: Option<u32>) {
        self.protected_caller.set(caller);
    }

    /// The future that a call has left, with the earlier outcomes.
    #[inline]
    pub fn take_pending(&self) -> Option<(Pending, Vec<Outcome>)> {
        let Parking { outcomes, pending } = self.parking.take()?;
        Some((pending?, outcomes))
    }

    fn block(&self, future: Pending) -> Result<Outcome> {
        let check = || {
            // The watchdog must not take a slow back end for a hang.
            self.slot.iter().for_each(Slot::beat);
            let deadline = self.core.deadline_for(self.id(), self.protected_caller.get());
            let is_over = deadline.is_some_and(|it| it < Instant::now());
            if is_over { Err(Errno::EINTR) } else { Ok(()) }
        };
        self.core.waits.threads.fetch_add(1, SeqCst);
        let outcome = block_on(future, &check);
        self.core.waits.threads.fetch_sub(1, SeqCst);
        outcome
    }
}

impl Waiter for Attempt<'_> {
    fn each_outcome(&self, visit: &mut dyn FnMut(&dyn Any)) {
        self.parking.borrow().iter().flat_map(|it| &it.outcomes).for_each(|it| visit(&**it));
    }

    fn wait(&self, mut future: Pending, may_park: bool) -> Result<Outcome> {
        let mut parking = self.parking.borrow_mut();
        let is_possible = may_park && !self.is_marked.get();
        let Some(parking) =
            parking.as_mut().filter(|it| is_possible && it.outcomes.len() < MAX_PARKINGS)
        else {
            return self.block(future);
        };
        if let Poll::Ready(outcome) =
            future.as_mut().poll(&mut task::Context::from_waker(Waker::noop()))
        {
            return Ok(outcome);
        }
        parking.pending = Some(future);
        Err(Errno::EINPROGRESS)
    }
}
