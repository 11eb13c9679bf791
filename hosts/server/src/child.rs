//! A server, as its supervisor sees it.

use std::cell::{Cell, RefCell};
use std::ffi::OsString;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{self, Command, ExitStatus, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use wappa_os::process::{fd_path, stat};

use crate::link::{Link, Order, Received, Reply};

/// A server program.
pub struct Program {
    path: PathBuf,
    /// Which of its file systems, if it has several.
    name: Option<OsString>,
    /// The executable that was started, which stays valid if the path is replaced or removed.
    file: Option<File>,
}

impl Program {
    pub fn new(path: impl Into<PathBuf>, name: Option<OsString>) -> Program {
        Program { path: path.into(), name, file: None }
    }

    /// Makes later spawns run the executable that `child` runs.
    pub fn pinned_to(self, child: &Child) -> Program {
        Program { file: File::open(format!("/proc/{}/exe", child.pid())).ok(), ..self }
    }

    pub fn spawn(&self) -> Result<Child> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut command = Command::new(self.file.as_ref().map_or(self.path.clone(), fd_path));
        command.arg0(&self.path).arg("serve");
        command.args(self.name.iter().flat_map(|name| ["--fs".as_ref(), name.as_os_str()]));
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null());
        let spawned = command.current_dir("/").spawn();
        drop(command);
        let mut process = spawned.with_context(|| format!("cannot run {}", self.path.display()))?;
        let link = Link::to_server(ours).inspect_err(|_| end(&mut process))?;
        Ok(Child::new(link, Some(process)))
    }
}

/// How a server has ended.
#[derive(Clone)]
pub enum End {
    /// It exited by itself, and reported this outcome.
    Left(Result<(), String>),
    /// It died, and recovery failed for this reason.
    Lost(String),
    /// It died of this cause. A recovery may follow.
    Died(String),
}

/// A running server and the link to it. Dropping this kills the process.
pub struct Child {
    link: Link,
    /// `None` for a server in the foreground, which is a thread.
    process: RefCell<Option<process::Child>>,
    orders: Cell<u64>,
    /// When it began to serve.
    serving: Cell<Option<Instant>>,
    has_given_status: Cell<bool>,
    end: RefCell<Option<End>>,
}

impl Child {
    pub fn new(link: Link, process: Option<process::Child>) -> Child {
        let (orders, serving, has_given_status, end) = Default::default();
        Child { link, process: process.into(), orders, serving, has_given_status, end }
    }

    pub fn is_thread(&self) -> bool {
        self.process.borrow().is_none()
    }

    pub fn pid(&self) -> u32 {
        self.process.borrow().as_ref().map_or_else(process::id, process::Child::id)
    }

    pub fn has_served(&self) -> bool {
        self.serving.get().is_some()
    }

    /// Whether it has answered a status request, which shows that it started well.
    pub fn has_given_status(&self) -> bool {
        self.has_given_status.get()
    }

    pub fn has_served_for(&self, time: Duration) -> bool {
        self.serving.get().is_some_and(|since| since.elapsed() >= time)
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
            let received = self.link.receive(timeout);
            match received.as_ref().map(|it| it.as_ref().map(|it| &it.message)) {
                Ok(Some(Reply::Ended(error))) => {
                    self.set_end(End::Left(error.clone().map_or(Ok(()), Err)));
                }
                Ok(Some(Reply::Panicked(message))) => self.kill(message.clone()),
                Ok(reply) => {
                    match reply {
                        Some(Reply::Serving { .. }) => self.serving.set(Some(Instant::now())),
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

    /// Kills the server, and returns when all its I/O has ended.
    pub fn kill(&self, cause: String) {
        self.reap();
        self.set_end(End::Died(cause));
    }

    /// Kills the process and returns its status. A server that has served may have an
    /// [isolated](crate::isolated) thread that cannot end until a successor serves. So this waits only
    /// for the link to close, and reads the status from `/proc`.
    fn reap(&self) -> Option<ExitStatus> {
        let mut process = self.process.borrow_mut();
        let process = process.as_mut()?;
        process.kill().ok()?;
        if !self.has_served() || matches!(self.end(), Some(End::Left(_))) {
            return process.wait().ok();
        }
        self.link.await_end();
        stat(process.id())?.exit_code.map(ExitStatus::from_raw)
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
    pub fn release(self) -> Option<process::Child> {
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
        if let Some(mut process) = self.process.take()
            && matches!(process.try_wait(), Ok(None))
        {
            // If no thread can be started, the process stays a zombie until the mount ends.
            let _ = thread::Builder::new().spawn(move || process.wait());
        }
    }
}

pub fn end(process: &mut process::Child) {
    // These fail only if it has been waited for already.
    let _ = process.kill().and_then(|()| process.wait());
}
