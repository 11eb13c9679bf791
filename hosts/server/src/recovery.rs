//! What the supervisor does when its server has died.
//!
//! ```text
//!  death ──► successor ──► the old requests are answered: recovered
//!    ▲           │ dies again with one of them
//!    │           ▼
//!    └──────── shadow ──► serves them, and leaves its changes in the op log ──► successor
//! ```
//!
//! If servers die of the changes themselves, as they redo or store them, the shadow takes a checkpoint.
//! A request that goes on killing servers, with no shadow or in spite of it, [fails](crate::blame).

use std::ffi::OsString;
use std::fs::File;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{iter, mem, thread};

use anyhow::{Context, Result, anyhow, bail};
use serde::{Deserialize, Serialize};
use wappa_oplog::InFlightRequest;
use wappa_os::{has_lost_a_write, report, trace_file};

use crate::blame::Blame;
use crate::child::{Child, End};
use crate::link::{Order, Received, RecoveryPlan, Reply, monotonic_ns};
use crate::succession::Phase;
use crate::supervisor::Supervisor;
use crate::watchdog::Watchdog;
use crate::{oom, reports};

/// Recovery is given up after this many deaths in a row without progress.
const MAX_DEATHS: u32 = 10;
/// A server that has been idle for this long did not die of the state that it took over.
const STARTUP_PERIOD: Duration = Duration::from_secs(1);
/// The memory or the descriptors for a new process may be short for a while.
const SPAWN_TIMEOUT: Duration = Duration::from_secs(30);
const SPAWN_RETRY: Duration = Duration::from_millis(50);
/// While the OOM killer is at work, each further attempt waits twice as long: a minute in all.
const FIRST_OOM_PAUSE: Duration = Duration::from_millis(250);

#[derive(Serialize, Deserialize)]
pub struct Recovery {
    pub watchdog: Watchdog,
    pub scores: oom::Scores,
    /// Whether the server's present hang is in the log.
    has_logged_hang: bool,
    /// A process that waits to take over.
    pub standby: Option<Child>,
    reports: Option<OsString>,
    prefers_shadow: bool,
    blame: Blame,
    /// The inodes that dead servers were forgetting.
    forgets: Vec<u64>,
    /// How many servers in a row have died without finishing a request.
    deaths_without_progress: u32,
    requests_ended: u64,
    /// What the last server has died of, unless that was `SIGKILL`.
    last_crash: Option<String>,
    count: u64,
    shadow_count: u64,
    failed_requests: u64,
    last_pause_us: u64,
    last_report: Option<OsString>,
}

/// One recovery, from a death until the requests that it interrupted have been served.
#[derive(Default)]
struct Incident {
    began_ns: u64,
    report: Option<File>,
    /// Since its start, or since the last request that was failed.
    deaths: u32,
    has_calls: bool,
    has_used_shadow: bool,
    /// Whether the only death so far came from outside, so that no call is likely to crash the next server.
    may_defer_calls: bool,
}

/// What a standby is to do.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Successor,
    Shadow { needs_checkpoint: bool },
}

fn was_killed(cause: &str) -> bool {
    cause.contains("SIGKILL")
}

impl Recovery {
    pub fn new(
        watchdog: Watchdog,
        scores: oom::Scores,
        reports: Option<PathBuf>,
        prefers_shadow: bool,
    ) -> Recovery {
        Recovery {
            watchdog,
            scores,
            has_logged_hang: false,
            standby: None,
            reports: reports.map(OsString::from),
            prefers_shadow,
            blame: Blame::default(),
            forgets: Vec::new(),
            deaths_without_progress: 0,
            requests_ended: 0,
            last_crash: None,
            count: 0,
            shadow_count: 0,
            failed_requests: 0,
            last_pause_us: 0,
            last_report: None,
        }
    }

    /// Lines of `key=value`.
    pub fn status(&self) -> String {
        let Recovery { count, shadow_count, failed_requests, last_pause_us, .. } = self;
        let standby = self.standby.iter().map(|it| format!("standby_pid={}\n", it.pid()));
        let path = self.last_report.iter().map(|it| report::one_line(&it.to_string_lossy()));
        let counts = format!(
            "recoveries={count}\nshadow_recoveries={shadow_count}\nfailed_requests={failed_requests}\n\
             last_recovery_us={last_pause_us}\n"
        );
        iter::once(counts)
            .chain(standby)
            .chain(path.map(|it| format!("last_report={it}\n")))
            .collect()
    }

    /// Counts a death against the requests in flight, and returns whether one of them is to fail.
    fn count_death(
        &mut self,
        incident: &Incident,
        in_flight: &[InFlightRequest],
        cause: &str,
    ) -> bool {
        incident.note_in_flight(in_flight);
        let culprit = self.blame.count(in_flight, was_killed(cause));
        for InFlightRequest { forgetting, .. } in in_flight {
            if *forgetting != 0 && !self.forgets.contains(forgetting) {
                self.forgets.push(*forgetting);
                self.blame.add(wappa_core::forget_id(*forgetting));
            }
        }
        let Some(InFlightRequest { opcode, ino, .. }) = culprit else { return false };
        let name = wappa_fuse::opcode_name(opcode);
        let message = format!("{name} on inode {ino} fails with EIO, since it kills every server");
        log::error!("{message}");
        incident.note(&message);
        self.failed_requests += 1;
        true
    }

    fn open_incident(&mut self) -> Incident {
        let began_ns = monotonic_ns();
        let create = |dir: &Path| {
            let warn = |error: &_| log::warn!("cannot report to {}: {error}", dir.display());
            reports::create(dir).inspect_err(warn).ok().map(|(path, file)| (path.into(), file))
        };
        let report;
        (self.last_report, report) = self.reports.as_ref().map(Path::new).and_then(create).unzip();
        Incident { began_ns, report, ..Incident::default() }
    }
}

impl Incident {
    fn note(&self, text: &str) {
        self.report.iter().for_each(|report| trace_file::note(report, text));
    }

    fn note_in_flight(&self, in_flight: &[InFlightRequest]) {
        for InFlightRequest { opcode, ino, .. } in in_flight {
            self.note(&format!("in flight: {} on inode {ino}", wappa_fuse::opcode_name(*opcode)));
        }
    }
}

impl Supervisor {
    /// Starts a standby if there is none. If that fails, a recovery only takes longer.
    pub fn keep_standby(&mut self) {
        if self.spec.is_recoverable && self.recovery.standby.is_none() {
            let warn = |error: &_| log::warn!("cannot start a standby server: {error:#}");
            self.recovery.standby = self.new_standby().inspect_err(warn).ok();
        }
    }

    /// The standby is not watched, so that it cannot feed the OOM killer.
    pub fn replace_dead_standby(&mut self) {
        if self.drop_dead_standby() {
            self.keep_standby();
        }
    }

    fn drop_dead_standby(&mut self) -> bool {
        self.recovery.standby.take_if(|it| it.receive(Some(Duration::ZERO)).is_err()).is_some()
    }

    fn new_standby(&self) -> Result<Child> {
        let program = self.program.as_ref().context("its program is unknown")?;
        self.stand_by(program, program.spawn()?)
    }

    /// Makes sure that the standby is there and alive.
    fn await_standby(&mut self) -> Result<()> {
        self.drop_dead_standby();
        let started = Instant::now();
        while self.recovery.standby.is_none() {
            match self.new_standby() {
                Err(_) if started.elapsed() < SPAWN_TIMEOUT => thread::sleep(SPAWN_RETRY),
                outcome => self.recovery.standby = Some(outcome.context("no server starts")?),
            }
        }
        Ok(())
    }

    /// Reports a server that hangs, or kills it.
    pub fn watch(&mut self) {
        let (watchdog, pid) = (&mut self.recovery.watchdog, self.server.pid());
        watchdog.check(&self.log, &self.fuse, pid);
        let hang = watchdog.hang(&self.log, pid);
        let is_known = mem::replace(&mut self.recovery.has_logged_hang, hang.is_some());
        match hang {
            Some(cause) if watchdog.kills || self.is_signalled || self.is_being_unmounted => {
                self.server.kill(cause);
            }
            Some(cause) if !is_known => {
                log::error!("server {pid}: {cause}; `wappa umount` ends it")
            }
            _ => {}
        }
    }

    /// Gives the server and the standby their places in the OOM killer's order.
    pub fn rank_servers(&self) {
        for server in iter::once(&self.server).chain(&self.recovery.standby) {
            self.recovery.scores.rank(server.pid(), self.spec.is_recoverable);
        }
    }

    /// Reports a death that no recovery follows. The system log may not exist.
    pub fn report_death(&mut self, cause: &str) {
        let incident = self.recovery.open_incident();
        incident.note(&format!("server {}: {cause}", self.server.pid()));
        incident.note_in_flight(&self.log.in_flight.list());
        incident.note(&reports::failure_note(&self.mount_id, cause));
        self.recovery.reports.iter().for_each(|dir| reports::prune(dir.as_ref()));
    }

    /// Replaces the server if it has died. If that cannot be done, it has ended for good.
    pub fn recover_if_dead(&mut self) {
        let Some(End::Died(cause)) = self.server.end().filter(|_| self.spec.is_recoverable) else {
            return;
        };
        let mut incident = self.recovery.open_incident();
        self.history.totals.note_recovery();
        let outcome = self.recover(&mut incident, cause);
        self.succession.phase = Phase::Serving;
        match outcome {
            Ok(()) if self.server.end().is_some() => {}
            Ok(()) => {
                self.recovery.count += 1;
                self.enter(Phase::Serving);
                if self.is_signalled {
                    self.server.notify(&Order::Leave);
                }
                if self.recovery.scores.has_killer_run() {
                    self.rank_servers();
                }
                self.keep_standby();
            }
            Err(error) => {
                let cause = format!("recovery has failed: {error:#}");
                incident.note(&reports::failure_note(&self.mount_id, &cause));
                let see =
                    self.recovery.last_report.iter().map(|it| format!("; see {}", it.display()));
                self.server.set_end(End::Lost(format!(
                    "cannot recover, since {error:#}; the volume is as it was at its last commit{}",
                    see.collect::<String>()
                )));
            }
        }
        self.recovery.reports.iter().for_each(|dir| reports::prune(dir.as_ref()));
    }

    fn recover(&mut self, incident: &mut Incident, mut cause: String) -> Result<()> {
        incident.may_defer_calls = was_killed(&cause);
        self.recovery.blame.keep_only(&self.log.in_flight.list());
        loop {
            let role = self.record_death(incident, &cause)?;
            let mut outcome = Ok(());
            if role != Role::Successor && self.identity.has_shadow {
                let is_first = !mem::replace(&mut incident.has_used_shadow, true);
                self.recovery.shadow_count += u64::from(is_first);
                incident.note("the shadow takes over");
                self.await_standby()?;
                outcome = self.promote_standby(incident, role).context("the shadow failed");
            }
            self.await_standby()?;
            match outcome.and_then(|()| self.promote_standby(incident, Role::Successor)) {
                Ok(()) => return Ok(()),
                Err(error) => (cause, incident.may_defer_calls) = (format!("{error:#}"), false),
            }
        }
    }

    /// Logs and counts a death. Returns who is to come next, or fails if recovery is given up.
    fn record_death(&mut self, incident: &mut Incident, cause: &str) -> Result<Role> {
        self.server.kill(cause.into());
        let message = format!("server {}: {cause}", self.server.pid());
        log::error!("{message}");
        self.trace
            .as_deref()
            .into_iter()
            .chain(&incident.report)
            .for_each(trace_file::cut_torn_entry);
        incident.note(&message);
        self.trace.iter().for_each(|trace| trace_file::note(trace, &message));
        let in_flight = self.log.in_flight.list();
        let fails_request = self.recovery.count_death(incident, &in_flight, cause);
        let deaths = self.recovery.blame.most_deaths(&in_flight);
        self.log.suspects.set(&self.recovery.blame.suspects());

        let ended = mem::replace(&mut self.recovery.requests_ended, self.log.in_flight.ended());
        // If a request was in flight, its own count of deaths decides when to give up.
        let has_started_well = || {
            let was_idle = self.server.has_served_for(STARTUP_PERIOD) && self.log.ring.is_empty();
            deaths > 0 || was_idle || self.server.has_given_status()
        };
        incident.deaths = if fails_request { 0 } else { incident.deaths + 1 };
        let made_progress = ended != self.recovery.requests_ended || has_started_well();
        self.recovery.deaths_without_progress =
            if made_progress { 0 } else { self.recovery.deaths_without_progress + 1 };
        // A request is failed well before this limit, unless the server is of an earlier release.
        let failures =
            self.recovery.deaths_without_progress.max(deaths / 2).max(incident.deaths / 3);
        if self.log.has_failed() || self.error_probe.as_deref().is_some_and(has_lost_a_write) {
            bail!("the volume had failed or been shut down when its server died ({cause})");
        } else if failures >= MAX_DEATHS {
            bail!("{MAX_DEATHS} servers in a row have died ({cause})");
        }
        let failures = failures.max(deaths).min(MAX_DEATHS - 1);
        if failures >= 2 && self.recovery.scores.has_killer_run() {
            let Recovery { standby, scores, .. } = &self.recovery;
            standby.iter().for_each(|standby| scores.rank(standby.pid(), true));
            thread::sleep(FIRST_OOM_PAUSE * (1 << (failures - 2)));
        }
        let crash = (!was_killed(cause)).then(|| cause.to_owned());
        let is_repeated = crash.is_some() && crash == self.recovery.last_crash;
        self.recovery.last_crash = crash;
        // If a request is to blame, serving that may be enough.
        let needs_checkpoint = is_repeated && (deaths <= 1 || incident.has_used_shadow);
        let wants_shadow = needs_checkpoint || deaths > 1 || self.recovery.prefers_shadow;
        Ok(if wants_shadow && !fails_request {
            Role::Shadow { needs_checkpoint }
        } else {
            Role::Successor
        })
    }

    /// Has the standby take over, and waits until it has served the old requests.
    fn promote_standby(&mut self, incident: &mut Incident, role: Role) -> Result<()> {
        let is_shadow = role != Role::Successor;
        self.server = self.recovery.standby.take().context("there is no standby")?;
        self.enter(Phase::Recovering);
        self.log.clear_in_flight();
        self.recovery.watchdog.restart();
        let (reports_calls, forgets) =
            (!is_shadow && !incident.has_calls, self.recovery.forgets.clone());
        let defers_calls = reports_calls && mem::take(&mut incident.may_defer_calls);
        let needs_checkpoint = role == Role::Shadow { needs_checkpoint: true };
        let plan =
            RecoveryPlan { is_shadow, reports_calls, forgets, defers_calls, needs_checkpoint };
        let order = Order::Recover(plan);
        self.server.order(&order, &Vec::from_iter(incident.report.as_ref().map(AsFd::as_fd)));
        if is_shadow {
            self.keep_standby();
        }
        while let Some(reply) = self.await_answer()? {
            let Reply::Serving { since_ns } = reply else { break };
            self.recovery.last_pause_us = since_ns.saturating_sub(incident.began_ns) / 1000;
            incident.has_calls |= reports_calls && !defers_calls;
        }
        self.recovery.forgets.clear();
        if is_shadow {
            self.server.kill("its work is done".into());
            self.log.clear_in_flight();
        }
        Ok(())
    }

    /// The server's next answer, or `None` if the mount has ended.
    fn await_answer(&mut self) -> Result<Option<Reply>> {
        let started = Instant::now();
        loop {
            let until_next_check = self.recovery.watchdog.until_next_check();
            match (self.server.answer(Some(until_next_check)), self.server.end()) {
                (Ok(Some(Received { message, .. })), _) => return Ok(Some(message)),
                (Ok(None), _) if self.server.has_served() => self.watch(),
                (Ok(None), _) => {
                    if self.recovery.watchdog.is_slow_to_start(started, &self.log) {
                        self.server.kill("it hung while starting".into());
                    }
                }
                (_, Some(End::Left(_))) if self.server.has_served() => return Ok(None),
                (Err(error), _) => return Err(anyhow!(error)),
            }
        }
    }
}
