//! Opening and locking an image file or a block device.
//!
//! Every Wappa tool holds a `flock` on what it uses, which is shared if it only reads a file. Other
//! users show in two more ways: the kernel's claim on a block device, and a loop device on a file.

use std::fs::{self, File, TryLockError};
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::fs::{Advice, FallocateFlags, OFlags, fallocate, major, minor};
use rustix::process::{Resource, getrlimit};
use wappa::block::BlockDevice;

use crate::{ImageDevice, loop_device, mount_table, process};

/// A server that was just killed holds its image for a moment.
const LOCK_TIMEOUT: Duration = Duration::from_secs(1);
/// Udev holds a disk while its rules run, which takes seconds during a boot.
const UDEV_TIMEOUT: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_millis(10);

/// What an image is opened for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Use {
    /// Reading only.
    Read,
    /// Reading and writing.
    Write,
}

/// An image file or a block device that nobody else writes, and that nobody reads if we may write.
pub struct Image {
    path: PathBuf,
    file: File,
    usage: Use,
    /// For a block device, the kernel's claim. It is a second descriptor so that it can pass to a
    /// mount while the lock stays.
    claim: Option<File>,
    is_device: bool,
}

impl Image {
    /// Opens and locks `path`, or says who has it.
    pub fn open(path: &Path, usage: Use) -> Result<Image> {
        let shown = path.display();
        let kind = match fs::metadata(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                bail!("{shown} does not exist; check the path, or make it with `wappa mkfs`")
            }
            found => found.with_context(|| format!("cannot open {shown}"))?.file_type(),
        };
        let is_device = kind.is_block_device();
        ensure!(
            is_device || kind.is_file(),
            "{shown} is neither a regular file nor a block device; name the image"
        );
        let file = File::options().read(true).write(usage == Use::Write).open(path);
        let file = file.with_context(|| match usage {
            Use::Read => format!("cannot open {shown}"),
            Use::Write => format!("cannot open {shown} for writing"),
        })?;
        let mut image =
            Image { path: fs::canonicalize(path)?, file, usage, claim: None, is_device };
        let started = Instant::now();
        while !image.try_take().with_context(|| format!("cannot lock {shown}"))? {
            let waited = started.elapsed();
            if waited > LOCK_TIMEOUT && (waited > UDEV_TIMEOUT || !image.is_only_probed()) {
                return Err(image.in_use(path));
            }
            thread::sleep(RETRY);
        }
        if is_device {
            // The next sync would report a lost write of the last mount's, if that never asked.
            let _ = image.file.sync_data();
            // A mount in the kernel writes past the device's cache, and leaves it stale.
            rustix::fs::fadvise(&image.file, 0, None, Advice::DontNeed)?;
        }
        Ok(image)
    }

    /// The image that a supervisor has opened and passed on.
    pub fn inherit(file: File, read_only: bool) -> io::Result<Image> {
        let path = fs::read_link(process::fd_path(&file))?;
        let is_device = file.metadata()?.file_type().is_block_device();
        let usage = if read_only { Use::Read } else { Use::Write };
        Ok(Image { path, file, usage, claim: None, is_device })
    }

    /// The canonical path.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The open file, which holds the lock.
    pub fn file(&self) -> &File {
        &self.file
    }

    /// Whether it is a block device.
    pub fn is_device(&self) -> bool {
        self.is_device
    }

    /// Removes and returns a block device's claim, which must be dropped just before the device is
    /// mounted.
    pub fn take_claim(&mut self) -> Option<File> {
        self.claim.take()
    }

    /// A block device over the image, with no monitor. The lock lasts as long as the device does.
    pub fn into_device(self) -> Result<Arc<dyn BlockDevice>> {
        Ok(Arc::new(ImageDevice::new(self)?))
    }

    /// Its present size.
    pub fn bytes(&self) -> io::Result<u64> {
        (&self.file).seek(SeekFrom::End(0))
    }

    /// Whether it is a file with holes. One without has its space set aside, which it should keep.
    pub fn is_sparse(&self) -> bool {
        self.file.metadata().is_ok_and(|it| has_holes(&it))
    }

    fn try_take(&mut self) -> Result<bool> {
        let is_shared = self.usage == Use::Read && !self.is_device;
        match if is_shared { self.file.try_lock_shared() } else { self.file.try_lock() } {
            Ok(()) => {}
            // `udevadm lock` and systemd-makefs lock a disk for the program that they run. The claim
            // below still keeps out mounts and other tools.
            Err(TryLockError::WouldBlock)
                if self.is_device && process::is_locked_by_ancestor(&self.file.metadata()?) => {}
            Err(TryLockError::WouldBlock) => return Ok(false),
            Err(TryLockError::Error(error)) => return Err(error.into()),
        }
        if self.is_device {
            match claim(&self.path) {
                Err(error) if error.kind() == io::ErrorKind::ResourceBusy => return Ok(false),
                claimed => self.claim = Some(claimed?),
            }
        }
        for attached in loop_device::attachments(&self.file.metadata()?) {
            let in_use = match claim(&attached.node) {
                _ if attached.is_placeholder || (is_shared && attached.is_read_only) => false,
                Ok(_) => false,
                Err(error) if error.kind() == io::ErrorKind::ResourceBusy => true,
                Err(_) => mount_table::all()?.iter().any(|it| is_on_device(it, &attached.device)),
            };
            if in_use {
                self.claim = None;
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Whether it is a block device that others have at most a shared lock on, as udev takes.
    fn is_only_probed(&self) -> bool {
        self.is_device
            && File::open(&self.path)
                .is_ok_and(|other| other.try_lock_shared().is_ok() && claim(&self.path).is_ok())
    }

    fn in_use(&self, named: &Path) -> anyhow::Error {
        let shown = named.display();
        match self.mounted_at() {
            Some(dir) => {
                anyhow!("{shown} is already mounted at {}; unmount it first", dir.display())
            }
            None => anyhow!("{shown} is in use by another program or a mount; end that use first"),
        }
    }

    fn mounted_at(&self) -> Option<PathBuf> {
        let metadata = self.file.metadata().ok()?;
        let attached = loop_device::attachments(&metadata).into_iter().map(|it| it.device);
        let own = format!("{}:{}", major(metadata.rdev()), minor(metadata.rdev()));
        let devices: Vec<_> = attached.chain(self.is_device.then_some(own)).collect();
        let mut mounts = mount_table::all().ok()?.into_iter();
        let mount = mounts.find(|mount| {
            mount.source == self.path || devices.iter().any(|device| is_on_device(mount, device))
        });
        Some(mount?.dir)
    }
}

/// Udev puts off a disk's events, and so its links, for as long as that has an exclusive lock. A mount
/// therefore makes its lock shared, and its claim keeps the other tools out.
pub fn share_lock_with_udev(image: &File) {
    let is_device = image.metadata().is_ok_and(|it| it.file_type().is_block_device());
    if is_device && let Err(error) = image.try_lock_shared() {
        log::warn!("udev will pass over the device while it is mounted: {error}");
    }
}

/// Opens the same image again with the same access, but without the lock.
pub fn reopen(image: &File) -> io::Result<File> {
    let may_write = rustix::fs::fcntl_getfl(image)?.contains(OFlags::RDWR);
    File::options().read(true).write(may_write).open(process::fd_path(image))
}

fn has_holes(file: &fs::Metadata) -> bool {
    file.is_file() && file.blocks() * 512 < file.len()
}

/// Durably makes an image file `bytes` long, unless it is longer. One without holes gets none.
pub fn lengthen(image: &File, bytes: u64) -> io::Result<()> {
    // Going past this limit would end the process with a signal.
    if getrlimit(Resource::Fsize).current.is_some_and(|limit| bytes > limit) {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    let old = image.metadata()?;
    if old.len() >= bytes {
        return Ok(());
    }
    let allocate = || fallocate(image, FallocateFlags::empty(), old.len(), bytes - old.len());
    match (!has_holes(&old)).then(allocate) {
        Some(Ok(())) => {}
        None | Some(Err(rustix::io::Errno::OPNOTSUPP)) => image.set_len(bytes)?,
        // A failure may have taken all the space that there was.
        Some(Err(errno)) => return image.set_len(old.len()).and(Err(errno.into())),
    }
    // A lost write is reported once to each open file, and the next flush must still learn of it.
    File::open(process::fd_path(image)).map_or(Ok(()), |own| own.sync_all())
}

/// Opens a block device exclusively, which keeps mounts and other claims out.
pub fn claim(device: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(OFlags::EXCL.bits().cast_signed()).open(device)
}

/// Whether `mount` is of the block device `MAJOR:MINOR` or of one of its partitions.
fn is_on_device(mount: &mount_table::Entry, device: &str) -> bool {
    let disk = || fs::read_to_string(format!("/sys/dev/block/{}/../dev", mount.device));
    mount.device == device || disk().is_ok_and(|disk| disk.trim() == device)
}
