//! A server, as its supervisor sees it.

use std::cell::{Cell, RefCell};
use std::ffi::OsString;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{self, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::{Context, Result, anyhow, bail};
use serde::{Deserialize, Serialize};
use wappa_oplog::Held;
use wappa_os::process::{fd_path, own_context};

use crate::link::{Link, Order, Received, Reply, monotonic_ns};
use crate::process::Process;
use crate::succession::{ROLE, Release};

/// A server program.
#[derive(Serialize, Deserialize)]
pub struct Program {
    path: OsString,
    /// Which of its file systems, if it has several.
    name: Option<OsString>,
    /// The executable that was started, which stays valid if the path is replaced or removed.
    file: Option<Held<File>>,
    pub release: Release,
}

impl Program {
    pub fn new(path: impl Into<OsString>, name: Option<OsString>) -> Program {
        Program { path: path.into(), name, file: None, release: Release::SameLayout }
    }

    /// Makes later spawns run the executable that `child` runs.
    pub fn pinned_to(self, child: &Child) -> Program {
        Program {
            file: File::open(format!("/proc/{}/exe", child.pid())).ok().map(Held::from),
            ..self
        }
    }

    fn executable(&self) -> PathBuf {
        self.file.as_ref().map_or(self.path.clone().into(), fd_path)
    }

    pub fn open(&self) -> io::Result<File> {
        File::open(self.executable())
    }

    pub fn command_line(&self) -> impl Iterator<Item = OsString> {
        let choice = self.name.iter().flat_map(|name| ["--fs".into(), name.clone()]);
        [self.path.clone(), "serve".into()].into_iter().chain(choice)
    }

    pub fn command(&self) -> Command {
        let mut command = Command::new(self.executable());
        command.arg0(&self.path).args(self.command_line().skip(1)).current_dir("/");
        command.stdout(Stdio::null()).stderr(Stdio::null());
        command
    }

    pub fn spawn(&self) -> Result<Child> {
        let (ours, theirs) = UnixStream::pair()?;
        let spawned = self.command().env_remove(ROLE).stdin(OwnedFd::from(theirs)).spawn();
        let mut child = spawned.with_context(|| format!("cannot run {}", self.path.display()))?;
        let connect = || Ok(Child::new(Link::to_server(ours)?, Some(Process::open(child.id())?)));
        connect().inspect_err(|_| _ = child.kill().and_then(|()| child.wait()))
    }
}

/// How a server has ended.
#[derive(Clone, Serialize, Deserialize)]
pub enum End {
    /// It exited by itself, and reported this outcome.
    Left(Result<(), String>),
    /// It died, and recovery failed for this reason.
    Lost(String),
    /// It died of this cause. A recovery may follow.
    Died(String),
}

/// A running server and the link to it. Dropping this kills the process.
#[derive(Serialize, Deserialize)]
pub struct Child {
    link: Link,
    /// `None` for a server in the foreground, which is a thread.
    process: Option<Process>,
    /// The number of the last order. The next supervisor must use none of them again.
    #[serde(skip, default = "unused_number")]
    orders: Cell<u64>,
    /// When it began to serve, by the monotonic clock.
    serving: Cell<Option<u64>>,
    has_given_status: Cell<bool>,
    /// If the link may stand within a message: the number of the next reply that can be found.
    skips_to: Cell<Option<u64>>,
    end: RefCell<Option<End>>,
}

fn unused_number() -> Cell<u64> {
    monotonic_ns().into()
}

impl Child {
    pub fn new(link: Link, process: Option<Process>) -> Child {
        let (orders, serving, has_given_status, skips_to, end) = Default::default();
        Child { link, process, orders, serving, has_given_status, skips_to, end }
    }

    pub fn is_thread(&self) -> bool {
        self.process.is_none()
    }

    pub fn pid(&self) -> u32 {
        self.process.as_ref().map_or_else(process::id, |it| it.pid)
    }

    pub fn has_served(&self) -> bool {
        self.serving.get().is_some()
    }

    /// For a server whose `Serving` an earlier supervisor may have received.
    pub fn assume_serving(&self) {
        self.serving.set(self.serving.get().or(Some(monotonic_ns())));
    }

    /// Whether it has answered a status request, which shows that it started well.
    pub fn has_given_status(&self) -> bool {
        self.has_given_status.get()
    }

    pub fn has_served_for(&self, time: Duration) -> bool {
        self.serving.get().is_some_and(|since| Duration::from_nanos(monotonic_ns() - since) >= time)
    }

    /// Sends an order that has no answer. If the server is gone, the next `receive` fails.
    pub fn notify(&self, order: &Order) {
        let _ = self.link.send(0, order, &[]);
    }

    pub fn order(&self, order: &Order, files: &[BorrowedFd]) {
        self.orders.set(self.orders.get() + 1);
        // If this fails, the next `receive` tells why.
        let _ = self.link.send(self.orders.get(), order, files);
    }

    /// The next answer to the last order, unless none comes in time.
    pub fn answer(&self, timeout: Option<Duration>) -> Result<Option<Received<Reply>>> {
        let started = Instant::now();
        loop {
            match self.receive(timeout.map(|timeout| timeout.saturating_sub(started.elapsed())))? {
                Some(late) if late.number != self.orders.get() => {}
                Some(Received { message: Reply::Refused(why), .. }) => bail!("{why}"),
                answer => return Ok(answer),
            }
        }
    }

    pub fn ask(
        &self,
        order: &Order,
        files: &[BorrowedFd],
        timeout: Option<Duration>,
    ) -> Result<Received<Reply>> {
        self.order(order, files);
        self.answer(timeout)?.context("it did not answer in time")
    }

    /// The next message from the server. This fails once the server has ended.
    pub fn receive(&self, timeout: Option<Duration>) -> Result<Option<Received<Reply>>> {
        if self.end.borrow().is_none() {
            let received = self.next_message(timeout);
            match received.as_ref().map(|it| it.as_ref().map(|it| &it.message)) {
                Ok(Some(Reply::Ended(error))) => {
                    self.set_end(End::Left(error.clone().map_or(Ok(()), Err)));
                }
                Ok(Some(Reply::Panicked(message))) => self.kill(message.clone()),
                Ok(reply) => {
                    match reply {
                        Some(Reply::Serving { .. }) => self.serving.set(Some(monotonic_ns())),
                        Some(Reply::Status(Some(_))) => self.has_given_status.set(true),
                        _ => {}
                    }
                    return received;
                }
                Err(error) => {
                    let status = self.reap().map(|status| format!(" ({status})"));
                    self.set_end(End::Died(format!("{error:#}{}", status.unwrap_or_default())));
                }
            }
        }
        Err(self.outcome().and_then(Result::err).unwrap_or_else(|| anyhow!("the mount has ended")))
    }

    fn next_message(&self, timeout: Option<Duration>) -> Result<Option<Received<Reply>>> {
        if let Some(number) = self.skips_to.get() {
            if !self.link.skip_to(number, timeout.unwrap_or_default())? {
                return Ok(None);
            }
            self.skips_to.set(None);
        }
        self.link.receive(timeout)
    }

    /// Has all that the server has sent so far ignored, since an earlier supervisor may have read a
    /// part of a message. The answer to an order marks where that ends. This one is always refused.
    pub fn skip_messages(&self) {
        let number = own_context().random() | 1 << 63;
        self.skips_to.set(Some(number));
        let _ = self.link.send(number, &Order::Accept, &[]);
    }

    pub fn is_skipping(&self) -> bool {
        self.skips_to.get().is_some()
    }

    /// Kills the server, and returns when all its I/O has ended.
    pub fn kill(&self, cause: String) {
        self.reap();
        self.set_end(End::Died(cause));
    }

    /// Kills the process and returns its status. A server that has served may have an
    /// [isolated](crate::isolated) thread that cannot end until a successor serves. So this waits only
    /// for the link to close, and reads the status from `/proc`.
    fn reap(&self) -> Option<ExitStatus> {
        let process = self.process.as_ref()?;
        if !self.has_served() || matches!(self.end(), Some(End::Left(_))) {
            return process.end();
        }
        process.kill().then(|| self.link.await_end())?;
        process.status()
    }

    pub fn set_end(&self, end: End) {
        self.end.replace(Some(end));
    }

    pub fn end(&self) -> Option<End> {
        self.end.borrow().clone()
    }

    pub fn outcome(&self) -> Option<Result<()>> {
        Some(match self.end()? {
            End::Left(Ok(())) => Ok(()),
            End::Left(Err(why)) | End::Lost(why) | End::Died(why) => Err(anyhow::Error::msg(why)),
        })
    }

    /// Gives up the link, and leaves the process to end by itself.
    pub fn release(mut self) -> Option<Process> {
        self.process.take()
    }
}

impl AsFd for Child {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.link.as_fd()
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.reap();
        if let Some(process) = self.process.take()
            && !process.ends_within(Some(Duration::ZERO))
        {
            // If no thread can be started, the process stays a zombie until the mount ends.
            let _ = thread::Builder::new().spawn(move || process.ends_within(None));
        }
    }
}
