//! The `stat` family, `access`, and other questions about a file.

use std::ffi::{c_int, c_uint};
use std::io::Write;
use std::mem;
use std::os::fd::RawFd;

use libc::{AT_EMPTY_PATH, AT_SYMLINK_NOFOLLOW};
use wappa_client::raw::{Attr, FileType, Place};

use crate::arguments::{Buffer, Path, Pointer};
use crate::descriptors::with_file;
use crate::mounts::Link;
use crate::paths::{self, with_place};
use crate::{Declined, Failure, Result, only_if};

const BLOCK_BYTES: u32 = 4096;
const SECTOR_BYTES: u64 = 512;

pub fn stat(dirfd: RawFd, path: &Path, out: &Pointer<libc::stat>, flags: c_int) -> Result<()> {
    of_path(dirfd, path, flags, |link, attr| out.write(to_stat(link, attr)))
}

pub fn fstat(fd: RawFd, out: &Pointer<libc::stat>) -> Result<()> {
    of_descriptor(fd, |link, attr| out.write(to_stat(link, attr)))
}

pub fn statx(
    dirfd: RawFd,
    path: &Path,
    flags: c_int,
    wanted: c_uint,
    out: &Pointer<libc::statx>,
) -> Result<()> {
    let known = libc::STATX_BASIC_STATS | libc::STATX_BTIME | libc::STATX_MNT_ID;
    // The server's answers are always current, so neither sync flag matters. Both together are an
    // error, which the kernel reports.
    let sync = flags & libc::AT_STATX_SYNC_TYPE;
    only_if(wanted & !known == 0 && sync != libc::AT_STATX_SYNC_TYPE)?;
    of_path(dirfd, path, flags - sync, |link, attr| out.write(to_statx(link, attr, known)))
}

fn of_descriptor(fd: RawFd, answer: impl FnOnce(&Link, &Attr) -> Result<()>) -> Result<()> {
    with_file(fd, |open| answer(&open.link, &open.file.stat()?))
}

fn of_path(
    dirfd: RawFd,
    path: &Path,
    flags: c_int,
    answer: impl FnOnce(&Link, &Attr) -> Result<()>,
) -> Result<()> {
    only_if(flags & !(AT_EMPTY_PATH | AT_SYMLINK_NOFOLLOW | libc::AT_NO_AUTOMOUNT) == 0)?;
    if flags & AT_EMPTY_PATH != 0 && path.bytes()?.is_empty() {
        return of_descriptor(dirfd, answer);
    }
    with_place(dirfd, path, |_, link, place| {
        let attr = link.client.stat(place)?;
        only_if(flags & AT_SYMLINK_NOFOLLOW != 0 || attr.mode.file_type() != FileType::Symlink)?;
        answer(link, &attr)
    })
}

/// `access` uses the real ids. They equal the effective ones, or the library would not have
/// connected.
pub fn access(dirfd: RawFd, path: &Path, rwx: c_int, flags: c_int) -> Result<()> {
    with_place(dirfd, path, |_, link, place| {
        only_if(rwx & !0o7 == 0 && flags & !libc::AT_EACCESS == 0)?;
        only_if(rwx & libc::X_OK == 0 || !link.mount.is_noexec)?;
        let client = if rwx & libc::W_OK == 0 { &link.client } else { link.for_writing()? };
        client.access(place, rwx as u32)
    })
}

/// Answers `readlink` of `/proc/self/fd/N` for a placeholder. Compilers do this for each file,
/// which should not promote it.
pub fn read_link(path: &Path, out: &Buffer) -> Result<usize> {
    with_file(paths::own_descriptor(path.bytes()?).ok_or(Declined)?, |file| {
        only_if(out.len() > 0)?;
        let target = file.path()?;
        out.fill(|mut bytes| bytes.write(&target).or_decline())
    })
}

fn to_stat(link: &Link, attr: &Attr) -> libc::stat {
    // SAFETY: It is all integers.
    let mut stat: libc::stat = unsafe { mem::zeroed() };
    let [atime, mtime, ctime] = [attr.atime, attr.mtime, attr.ctime].map(|time| time.to_parts());
    (stat.st_dev, stat.st_ino) = (link.mount.device, attr.ino.0);
    (stat.st_mode, stat.st_nlink) = (attr.mode.bits(), attr.nlink.into());
    (stat.st_uid, stat.st_gid, stat.st_rdev) = (attr.uid, attr.gid, attr.rdev.0.into());
    (stat.st_size, stat.st_blksize) = (attr.size as i64, BLOCK_BYTES.into());
    stat.st_blocks = attr.allocated.div_ceil(SECTOR_BYTES) as i64;
    (stat.st_atime, stat.st_atime_nsec) = (atime.0, atime.1.into());
    (stat.st_mtime, stat.st_mtime_nsec) = (mtime.0, mtime.1.into());
    (stat.st_ctime, stat.st_ctime_nsec) = (ctime.0, ctime.1.into());
    stat
}

fn to_statx(link: &Link, attr: &Attr, mask: c_uint) -> libc::statx {
    // SAFETY: It is all integers.
    let mut stat: libc::statx = unsafe { mem::zeroed() };
    let (device, rdev) = (link.mount.device, attr.rdev.0.into());
    (stat.stx_mask, stat.stx_mnt_id, stat.stx_ino) = (mask, link.mount.id, attr.ino.0);
    (stat.stx_dev_major, stat.stx_dev_minor) = (libc::major(device), libc::minor(device));
    (stat.stx_rdev_major, stat.stx_rdev_minor) = (libc::major(rdev), libc::minor(rdev));
    (stat.stx_mode, stat.stx_nlink) = (attr.mode.bits() as u16, attr.nlink);
    (stat.stx_uid, stat.stx_gid) = (attr.uid, attr.gid);
    (stat.stx_size, stat.stx_blksize) = (attr.size, BLOCK_BYTES);
    stat.stx_blocks = attr.allocated.div_ceil(SECTOR_BYTES);
    stat.stx_attributes_mask = libc::STATX_ATTR_MOUNT_ROOT as u64;
    if attr.ino.0 == Place::in_root(b"").base {
        stat.stx_attributes = stat.stx_attributes_mask;
    }
    for (field, time) in [
        (&mut stat.stx_atime, attr.atime),
        (&mut stat.stx_btime, attr.btime),
        (&mut stat.stx_ctime, attr.ctime),
        (&mut stat.stx_mtime, attr.mtime),
    ] {
        (field.tv_sec, field.tv_nsec) = time.to_parts();
    }
    stat
}
