//! What the kernel's basic steps cost under a scheduler. The simulator's costs come from here.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::{Figure, Setting};
use crate::threads::{self, Bell};

pub const MIN_CPUS: usize = 2;

pub fn run(setting: &Setting) -> Result<Vec<Figure>> {
    let allowed = sched_getaffinity(None)?;
    let mut cpus = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu));
    let (first, second) = cpus.next().zip(cpus.next()).context("it needs two CPUs")?;
    let steps = setting.amount(10_000);
    let bells = [Bell::default(), Bell::default()];
    let wake_other = |side: usize| {
        if side == 0 {
            bells[1].ring();
        }
        bells[side].wait();
        if side == 1 {
            bells[0].ring();
        }
    };
    let switch_us = step_us([first, first], steps, |_| thread::yield_now())?;
    let near_us = step_us([first, first], steps, wake_other)?;
    let far_us = step_us([first, second], steps, wake_other)?;
    Ok(vec![
        Figure::new("cost of a switch", switch_us, "us"),
        Figure::new("cost of a wake-up", near_us - switch_us, "us"),
        Figure::new("cost of an interrupt from another CPU", far_us - near_us, "us"),
        Figure::new("cost of a timer", tick_us(setting), "us"),
    ])
}

/// The mean time of a step, when two threads on these CPUs take turns.
fn step_us(cpus: [usize; 2], steps: usize, step: impl Fn(usize) + Sync) -> Result<f64> {
    let work = |side: usize| {
        let mut only = CpuSet::new();
        only.set(cpus[side]);
        // Even if that fails, the other thread must not be left waiting.
        let pinned = sched_setaffinity(None, &only);
        (0..steps).for_each(|_| step(side));
        Ok(pinned?)
    };
    let start = Instant::now();
    thread::scope(|scope| threads::join(vec![scope.spawn(|| work(0)), scope.spawn(|| work(1))]))?;
    Ok(start.elapsed().as_secs_f64() * 1e6 / (2 * steps) as f64)
}

/// The median of the interruptions that a running thread sees, most of which are ticks.
fn tick_us(setting: &Setting) -> f64 {
    const SHORTEST: Duration = Duration::from_micros(2);
    let (mut gaps, mut last) = (Vec::new(), Instant::now());
    while gaps.len() < setting.amount(50) {
        let now = Instant::now();
        gaps.extend(Some(now - last).filter(|&gap| gap > SHORTEST));
        last = now;
    }
    threads::percentile_us(&mut gaps, 50)
}
