//! The supervisor: holds what must outlive any one server, answers the tools, and runs upgrades
//! and [recoveries](crate::recovery).
//!
//! It runs no file system code, and no request passes through it.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;
use std::{mem, process};

use anyhow::{Context, Result, bail, ensure};
use wappa::{Config, Features};
use wappa_direct::Listener as DirectListener;
use wappa_oplog::OpLog;

use crate::child::{self, Child, End, Program};
use crate::control::{Listener, Upgrade, Upgraded};
use crate::link::{MountSpec, Mounted, Order, Received, Reply, monotonic_ns, readable};
use crate::recovery::Recovery;
use crate::signals::Signals;
use crate::stateless::Holdings;

/// How long a server may take to answer, in addition to the pause of an upgrade.
pub const REPLY_TIMEOUT: Duration = Duration::from_secs(8);
/// How long to wait for the status of a server that is known to hang.
const STUCK_TIMEOUT: Duration = Duration::from_millis(500);

/// What a server says of itself.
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

pub struct Supervisor {
    pub spec: MountSpec,
    pub mounted: Mounted,
    /// See [`crate::reports::mount_id`].
    pub mount_id: String,
    pub fuse: OwnedFd,
    /// The open image, which holds the lock.
    pub image: Option<File>,
    /// The kernel's claim on a device, unless the mount has it.
    pub _claim: Option<File>,
    /// The image, opened again to detect lost writes. Linux reports one once to each open file.
    pub error_probe: Option<File>,
    pub holdings: Holdings,
    pub log: OpLog,
    pub direct_listener: Option<DirectListener>,
    pub trace: Option<File>,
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

#[derive(Default)]
pub struct History {
    upgrades: u64,
    last_pause_us: u64,
    /// Earlier servers that may still be on their way out.
    retired: Vec<process::Child>,
}

impl Supervisor {
    /// Returns once the server has ended, no process has the image, and the mount is dead or gone.
    pub fn run(mut self, listener: &mut Listener, signals: &Signals) -> Result<()> {
        let outcome = loop {
            self.recover_if_dead();
            if let Some(outcome) = self.server.outcome() {
                break outcome;
            }
            let watched = [self.server.as_fd(), signals.as_fd(), listener.as_fd()];
            let reaping = (!self.history.retired.is_empty()).then_some(Duration::from_millis(100));
            let timeout =
                reaping.into_iter().chain([self.recovery.watchdog.until_next_check()]).min();
            let [replied, signalled, called] = readable(watched, timeout)?;
            self.history.retired.retain_mut(|process| matches!(process.try_wait(), Ok(None)));
            if replied {
                // Either the server has ended, or this is a late answer.
                let _ = self.server.receive(None);
            } else if signalled {
                signals.take()?;
                self.is_signalled = true;
                self.server.notify(&Order::Leave);
            } else if called {
                listener.serve_tools(&mut self);
            }
            if self.server.end().is_none() {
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
        self.history.retired.iter_mut().for_each(child::end);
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
             server_pid={}\nsupervisor_pid={}\n\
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
        let successor = program.spawn().and_then(|successor| self.stand_by(successor));
        let successor = successor.context("the new version does not start")?;
        let program = program.pinned_to(&successor);
        self.server.ask(&Order::Prepare, &[], Some(REPLY_TIMEOUT + upgrade.timeout))?;

        let taken_over = self.hand_over(&successor, upgrade.timeout);
        let (identity, started_ns) =
            taken_over.inspect_err(|_| self.server.notify(&Order::Resume))?;
        let predecessor = mem::replace(&mut self.server, successor);
        let accepted = self.server.ask(&Order::Accept, &[], Some(REPLY_TIMEOUT + upgrade.timeout));
        if let (Err(error), None) = (&accepted, self.server.end()) {
            self.server.kill(format!("{error:#}"));
        }
        predecessor.notify(&Order::Retire);
        self.history.retired.extend(predecessor.release());
        (self.identity, self.program, self.recovery.standby) = (identity, Some(program), None);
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
        Ok(Upgraded { started_ns, pause_us })
    }

    /// Gives a new server all that it needs in order to take over.
    pub fn stand_by(&self, server: Child) -> Result<Child> {
        self.recovery.scores.rank(server.pid(), self.spec.is_recoverable);
        self.holdings.pass_to(&server);
        let mut files = vec![self.fuse.as_fd(), self.log.as_fd()];
        files.extend(self.trace.iter().map(File::as_fd));
        files.extend(
            self.direct_listener
                .iter()
                .flat_map(DirectListener::files)
                .chain(self.image.iter().map(File::as_fd)),
        );
        let order = Order::StandBy(self.spec.clone(), self.mounted.clone());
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
