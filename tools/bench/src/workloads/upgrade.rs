//! The pause of an upgrade as applications see it, and their throughput around it. wappafs is
//! upgraded to the subject, again and again, while threads work in a large directory.

use std::ffi::CString;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::fs::OFlags;
use rustix::time::{ClockId, clock_gettime};

use super::files::{self, in_parallel};
use super::{Contents, Script, Sizes, Unit, Workload};
use crate::program;
use crate::results::Timeline;
use crate::trial::Trial;

const UPGRADE_CREATE: Workload = Workload::plain("upgrade-create", Unit::Latency);
const UPGRADE_FSYNC: Workload = Workload::plain("upgrade-fsync", Unit::Latency);

pub const UNDER_LOAD: Script = Script::new(&[&UPGRADE_CREATE, &UPGRADE_FSYNC], under_load);

const BASE: &str = "wappafs";
const UPGRADES: usize = 5;
const WRITERS: usize = 10;
const WRITE_BYTES: usize = 64 << 10;

/// A start and an end, by the monotonic clock.
type Interval = (Duration, Duration);

fn now() -> Duration {
    clock_gettime(ClockId::Monotonic).try_into().unwrap_or_default()
}

struct Application {
    name: CString,
    file: Option<File>,
    /// When each of its calls ended.
    ends: Vec<Duration>,
}

impl Application {
    fn timing<T>(&mut self, call: impl FnOnce(&Self) -> Result<T>) -> Result<()> {
        call(self)?;
        self.ends.push(now());
        Ok(())
    }
}

fn under_load(trial: &mut Trial, sizes: &Sizes, contents: &Contents) -> Result<()> {
    if trial.upgradable().is_none() {
        return Ok(());
    }
    let dir = trial.dir()?;
    for name in files::names("idle", trial.files().unwrap_or(sizes.idle_files))? {
        files::create(&dir, &name)?;
    }
    trial.sync()?;
    let application = |name, file| Application { name, file, ends: Vec::new() };

    let creator = vec![application(c"busy".into(), None)];
    measure(trial, &UPGRADE_CREATE, creator, |it, dir| {
        it.timing(|it| files::create(dir, &it.name))?;
        it.timing(|it| files::unlink(dir, &it.name))
    })?;

    let mut writers = Vec::new();
    for name in files::names("written", WRITERS as u64)? {
        let file = files::open(&dir, &name, OFlags::WRONLY | OFlags::CREATE)?;
        writers.push(application(name, Some(file)));
    }
    measure(trial, &UPGRADE_FSYNC, writers, |it, _| {
        it.timing(|it| {
            let file = it.file.as_ref().context("there is no file")?;
            file.write_all_at(contents.at(0, 0, WRITE_BYTES), 0)?;
            Ok(file.sync_all()?)
        })
    })
}

fn measure(
    trial: &mut Trial,
    workload: &'static Workload,
    mut applications: Vec<Application>,
    work: impl Fn(&mut Application, BorrowedFd) -> Result<()> + Sync,
) -> Result<()> {
    if !trial.includes(workload) {
        return Ok(());
    }
    let (dir, over) = (trial.dir()?, AtomicBool::new(false));
    let keep_working = |application: &mut Application| {
        while !over.load(Relaxed) {
            work(application, dir.as_fd())?;
        }
        Ok(())
    };
    let pauses = thread::scope(|scope| {
        let working = scope.spawn(|| in_parallel(&mut applications, keep_working));
        let pauses: Result<Vec<_>> = (0..UPGRADES).map(|_| upgrade(trial)).collect();
        thread::sleep(Timeline::AFTER);
        over.store(true, Relaxed);
        working.join().ok().context("a thread panicked")?.and(pauses)
    })?;

    let mut ends: Vec<_> = applications.into_iter().flat_map(|it| it.ends).collect();
    ends.sort_unstable();
    for (start, end) in pauses {
        // What the applications lose is the longest time around the pause in which no call ends.
        let touches = |pair: &&[Duration]| pair[0] <= end && pair[1] >= start;
        let silence = ends.windows(2).filter(touches).map(|pair| pair[1] - pair[0]).max();
        trial.note_latency(
            workload,
            silence.context("nothing ran beside the upgrade")?.as_secs_f64(),
        );
        trial.note_timeline(Timeline::around(start, &ends));
    }
    Ok(())
}

fn upgrade(trial: &Trial) -> Result<Interval> {
    let upgrade_to = |name| {
        program::run(program::wappa()?.args(["upgrade", "--json", "--to", name]).arg(trial.path()))
    };
    let subject = trial.upgradable().context("the subject cannot be upgraded")?;
    if subject != BASE {
        thread::sleep(Timeline::AFTER);
        upgrade_to(BASE)?;
    }
    thread::sleep(Timeline::BEFORE + Timeline::AFTER);
    let output = upgrade_to(subject)?;
    let report: serde_json::Value = serde_json::from_str(&output)?;
    let [started_ns, pause_us] = ["started_ns", "pause_us"].map(|key| report[key].as_u64());
    let (started_ns, pause_us) = started_ns.zip(pause_us).context("upgrade gave no times")?;
    let started = Duration::from_nanos(started_ns);
    Ok((started, started + Duration::from_micros(pause_us)))
}
