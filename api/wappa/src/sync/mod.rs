//! Sleeping locks, the same in the kernel and in a program.
//!
//! Each is one atomic word over the back end's wait and wake, so an uncontended lock never leaves
//! Rust. That also contains a panic in the kernel, where no destructor runs: what the panicking
//! thread held stays locked, so nobody sees it half changed, and the host ends the calls that wait.
//!
//! A kernel with lockdep checks the order of these locks, and takes all that guard one type for one
//! class. It does not see a lock of `()`, so give a lock that guards no data a unit struct of its own.

mod condvar;
#[cfg(wappa_lockdep)]
mod lockdep;
mod mutex;
mod rwlock;
mod sharded;

pub use condvar::Condvar;
#[cfg(wappa_lockdep)]
pub use lockdep::{Mutex, MutexGuard, ReadGuard, RwLock, WriteGuard};
pub use sharded::{ShardedLock, ShardedWriteGuard};

/// Mutual exclusion.
#[cfg(not(wappa_lockdep))]
pub type Mutex<T> = lock_api::Mutex<mutex::RawMutex, T>;
/// A held [`Mutex`].
#[cfg(not(wappa_lockdep))]
pub type MutexGuard<'a, T> = lock_api::MutexGuard<'a, mutex::RawMutex, T>;
/// Many readers or one writer. A waiting writer holds new readers back, so reads must not nest.
#[cfg(not(wappa_lockdep))]
pub type RwLock<T> = lock_api::RwLock<rwlock::RawRwLock, T>;
/// An [`RwLock`] held for reading.
#[cfg(not(wappa_lockdep))]
pub type ReadGuard<'a, T> = lock_api::RwLockReadGuard<'a, rwlock::RawRwLock, T>;
/// An [`RwLock`] held for writing.
#[cfg(not(wappa_lockdep))]
pub type WriteGuard<'a, T> = lock_api::RwLockWriteGuard<'a, rwlock::RawRwLock, T>;

/// A small number that tends to differ between threads running at the same time. It spreads state
/// over cache lines, and may change at any moment.
#[inline]
pub fn lane() -> usize {
    crate::sys::cpu_slot()
}

/// Polls briefly before the caller sleeps, since most locks are held for under a microsecond.
fn spin_until(mut ready: impl FnMut() -> bool) -> bool {
    const SPINS: u32 = 200;
    (0..SPINS).any(|_| {
        core::hint::spin_loop();
        ready()
    })
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    const THREADS: u64 = 6;
    const ROUNDS: u64 = 20_000;

    fn on_all_threads(round: impl Fn(u64) + Sync) {
        thread::scope(|scope| {
            for _ in 0..THREADS {
                scope.spawn(|| (0..ROUNDS).for_each(&round));
            }
        });
    }

    #[test]
    fn a_mutex_loses_no_update() {
        let count = Mutex::new(0);
        on_all_threads(|_| *count.lock() += 1);
        assert_eq!(count.into_inner(), THREADS * ROUNDS);
    }

    #[test]
    fn readers_never_see_half_a_write() {
        let pair = RwLock::new((0, 0));
        on_all_threads(|round| {
            if round % 4 == 0 {
                let mut pair = pair.write();
                pair.0 += 1;
                core::hint::black_box(&mut *pair).1 += 1;
            } else {
                let pair = pair.read();
                assert_eq!(pair.0, pair.1);
            }
        });
        assert_eq!(pair.into_inner().0, THREADS * ROUNDS / 4);
    }

    #[test]
    fn a_condition_variable_passes_the_turn() {
        let (turn, changed) = (Mutex::new(0), Condvar::new());
        thread::scope(|scope| {
            for parity in 0..2 {
                let (turn, changed) = (&turn, &changed);
                scope.spawn(move || {
                    for _ in 0..1000 {
                        let mut turn = turn.lock();
                        while *turn % 2 != parity {
                            changed.wait(&mut turn);
                        }
                        *turn += 1;
                        changed.notify_all();
                    }
                });
            }
        });
        assert_eq!(turn.into_inner(), 2000);
    }
}
