//! Passing a mount to another server. The requests that nobody has read just stay in the kernel.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use wappa::host::{pause_workers, resume_workers};
use wappa::{Context, Errno, Failure, FileSystem, Handover, State, Takeover};
use wappa_core::Core;
use wappa_oplog::OpLog;

use crate::Session;
use crate::connection::{Connection, Settings};
use crate::lock_waits::Waiter;

#[derive(Serialize, Deserialize)]
struct Saved {
    lock_waiters: Vec<Waiter>,
}

impl State for Saved {
    const NAME: &str = "wappa-fuse";
    const VERSION: u32 = 1;
}

impl Session {
    /// Calls [`FileSystem::prepare_handover`].
    pub fn prepare_handover(&self) -> Result<(), Failure> {
        self.with_running(|fs, cx| fs.prepare_handover(cx))
    }

    /// Stops reading requests, waits for those that it has read and for this process's workers, and
    /// writes down the connection and the file system. Whatever the outcome, nothing more happens
    /// here until [`resume`](Self::resume).
    pub fn hand_over(&self, timeout: Duration, handover: &mut Handover) -> Result<(), Failure> {
        let started = Instant::now();
        if !self.core.gate.close(timeout) {
            return Err(Failure::new(Errno::ETIMEDOUT, "a call did not end in time"));
        }
        if !pause_workers(timeout.saturating_sub(started.elapsed())) {
            return Err(Failure::new(Errno::ETIMEDOUT, "a worker's step did not end in time"));
        }
        handover.put(&Saved { lock_waiters: self.connection.lock_waits.save() })?;
        self.with_running(|fs, cx| fs.hand_over(cx, handover))
    }

    /// Goes on serving after a handover that came to nothing.
    pub fn resume(&self) {
        resume_workers();
        self.core.gate.open();
    }

    /// Waits until the kernel has heard all that this server had to tell it. Once a successor
    /// serves, that is all that is left to do.
    pub fn retire(&self) {
        self.notifier.finish();
    }

    fn with_running(
        &self,
        call: impl FnOnce(&dyn FileSystem, &Context) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let call = |fs: &dyn FileSystem| {
            (!self.core.is_shut_down()).then(|| call(fs, &Core::own_context()))
        };
        let ended = || Err(Failure::new(Errno::EIO, "the mount has been shut down; unmount it"));
        self.core.with_fs(call).ok().flatten().unwrap_or_else(ended)
    }
}

impl Connection {
    /// The connection that another server has handed over.
    pub fn take_over(
        device: OwnedFd,
        settings: Settings,
        log: Arc<OpLog>,
        takeover: &Takeover,
    ) -> Result<Connection, Failure> {
        let saved: Saved = takeover.get()?;
        Ok(Connection {
            lock_waits: saved.lock_waiters.into(),
            ..Connection::new(device, settings, log)
        })
    }
}
