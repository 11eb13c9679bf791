//! A process of the mount, which need not be a child of this one.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use rustix::process::{
    Pid, PidfdFlags, Signal, WaitId, WaitIdOptions, pidfd_open, pidfd_send_signal, waitid,
};
use serde::{Deserialize, Serialize};
use wappa_oplog::Held;
use wappa_os::process::stat;

use crate::link::readable;

/// Its descriptor is readable once it has ended.
#[derive(Serialize, Deserialize)]
pub struct Process {
    pub pid: u32,
    pidfd: Held,
}

impl Process {
    pub fn new(pid: u32, pidfd: OwnedFd) -> Process {
        Process { pid, pidfd: pidfd.into() }
    }

    pub fn open(pid: u32) -> io::Result<Process> {
        let id = Pid::from_raw(pid.cast_signed()).ok_or(io::ErrorKind::InvalidInput)?;
        Ok(Process::new(pid, pidfd_open(id, PidfdFlags::empty())?))
    }

    /// Returns false if it has been reaped already.
    pub fn kill(&self) -> bool {
        pidfd_send_signal(&self.pidfd, Signal::KILL).is_ok()
    }

    /// Of a process that is ending, and has not been reaped.
    pub fn status(&self) -> Option<ExitStatus> {
        stat(self.pid)?.exit_code.map(ExitStatus::from_raw)
    }

    /// Whether it ends in time. A child is then reaped.
    pub fn ends_within(&self, timeout: Option<Duration>) -> bool {
        let has_ended = self.is_over(timeout);
        if has_ended {
            let _ =
                waitid(WaitId::PidFd(self.as_fd()), WaitIdOptions::EXITED | WaitIdOptions::NOHANG);
        }
        has_ended
    }

    /// Kills it, waits for its end, and returns its status.
    pub fn end(&self) -> Option<ExitStatus> {
        let status = (self.kill() && self.is_over(None)).then(|| self.status()).flatten();
        self.ends_within(Some(Duration::ZERO));
        status
    }

    fn is_over(&self, timeout: Option<Duration>) -> bool {
        readable([self.as_fd()], timeout).is_ok_and(|[it]| it)
    }
}

impl AsFd for Process {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pidfd.as_fd()
    }
}
