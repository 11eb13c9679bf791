//! The device that a new volume is made on.
//!
//! It is resized and erased when it is first changed, and reads as zeros until then, so a refusal
//! changes nothing. Its head, where volumes bear their mark, stays in memory until the rest is
//! durable. So a `mkfs` that is killed leaves nothing that passes for a volume, and needs no flushes
//! on the way.

use std::io;
use std::ops::Range;
use std::sync::OnceLock;

use wappa::block::{BlockDevice, Geometry};
use wappa::{Errno, Result, Span, sync::Mutex};
use wappa_os::ImageDevice;

use crate::contents;

const HEAD_BYTES: u64 = 128 << 10;

pub struct Blank {
    device: ImageDevice,
    /// How long the file is to be.
    bytes: u64,
    erase: bool,
    cleared: OnceLock<io::Result<()>>,
    head: Mutex<Vec<u8>>,
}

impl Blank {
    pub fn new(device: ImageDevice, bytes: u64, erase: bool) -> Blank {
        let head = Mutex::new(vec![0; device.geometry().bytes.min(HEAD_BYTES) as usize]);
        Blank { device, bytes, erase, cleared: OnceLock::new(), head }
    }

    /// Why the image could not be made blank.
    pub fn error(&self) -> Option<&io::Error> {
        self.cleared.get()?.as_ref().err()
    }

    /// Makes the volume durable, and then recognisable.
    pub fn finish(&self) -> Result<()> {
        let device = self.cleared()?;
        device.flush()?;
        device.write_through(0, &self.head.lock())
    }

    /// Erases what has been written, if anything has. Returns whether it had.
    pub fn abandon(&self) -> io::Result<bool> {
        let is_changed = self.cleared.get().is_some_and(io::Result::is_ok);
        if is_changed { contents::erase(self.device.image()).map(|()| true) } else { Ok(false) }
    }

    fn cleared(&self) -> Result<&ImageDevice> {
        let image = self.device.image();
        let outcome = self.cleared.get_or_init(|| {
            // Resizing comes first, since it is what can fail.
            if !image.is_device() {
                image.file().set_len(self.bytes)?;
            }
            if self.erase {
                contents::erase(image)?;
                image.file().sync_data()?;
            }
            Ok(())
        });
        outcome.as_ref().map(|()| &self.device).map_err(|_| Errno::EIO)
    }

    /// The part of the head that a transfer starts with. It may be empty.
    fn in_head(&self, offset: u64, len: u64) -> Range<usize> {
        let limit = self.geometry().bytes.min(HEAD_BYTES);
        offset.min(limit) as usize..offset.saturating_add(len).min(limit) as usize
    }
}

impl BlockDevice for Blank {
    fn geometry(&self) -> Geometry {
        self.device.geometry()
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        if self.cleared.get().is_none() {
            buffer.fill(0);
            return Ok(());
        }
        let held = self.in_head(offset, buffer.len() as u64);
        let (head, rest) = buffer.split_at_mut(held.len());
        head.copy_from_slice(&self.head.lock()[held]);
        self.cleared()?.read(offset + head.len() as u64, rest)
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<()> {
        let held = self.in_head(offset, data.len() as u64);
        let (head, rest) = data.split_at(held.len());
        self.cleared()?.write(offset + head.len() as u64, rest)?;
        self.head.lock()[held].copy_from_slice(head);
        Ok(())
    }

    fn flush(&self) -> Result<()> {
        Ok(())
    }

    fn discard(&self, span: Span) -> Result<()> {
        self.cleared()?.discard(span)?;
        self.head.lock()[self.in_head(span.offset, span.len)].fill(0);
        Ok(())
    }
}
