//! Short requests with a few very long ones, served by a pool of threads.
//!
//! The arrivals are fixed beforehand. A free thread takes the next request and sleeps until it
//! arrives, so a timer stands in for the network card and no load generator competes for the CPU.
//! Latency counts from the planned arrival, and so includes any wait for a free thread.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::{Figure, Setting};
use crate::threads;

const SHORT: Duration = Duration::from_micros(4);
const LONG: Duration = Duration::from_millis(10);
/// One request in this many is long.
const RARITY: usize = 200;
/// The mean time between requests, per CPU. The requests' own work then takes 27% of the machine.
const MEAN_GAP: Duration = Duration::from_micros(200);
const REQUESTS: usize = 6000;
const THREADS: usize = 50;
/// Time for the threads to start.
const LEAD: Duration = Duration::from_millis(50);

struct Request {
    arrival: Duration,
    work: Duration,
}

pub fn run(setting: &Setting) -> Result<Vec<Figure>> {
    let requests = plan(setting);
    let mut alone = serve(setting, &requests)?;

    let (done, start) = (AtomicBool::new(false), Instant::now());
    let (beside, batch_times) = thread::scope(|scope| {
        let batch = || threads::set_nice(19).map(|()| setting.burner.burn_until(&done));
        let batch = (0..setting.cpus).map(|_| scope.spawn(batch)).collect();
        let latencies = serve(setting, &requests);
        done.store(true, Relaxed);
        (latencies, threads::join(batch))
    });
    let batch_time: Duration = batch_times?.iter().sum();
    let batch_share = batch_time.div_duration_f64(start.elapsed()) / setting.cpus as f64;
    let mut beside = beside?;

    Ok(vec![
        Figure::new("requests alone, p50", threads::percentile_us(&mut alone, 50), "us"),
        Figure::new("requests alone, p99", threads::percentile_us(&mut alone, 99), "us"),
        Figure::new("requests beside batch, p50", threads::percentile_us(&mut beside, 50), "us"),
        Figure::new("requests beside batch, p99", threads::percentile_us(&mut beside, 99), "us"),
        Figure::new("batch job's CPU share", batch_share * 100.0, "%"),
    ])
}

/// The requests, which are the same for every subject and round.
fn plan(setting: &Setting) -> Vec<Request> {
    let mut random = fastrand::Rng::with_seed(1);
    let is_long = |number: usize| number.is_multiple_of(RARITY);
    let mut works: Vec<_> =
        (0..setting.amount(REQUESTS)).map(|it| if is_long(it) { LONG } else { SHORT }).collect();
    random.shuffle(&mut works);
    let mut arrival = LEAD;
    let request = |work| {
        arrival += threads::gap(&mut random, MEAN_GAP / setting.cpus as u32);
        Request { arrival: arrival * setting.stretch, work: work * setting.stretch }
    };
    works.into_iter().map(request).collect()
}

fn serve(setting: &Setting, requests: &[Request]) -> Result<Vec<Duration>> {
    let (next, start) = (AtomicUsize::new(0), Instant::now());
    let work = || {
        threads::sleep_exactly()?;
        let mut latencies = Vec::with_capacity(requests.len());
        while let Some(request) = requests.get(next.fetch_add(1, Relaxed)) {
            let arrival = start + request.arrival;
            threads::sleep_until(arrival);
            setting.burner.burn(request.work);
            latencies.push(arrival.elapsed());
        }
        Ok(latencies)
    };
    let pool =
        thread::scope(|scope| threads::join((0..THREADS).map(|_| scope.spawn(work)).collect()));
    Ok(pool?.concat())
}
