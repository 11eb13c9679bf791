//! The pause that an application sees when its server is killed. It makes small files as fast as it
//! can, so that each successor has much to redo.

use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::fs::OFlags;
use rustix::process::{Pid, Signal, kill_process};

use super::{Contents, Script, Sizes, Unit, Workload, files};
use crate::program;
use crate::trial::Trial;

const MEDIAN: Workload = Workload::plain("crash-p50", Unit::Latency);
const TAIL: Workload = Workload::plain("crash-p99", Unit::Latency);

pub const KILLED: Script = Script::new(&[&MEDIAN, &TAIL], killed);

const FILE_BYTES: usize = 1000;
/// The oldest is removed when there are so many.
const FILES: u64 = 20_000;
const LONGEST_LIFE_MS: u64 = 400;

fn killed(trial: &mut Trial, sizes: &Sizes, contents: &Contents) -> Result<()> {
    if !trial.is_recoverable() {
        return Ok(());
    }
    let (dir, over, names) = (trial.dir()?, AtomicBool::new(false), files::names("file", FILES)?);
    // When each call ended.
    let work = || -> Result<Vec<Instant>> {
        let mut ends = Vec::new();
        for (count, name) in (0..).zip(names.iter().cycle()).take_while(|_| !over.load(Relaxed)) {
            if count >= FILES {
                files::unlink(&dir, name)?;
                ends.push(Instant::now());
            }
            let mut file = files::open(&dir, name, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?;
            ends.push(Instant::now());
            file.write_all(contents.at(count, 0, FILE_BYTES))?;
            drop(file);
            ends.push(Instant::now());
        }
        Ok(ends)
    };
    let (ends, deaths) = thread::scope(|scope| {
        let working = scope.spawn(work);
        let deaths: Result<Vec<_>> = (0..sizes.crashes).map(|number| kill(trial, number)).collect();
        over.store(true, Relaxed);
        anyhow::Ok((working.join().ok().context("a thread panicked")??, deaths?))
    })?;

    let silence = |&(start, end): &(Instant, Instant)| {
        let first = ends.partition_point(|&it| it < start).saturating_sub(1);
        let around = ends[first..].windows(2).take_while(|pair| pair[0] <= end);
        around.map(|pair| pair[1] - pair[0]).max()
    };
    let mut pauses: Vec<_> = deaths.iter().filter_map(silence).collect();
    pauses.sort_unstable();
    for (workload, percent) in [(&MEDIAN, 50), (&TAIL, 99)] {
        let pause = pauses.get((pauses.len() * percent).div_ceil(100).saturating_sub(1));
        trial
            .note_latency(workload, pause.context("nothing ran beside the crashes")?.as_secs_f64());
    }
    Ok(())
}

/// Returns when the server was killed, and when its successor first gave its status.
fn kill(trial: &Trial, number: u64) -> Result<(Instant, Instant)> {
    let server = || -> Result<Pid> {
        let status = program::run(program::wappa()?.args(["status", "--json"]).arg(trial.path()))?;
        let pid = serde_json::from_str::<serde_json::Value>(&status)?["server_pid"].as_i64();
        pid.and_then(|pid| Pid::from_raw(pid.try_into().ok()?)).context("there is no server")
    };
    let victim = server()?;
    thread::sleep(Duration::from_millis(10 + number * 151 % LONGEST_LIFE_MS));
    let started = Instant::now();
    kill_process(victim, Signal::KILL)?;
    // Asking at once would take a processor from the recovery.
    thread::sleep(Duration::from_millis(50));
    server().map(|_| (started, Instant::now()))
}
