//! Telling a server that hangs from one that is busy, or that waits for a slow device.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};
use std::{fs, mem};

use wappa_oplog::{Flight, OpLog};
use wappa_os::process::status_field;

/// The deadline is so many looks, so that time in which the machine was suspended does not count.
const LOOKS: u32 = 4;
const DEFAULT_DEADLINE: Duration = Duration::from_secs(30);
const LEAST_TO_START: Duration = Duration::from_secs(3);

pub struct Vigil {
    deadline: Duration,
    /// Whether a server that hangs is killed, or only reported.
    pub kills: bool,
    last_look: Instant,
    /// What was being served then, and for how many looks it had stood still.
    flights: Vec<(Flight, u32)>,
    ended: u64,
    /// For how many looks requests have waited while the server did nothing.
    ignored: u32,
}

impl Vigil {
    /// For the option `deadline=`. Unless that is given, a server with no successor is not killed: it
    /// may only be waiting for a network, and may hold the only copy of its files.
    pub fn new(deadline: Option<Duration>, is_recoverable: bool) -> Vigil {
        Vigil {
            deadline: deadline.filter(|it| !it.is_zero()).unwrap_or(DEFAULT_DEADLINE),
            kills: deadline.map_or(is_recoverable, |it| !it.is_zero()),
            last_look: Instant::now(),
            flights: Vec::new(),
            ended: 0,
            ignored: 0,
        }
    }

    pub fn begin_anew(&mut self) {
        *self = Vigil { kills: self.kills, ..Vigil::new(Some(self.deadline), true) };
    }

    /// How long it is until the next look.
    pub fn rest(&self) -> Duration {
        (self.deadline / LOOKS).saturating_sub(self.last_look.elapsed())
    }

    /// Whether a successor that does not serve yet has had long enough.
    pub fn is_slow_to_start(&mut self, since: Instant, log: &OpLog) -> bool {
        self.last_look = Instant::now();
        let is_late = since.elapsed() > self.deadline.max(LEAST_TO_START);
        is_late && self.kills && !log.is_on_device()
    }

    /// Looks, if it is time to.
    pub fn look(&mut self, log: &OpLog, fuse: &OwnedFd, pid: u32) {
        if !self.rest().is_zero() {
            return;
        }
        self.last_look = Instant::now();
        if waits_for_device(log, pid) {
            return;
        }
        let (flights, ended) =
            (log.flights.list(), mem::replace(&mut self.ended, log.flights.ended()));
        let earlier =
            |flight: &Flight| self.flights.iter().find(|it| it.0.request == flight.request);
        // Any request may be waiting for a long one that gets on, and some wait for many short ones.
        let has_long_work = flights.iter().any(|it| earlier(it).is_some_and(|old| old.0 != *it));
        let age = |flight: &Flight| match earlier(flight) {
            _ if has_long_work => 0,
            _ if ended != self.ended && wappa_fuse::waits_for_others(flight.opcode) => 0,
            earlier => earlier.map_or(0, |it| it.1 + 1),
        };
        self.flights = flights.iter().map(|it| (*it, age(it))).collect();
        let is_idle = ended == self.ended && self.flights.is_empty();
        self.ignored = if is_idle && wappa_fuse::has_requests(fuse) { self.ignored + 1 } else { 0 };
    }

    /// What to say of a server that is past the deadline, and has not got on since the last look.
    pub fn hang(&self, log: &OpLog, pid: u32) -> Option<String> {
        let stands_still = |it: &(Flight, u32)| it.1 >= LOOKS && log.flights.list().contains(&it.0);
        let is_late = (self.ignored > LOOKS && self.ended == log.flights.ended())
            || self.flights.iter().any(stands_still);
        let is_debugged = || status_field(pid, "TracerPid").is_some_and(|tracer| tracer != "0");
        (is_late && !is_debugged() && !waits_for_device(log, pid))
            .then(|| format!("it hung for {:?}", self.deadline))
    }
}

fn waits_for_device(log: &OpLog, pid: u32) -> bool {
    let is_stopped = || status_field(pid, "State").is_some_and(|it| it.starts_with('T'));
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
    let call = |thread: fs::DirEntry| {
        fs::read_to_string(thread.path().join("syscall")).ok()?.split(' ').next()?.parse().ok()
    };
    fs::read_dir(format!("/proc/{pid}/task")).is_ok_and(|mut threads| {
        threads.all(|thread| thread.ok().and_then(call).is_some_and(|it| NO_IO.contains(&it)))
    })
}
