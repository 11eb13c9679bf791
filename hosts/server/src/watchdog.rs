//! The watchdog, which tells a server that hangs from one that is busy or waits for a slow device.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};
use std::{fs, mem};

use procfs::FromRead;
use procfs::process::Syscall;
use serde::{Deserialize, Serialize};
use wappa_oplog::{InFlightRequest, OpLog};
use wappa_os::process;

/// The deadline is counted in checks, so that time in which the machine was suspended does not count.
const CHECKS_PER_DEADLINE: u32 = 4;
const DEFAULT_DEADLINE: Duration = Duration::from_secs(30);
const MIN_START_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Serialize, Deserialize)]
pub struct Watchdog {
    deadline: Duration,
    /// Whether a server that hangs is killed, or only reported.
    pub kills: bool,
    #[serde(skip, default = "Instant::now")]
    last_check: Instant,
    /// The requests that were in flight at the last check, each with the number of checks without
    /// progress.
    in_flight: Vec<(InFlightRequest, u32)>,
    /// How many requests had ended by the last check.
    ended: u64,
    /// For how many checks requests have been queued while the server did nothing.
    idle_checks: u32,
}

impl Watchdog {
    /// For the option `deadline=`. Unless that is given, a server with no successor is not killed: it
    /// may only be waiting for a network, and may hold the only copy of its files.
    pub fn new(deadline: Option<Duration>, is_recoverable: bool) -> Watchdog {
        Watchdog {
            deadline: deadline.filter(|it| !it.is_zero()).unwrap_or(DEFAULT_DEADLINE),
            kills: deadline.map_or(is_recoverable, |it| !it.is_zero()),
            last_check: Instant::now(),
            in_flight: Vec::new(),
            ended: 0,
            idle_checks: 0,
        }
    }

    pub fn restart(&mut self) {
        *self = Watchdog { kills: self.kills, ..Watchdog::new(Some(self.deadline), true) };
    }

    /// How long it is until the next check.
    pub fn until_next_check(&self) -> Duration {
        (self.deadline / CHECKS_PER_DEADLINE).saturating_sub(self.last_check.elapsed())
    }

    /// Whether a successor that does not serve yet has had long enough.
    pub fn is_slow_to_start(&mut self, since: Instant, log: &OpLog) -> bool {
        self.last_check = Instant::now();
        let is_late = since.elapsed() > self.deadline.max(MIN_START_TIMEOUT);
        is_late && self.kills && !log.is_on_device()
    }

    /// Checks the server's progress, if a check is due.
    pub fn check(&mut self, log: &OpLog, fuse: &OwnedFd, pid: u32) {
        if !self.until_next_check().is_zero() {
            return;
        }
        self.last_check = Instant::now();
        if waits_for_device(log, pid) {
            return;
        }
        let (in_flight, ended) =
            (log.in_flight.list(), mem::replace(&mut self.ended, log.in_flight.ended()));
        let earlier =
            |call: &InFlightRequest| self.in_flight.iter().find(|it| it.0.request == call.request);
        // Any request may be waiting for a long one that makes progress, and some kinds wait for many
        // short ones.
        let has_long_work = in_flight.iter().any(|it| earlier(it).is_some_and(|old| old.0 != *it));
        let age = |call: &InFlightRequest| match earlier(call) {
            _ if has_long_work => 0,
            _ if ended != self.ended && wappa_fuse::waits_for_others(call.opcode) => 0,
            earlier => earlier.map_or(0, |it| it.1 + 1),
        };
        self.in_flight = in_flight.iter().map(|it| (*it, age(it))).collect();
        let is_idle = ended == self.ended && self.in_flight.is_empty();
        self.idle_checks =
            if is_idle && wappa_fuse::has_requests(fuse) { self.idle_checks + 1 } else { 0 };
    }

    /// A description of the hang, if the server is past the deadline and has made no progress since the
    /// last check.
    pub fn hang(&self, log: &OpLog, pid: u32) -> Option<String> {
        let is_stalled = |it: &(InFlightRequest, u32)| {
            it.1 >= CHECKS_PER_DEADLINE && log.in_flight.list().contains(&it.0)
        };
        let is_late = (self.idle_checks > CHECKS_PER_DEADLINE
            && self.ended == log.in_flight.ended())
            || self.in_flight.iter().any(is_stalled);
        (is_late && !process::is_traced(pid) && !waits_for_device(log, pid))
            .then(|| format!("it hung for {:?}", self.deadline))
    }
}

fn waits_for_device(log: &OpLog, pid: u32) -> bool {
    let is_stopped = || process::stat(pid).is_some_and(|it| it.state == 'T');
    log.is_on_device() && !is_stopped() && !only_waits_for_itself(pid)
}

/// Whether every thread sleeps on a lock or between requests. A server can hang on its way to the
/// device too.
fn only_waits_for_itself(pid: u32) -> bool {
    const NO_IO: [libc::c_long; 5] = [
        libc::SYS_futex,
        libc::SYS_ppoll,
        libc::SYS_epoll_pwait,
        libc::SYS_epoll_pwait2,
        libc::SYS_clock_nanosleep,
    ];
    let does_no_io = |thread: fs::DirEntry| match Syscall::from_file(thread.path().join("syscall"))
    {
        Ok(Syscall::Blocked { syscall_number, .. }) => NO_IO.contains(&syscall_number),
        _ => false,
    };
    // `Process::tasks` would skip a thread that it cannot open, and that one may be doing I/O.
    fs::read_dir(format!("/proc/{pid}/task"))
        .is_ok_and(|mut threads| threads.all(|thread| thread.is_ok_and(does_no_io)))
}
