//! The block service over an image file or a block device, through the kernel's page cache.

use std::fs::File;
use std::io::{self, IoSlice};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed, Ordering::SeqCst};

use anyhow::Context;
use rustix::fs::FallocateFlags;
use rustix::io::ReadWriteFlags;
use rustix::ioctl::{Opcode, Setter, ioctl, opcode};
use wappa::block::{BlockDevice, Geometry};
use wappa::guard::{Flag, Guarded, GuardedMutex};
use wappa::{Errno, Result, Span};

use crate::{Image, lengthen, process};

const FILE_SECTOR_BYTES: u32 = 512;
/// An alignment in memory that suits `O_DIRECT` on all common devices.
const DIRECT_ALIGNMENT: usize = 4096;
const BLKDISCARD: Opcode = opcode::none(0x12, 119);

/// Lets a server see the device's I/O. A method that is given I/O must run it, and by default does
/// nothing else.
pub trait Monitor: Send + Sync + 'static {
    /// Runs I/O that may block for as long as the device likes.
    fn wait<T>(&self, io: impl FnOnce() -> T) -> T {
        io()
    }

    /// Runs a write to the page cache.
    fn write(&self, io: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        io()
    }

    /// Writes past the page cache if it knows a way, and returns whether it has.
    fn write_uncached(&self, _image: &File, _offset: u64, _data: &[u8]) -> bool {
        false
    }

    /// Runs I/O that makes data durable. If it fails, the device has failed for good.
    fn sync(&self, io: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        io()
    }

    /// Flushes the whole image. This is called inside [`sync`](Self::sync).
    fn flush(&self, image: &File) -> io::Result<()> {
        image.sync_data()
    }
}

impl Monitor for () {}

/// A [`BlockDevice`] that reads and writes an [`Image`].
pub struct ImageDevice<M = ()> {
    image: Image,
    sector_bytes: u32,
    /// Its size when it was last measured. It never falls.
    bytes: AtomicU64,
    /// Guarded copies of the image's descriptor and first size, which reveal a stray write to the
    /// fields above.
    identity: Guarded<(RawFd, u64)>,
    /// Whether it is all of the image, and so grows with that.
    is_whole: bool,
    /// Whether a flush has failed. Linux reports a lost write once and then forgets it, so no later
    /// flush can vouch for the image. Holding this also keeps a flush from succeeding beside the one
    /// that receives the report.
    failed: GuardedMutex<bool>,
    /// Whether anything has changed since the last flush began. Another server may have, at first.
    needs_flush: Flag,
    /// The image, opened again for `write_out`. Linux reports a lost write once to each open file, and
    /// `flush` must still get the error that `write_out` got.
    reopened: OnceLock<io::Result<File>>,
    /// The image with `O_DIRECT`, if its file system has that.
    uncached: OnceLock<Option<File>>,
    /// Whether it still belongs to another server.
    fenced: Flag,
    monitor: M,
}

impl ImageDevice {
    /// The whole of `image`.
    pub fn new(image: Image) -> anyhow::Result<ImageDevice> {
        let bytes = image.bytes().context("cannot measure the image")?;
        Ok(ImageDevice { is_whole: true, ..Self::with_size(image, bytes)? })
    }

    /// The first `bytes` of `image`, which must be that long by the time it is used.
    pub fn with_size(image: Image, bytes: u64) -> anyhow::Result<ImageDevice> {
        let mut sector_bytes = FILE_SECTOR_BYTES;
        if image.is_device() {
            sector_bytes = rustix::fs::ioctl_blksszget(image.file())?;
        }
        Ok(ImageDevice {
            identity: Guarded::new((image.file().as_raw_fd(), bytes)),
            image,
            sector_bytes,
            bytes: bytes.into(),
            is_whole: false,
            failed: GuardedMutex::new(false),
            needs_flush: Flag::new(true),
            reopened: OnceLock::new(),
            uncached: OnceLock::new(),
            fenced: Flag::new(false),
            monitor: (),
        })
    }

    /// The same device, with all its I/O passing through `monitor`.
    pub fn monitored_by<M: Monitor>(self, monitor: M) -> ImageDevice<M> {
        let ImageDevice { image, sector_bytes, bytes, identity, is_whole, failed, .. } = self;
        let ImageDevice { needs_flush, reopened, uncached, fenced, .. } = self;
        ImageDevice {
            image,
            sector_bytes,
            bytes,
            identity,
            is_whole,
            failed,
            needs_flush,
            reopened,
            uncached,
            fenced,
            monitor,
        }
    }
}

impl<M: Monitor> ImageDevice<M> {
    /// While a device is fenced, every change to it fails with `EROFS`.
    pub fn set_fenced(&self, fenced: bool) {
        self.fenced.store(fenced, Relaxed);
        self.note_change();
    }

    /// Whether a flush has failed.
    pub fn has_failed(&self) -> bool {
        *self.failed.lock()
    }

    /// The image under the device.
    pub fn image(&self) -> &Image {
        &self.image
    }

    fn verify(&self) {
        let (file, least) = *self.identity;
        let is_intact = file == self.image.file().as_raw_fd() && least <= self.bytes.load(Relaxed);
        assert!(is_intact, "a stray write has changed the device");
    }

    /// Notices if the image has grown.
    #[cold]
    fn measure(&self) -> Result<()> {
        if self.is_whole {
            let bytes = self.image.bytes().map_err(|error| self.log_error("measure", &error))?;
            self.bytes.fetch_max(bytes, Relaxed);
        }
        Ok(())
    }

    /// Returns how many of the bytes are in the image. The others pad its last sector.
    fn check(&self, offset: u64, len: u64) -> Result<u64> {
        self.verify();
        let end = offset.checked_add(len).ok_or(Errno::EIO)?;
        // The volume may have grown under another server since this one started.
        if end > self.geometry().bytes {
            self.measure()?;
        }
        let geometry = self.geometry();
        if end > geometry.padded_bytes() {
            return Err(Errno::EIO);
        }
        Ok(end.min(geometry.bytes).saturating_sub(offset))
    }

    fn check_change(&self, offset: u64, len: u64) -> Result<u64> {
        if self.fenced.load(Relaxed) { Err(Errno::EROFS) } else { self.check(offset, len) }
    }

    /// Returns `data` without the padding of the last sector, which can only hold zeros.
    fn check_write<'a>(&self, offset: u64, data: &'a [u8]) -> Result<&'a [u8]> {
        let (data, padding) = data.split_at(self.check_change(offset, data.len() as u64)? as usize);
        if padding.iter().all(|byte| *byte == 0) { Ok(data) } else { Err(Errno::EIO) }
    }

    /// Logs the error. Applications are told only that the device has failed or is full.
    fn log_error(&self, action: &str, error: &io::Error) -> Errno {
        let is_stray = matches!(error.raw_os_error(), Some(libc::EFAULT));
        assert!(!is_stray, "a stray write has changed the address of a buffer");
        log::error!("cannot {action} {}: {error}", self.image.path().display());
        match error.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Errno::ENOSPC,
            _ => Errno::EIO,
        }
    }

    /// Comes after a change, whatever its outcome.
    fn note_change(&self) {
        if !self.needs_flush.load(SeqCst) {
            self.needs_flush.store(true, SeqCst);
        }
    }

    fn durably(&self, action: impl FnOnce() -> io::Result<()>) -> Result<()> {
        let mut failed = self.failed.lock();
        if *failed {
            return Err(Errno::EIO);
        }
        self.verify();
        self.monitor.sync(action).map_err(|error| {
            *failed = true;
            self.log_error("flush", &error)
        })
    }
}

fn sync_range(file: &File, span: Span, how: u32) -> io::Result<()> {
    let (file, offset, len) = (file.as_raw_fd(), span.offset as i64, span.len as i64);
    // SAFETY: the call takes no pointer, and the descriptor is open.
    match unsafe { libc::sync_file_range(file, offset, len, how) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Whether a write to the image has been lost since `file` was opened. This writes nothing.
pub fn has_lost_a_write(file: &File) -> bool {
    let lost = |error: io::Error| matches!(error.raw_os_error(), Some(libc::EIO | libc::ENOSPC));
    sync_range(file, Span::new(0, 1), libc::SYNC_FILE_RANGE_WAIT_BEFORE).is_err_and(lost)
}

impl<M: Monitor> BlockDevice for ImageDevice<M> {
    fn geometry(&self) -> Geometry {
        Geometry::new(self.bytes.load(Relaxed), self.sector_bytes)
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let len = self.check(offset, buffer.len() as u64)?;
        let (buffer, padding) = buffer.split_at_mut(len as usize);
        padding.fill(0);
        let read = self.monitor.wait(|| self.image.file().read_exact_at(buffer, offset));
        read.map_err(|error| self.log_error("read", &error))
    }

    /// The kernel writes the span's dirty pages out first.
    fn read_direct(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let path = || process::fd_path(self.image.file());
        let open = || File::options().read(true).custom_flags(libc::O_DIRECT).open(path()).ok();
        let is_whole = self.check(offset, buffer.len() as u64)? == buffer.len() as u64;
        let Some(file) = self.uncached.get_or_init(open).as_ref().filter(|_| is_whole) else {
            return self.read(offset, buffer);
        };
        let mut space = vec![0; buffer.len() + DIRECT_ALIGNMENT];
        let start = space.as_ptr().addr().wrapping_neg() % DIRECT_ALIGNMENT;
        let aligned = &mut space[start..][..buffer.len()];
        match self.monitor.wait(|| file.read_exact_at(aligned, offset)) {
            Ok(()) => buffer.copy_from_slice(aligned),
            // An image file may lie on a device with larger sectors than ours.
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => {
                self.read(offset, buffer)?
            }
            Err(error) => return Err(self.log_error("read", &error)),
        }
        Ok(())
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<()> {
        let data = self.check_write(offset, data)?;
        let written = self.monitor.write(|| self.image.file().write_all_at(data, offset));
        self.note_change();
        written.map_err(|error| self.log_error("write", &error))
    }

    fn write_direct(&self, offset: u64, data: &[u8]) -> Result<()> {
        if self.monitor.write_uncached(self.image.file(), offset, self.check_write(offset, data)?) {
            self.note_change();
            return Ok(());
        }
        self.write(offset, data)?;
        self.write_out(Span::new(offset, data.len() as u64))
    }

    fn flush(&self) -> Result<()> {
        self.durably(|| {
            if !self.needs_flush.load(SeqCst) {
                return Ok(());
            }
            self.needs_flush.store(false, SeqCst);
            self.monitor.flush(self.image.file())
        })
    }

    fn write_through(&self, offset: u64, data: &[u8]) -> Result<()> {
        let data = self.check_write(offset, data)?;
        self.durably(|| {
            let (file, slices) = (self.image.file(), [IoSlice::new(data)]);
            let done = match rustix::io::pwritev2(file, &slices, offset, ReadWriteFlags::DSYNC) {
                Ok(done) if done == data.len() => return Ok(()),
                Ok(done) => done,
                Err(rustix::io::Errno::INTR | rustix::io::Errno::OPNOTSUPP) => 0,
                Err(error) => return Err(error.into()),
            };
            file.write_all_at(&data[done..], offset + done as u64)?;
            file.sync_data()
        })
    }

    fn write_out(&self, span: Span) -> Result<()> {
        let reopened =
            self.reopened.get_or_init(|| File::open(process::fd_path(self.image.file())));
        let file = reopened.as_ref().map_err(|error| self.log_error("reopen", error))?;
        let how = libc::SYNC_FILE_RANGE_WAIT_BEFORE
            | libc::SYNC_FILE_RANGE_WRITE
            | libc::SYNC_FILE_RANGE_WAIT_AFTER;
        self.monitor
            .wait(|| sync_range(file, span, how))
            .map_err(|error| self.log_error("write", &error))
    }

    fn discard(&self, span: Span) -> Result<()> {
        self.check_change(span.offset, span.len)?;
        let file = self.image.file();
        let discard = || {
            if self.image.is_device() {
                // SAFETY: `BLKDISCARD` reads an offset and a length, of 64 bits each.
                unsafe { ioctl(file, Setter::<BLKDISCARD, _>::new([span.offset, span.len])) }
            } else {
                let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
                rustix::fs::fallocate(file, punch, span.offset, span.len)
            }
        };
        let mut outcome = self.monitor.wait(discard);
        // A device that a mount has claimed refuses while its cache has dirty pages in the span.
        if outcome == Err(rustix::io::Errno::BUSY) {
            self.write_out(span)?;
            outcome = self.monitor.wait(discard);
        }
        self.note_change();
        match outcome {
            Ok(()) => Ok(()),
            Err(rustix::io::Errno::BUSY) => Err(Errno::EBUSY),
            Err(rustix::io::Errno::OPNOTSUPP) => Err(Errno::EOPNOTSUPP),
            Err(error) => Err(self.log_error("discard a part of", &error.into())),
        }
    }

    fn is_sparse(&self) -> bool {
        self.image.is_sparse()
    }

    fn enlarge(&self, bytes: u64) -> Result<()> {
        self.measure()?;
        if bytes <= self.geometry().bytes {
            return Ok(());
        }
        if self.image.is_device() || !self.is_whole {
            return Err(Errno::ENOSPC);
        }
        self.check_change(0, 0)?;
        self.monitor.wait(|| lengthen(self.image.file(), bytes)).map_err(|error| {
            let errno = self.log_error("lengthen", &error);
            if error.kind() == io::ErrorKind::FileTooLarge { Errno::EFBIG } else { errno }
        })?;
        self.note_change();
        self.measure()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::Use;

    fn device(usage: Use) -> ImageDevice {
        let file = tempfile::NamedTempFile::new().unwrap();
        file.as_file().set_len(8192 + 100).unwrap();
        ImageDevice::new(Image::open(file.path(), usage).unwrap()).unwrap()
    }

    #[test]
    fn what_is_written_is_read_until_it_is_discarded() {
        let (device, mut block) = (device(Use::Write), [0; 4096]);
        device.write_through(4096, &[7; 4096]).unwrap();
        device.read(4096, &mut block).unwrap();
        assert_eq!(block, [7; 4096]);
        device.discard(Span::new(4096, 4096)).unwrap();
        device.read(4096, &mut block).unwrap();
        assert_eq!(block, [0; 4096]);
    }

    #[test]
    fn a_direct_read_sees_cached_writes_at_any_alignment() {
        let (device, mut space) = (device(Use::Write), [0; 4097]);
        device.write(512, &[7; 4096]).unwrap();
        device.read_direct(512, &mut space[1..]).unwrap();
        assert_eq!(space[1..], [7; 4096]);
        device.read_direct(8192, &mut space[..512]).unwrap();
        assert_eq!(space[..512], [0; 512]);
        assert_eq!(device.read_direct(8192, &mut space[1..]), Err(Errno::EIO));
    }

    #[test]
    fn an_image_never_grows() {
        let device = device(Use::Write);
        assert_eq!(device.write(8192, &[0; 1024]), Err(Errno::EIO));
        assert_eq!(device.write(8192, &[7; 512]), Err(Errno::EIO));
        device.write(8192, &[0; 512]).unwrap();
        assert_eq!(device.image().bytes().unwrap(), 8192 + 100);
    }

    #[test]
    fn a_second_device_follows_the_one_that_enlarges_the_image() {
        let (first, mut block) = (device(Use::Write), [0; 4096]);
        let file = first.image().file().try_clone().unwrap();
        let standby = ImageDevice::new(Image::inherit(file, false).unwrap()).unwrap();
        first.set_fenced(true);
        assert_eq!(first.enlarge(1 << 20), Err(Errno::EROFS));
        first.set_fenced(false);
        first.enlarge(1 << 20).unwrap();
        first.write(8192, &[7; 4096]).unwrap();
        standby.read(8192, &mut block).unwrap();
        assert_eq!((block, standby.geometry().bytes), ([7; 4096], 1 << 20));
    }

    #[test]
    fn the_last_partial_sector_is_read_and_padded() {
        let (device, mut sector) = (Arc::new(device(Use::Write)), [9; 512]);
        device.image().file().write_all_at(&[7; 100], 8192).unwrap();
        assert_eq!(device.geometry().bytes, 8192 + 100);
        device.read(8192, &mut sector).unwrap();
        assert_eq!(sector[..], [&[7; 100][..], &[0; 412]].concat());

        let cache = wappa::block::BufferCache::new(device, 4096, 0).unwrap();
        assert_eq!(*cache.read(2).unwrap(), [&[7; 100][..], &[0; 3996]].concat());
        assert_eq!(cache.modify(2).err(), Some(Errno::EINVAL));
        assert_eq!(cache.read(3).err(), Some(Errno::EINVAL));
    }

    #[test]
    fn an_image_opened_for_reading_cannot_be_written() {
        assert_eq!(device(Use::Read).write(0, &[0; 512]), Err(Errno::EIO));
    }

    #[test]
    fn only_a_change_makes_the_next_flush_reach_the_image() {
        struct Counter(AtomicU64);
        impl Monitor for Counter {
            fn flush(&self, _: &File) -> io::Result<()> {
                self.0.fetch_add(1, Relaxed);
                Ok(())
            }
        }
        let device = device(Use::Write).monitored_by(Counter(0.into()));
        let changes: [&dyn Fn() -> Result<()>; 6] = [
            &|| Ok(()),
            &|| {
                device.set_fenced(false);
                Ok(())
            },
            &|| device.write(0, &[1; 512]),
            &|| device.write_direct(0, &[2; 512]),
            &|| device.discard(Span::new(0, 4096)),
            &|| device.enlarge(1 << 20),
        ];
        for (count, change) in (1..).zip(changes) {
            change().and_then(|()| device.flush()).and_then(|()| device.flush()).unwrap();
            assert_eq!(device.monitor.0.load(Relaxed), count);
        }
    }

    #[test]
    fn a_failed_flush_stays_failed() {
        let device = device(Use::Write);
        assert_eq!(device.durably(|| Err(io::Error::other("lost"))), Err(Errno::EIO));
        assert_eq!(device.flush(), Err(Errno::EIO));
        assert_eq!(device.write_through(0, &[0; 512]), Err(Errno::EIO));
    }
}
