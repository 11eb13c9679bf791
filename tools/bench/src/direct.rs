//! Reading the counters of a direct mount.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{panic, thread};

use anyhow::{Context, Result, ensure};
use rustix::process::Pid;
use wappa_os::mount_table;
use wappa_server::control::Server;

use crate::results::{Requests, WorkerCounts};

const TIMEOUT: Duration = Duration::from_secs(30);
/// Many times what the manager takes to park a worker.
const PARK_TIMEOUT: Duration = Duration::from_secs(3);
const POLL_INTERVAL: Duration = Duration::from_millis(25);

/// The direct mount on this directory.
pub struct DirectMount(pub PathBuf);

struct Status(Server);

impl Status {
    fn of(dir: &Path) -> Result<Status> {
        let server = Server::of(&mount_table::holding(dir)?.0)?;
        server.map(Status).context("the mount has lost its server")
    }

    fn number(&self, key: &str) -> Result<u64> {
        let number = self.0.field(key).and_then(|value| value.parse().ok());
        number.with_context(|| format!("the status has no {key}"))
    }

    fn counter(&self, name: &str) -> Result<u64> {
        self.number(&format!("counter.{name}"))
    }
}

impl DirectMount {
    pub fn supervisor(&self) -> Result<Option<Pid>> {
        Ok(Pid::from_raw(Status::of(&self.0)?.number("supervisor_pid")?.try_into()?))
    }

    /// Waits until this process's library has found the mount, so that FUSE is not measured instead.
    pub fn await_client(&self) -> Result<()> {
        let started = Instant::now();
        loop {
            fs::symlink_metadata(&self.0)?;
            if Status::of(&self.0)?.counter("direct_clients")? > 0 {
                return Ok(());
            }
            ensure!(started.elapsed() < TIMEOUT, "the preloaded library does not use the mount");
            thread::sleep(POLL_INTERVAL);
        }
    }

    /// The requests since the server started.
    pub fn requests(&self) -> Result<Requests> {
        let status = Status::of(&self.0)?;
        let busy_ns = |line: &str| {
            line.strip_prefix("counter.direct_worker_")?
                .split_once("_busy_ns=")?
                .1
                .parse::<u64>()
                .ok()
        };
        Ok(Requests {
            direct: status.counter("direct_requests")?,
            fuse: status.counter("fuse_requests")?,
            busy_ns: status.0.status().lines().filter_map(busy_ns).sum(),
        })
    }

    /// Counts the workers all through `work`, and then lets the manager park those that it added.
    pub fn watch(&self, work: impl FnOnce() -> Result<()>) -> Result<WorkerCounts> {
        let (working, ended) = mpsc::channel::<()>();
        let mean = thread::scope(|scope| {
            let watcher = scope.spawn(move || {
                let mut counts = vec![];
                while counts.is_empty()
                    || ended.recv_timeout(POLL_INTERVAL) == Err(RecvTimeoutError::Timeout)
                {
                    counts.push(Status::of(&self.0)?.counter("direct_workers")?);
                }
                Ok(counts.iter().sum::<u64>() as f64 / counts.len() as f64)
            });
            let outcome = work();
            drop(working);
            outcome.and(watcher.join().unwrap_or_else(|cause| panic::resume_unwind(cause)))
        })?;
        let started = Instant::now();
        loop {
            let status = Status::of(&self.0)?;
            let added = status.counter("direct_workers_added")?;
            let parked = status.counter("direct_workers_parked")?;
            if parked >= added || started.elapsed() > PARK_TIMEOUT {
                return Ok(WorkerCounts { mean, added, parked });
            }
            thread::sleep(POLL_INTERVAL);
        }
    }
}
