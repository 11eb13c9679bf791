//! The supervisor: holds what must outlive any one server, answers the tools, and runs upgrades
//! and [recoveries](crate::recovery).
//!
//! It runs no file system code, and no request passes through it.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;
use std::{mem, process, thread};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use wappa::{Config, Features};
use wappa_direct::Listener as DirectListener;
use wappa_oplog::{Held, OpLog, faults};

use crate::child::{Child, End, Program};
use crate::control::{Listener, Socket, Upgrade, Upgraded};
use crate::link::{MountSpec, Mounted, Order, Received, Reply, monotonic_ns, readable};
use crate::process::Process;
use crate::recovery::Recovery;
use crate::signals::Signals;
use crate::stateless::Holdings;
use crate::succession::{Phase, Release, Succession};
use crate::totals::Totals;

/// How long a server may take to answer, in addition to the pause of an upgrade.
pub const REPLY_TIMEOUT: Duration = Duration::from_secs(8);
/// How long to wait for the status of a server that is known to hang.
const STUCK_TIMEOUT: Duration = Duration::from_millis(500);
/// How long an upgrade's successor has the processors to itself, before processes end and start.
const HEAD_START: Duration = Duration::from_millis(3);

/// What a server says of itself.
#[derive(Serialize, Deserialize)]
pub struct Identity {
    name: String,
    version: String,
    pub config: Config,
    pub is_recoverable: bool,
    pub has_shadow: bool,
}

impl TryFrom<Received<Reply>> for Identity {
    type Error = anyhow::Error;

    fn try_from(answer: Received<Reply>) -> Result<Identity> {
        let Reply::Ready { name, version, config, is_recoverable, has_shadow } = answer.message
        else {
            bail!("it talks nonsense")
        };
        Ok(Identity { name, version, config, is_recoverable, has_shadow })
    }
}

/// All of this is [saved](crate::succession) for the next supervisor.
#[derive(Serialize, Deserialize)]
pub struct Supervisor {
    /// It comes first, so that the standby supervisor ends before anything is closed.
    pub succession: Succession,
    /// The mount point, for messages.
    pub dir: String,
    pub spec: MountSpec,
    pub mounted: Mounted,
    /// See [`crate::reports::mount_id`].
    pub mount_id: String,
    pub fuse: Held,
    /// The open image, which holds the lock.
    pub image: Option<Held<File>>,
    /// The kernel's claim on a device, unless the mount has it.
    pub _claim: Option<Held<File>>,
    /// The image, opened again to detect lost writes. Linux reports one once to each open file.
    pub error_probe: Option<Held<File>>,
    pub holdings: Holdings,
    pub log: OpLog,
    pub direct_listener: Option<DirectListener>,
    pub trace: Option<Held<File>>,
    /// Unset until the mount is served.
    pub control: Option<Socket>,
    pub server: Child,
    /// The server's program, unless the server is a thread.
    pub program: Option<Program>,
    pub identity: Identity,
    pub history: History,
    pub recovery: Recovery,
    /// Whether a signal has asked for an unmount.
    pub is_signalled: bool,
    /// Whether `wappa umount` is at work.
    pub is_being_unmounted: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub struct History {
    pub totals: Totals,
    upgrades: u64,
    last_pause_us: u64,
    /// Earlier servers that may still be on their way out.
    retired: Vec<Process>,
}

impl Supervisor {
    /// Returns once the server has ended, no process has the image, and the mount is dead or gone.
    pub fn run(mut self, listener: &mut Listener, signals: &Signals) -> Result<()> {
        let outcome = loop {
            self.retire_if_due();
            self.recover_if_dead();
            self.keep_standby_supervisor();
            if let Some(outcome) = self.server.outcome() {
                break outcome;
            }
            let standby = self.succession.standby().map_or(signals.as_fd(), Process::as_fd);
            let watched = [self.server.as_fd(), signals.as_fd(), listener.as_fd(), standby];
            let reaping = (!self.history.retired.is_empty()).then_some(Duration::from_millis(100));
            let timeout =
                reaping.into_iter().chain([self.recovery.watchdog.until_next_check()]).min();
            let [replied, signalled, called, _] = readable(watched, timeout)?;
            self.history.retired.retain(|process| !process.ends_within(Some(Duration::ZERO)));
            if replied {
                // Either the server has ended, or this is a late answer.
                let _ = self.server.receive(None);
            } else if signalled {
                signals.take()?;
                self.is_signalled = true;
                self.enter(Phase::Serving);
                self.server.notify(&Order::Leave);
            } else if called {
                listener.serve_tools(&mut self);
            }
            if self.server.end().is_none() {
                self.replace_dead_standby();
                self.watch();
            }
        };
        if let Some(End::Died(cause)) = self.server.end() {
            self.report_death(&cause);
        }
        let has_crashed = !matches!(self.server.end(), Some(End::Left(_)));
        if has_crashed && self.mounted.settings.can_resend() {
            wappa_fuse::refuse_all(&self.fuse);
        }
        self.history.retired.iter().for_each(|process| _ = process.end());
        outcome
    }

    /// Lines of `key=value`, or nothing once the mount has ended.
    pub fn status(&mut self) -> Option<String> {
        let (hang, servers) = loop {
            self.recover_if_dead();
            if self.server.end().is_some() {
                return None;
            }
            let hang = self.recovery.watchdog.hang(&self.log, self.server.pid());
            let timeout = if hang.is_some() { STUCK_TIMEOUT } else { REPLY_TIMEOUT };
            match self.server.ask(&Order::Status, &[], Some(timeout)) {
                Ok(Received { message: Reply::Status(text), .. }) => break (hang, text?),
                _ if self.server.end().is_some() => {}
                _ => break (hang, "state=stuck\n".to_owned()),
            }
        };
        let (state, servers) = servers.strip_prefix("state=")?.split_once('\n')?;
        self.replace_dead_standby();
        self.keep_standby_supervisor();
        let (servers, succession) = (self.history.totals.add_to(servers), self.succession.status());
        let has_failed =
            self.log.has_failed() || servers.lines().any(|it| it == "counter.failed=1");
        let state = match state {
            _ if hang.is_some() => "stuck",
            "running" if has_failed => "failed",
            state => state,
        };
        let (Identity { name, version, .. }, History { upgrades, last_pause_us, .. }) =
            (&self.identity, &self.history);
        let host = if self.direct_listener.is_some() { "direct" } else { "fuse" };
        Some(format!(
            "fs={name}\nversion={version}\nhost={host}\nhost_version={}\naccess={}\n\
             server_pid={}\nsupervisor_pid={}\n{succession}\
             upgrades={upgrades}\nlast_pause_us={last_pause_us}\n{}state={state}\n{servers}",
            env!("CARGO_PKG_VERSION"),
            if self.spec.read_only { "ro" } else { "rw" },
            self.server.pid(),
            process::id(),
            self.recovery.status(),
        ))
    }

    pub fn upgrade(&mut self, upgrade: &Upgrade) -> Result<Upgraded> {
        ensure!(
            !self.server.is_thread(),
            "the mount is in the foreground; mount it without --foreground"
        );
        self.recover_if_dead();
        let program = Program::new(&upgrade.program, upgrade.name.clone());
        let started = program.spawn().and_then(|successor| {
            let mut program = program.pinned_to(&successor);
            program.release = Release::of(&program);
            Ok((self.stand_by(&program, successor)?, program))
        });
        let (successor, program) = started.context("the new version does not start")?;
        let prepared = self.server.ask(&Order::Prepare, &[], Some(REPLY_TIMEOUT + upgrade.timeout));
        prepared.inspect_err(|_| self.server.notify(&Order::Resume))?;

        self.enter(Phase::HandingOver);
        let (identity, started_ns) =
            self.hand_over(&successor, upgrade.timeout).inspect_err(|_| {
                self.server.notify(&Order::Resume);
                self.enter(Phase::Serving);
            })?;
        let predecessor = mem::replace(&mut self.server, successor);
        let outdated = (self.program.replace(program), self.recovery.standby.take());
        self.identity = identity;
        self.enter(Phase::Accepting);
        faults::die_if_asked("accepting");
        let accepted = self.server.ask(&Order::Accept, &[], Some(REPLY_TIMEOUT + upgrade.timeout));
        if let (Err(error), None) = (&accepted, self.server.end()) {
            self.server.kill(format!("{error:#}"));
        }
        thread::sleep(HEAD_START);
        predecessor.notify(&Order::Retire);
        self.history.retired.extend(predecessor.release());
        self.history.totals.note_upgrade();
        self.enter(Phase::Serving);
        drop(outdated);
        self.recovery.watchdog.restart();
        self.recover_if_dead();
        self.keep_standby();

        let since_ns = match accepted.map(|answer| answer.message) {
            Ok(Reply::Serving { since_ns }) => since_ns,
            Ok(_) => bail!("the new version talks nonsense"),
            Err(_) if self.server.end().is_none() => monotonic_ns(),
            Err(error) => return Err(error.context("the mount is lost")),
        };
        let pause_us = since_ns.saturating_sub(started_ns) / 1000;
        let Identity { name, version, .. } = &self.identity;
        log::info!("upgraded to {name} {version}, with a pause of {pause_us} us");
        (self.history.upgrades, self.history.last_pause_us) = (self.history.upgrades + 1, pause_us);
        self.follow_server_program();
        Ok(Upgraded { started_ns, pause_us })
    }

    /// Gives a new server all that it needs in order to take over.
    pub fn stand_by(&self, program: &Program, server: Child) -> Result<Child> {
        self.recovery.scores.rank(server.pid(), self.spec.is_recoverable);
        self.holdings.pass_to(&server);
        let mut files = vec![self.fuse.as_fd(), self.log.as_fd()];
        files.extend(self.trace.iter().map(AsFd::as_fd));
        files.extend(
            self.direct_listener
                .iter()
                .flat_map(DirectListener::files)
                .chain(self.image.iter().map(AsFd::as_fd)),
        );
        let spec = match program.release {
            Release::First => self.spec.clone().for_first_release(),
            _ => self.spec.clone(),
        };
        let order = Order::StandBy(spec, self.mounted.clone());
        server.ask(&order, &files, Some(REPLY_TIMEOUT)).map(|_| server)
    }

    /// Runs the part of an upgrade that can still be undone. Returns the successor's identity and when
    /// the pause began.
    fn hand_over(&self, successor: &Child, timeout: Duration) -> Result<(Identity, u64)> {
        let answer =
            self.server.ask(&Order::HandOver(timeout), &[], Some(REPLY_TIMEOUT + timeout))?;
        let Reply::HandedOver(paused) = answer.message else { bail!("the server talks nonsense") };
        let (started_ns, files): (_, Vec<BorrowedFd>) =
            (paused.paused_at_ns, answer.files.iter().map(AsFd::as_fd).collect());
        let ready = successor.ask(&Order::TakeOver(paused), &files, Some(timeout));
        let identity = Identity::try_from(ready.context("the new version did not take over")?)?;
        // That feature is between layers, so an upgrade may change it.
        let [old, new] = [self.identity.config, identity.config].map(|mut config| {
            config.features -= Features::PRIVATE_STORAGE;
            config
        });
        ensure!(new == old, "the new version has another configuration; mount it anew");
        Ok((identity, started_ns))
    }
}
