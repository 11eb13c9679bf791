//! Three spinners with different nice values share one CPU.

use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};

use super::{Figure, Setting};
use crate::threads;

/// Nice values, with the weights that Linux gives them.
const SPINNERS: [(i32, f64); 3] = [(-5, 3121.0), (0, 1024.0), (5, 335.0)];

pub fn run(setting: &Setting) -> Result<Vec<Figure>> {
    let mut one_cpu = CpuSet::new();
    one_cpu.set(sched_getcpu());
    let (ready, done) = (Barrier::new(SPINNERS.len() + 1), AtomicBool::new(false));
    let spin = |nice| {
        let (pinned, niced) = (sched_setaffinity(None, &one_cpu), threads::set_nice(nice));
        ready.wait();
        pinned?;
        niced.map(|()| setting.burner.burn_until(&done).as_secs_f64())
    };
    let times = thread::scope(|scope| {
        let spinners = SPINNERS.map(|(nice, _)| scope.spawn(move || spin(nice)));
        ready.wait();
        thread::sleep(Duration::from_millis(setting.amount(3000) as u64));
        done.store(true, Relaxed);
        threads::join(spinners.into())
    })?;

    let total_time: f64 = times.iter().sum();
    let total_weight: f64 = SPINNERS.iter().map(|(_, weight)| weight).sum();
    let (mut figures, mut worst) = (Vec::new(), 0.0_f64);
    for ((nice, weight), time) in SPINNERS.into_iter().zip(times) {
        let (share, due) = (time / total_time, weight / total_weight);
        figures.push(Figure::new(format!("share at nice {nice}"), share * 100.0, "%"));
        worst = worst.max((share / due - 1.0).abs());
    }
    figures.push(Figure::new("worst error of a share", worst * 100.0, "%"));
    Ok(figures)
}
