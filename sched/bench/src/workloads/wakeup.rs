//! Wake-up latency, in the manner of schbench.
//!
//! In each of two groups a messenger wakes all of its workers, waits until they have done a little
//! work, and rests. Latency is from just before a wake-up until the worker runs. A *turn*
//! lasts from the first wake-up until the messenger has heard from all of its workers.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use locality::{Hint, Locality};
use wappa_sched::{Client, Thread};

use super::{Figure, Setting};
use crate::threads::{self, Bell};

const GROUPS: u32 = 2;
const WAKEUPS_PER_GROUP: usize = 2000;
const WORK: Duration = Duration::from_micros(20);
const MEAN_REST_PER_WORKER: Duration = Duration::from_micros(200);

pub fn run(setting: &Setting, hinted: bool) -> Result<Vec<Figure>> {
    let mut figures = Vec::new();
    for workers in [2, 40] {
        let groups = thread::scope(|scope| {
            let start = |number| scope.spawn(move || group(setting, number, workers, hinted));
            threads::join((0..GROUPS).map(start).collect())
        })?;
        let (latencies, turn_times): (Vec<_>, Vec<_>) = groups.into_iter().unzip();
        let mut latencies = latencies.concat();
        for percent in [50, 99] {
            let latency_us = threads::percentile_us(&mut latencies, percent);
            figures.push(Figure::new(format!("wake {workers}, p{percent}"), latency_us, "us"));
        }
        let turn_us = threads::percentile_us(&mut turn_times.concat(), 50);
        figures.push(Figure::new(format!("wake {workers}, whole turn"), turn_us, "us"));
    }
    Ok(figures)
}

/// Returns the latencies, and the times of the turns.
fn group(
    setting: &Setting,
    number: u32,
    workers: usize,
    hinted: bool,
) -> Result<(Vec<Duration>, Vec<Duration>)> {
    let turns = setting.amount(WAKEUPS_PER_GROUP / workers);
    let client = hinted.then(Client::<Locality>::connect).transpose()?;
    let join_group = || -> Result<()> {
        Ok(client.iter().try_for_each(|it| it.send(Thread::current(), &Hint::Join(number)))?)
    };
    let bells: Vec<(Bell, Bell)> = (0..workers).map(|_| Default::default()).collect();
    let work = |(start, done): &(Bell, Bell)| {
        // Even if joining fails, the worker must go on answering, or the messenger would hang.
        let joined = join_group();
        done.ring();
        let turn = |_| {
            let latency = start.wait();
            setting.burner.burn(WORK * setting.stretch);
            done.ring();
            latency
        };
        let latencies: Vec<_> = (0..turns).map(turn).collect();
        joined.map(|()| latencies)
    };
    join_group()?;
    thread::scope(|scope| {
        let threads = bells.iter().map(|bells| scope.spawn(|| work(bells))).collect();
        let mut random = fastrand::Rng::with_seed(number.into());
        let mean_rest = MEAN_REST_PER_WORKER * workers as u32 * setting.stretch;
        // Wait in reverse order. The last worker to be woken probably finishes last, so the
        // messenger sleeps only once.
        let wait_for_all = || bells.iter().rev().for_each(|(_, done)| _ = done.wait());
        wait_for_all();
        let turn = |_| {
            thread::sleep(threads::gap(&mut random, mean_rest));
            let began = Instant::now();
            bells.iter().for_each(|(start, _)| start.ring());
            wait_for_all();
            began.elapsed()
        };
        let turn_times = (0..turns).map(turn).collect();
        Ok((threads::join(threads)?.concat(), turn_times))
    })
}
