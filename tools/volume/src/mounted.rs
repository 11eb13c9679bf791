//! The calls for maintaining a mounted volume.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use wappa::host::{IOCTL_BYTES, MAINTAIN, Maintenance, SCRUB, TUNE, pack, unpack};
use wappa::{Errno, Scrubbed, Tune};
use wappa_os::message_ioctl;
use wappa_os::mount_table::{self, Entry};

/// How often a call is made that recoveries keep interrupting.
const ATTEMPTS: usize = 8;

/// A mount, by its top directory.
pub struct Mounted {
    pub entry: Entry,
    top: File,
}

impl Mounted {
    /// The mount at `dir`. A directory inside one is refused, since a job affects all of it.
    pub fn at(dir: &Path) -> Result<Mounted> {
        let (entry, path) = mount_table::holding(dir)?;
        let (shown, top) = (dir.display(), entry.dir.display());
        ensure!(path == entry.dir, "{shown} is no mount point; it lies in the mount at {top}");
        let top = File::open(&path).with_context(|| format!("cannot open {shown}"))?;
        Ok(Mounted { entry, top })
    }

    pub fn tune(&self, how: &Tune) -> wappa::Result<bool> {
        let data = &mut [0; IOCTL_BYTES];
        pack(how, data).map_err(|_| Errno::EINVAL)?;
        Ok(message_ioctl(&self.top, TUNE, data)? != 0)
    }

    pub fn scrub(&self, position: u128) -> wappa::Result<Scrubbed> {
        let data = &mut [0; IOCTL_BYTES];
        pack(&position, data)?;
        message_ioctl(&self.top, SCRUB, data)?;
        unpack(data)
    }

    /// Returns the ioctl's data.
    pub fn maintain(&self, call: Maintenance) -> wappa::Result<[u8; IOCTL_BYTES]> {
        let attempt = |_| {
            let mut data = [0; IOCTL_BYTES];
            pack(&call, &mut data)?;
            message_ioctl(&self.top, MAINTAIN, &mut data).map(|_| data)
        };
        (0..ATTEMPTS).map(attempt).find(|it| *it != Err(Errno::EINTR)).unwrap_or(Err(Errno::EINTR))
    }

    /// Has the kernel pass on what programs have written.
    pub fn sync(&self) -> std::io::Result<()> {
        Ok(rustix::fs::syncfs(&self.top)?)
    }

    /// How much the volume holds, which is a little more than its files' data.
    pub fn used_bytes(&self) -> u64 {
        let stats = rustix::fs::fstatvfs(&self.top);
        stats.map_or(0, |it| it.f_blocks.saturating_sub(it.f_bfree) * it.f_frsize)
    }
}
