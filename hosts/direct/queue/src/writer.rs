//! Writes that go to an NVMe drive as commands, past the page cache and the block layer.
//!
//! They use an ioctl and not io_uring, since a process that dies waits for its ioctls but not for
//! its rings. A dead server's write could otherwise land on top of its successor's.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};

use crate::Span;
use crate::device::is_uncached;
use crate::nvme::Namespace;
use crate::sysfs::Disk;

/// Sends writes to the NVMe namespace under a block device.
pub struct Writer {
    /// The block device, for its page cache and its size.
    device: File,
    namespace: Namespace,
}

impl Writer {
    /// A writer for `device`, if that is on an NVMe drive to which this process may send commands.
    pub fn of(device: &File) -> Option<Writer> {
        let metadata = device.metadata().ok().filter(|it| it.file_type().is_block_device())?;
        let disk = Disk::numbered(metadata.rdev()).filter(|it| it.number("ro") == Some(0))?;
        let namespace = Namespace::of(&disk, true)?;
        // A duplicate would share the image's lock and position.
        let device = File::open(format!("/proc/self/fd/{}", device.as_raw_fd())).ok()?;
        Some(Writer { device, namespace })
    }

    /// Writes `data`, and returns whether that has worked. If not, the caller must write it through
    /// the page cache. A flush of the block device makes it durable.
    pub fn write(&self, address: u64, data: &[u8]) -> bool {
        let span = Span { address, len: data.len() };
        // Nothing else keeps a command within its partition.
        let fits = |bytes: io::Result<u64>| bytes.is_ok_and(|bytes| span.lies_within(bytes));
        // Readahead may bring the old bytes into the page cache meanwhile, hence the second look.
        fits((&self.device).seek(SeekFrom::End(0)))
            && is_uncached(&self.device, span)
            && self.namespace.write(address, data)
            && is_uncached(&self.device, span)
    }
}
