//! A server, as its supervisor sees it.

use std::cell::{Cell, RefCell};
use std::ffi::OsString;
use std::fs::{self, File};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{self, Command, ExitStatus, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use wappa_os::process::fd_path;

use crate::link::{Link, Order, Received, Report};

/// A server program.
pub struct Program {
    path: PathBuf,
    /// Which of its file systems, if it has several.
    name: Option<OsString>,
    /// What has been run, whatever has become of the path since.
    file: Option<File>,
}

impl Program {
    pub fn new(path: impl Into<PathBuf>, name: Option<OsString>) -> Program {
        Program { path: path.into(), name, file: None }
    }

    /// The very code that `child` runs.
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
    /// By its own account.
    Left(Result<(), String>),
    /// With no successor, for this reason.
    Lost(String),
    /// Of this cause, in the middle of its work.
    Died(String),
}

/// Dropping it kills the process.
pub struct Child {
    link: Link,
    /// A server in the foreground is a thread.
    process: RefCell<Option<process::Child>>,
    orders: Cell<u64>,
    /// Since when it serves.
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

    /// Whether it was seen to be well, after it had begun to serve.
    pub fn has_given_status(&self) -> bool {
        self.has_given_status.get()
    }

    pub fn has_served_for(&self, time: Duration) -> bool {
        self.serving.get().is_some_and(|since| since.elapsed() >= time)
    }

    /// Gives an order that has no answer. If the server is gone, that shows soon enough.
    pub fn tell(&self, order: &Order) {
        let _ = self.link.send(0, order, &[]);
    }

    pub fn order(&self, order: &Order, files: &[BorrowedFd]) {
        self.orders.set(self.orders.get() + 1);
        // If this fails, the server's last words say more.
        let _ = self.link.send(self.orders.get(), order, files);
    }

    /// The next answer to the last order, unless none comes in time.
    pub fn answer(&self, timeout: Option<Duration>) -> Result<Option<Received<Report>>> {
        let started = Instant::now();
        loop {
            match self.hear(timeout.map(|timeout| timeout.saturating_sub(started.elapsed())))? {
                Some(late) if late.number != self.orders.get() => {}
                Some(Received { message: Report::Refused(why), .. }) => bail!("{why}"),
                answer => return Ok(answer),
            }
        }
    }

    pub fn ask(
        &self,
        order: &Order,
        files: &[BorrowedFd],
        timeout: Option<Duration>,
    ) -> Result<Received<Report>> {
        self.order(order, files);
        self.answer(timeout)?.context("it did not answer in time")
    }

    /// The next report. It fails once the server has ended.
    pub fn hear(&self, timeout: Option<Duration>) -> Result<Option<Received<Report>>> {
        if self.end.borrow().is_none() {
            let heard = self.link.receive(timeout);
            match heard.as_ref().map(|it| it.as_ref().map(|it| &it.message)) {
                Ok(Some(Report::Ended(complaint))) => {
                    self.pronounce(End::Left(complaint.clone().map_or(Ok(()), Err)));
                }
                Ok(Some(Report::Panicked(account))) => self.kill(account.clone()),
                Ok(report) => {
                    match report {
                        Some(Report::Serving { .. }) => self.serving.set(Some(Instant::now())),
                        Some(Report::Status(Some(_))) => self.has_given_status.set(true),
                        _ => {}
                    }
                    return heard;
                }
                Err(error) => {
                    let status = self.reap().map(|status| format!(" ({status})"));
                    self.pronounce(End::Died(format!("{error:#}{}", status.unwrap_or_default())));
                }
            }
        }
        Err(self.outcome().and_then(Result::err).unwrap_or_else(|| anyhow!("the mount has ended")))
    }

    /// Returns when all the process's I/O has ended.
    pub fn kill(&self, cause: String) {
        self.reap();
        self.pronounce(End::Died(cause));
    }

    /// A server that has served may leave a thread [behind](crate::apart) until its successor does.
    fn reap(&self) -> Option<ExitStatus> {
        let mut process = self.process.borrow_mut();
        let process = process.as_mut()?;
        process.kill().ok()?;
        if !self.has_served() || matches!(self.end(), Some(End::Left(_))) {
            return process.wait().ok();
        }
        self.link.await_end();
        let stat = fs::read_to_string(format!("/proc/{}/stat", process.id())).ok()?;
        stat.split_whitespace().next_back()?.parse().ok().map(ExitStatus::from_raw)
    }

    pub fn pronounce(&self, end: End) {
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
            // Without a thread it stays a zombie, until the mount ends.
            let _ = thread::Builder::new().spawn(move || process.wait());
        }
    }
}

pub fn end(process: &mut process::Child) {
    // These fail only if it has been waited for already.
    let _ = process.kill().and_then(|()| process.wait());
}
