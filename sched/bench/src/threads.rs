//! What the synthetic workloads do with threads: compute, sleep, and be timed.

use std::hint::{black_box, spin_loop};
use std::num::NonZero;
use std::panic;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Condvar, Mutex, PoisonError};
use std::thread::{self, ScopedJoinHandle};
use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::thread::{gettid, set_current_timer_slack};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

/// Uses up CPU time by counting. A loop on the clock would not do, since the clock runs on while
/// the thread is preempted.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Burner {
    steps_per_second: f64,
    /// Whether one counted clock advances for the instructions of all CPUs. Counting would then take
    /// longer the more CPUs are busy, so the thread watches its own CPU time instead.
    shares_clock: bool,
}

impl Burner {
    pub fn calibrate(shares_clock: bool) -> Self {
        const STEPS: u64 = 2_000_000;
        let trial = |_| {
            let before = cpu_time();
            count(STEPS);
            STEPS as f64 / (cpu_time() - before).as_secs_f64()
        };
        Self { steps_per_second: (0..5).map(trial).fold(0.0, f64::max), shares_clock }
    }

    pub fn burn(self, time: Duration) {
        if !self.shares_clock {
            return self.count_for(time);
        }
        let end = cpu_time() + time;
        while cpu_time() < end {
            // Most of the time is to pass in user space, where a short timer can preempt the thread.
            self.count_for(Duration::from_micros(1));
            // This makes the emulator turn to the next CPU.
            spin_loop();
        }
    }

    /// For a loop of other work: returns a test of whether that has had `time`, to be called about
    /// once a microsecond.
    pub fn budget(self, time: Duration) -> impl Fn() -> bool {
        let end = cpu_time() + time;
        move || {
            if self.shares_clock {
                spin_loop();
            }
            cpu_time() >= end
        }
    }

    fn count_for(self, time: Duration) {
        count((time.as_secs_f64() * self.steps_per_second) as u64);
    }

    /// Returns the CPU time that the thread got meanwhile.
    pub fn burn_until(self, done: &AtomicBool) -> Duration {
        let before = cpu_time();
        while !done.load(Relaxed) {
            self.burn(Duration::from_micros(50));
        }
        cpu_time() - before
    }
}

#[inline(never)]
fn count(steps: u64) {
    // Long stretches without a branch or a store are what an emulator runs fastest.
    let mix = |x: u64| (x ^ (x >> 7)).wrapping_mul(0x2545_f491_4f6c_dd1d);
    black_box((0..steps).fold(black_box(1), |x, _| mix(mix(mix(mix(x))))));
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

/// Wakes one thread, and remembers when it was rung. Unlike a channel it never spins or yields.
#[derive(Default)]
pub struct Bell {
    rung: Mutex<Option<Instant>>,
    sleeper: Condvar,
}

impl Bell {
    pub fn ring(&self) {
        *self.rung.lock().unwrap_or_else(PoisonError::into_inner) = Some(Instant::now());
        self.sleeper.notify_one();
    }

    /// Sleeps until it is rung, and returns how long ago that was.
    pub fn wait(&self) -> Duration {
        let mut rung = self.rung.lock().unwrap_or_else(PoisonError::into_inner);
        loop {
            match rung.take() {
                Some(time) => return time.elapsed(),
                None => rung = self.sleeper.wait(rung).unwrap_or_else(PoisonError::into_inner),
            }
        }
    }
}

pub fn set_nice(nice: i32) -> Result<()> {
    Ok(rustix::process::setpriority_process(Some(gettid()), nice)?)
}

/// Without this a sleep of the calling thread may last 50 µs longer than asked.
pub fn sleep_exactly() -> Result<()> {
    Ok(set_current_timer_slack(Some(NonZero::<u64>::MIN))?)
}

pub fn sleep_until(time: Instant) {
    thread::sleep(time.saturating_duration_since(Instant::now()));
}

/// A gap between two arrivals of a Poisson process.
pub fn gap(random: &mut fastrand::Rng, mean: Duration) -> Duration {
    mean.mul_f64(-(1.0 - random.f64()).ln())
}

/// Waits for all of `threads`, even if one fails.
pub fn join<T>(threads: Vec<ScopedJoinHandle<Result<T>>>) -> Result<Vec<T>> {
    let ended =
        |thread: ScopedJoinHandle<_>| thread.join().unwrap_or_else(|it| panic::resume_unwind(it));
    threads.into_iter().map(ended).collect::<Vec<_>>().into_iter().collect()
}

/// A percentile of `times`, by the nearest-rank method, in microseconds.
pub fn percentile_us(times: &mut [Duration], percent: usize) -> f64 {
    times.sort_unstable();
    let rank = (times.len() * percent).div_ceil(100);
    times.get(rank.saturating_sub(1)).map_or(f64::NAN, |time| time.as_nanos() as f64 / 1e3)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_percentile_is_a_sample_by_its_rank() {
        let mut times: Vec<_> = (1..=200).rev().map(Duration::from_micros).collect();
        assert_eq!([50, 99, 100].map(|it| percentile_us(&mut times, it)), [100.0, 198.0, 200.0]);
    }
}
