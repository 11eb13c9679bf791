//! Passing a mount to another server. The requests that nobody has read just stay in the kernel.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use wappa::host::{pause_workers, resume_workers};
use wappa::{Context, Errno, Failure, FileSystem, Handover, State, SyncLevel, Takeover};
use wappa_core::Core;
use wappa_oplog::OpLog;

use crate::connection::{Connection, Settings};
use crate::parked::SavedRequest;
use crate::{Session, parked};

#[derive(Serialize, Deserialize)]
struct Saved {
    parked: Vec<SavedRequest>,
}

impl State for Saved {
    const NAME: &str = "wappa-fuse";
    const VERSION: u32 = 1;
}

impl Session {
    /// Calls [`FileSystem::prepare_handover`], and puts the op log in order, so that every release can
    /// continue it. [`resume`](Self::resume) ends that.
    pub fn prepare_handover(&self) -> Result<(), Failure> {
        let ring = &self.connection.log.ring;
        ring.allow_any_order(false);
        self.with_running(|fs, cx| {
            fs.prepare_handover(cx)?;
            if !ring.is_in_order() {
                fs.sync(cx, SyncLevel::Durable)?;
            }
            let refusal = || Failure::new(Errno::EBUSY, "a commit has not emptied the op log");
            ring.is_in_order().then_some(()).ok_or_else(refusal)
        })
    }

    /// Stops reading requests, waits for those that it has read and for this process's workers, and
    /// writes down the connection and the file system. Whatever the outcome, nothing more happens
    /// here until [`resume`](Self::resume).
    pub fn hand_over(&self, timeout: Duration, handover: &mut Handover) -> Result<(), Failure> {
        let started = Instant::now();
        if !self.core.gate.close(timeout) {
            return Err(Failure::new(Errno::ETIMEDOUT, "a call did not end in time"));
        }
        self.core.direct().iter().for_each(|direct| direct.before_handover(&self.core));
        if !pause_workers(timeout.saturating_sub(started.elapsed())) {
            return Err(Failure::new(Errno::ETIMEDOUT, "a worker's step did not end in time"));
        }
        self.connection.log.ring.hand_over();
        let save = |(unique, request)| {
            let is_interrupted = self.core.interrupt_deadline(unique).is_some();
            SavedRequest { unique, request, is_interrupted }
        };
        handover.put(&Saved { parked: self.pool.parked.list().into_iter().map(save).collect() })?;
        self.with_running(|fs, cx| fs.hand_over(cx, handover))
    }

    /// Has the requests served that the predecessor had parked.
    pub(crate) fn inherit_parked(&self) {
        for saved in &self.connection.inherited {
            if saved.is_interrupted {
                self.core.interrupt(saved.unique);
            }
            let request = parked::Request { bytes: saved.request.clone(), ..Default::default() };
            self.pool.parked.park(saved.unique, request);
            self.pool.parked.wake(saved.unique);
        }
    }

    /// Goes on serving after a handover that came to nothing.
    pub fn resume(&self) {
        self.connection.log.ring.allow_any_order(true);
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
        Ok(Connection { inherited: saved.parked, ..Connection::new(device, settings, log) })
    }
}
