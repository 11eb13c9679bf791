//! Parallel kernels in the manner of the NAS benchmarks: a thread for each CPU computes, and then
//! sleeps at a barrier until all have.

use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::{Figure, Setting};

/// Each kernel's name, the work between two barriers, and by how much that varies at random.
const KERNELS: [(&str, Duration, f64); 3] = [
    ("coarse", Duration::from_millis(10), 0.0),
    ("fine", Duration::from_micros(100), 0.0),
    ("uneven", Duration::from_millis(1), 0.5),
];
const WORK_PER_THREAD: Duration = Duration::from_millis(200);

pub fn run(setting: &Setting) -> Result<Vec<Figure>> {
    let mut figures = Vec::new();
    for (name, work, spread) in KERNELS {
        let phases = setting.amount(WORK_PER_THREAD.div_duration_f64(work) as usize);
        let (barrier, start) = (&Barrier::new(setting.cpus), Instant::now());
        let compute = move |seed| {
            let mut random = fastrand::Rng::with_seed(seed);
            for _ in 0..phases {
                setting.burner.burn(work.mul_f64(1.0 + spread * (2.0 * random.f64() - 1.0)));
                barrier.wait();
            }
        };
        thread::scope(|scope| {
            (0..setting.cpus as u64).for_each(|seed| _ = scope.spawn(move || compute(seed)));
        });
        let time_ms = start.elapsed().as_secs_f64() * 1e3;
        figures.push(Figure::new(format!("{name} barriers"), time_ms, "ms"));
    }
    let product: f64 = figures.iter().map(|figure| figure.value).product();
    let mean_ms = product.powf(1.0 / KERNELS.len() as f64);
    figures.push(Figure::new("barriers, geometric mean", mean_ms, "ms"));
    Ok(figures)
}
