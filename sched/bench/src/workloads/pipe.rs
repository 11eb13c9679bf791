//! Two tasks pass messages through a pair of pipes.

use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::time::Instant;
use std::{fs, thread};

use anyhow::{Context, Result};

use super::programs::shell;
use super::{Figure, Setting};
use crate::threads;

pub fn run(setting: &Setting) -> Result<Vec<Figure>> {
    let loops = setting.amount(10_000);
    let report = shell(setting, &format!("perf bench sched pipe --loop {loops}"))?;
    let line = report.lines().find_map(|line| line.trim().strip_suffix(" usecs/op"));
    let time_us = line.and_then(|it| it.parse().ok()).context("perf gave no time")?;
    let mut figures = vec![Figure::new("pipe", time_us, "us")];
    figures.extend(count_events(setting, loops)?);
    figures.push(Figure::new("round trip", round_trip_us(loops)?, "us"));
    Ok(figures)
}

/// With one message in flight, each round trip has two task switches. perf keeps two in flight in
/// its newer versions, so that its time depends on how often the scheduler switches.
fn round_trip_us(loops: usize) -> Result<f64> {
    let ((from_first, mut to_second), (from_second, to_first)) = (io::pipe()?, io::pipe()?);
    let relay = |mut from: PipeReader, mut to: PipeWriter, count| -> Result<()> {
        let mut message = [0; 4];
        for _ in 0..count {
            from.read_exact(&mut message)?;
            to.write_all(&message)?;
        }
        Ok(())
    };
    // The last message is never read, and its writer must not find the pipe closed.
    let (_reader, start) = (from_first.try_clone()?, Instant::now());
    to_second.write_all(&[0; 4])?;
    thread::scope(|scope| {
        let first = scope.spawn(|| relay(from_second, to_second, loops));
        threads::join(vec![first, scope.spawn(|| relay(from_first, to_first, loops))])
    })?;
    Ok(start.elapsed().as_secs_f64() * 1e6 / loops as f64)
}

/// Counting slows the round trips down, so it has a run of its own.
fn count_events(setting: &Setting, loops: usize) -> Result<[Figure; 3]> {
    let counter = "perf stat -x, --log-fd 1 -e context-switches,cpu-migrations";
    let before = interrupts()?;
    let report = shell(setting, &format!("{counter} perf bench sched pipe --loop {loops}"))?;
    let interrupts = interrupts()? - before;
    let count = |event| {
        let line = report.lines().find(|line| line.contains(event));
        line.and_then(|it| it.split(',').next()?.parse().ok()).context("perf gave no count")
    };
    let counts = [
        ("switches", count("context-switches")?),
        ("migrations", count("cpu-migrations")?),
        ("interrupts", interrupts),
    ];
    Ok(counts.map(|(name, count)| Figure::new(format!("pipe's {name}"), count / loops as f64, "")))
}

fn interrupts() -> Result<f64> {
    let totals = fs::read_to_string("/proc/stat")?;
    let count = totals.lines().find_map(|line| line.strip_prefix("intr ")?.split(' ').next());
    count.and_then(|it| it.parse().ok()).context("/proc/stat counts no interrupts")
}
