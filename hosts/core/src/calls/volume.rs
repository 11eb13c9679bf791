//! The calls on the whole volume.

use std::sync::atomic::Ordering::Relaxed;

use wappa::{Ino, Result, StatFs, SyncLevel};

use crate::Request;

impl Request<'_> {
    /// How full the volume is, once the files that have been deleted are gone.
    pub fn statfs(&self) -> Result<StatFs> {
        self.await_forgets();
        self.fs.statfs(self.cx)
    }

    /// Makes everything durable.
    pub fn sync(&self) -> Result<()> {
        self.await_forgets();
        self.fs.sync(self.cx, SyncLevel::Durable)
    }

    /// Makes a directory's entries durable. The top directory stands for the whole volume.
    pub fn fsyncdir(&self, dir: Ino, data_only: bool) -> Result<()> {
        if dir == Ino::ROOT && !self.core.policy.is_stateless {
            return self.sync();
        }
        self.fs.fsyncdir(self.cx, dir, data_only)
    }

    /// Commits, and then stops writing for good. `ino` is the file that the ioctl came through.
    pub fn shut_down(&self, ino: Ino) {
        self.lock_with_paths(ino);
        if let Err(errno) = self.sync() {
            log::warn!("cannot commit before shutting down: {errno}");
        }
        self.core.log.mark_failed();
        self.core.is_shut_down.store(true, Relaxed);
        self.fs.shutdown(self.cx);
    }
}
