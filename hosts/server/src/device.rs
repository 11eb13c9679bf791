//! A server's block device, which tells the supervisor of slow I/O and failed flushes through the op log.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::sync::{Arc, OnceLock};

use wappa_oplog::{OpLog, faults};
use wappa_os::{ImageDevice, Monitor};
use wappa_queue::Writer;

use crate::isolated;

pub type ServerDevice = ImageDevice<Supervised>;

pub struct Supervised {
    log: Arc<OpLog>,
    /// The image, opened again for background flushes. Linux reports a lost write once to each open
    /// file, so a flush that outlives this server must not use the one that the successor inherits.
    background: Option<File>,
    passthrough: OnceLock<Option<Writer>>,
}

pub fn supervised(device: ImageDevice, log: Arc<OpLog>) -> ServerDevice {
    let background = wappa_os::reopen(device.image().file()).ok();
    device.monitored_by(Supervised { log, background, passthrough: OnceLock::new() })
}

impl Monitor for Supervised {
    fn wait<T>(&self, io: impl FnOnce() -> T) -> T {
        self.log.on_device(io)
    }

    fn write(&self, io: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        let written = self.wait(io);
        faults::point();
        written
    }

    fn write_uncached(&self, image: &File, offset: u64, data: &[u8]) -> bool {
        let Some(writer) = self.passthrough.get_or_init(|| Writer::of(image)) else { return false };
        let is_written = self.wait(|| writer.write(offset, data));
        faults::point();
        is_written
    }

    fn sync(&self, io: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        faults::point();
        self.wait(io).inspect_err(|_| self.log.mark_failed())
    }

    /// No application waits for a background flush, so a recovery should not have to either. Such a
    /// flush therefore runs on a thread that may outlive this server, if a thread can be started.
    fn flush(&self, image: &File) -> io::Result<()> {
        let is_awaited = self.log.in_flight.has_own();
        let Some(file) = self.background.as_ref().filter(|_| !is_awaited) else {
            return image.sync_data();
        };
        match isolated::run(file.as_fd(), || file.sync_data()) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => image.sync_data(),
            flushed => flushed,
        }
    }
}
