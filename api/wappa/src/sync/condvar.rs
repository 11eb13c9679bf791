//! The condition variable.

use core::sync::atomic::{AtomicU32, Ordering::Relaxed};
use core::time::Duration;

use super::MutexGuard;
use crate::sys;

/// Waits for a change to what a [`Mutex`](super::Mutex) guards. A wait may end early, so check the
/// condition in a loop.
#[derive(Default)]
pub struct Condvar {
    notifications: AtomicU32,
    /// It rises under the mutex, so whoever has changed the condition since then sees it. With none,
    /// a notification needs no system call.
    sleepers: AtomicU32,
}

impl Condvar {
    /// A condition variable that nobody waits on.
    pub const fn new() -> Condvar {
        Condvar { notifications: AtomicU32::new(0), sleepers: AtomicU32::new(0) }
    }

    /// Releases the mutex until a notification comes.
    pub fn wait<T>(&self, guard: &mut MutexGuard<T>) {
        self.sleep(guard, None);
    }

    /// Releases the mutex until a notification comes or `timeout` has passed.
    pub fn wait_for<T>(&self, guard: &mut MutexGuard<T>, timeout: Duration) {
        self.sleep(guard, Some(timeout));
    }

    /// Wakes one waiter.
    pub fn notify_one(&self) {
        self.notify(sys::wake_one);
    }

    /// Wakes every waiter.
    pub fn notify_all(&self) {
        self.notify(sys::wake_all);
    }

    fn notify(&self, wake: fn(&AtomicU32)) {
        if self.sleepers.load(Relaxed) > 0 {
            self.notifications.fetch_add(1, Relaxed);
            wake(&self.notifications);
        }
    }

    fn sleep<T>(&self, guard: &mut MutexGuard<T>, timeout: Option<Duration>) {
        self.sleepers.fetch_add(1, Relaxed);
        let seen = self.notifications.load(Relaxed);
        MutexGuard::unlocked(guard, || sys::wait(&self.notifications, seen, timeout));
        self.sleepers.fetch_sub(1, Relaxed);
    }
}
