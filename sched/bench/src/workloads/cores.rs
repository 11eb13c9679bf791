//! Two request servers on the thread runtime. First one is busy and the other quiet, and then they
//! swap roles.
//!
//! Each server is a process, and has its clients inside it. A busy one always has two requests for
//! each CPU. A quiet one has a single client, which thinks between requests.

use std::env;
use std::io::{self, Write};
use std::process::Command;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use arbiter_threads::Runtime;
use serde::{Deserialize, Serialize};

use super::{Figure, Setting, output};
use crate::threads::{self, Burner};

pub const MIN_CPUS: usize = 3;

/// The length of a phase. Even a quick run needs this long for the cores to move.
const PHASE: Duration = Duration::from_secs(2);
const THINKING: Duration = Duration::from_millis(30);
/// A request is this many steps, and yields after each.
const STEPS: u32 = 4;
const STEP: Duration = Duration::from_micros(250);

#[derive(Serialize, Deserialize)]
struct ServeOptions {
    burner: Burner,
    cpus: usize,
    stretch: u32,
    has_arbiter: bool,
    is_busy_in_phase: [bool; 2],
}

#[derive(Serialize, Deserialize)]
struct Phase {
    requests_per_second: f64,
    p99_us: f64,
    mean_cores: f64,
}

pub fn run(setting: &Setting, has_arbiter: bool) -> Result<Vec<Figure>> {
    let Setting { burner, cpus, stretch, .. } = *setting;
    let server = |is_busy_in_phase| -> Result<[Phase; 2]> {
        let options = ServeOptions { burner, cpus, stretch, has_arbiter, is_busy_in_phase };
        let mut program = Command::new(env::current_exe()?);
        let report = output(program.arg("--serve").arg(serde_json::to_string(&options)?))?;
        Ok(serde_json::from_str(&report)?)
    };
    let servers = thread::scope(|scope| {
        let plans = [[true, false], [false, true]];
        threads::join(plans.map(|plan| scope.spawn(move || server(plan))).into())
    })?;

    let mut figures = Vec::new();
    for phase in 0..2 {
        let name = |what: &str| format!("phase {}, {what}", phase + 1);
        let (busy, quiet) = (&servers[phase][phase], &servers[1 - phase][phase]);
        figures.push(Figure::new(name("busy server's rate"), busy.requests_per_second, "/s"));
        figures.push(Figure::new(name("quiet server's p99"), quiet.p99_us, "us"));
        if has_arbiter {
            figures.push(Figure::new(
                name("server A holds"),
                servers[0][phase].mean_cores,
                "cores",
            ));
            figures.push(Figure::new(
                name("server B holds"),
                servers[1][phase].mean_cores,
                "cores",
            ));
        }
    }
    Ok(figures)
}

/// Runs one of the two servers, and prints its results for both phases.
pub fn serve(json: &str) -> Result<()> {
    let options: ServeOptions =
        serde_json::from_str(json).context("--serve is for internal use")?;
    let runtime =
        if options.has_arbiter { Runtime::arbitrated(0)? } else { Runtime::fixed(options.cpus)? };
    let [first, second] = options.is_busy_in_phase;
    let phases = [load(&runtime, &options, first)?, load(&runtime, &options, second)?];
    runtime.finish()?;
    Ok(writeln!(io::stdout(), "{}", serde_json::to_string(&phases)?)?)
}

fn load(runtime: &Runtime, options: &ServeOptions, is_busy: bool) -> Result<Phase> {
    let ServeOptions { burner, stretch, .. } = *options;
    let (replies, inbox) = mpsc::channel();
    let request = || {
        let (reply, start) = (replies.clone(), Instant::now());
        runtime.spawn(move |thread| {
            for _ in 0..STEPS {
                burner.burn(STEP * stretch);
                thread.yield_now();
            }
            // The last replies of a phase are not waited for.
            let _ = reply.send(start.elapsed());
        });
    };

    let (clients, thinking) =
        if is_busy { (2 * options.cpus, Duration::ZERO) } else { (1, THINKING) };
    let (start, mut latencies, mut cores) = (Instant::now(), Vec::new(), 0);
    (0..clients).for_each(|_| request());
    while start.elapsed() < PHASE * stretch {
        latencies.push(inbox.recv()?);
        thread::sleep(thinking * stretch);
        cores += runtime.cores();
        request();
    }
    Ok(Phase {
        requests_per_second: latencies.len() as f64 / start.elapsed().as_secs_f64(),
        mean_cores: cores as f64 / latencies.len() as f64,
        p99_us: threads::percentile_us(&mut latencies, 99),
    })
}
