//! `sync` and `syncfs`, which the kernel does not always pass on to a server.

use std::ffi::OsStr;
use std::os::fd::RawFd;
use std::os::unix::ffi::OsStrExt;

use rustix::fs::{Mode, OFlags};

use crate::descriptors::borrow;
use crate::mounts::Mount;
use crate::{Declined, Failure, Result, process};

pub fn all() {
    if let Ok(process) = process::with_current_mounts() {
        process.mounts.all().iter().for_each(|mount| _ = commit(mount));
    }
}

pub fn one(fd: RawFd) -> Result<()> {
    let device = rustix::fs::fstat(borrow(fd)?).or_decline()?.st_dev;
    let process = process::with_current_mounts()?;
    let mount = process.mounts.all().iter().find(|mount| mount.entry.device == device);
    // Decline afterwards, since the kernel still has to write back memory-mapped files.
    mount.map_or(Ok(()), commit).and(Err(Declined))
}

/// An `fsync` of the top directory commits the volume.
fn commit(mount: &Mount) -> Result<()> {
    mount.link()?;
    let (dir, how) = (OsStr::from_bytes(mount.dir()), OFlags::DIRECTORY | OFlags::CLOEXEC);
    rustix::fs::fsync(rustix::fs::open(dir, how, Mode::empty()).or_decline()?).or_fail()
}
