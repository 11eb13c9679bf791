//! What the supervisor does when its server has died.
//!
//! ```text
//!  death ──► successor ──► the old requests are answered: recovered
//!    ▲           │ dies again with one of them
//!    │           ▼
//!    └──────── shadow ──► serves them, and leaves its changes in the op log ──► successor
//! ```

use std::collections::HashMap;
use std::fs::File;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{iter, mem, thread};

use anyhow::{Context, Result, anyhow, bail};
use wappa_oplog::Flight;
use wappa_os::{has_lost_a_write, report, trace_file};

use crate::child::{Child, End};
use crate::link::{Order, Received, Report, Succession, monotonic_ns};
use crate::supervisor::Supervisor;
use crate::vigil::Vigil;
use crate::{oom, reports};

/// Recovery is given up when one request has seen so many deaths, or when so many servers in a row
/// have got nothing done.
const MAX_DEATHS: u32 = 10;
/// A server that has lived so long with nothing to do did not die of its inheritance.
const INFANCY: Duration = Duration::from_secs(1);
/// The memory or the descriptors for a new process may be short for a while.
const SPAWN_PATIENCE: Duration = Duration::from_secs(30);
const SPAWN_RETRY: Duration = Duration::from_millis(50);
/// While the OOM killer is at work, each further attempt waits twice as long: a minute in all.
const FIRST_OOM_PAUSE: Duration = Duration::from_millis(250);

pub struct Recovery {
    pub vigil: Vigil,
    pub scores: oom::Scores,
    /// Whether the server's present hang is in the log.
    has_logged_hang: bool,
    /// A process that waits to take over.
    pub standby: Option<Child>,
    reports: Option<PathBuf>,
    prefers_shadow: bool,
    /// How many deaths each request has seen.
    suspects: HashMap<u64, u32>,
    /// How many servers in a row have got nothing done.
    fruitless: u32,
    requests_ended: u64,
    count: u64,
    shadow_count: u64,
    last_pause_us: u64,
    last_report: Option<PathBuf>,
}

/// One recovery, from a death until the requests that it interrupted have been served.
#[derive(Default)]
struct Case {
    began_ns: u64,
    report: Option<File>,
    deaths: u32,
    has_calls: bool,
    forgets: Vec<u64>,
}

impl Recovery {
    pub fn new(
        vigil: Vigil,
        scores: oom::Scores,
        reports: Option<PathBuf>,
        prefers_shadow: bool,
    ) -> Recovery {
        Recovery {
            vigil,
            scores,
            has_logged_hang: false,
            standby: None,
            reports,
            prefers_shadow,
            suspects: HashMap::new(),
            fruitless: 0,
            requests_ended: 0,
            count: 0,
            shadow_count: 0,
            last_pause_us: 0,
            last_report: None,
        }
    }

    /// Lines of `key=value`.
    pub fn status(&self) -> String {
        let Recovery { count, shadow_count, last_pause_us, .. } = self;
        let standby = self.standby.iter().map(|it| format!("standby_pid={}\n", it.pid()));
        let path = self.last_report.iter().map(|it| report::one_line(&it.to_string_lossy()));
        let counts = format!(
            "recoveries={count}\nshadow_recoveries={shadow_count}\nlast_recovery_us={last_pause_us}\n"
        );
        iter::once(counts)
            .chain(standby)
            .chain(path.map(|it| format!("last_report={it}\n")))
            .collect()
    }

    fn open_case(&mut self) -> Case {
        let began_ns = monotonic_ns();
        let create = |dir: &PathBuf| {
            let complain = |error: &_| log::warn!("cannot report to {}: {error}", dir.display());
            reports::create(dir).inspect_err(complain).ok()
        };
        let report;
        (self.last_report, report) = self.reports.as_ref().and_then(create).unzip();
        Case { began_ns, report, ..Case::default() }
    }
}

impl Case {
    fn note(&self, text: &str) {
        self.report.iter().for_each(|report| trace_file::note(report, text));
    }

    /// Returns the most deaths that any of these requests has seen.
    fn accuse(&mut self, suspects: &mut HashMap<u64, u32>, flights: &[Flight]) -> u32 {
        let before = mem::take(suspects);
        for Flight { request, opcode, ino, forgetting, .. } in flights {
            let name = wappa_fuse::opcode_name(*opcode);
            self.note(&format!("in flight: {name} on inode {ino}"));
            suspects.insert(*request, before.get(request).map_or(1, |deaths| deaths + 1));
            if *forgetting != 0 && !self.forgets.contains(forgetting) {
                self.forgets.push(*forgetting);
                suspects.insert(wappa_fuse::forget_id(*forgetting), 1);
            }
        }
        suspects.values().copied().max().unwrap_or(0)
    }
}

impl Supervisor {
    /// Sees to it that a successor is ready. Without one, a recovery only takes longer.
    pub fn keep_standby(&mut self) {
        if self.brief.is_recoverable && self.recovery.standby.is_none() {
            let complain = |error: &_| log::warn!("cannot start a standby server: {error:#}");
            self.recovery.standby = self.new_standby().inspect_err(complain).ok();
        }
    }

    fn new_standby(&self) -> Result<Child> {
        self.stand_by(self.program.as_ref().context("its program is unknown")?.spawn()?)
    }

    /// Makes sure that the standby is there and alive.
    fn await_standby(&mut self) -> Result<()> {
        self.recovery.standby.take_if(|standby| standby.hear(Some(Duration::ZERO)).is_err());
        let started = Instant::now();
        while self.recovery.standby.is_none() {
            match self.new_standby() {
                Err(_) if started.elapsed() < SPAWN_PATIENCE => thread::sleep(SPAWN_RETRY),
                outcome => self.recovery.standby = Some(outcome.context("no server starts")?),
            }
        }
        Ok(())
    }

    /// Reports a server that hangs, or kills it.
    pub fn watch(&mut self) {
        let (vigil, pid) = (&mut self.recovery.vigil, self.server.pid());
        vigil.look(&self.log, &self.fuse, pid);
        let hang = vigil.hang(&self.log, pid);
        let is_known = mem::replace(&mut self.recovery.has_logged_hang, hang.is_some());
        match hang {
            Some(cause) if vigil.kills || self.is_leaving || self.is_being_unmounted => {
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
            self.recovery.scores.rank(server.pid(), self.brief.is_recoverable);
        }
    }

    /// Reports a death that no recovery follows. The system log may not exist.
    pub fn report_death(&mut self, cause: &str) {
        let mut case = self.recovery.open_case();
        case.note(&format!("server {}: {cause}", self.server.pid()));
        case.accuse(&mut HashMap::new(), &self.log.flights.list());
        case.note(&reports::failure_note(&self.mount_id, cause));
        self.recovery.reports.iter().for_each(|dir| reports::prune(dir));
    }

    /// Replaces the server if it has died. If that cannot be done, it has ended for good.
    pub fn revive(&mut self) {
        let Some(End::Died(cause)) = self.server.end().filter(|_| self.brief.is_recoverable) else {
            return;
        };
        let mut case = self.recovery.open_case();
        match self.recover(&mut case, cause) {
            Ok(()) if self.server.end().is_some() => {}
            Ok(()) => {
                self.recovery.count += 1;
                if self.is_leaving {
                    self.server.tell(&Order::Leave);
                }
                if self.recovery.scores.has_killer_run() {
                    self.rank_servers();
                }
                self.keep_standby();
            }
            Err(error) => {
                let cause = format!("recovery has failed: {error:#}");
                case.note(&reports::failure_note(&self.mount_id, &cause));
                let see =
                    self.recovery.last_report.iter().map(|it| format!("; see {}", it.display()));
                self.server.pronounce(End::Lost(format!(
                    "cannot recover, since {error:#}; the volume is as it was at its last commit{}",
                    see.collect::<String>()
                )));
            }
        }
        self.recovery.reports.iter().for_each(|dir| reports::prune(dir));
    }

    fn recover(&mut self, case: &mut Case, mut cause: String) -> Result<()> {
        let mut has_used_shadow = false;
        loop {
            let wants_shadow = self.examine(case, &cause)? && self.identity.has_shadow;
            let mut outcome = Ok(());
            if wants_shadow {
                self.recovery.shadow_count += u64::from(!mem::replace(&mut has_used_shadow, true));
                case.note("the shadow takes over");
                self.await_standby()?;
                outcome = self.succeed(case, true).context("the shadow failed");
            }
            self.await_standby()?;
            match outcome.and_then(|()| self.succeed(case, false)) {
                Ok(()) => return Ok(()),
                Err(error) => cause = format!("{error:#}"),
            }
        }
    }

    /// Takes note of a death, and returns whether it is time for the shadow.
    fn examine(&mut self, case: &mut Case, cause: &str) -> Result<bool> {
        self.server.kill(cause.into());
        let obituary = format!("server {}: {cause}", self.server.pid());
        log::error!("{obituary}");
        self.trace.iter().chain(&case.report).for_each(trace_file::cut_torn_entry);
        case.note(&obituary);
        self.trace.iter().for_each(|trace| trace_file::note(trace, &obituary));
        let deaths = case.accuse(&mut self.recovery.suspects, &self.log.clear_wreck());

        let ended = mem::replace(&mut self.recovery.requests_ended, self.log.flights.ended());
        // With a request in flight, that one's count of deaths tells.
        let has_excuse = || {
            let was_idle = self.server.has_served_for(INFANCY) && self.log.ring.is_empty();
            deaths > 0 || was_idle || self.server.has_given_status()
        };
        case.deaths += 1;
        let was_fruitful = ended != self.recovery.requests_ended || has_excuse();
        self.recovery.fruitless = if was_fruitful { 0 } else { self.recovery.fruitless + 1 };
        let failures = deaths.max(self.recovery.fruitless).max(case.deaths / 3);
        if self.log.is_doomed() || self.witness.as_ref().is_some_and(has_lost_a_write) {
            bail!("the volume had failed or been shut down when its server died ({cause})");
        } else if failures >= MAX_DEATHS {
            bail!("{MAX_DEATHS} servers in a row have died ({cause})");
        } else if failures >= 2 && self.recovery.scores.has_killer_run() {
            let Recovery { standby, scores, .. } = &self.recovery;
            standby.iter().for_each(|standby| scores.rank(standby.pid(), true));
            thread::sleep(FIRST_OOM_PAUSE * (1 << (failures - 2)));
        }
        Ok(deaths > 1 || self.recovery.prefers_shadow)
    }

    /// Has the standby take over, and waits until it has served the old requests.
    fn succeed(&mut self, case: &mut Case, is_shadow: bool) -> Result<()> {
        self.server = self.recovery.standby.take().context("there is no standby")?;
        self.recovery.vigil.begin_anew();
        let (tells_calls, forgets) = (!is_shadow && !case.has_calls, case.forgets.clone());
        let order = Order::Recover(Succession { is_shadow, tells_calls, forgets });
        self.server.order(&order, &Vec::from_iter(case.report.as_ref().map(AsFd::as_fd)));
        if is_shadow {
            self.keep_standby();
        }
        while let Some(report) = self.await_answer()? {
            let Report::Serving { since_ns } = report else { break };
            self.recovery.last_pause_us = since_ns.saturating_sub(case.began_ns) / 1000;
            case.has_calls |= tells_calls;
        }
        case.forgets.clear();
        if is_shadow {
            self.server.kill("its work is done".into());
            self.log.clear_wreck();
        }
        Ok(())
    }

    /// The server's next answer, or `None` if the mount has ended.
    fn await_answer(&mut self) -> Result<Option<Report>> {
        let started = Instant::now();
        loop {
            let rest = self.recovery.vigil.rest();
            match (self.server.answer(Some(rest)), self.server.end()) {
                (Ok(Some(Received { message, .. })), _) => return Ok(Some(message)),
                (Ok(None), _) if self.server.has_served() => self.watch(),
                (Ok(None), _) => {
                    if self.recovery.vigil.is_slow_to_start(started, &self.log) {
                        self.server.kill("it hung while starting".into());
                    }
                }
                (_, Some(End::Left(_))) if self.server.has_served() => return Ok(None),
                (Err(error), _) => return Err(anyhow!(error)),
            }
        }
    }
}
