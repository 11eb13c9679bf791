//! A server: runs one version of the file system, on its supervisor's orders.

use std::ffi::CString;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{env, io, process, thread};

use anyhow::{Context, Result, anyhow, ensure};
use wappa::pages::Pages;
use wappa::{Declaration, FileSystem, Handover, SyncLevel};
use wappa_core::Core;
use wappa_direct::Transport;
use wappa_fuse::{Session, Unmount};
use wappa_oplog::OpLog;
use wappa_os::{logging, mount_table, volume};

use crate::call_report::CallReport;
use crate::device::ServerDevice;
use crate::link::{Link, Order, PausedState, Received, Reply, monotonic_ns, readable};
use crate::signals::Signals;
use crate::{isolated, launch};

/// How long a shadow waits for the new requests that it has taken meanwhile. The rest are sent again.
const SHADOW_DRAIN: Duration = Duration::from_millis(100);

/// Serves as a process of its own, whose standard input is the link.
pub(crate) fn main(declaration: &Declaration) -> Result<()> {
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    ensure!(socket.peer_addr().is_ok(), "only a mount's supervisor runs this; use `wappa mount`");
    let link = Arc::new(Link::to_supervisor(socket)?);
    // Otherwise a signal to the group that ran `wappa mount` would end the mount.
    rustix::process::setsid()?;
    take_program_name();
    for signal in [libc::SIGSEGV, libc::SIGBUS] {
        // SAFETY: this installs no handler. The runtime's own would swallow a signal that was sent.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
    let panic_link = link.clone();
    logging::on_panic(move |panic| drop(panic_link.send(0, &Reply::Panicked(panic), &[])));
    run(declaration, link, Some(Signals::catch()?))
}

/// Serves until the mount ends, and tells the supervisor how that went.
pub(crate) fn run(
    declaration: &Declaration,
    link: Arc<Link>,
    signals: Option<Signals>,
) -> Result<()> {
    let outcome = serve(declaration, link.clone(), signals);
    link.send(0, &Reply::Ended(outcome.err().map(|error| format!("{error:#}"))), &[])
}

fn serve(declaration: &Declaration, link: Arc<Link>, signals: Option<Signals>) -> Result<()> {
    let (server, number) = launch::launch(declaration, link)?;
    let server = Arc::new(server);
    if let Some(direct) = &server.direct {
        direct.attach(&server.session.core).context("cannot take the direct clients")?;
        server.session.share_with(direct.clone());
    }
    // If the supervisor is gone, the server still goes on, in order to save what it has.
    let _ = server.link.send(number, &Reply::Serving { since_ns: monotonic_ns() }, &[]);
    let spawn = |name: &str, run: Box<dyn FnOnce(&Server) + Send>| {
        let server = server.clone();
        thread::Builder::new().name(name.into()).spawn(move || run(&server))
    };
    if server.unfinished.is_some() {
        server.direct.iter().for_each(|direct| direct.resume(&server.session.core));
        spawn("late-commit", Box::new(Server::commit_in_time))?;
        spawn("recovery", Box::new(move |server| server.catch_up(number)))?;
    } else {
        server.start_direct_workers();
    }
    // In the foreground, the thread would outlive the mount.
    if signals.is_some() {
        spawn("leaks", Box::new(|server| server.session.free_leaked_inodes()))?;
    }
    #[cfg(debug_assertions)]
    crate::stress::start(&server)?;
    spawn("orders", Box::new(move |server| server.follow_orders(signals.as_ref())))?;
    server.session.serve().map_err(|errno| {
        anyhow!("the final sync failed ({errno}), so recent changes may be lost; run `wappa fsck`")
    })
}

pub(crate) fn next_order(link: &Link) -> Result<Received<Order>> {
    link.receive(None)?.context("no order came")
}

/// A standby is executed through a descriptor, so `ps` would show that descriptor's number as its name.
pub(crate) fn take_program_name() {
    let path = PathBuf::from(env::args_os().next().unwrap_or_default());
    let name = path.file_name().and_then(|name| CString::new(name.as_bytes()).ok());
    name.iter().for_each(|name| _ = rustix::thread::set_name(name));
}

/// The work that this server must finish for one that has died.
pub(crate) struct Unfinished {
    pub is_shadow: bool,
    pub forgets: Vec<u64>,
    pub report: Option<Arc<CallReport>>,
    pub log: Arc<OpLog>,
    pub commit_interval: Duration,
}

pub(crate) struct Server {
    pub session: Arc<Session>,
    pub direct: Option<Arc<Transport>>,
    pub link: Arc<Link>,
    pub device: Option<Arc<ServerDevice>>,
    pub pages: Arc<Pages>,
    pub mount_number: String,
    /// Whether the mount has `--record`.
    pub is_recorded: bool,
    pub unfinished: Option<Unfinished>,
}

impl Server {
    fn catch_up(&self, number: u64) {
        let Some(Unfinished { is_shadow, forgets, report, .. }) = &self.unfinished else { return };
        self.session.catch_up(forgets, || {
            self.direct.iter().for_each(|direct| direct.catch_up(&self.session.core, *is_shadow));
            if *is_shadow {
                self.session.withdraw(SHADOW_DRAIN);
            } else {
                self.start_direct_workers();
            }
            report.iter().for_each(|report| report.close());
            let _ = self.link.send(number, &Reply::Done, &[]);
        });
        self.session.tidy_up();
    }

    /// The file system's own interval has begun anew. So this commits the dead server's changes when
    /// that server would have.
    fn commit_in_time(&self) {
        let Some(Unfinished { is_shadow: false, log, commit_interval, .. }) = &self.unfinished
        else {
            return;
        };
        let (since_ns, core) = (log.uncommitted_since_ns().load(Relaxed), &self.session.core);
        if since_ns != 0 {
            let age = Duration::from_nanos(monotonic_ns().saturating_sub(since_ns));
            thread::sleep(commit_interval.saturating_sub(age));
            if log.uncommitted_since_ns().load(Relaxed) == since_ns {
                // The file system logs a failure, and reports it to the next `fsync`.
                let _ = core.gate.inside(|| core.sync(SyncLevel::Durable));
            }
        }
    }

    /// Panics on failure, so that another server takes over. Direct clients would otherwise wait for
    /// ever.
    fn start_direct_workers(&self) {
        if let Some(Err(error)) = self.direct.as_ref().map(|direct| direct.run(&self.session.core))
        {
            panic!("cannot start the direct workers: {error}");
        }
    }

    /// With its supervisor and the standby of that gone, a server saves what it has and ends. The mount stays and gives
    /// errors, since programs would otherwise write to the directory beneath it.
    fn follow_orders(&self, signals: Option<&Signals>) {
        let step = || {
            let watched = [self.link.as_fd(), signals.map_or(self.link.as_fd(), Signals::as_fd)];
            match (readable(watched, None)?, signals) {
                ([false, true], Some(signals)) => Ok(signals.take().map(|()| self.leave())?),
                _ => self.follow(next_order(&self.link)?),
            }
        };
        while step().is_ok() {}
        // In the foreground, the supervisor prints the error itself.
        if signals.is_some() {
            log::error!("the supervisor is gone, so the mount has failed; run `wappa umount`");
        }
        self.session.collect_cached_writes();
        self.session.stop();
    }

    fn follow(&self, order: Received<Order>) -> Result<()> {
        let reply = match order.message {
            Order::Status => Reply::Status(self.status()),
            Order::Prepare => match self.session.prepare_handover() {
                Ok(()) => Reply::Done,
                Err(failure) => Reply::Refused(failure.to_string()),
            },
            Order::HandOver(timeout) => return self.hand_over(order.number, timeout),
            Order::Leave => {
                self.leave();
                return Ok(());
            }
            // The upgrade has failed before this server paused, or in the pause.
            Order::Resume => {
                self.session.resume();
                return Ok(());
            }
            _ => Reply::Refused("the order is out of place".into()),
        };
        self.link.send(order.number, &reply, &[])
    }

    fn hand_over(&self, number: u64, timeout: Duration) -> Result<()> {
        let sent = self.describe(timeout).and_then(|(paused, files)| {
            let files: Vec<BorrowedFd> = files.iter().map(AsFd::as_fd).collect();
            self.link.send(number, &Reply::HandedOver(paused), &files)
        });
        if let Err(error) = sent {
            self.session.resume();
            return self.link.send(number, &Reply::Refused(format!("{error:#}")), &[]);
        }
        // After any order but `Resume` a successor may be serving, so this server must never run again.
        if let Ok(Order::Resume) = next_order(&self.link).map(|order| order.message) {
            self.session.resume();
            return Ok(());
        }
        // Giving the memory back takes a while, and the successor needs the processor more.
        let _ = rustix::process::nice(19);
        self.session.retire();
        process::exit(0)
    }

    fn describe(&self, timeout: Duration) -> Result<(PausedState, Vec<OwnedFd>)> {
        let (paused_at_ns, mut handover) = (monotonic_ns(), Handover::default());
        self.session.hand_over(timeout, &mut handover)?;
        let has_failed = self.device.as_deref().is_some_and(ServerDevice::has_failed);
        ensure!(!has_failed, "the device has failed; unmount it");
        let (ledger, files) = self.pages.describe()?;
        Ok((PausedState { state: handover.finish()?.into(), ledger, paused_at_ns }, files.into()))
    }

    fn status(&self) -> Option<String> {
        let state = if self.session.core.is_shut_down() { "shutdown" } else { "running" };
        let mut text = format!("state={state}\n{}", self.session.latencies());
        // Without a device, the answers may have to come over a network. In a recording, the calls
        // would join the trace, and wait their turn behind one that hangs.
        if self.device.is_some() && !self.is_recorded {
            let describe = |fs: &dyn FileSystem| volume::describe(fs, &Core::own_context());
            text += &self.session.core.with_fs(describe).unwrap_or_default();
        }
        let mut add = |name: &str, value| text += &format!("counter.{name}={value}\n");
        self.direct.iter().for_each(|direct| direct.counters(&mut add));
        self.session.counters(&mut add).then_some(text)
    }

    /// Unmounts, wherever the mount is by now. If it is in use, what has been written is saved, and
    /// its users get errors from then on.
    fn leave(&self) {
        let session = &self.session;
        let is_ours =
            |it: &mount_table::Entry| it.device == self.mount_number && session.is_connected();
        for mount in mount_table::all().unwrap_or_default().into_iter().rev().filter(is_ours) {
            let on_top = mount_table::holding(&mount.dir).is_ok_and(|(top, _)| top == mount);
            if !on_top || isolated::unmount(&mount.dir, Unmount::IfIdle).is_ok() {
                continue;
            }
            let dir = mount.dir.display();
            log::warn!("{dir} is in use; saving what was written and detaching it");
            if let Err(error) = isolated::unmount(&mount.dir, Unmount::Detach) {
                log::error!("cannot unmount {dir} cleanly: {error}");
            }
        }
        session.collect_cached_writes();
        session.stop();
    }
}
