//! A [view](wappa::FileSystem::open_view) of a mounted volume, as a read-only device.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use wappa::block::{BlockDevice, Geometry};
use wappa::host::{IOCTL_BYTES, Maintenance, unpack};
use wappa::{Errno, Result};
use wappa_os::process::own_context;

use crate::mounted::Mounted;

pub struct View {
    mount: Arc<Mounted>,
    number: u64,
    bytes: u64,
    is_lost: AtomicBool,
}

impl View {
    pub fn open(mount: Arc<Mounted>) -> Result<Arc<View>> {
        let number = own_context().random();
        let bytes = unpack(&mount.maintain(Maintenance::OpenView(number))?)?;
        Ok(Arc::new(View { mount, number, bytes, is_lost: false.into() }))
    }

    /// Fails with `ESTALE` if a read has failed because the mount had given the view up.
    pub fn close(&self) -> Result<()> {
        match self.mount.maintain(Maintenance::CloseView(self.number)) {
            _ if self.is_lost.load(Relaxed) => Err(Errno::ESTALE),
            Ok(_) | Err(Errno::ESTALE) => Ok(()),
            Err(errno) => Err(errno),
        }
    }
}

impl BlockDevice for View {
    fn geometry(&self) -> Geometry {
        Geometry::new(self.bytes, IOCTL_BYTES as u32)
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        for (offset, part) in (offset..).step_by(IOCTL_BYTES).zip(buffer.chunks_mut(IOCTL_BYTES)) {
            let read = self.mount.maintain(Maintenance::ReadView { view: self.number, offset });
            self.is_lost.fetch_or(matches!(read, Err(Errno::ESTALE | Errno::EINTR)), Relaxed);
            part.copy_from_slice(&read?[..part.len()]);
        }
        Ok(())
    }

    fn write(&self, _: u64, _: &[u8]) -> Result<()> {
        Err(Errno::EROFS)
    }

    fn flush(&self) -> Result<()> {
        Ok(())
    }
}
