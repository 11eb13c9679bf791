//! Short requests with a few very long ones, served by a pool of threads. They either compute, or
//! are RocksDB's gets and range scans.
//!
//! The arrivals are fixed beforehand. A free thread takes the next request and sleeps until it
//! arrives, so a timer stands in for the network card and no load generator competes for the CPU.
//! Latency counts from the planned arrival, and so includes any wait for a free thread.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::{Figure, Setting};
use crate::rocksdb::Database;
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
const KEYS: usize = 10_000;
/// A scan looks at its CPU time after this many keys.
const KEYS_PER_CHECK: u32 = 8;

struct Request {
    arrival: Duration,
    is_long: bool,
}

/// Does the work of a request, whose number it also gets.
type Handler<'a> = &'a (dyn Fn(usize, &Request) -> Result<()> + Sync);

pub fn run(setting: &Setting) -> Result<Vec<Figure>> {
    measure(setting, ("requests", "batch job"), |_| true, &|_, request| {
        setting.burner.burn(if request.is_long { LONG } else { SHORT } * setting.stretch);
        Ok(())
    })
}

pub fn run_on_rocksdb(setting: &Setting) -> Result<Vec<Figure>> {
    let dir = tempfile::tempdir_in(&setting.scratch)?;
    let db = Database::create(dir.path(), setting.amount(KEYS) as u32)?;
    measure(setting, ("gets", "gets' batch job"), |it| !it.is_long, &|number, request| {
        let key = fastrand::Rng::with_seed(number as u64).u32(..db.keys);
        if !request.is_long {
            return (0..setting.stretch).try_for_each(|_| db.get(key));
        }
        let (is_spent, mut visited) = (setting.burner.budget(LONG * setting.stretch), 0);
        db.scan(key, || {
            visited += 1;
            visited % KEYS_PER_CHECK == 0 && is_spent()
        })
    })
}

/// The latencies are those of the requests that `counts` accepts.
fn measure(
    setting: &Setting,
    (name, batch_name): (&str, &str),
    counts: fn(&Request) -> bool,
    handler: Handler,
) -> Result<Vec<Figure>> {
    let requests = plan(setting);
    let mut alone = serve(&requests, counts, handler)?;

    let (done, start) = (AtomicBool::new(false), Instant::now());
    let (beside, batch_times) = thread::scope(|scope| {
        let batch = || threads::set_nice(19).map(|()| setting.burner.burn_until(&done));
        let batch = (0..setting.cpus).map(|_| scope.spawn(batch)).collect();
        let latencies = serve(&requests, counts, handler);
        done.store(true, Relaxed);
        (latencies, threads::join(batch))
    });
    let batch_time: Duration = batch_times?.iter().sum();
    let batch_share = batch_time.div_duration_f64(start.elapsed()) / setting.cpus as f64;
    let mut beside = beside?;

    let mut figures = Vec::new();
    for (how, latencies) in [("alone", &mut alone), ("beside batch", &mut beside)] {
        for percent in [50, 99] {
            let latency_us = threads::percentile_us(latencies, percent);
            figures.push(Figure::new(format!("{name} {how}, p{percent}"), latency_us, "us"));
        }
    }
    figures.push(Figure::new(format!("{batch_name}'s CPU share"), batch_share * 100.0, "%"));
    Ok(figures)
}

/// The requests, which are the same for every subject and round.
fn plan(setting: &Setting) -> Vec<Request> {
    let mut random = fastrand::Rng::with_seed(1);
    let mut kinds: Vec<_> = (0..setting.amount(REQUESTS)).map(|it| it % RARITY == 0).collect();
    random.shuffle(&mut kinds);
    let mut arrival = LEAD;
    let request = |is_long| {
        arrival += threads::gap(&mut random, MEAN_GAP / setting.cpus as u32);
        Request { arrival: arrival * setting.stretch, is_long }
    };
    kinds.into_iter().map(request).collect()
}

fn serve(
    requests: &[Request],
    counts: fn(&Request) -> bool,
    handler: Handler,
) -> Result<Vec<Duration>> {
    let (next, start) = (AtomicUsize::new(0), Instant::now());
    let work = || {
        threads::sleep_exactly()?;
        // A thread's first request sets up its storage in the allocator and in RocksDB.
        handler(0, &Request { arrival: Duration::ZERO, is_long: false })?;
        let mut latencies = Vec::with_capacity(requests.len());
        while let number = next.fetch_add(1, Relaxed)
            && let Some(request) = requests.get(number)
        {
            let arrival = start + request.arrival;
            threads::sleep_until(arrival);
            handler(number, request)?;
            latencies.extend(counts(request).then(|| arrival.elapsed()));
        }
        Ok(latencies)
    };
    let pool =
        thread::scope(|scope| threads::join((0..THREADS).map(|_| scope.spawn(work)).collect()));
    Ok(pool?.concat())
}
