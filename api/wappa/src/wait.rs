//! Waiting for a future inside a call. [`Context::wait`](crate::Context::wait) is the author's view.

use alloc::{boxed::Box, sync::Arc, task::Wake};
use core::any::Any;
use core::marker::PhantomData;
use core::pin::{Pin, pin};
use core::task::{self, Poll, Waker};
use core::time::Duration;

use crate::sync::{Condvar, Mutex};
use crate::{Errno, Result};

/// How often a thread that waits asks whether to go on.
const CHECK_INTERVAL: Duration = Duration::from_millis(25);

/// A future's result, with the key that it was for.
pub type Outcome = Box<dyn Any + Send>;
/// A future that a call waits for.
pub type Pending = Pin<Box<dyn Future<Output = Outcome> + Send>>;

/// A host's way to wait, for one request.
pub trait Waiter {
    /// Shows the outcomes of the waits for which the request has been parked.
    fn each_outcome(&self, visit: &mut dyn FnMut(&dyn Any));

    /// Waits, or takes the future and fails with `EINPROGRESS`.
    fn wait(&self, future: Pending, may_park: bool) -> Result<Outcome>;
}

/// Each `async` block has a type of its own, so `F` tells apart the places that wait.
struct Keyed<K, T, F> {
    key: K,
    result: Result<T>,
    place: PhantomData<fn() -> F>,
}

pub(crate) fn wait<K, T, F>(
    waiter: Option<&dyn Waiter>,
    may_park: bool,
    key: K,
    future: F,
) -> Result<T>
where
    K: PartialEq + Send + 'static,
    T: Clone + Send + 'static,
    F: Future<Output = Result<T>> + Send + 'static,
{
    let Some(waiter) = waiter else { return block_on(future, &|| Ok(()))? };
    let mut earlier = None;
    waiter.each_outcome(&mut |outcome| {
        if let Some(keyed) = outcome.downcast_ref::<Keyed<K, T, F>>().filter(|it| it.key == key) {
            earlier = Some(keyed.result.clone());
        }
    });
    if let Some(result) = earlier {
        return result;
    }
    let keyed = async move {
        Box::new(Keyed::<K, T, F> { key, result: future.await, place: PhantomData }) as Outcome
    };
    let outcome = waiter.wait(Box::pin(keyed), may_park)?;
    outcome.downcast::<Keyed<K, T, F>>().map_err(|_| Errno::EIO)?.result
}

/// Polls a future on this thread until it has finished, or until `check` fails.
pub fn block_on<F: Future>(future: F, check: &dyn Fn() -> Result<()>) -> Result<F::Output> {
    let signal = Arc::new(Signal { is_woken: false.into(), woken: Condvar::new() });
    let (waker, mut future) = (Waker::from(signal.clone()), pin!(future));
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut task::Context::from_waker(&waker)) {
            return Ok(output);
        }
        loop {
            check()?;
            if signal.take(CHECK_INTERVAL) {
                break;
            }
        }
    }
}

struct Signal {
    is_woken: Mutex<bool>,
    woken: Condvar,
}

impl Signal {
    fn take(&self, timeout: Duration) -> bool {
        let mut is_woken = self.is_woken.lock();
        if !*is_woken {
            self.woken.wait_for(&mut is_woken, timeout);
        }
        core::mem::take(&mut *is_woken)
    }
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        *self.is_woken.lock() = true;
        self.woken.notify_one();
    }
}
