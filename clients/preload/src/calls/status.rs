//! The `stat` family, `access`, and other questions about a file.

use std::ffi::{CString, c_int, c_uint};
use std::io::Write;
use std::mem;
use std::os::fd::RawFd;

use libc::{AT_EMPTY_PATH, AT_FDCWD, AT_SYMLINK_NOFOLLOW};
use wappa_client::raw::{Attr, FileType, Place};

use crate::arguments::{Buffer, Path, Pointer};
use crate::descriptors::{self, with_file};
use crate::mounts::Link;
use crate::places::{self, with_place};
use crate::{Declined, Failure, Result, only_if};

const BLOCK_BYTES: u32 = 4096;
const SECTOR_BYTES: u64 = 512;

type Out = Pointer<libc::stat>;

interpose! {
    fn stat | stat64(path: Path, out: Out) -> Result<()> {
        stat_at(AT_FDCWD, &path, &out, 0)
    }

    fn lstat | lstat64(path: Path, out: Out) -> Result<()> {
        stat_at(AT_FDCWD, &path, &out, AT_SYMLINK_NOFOLLOW)
    }

    fn fstat | fstat64(fd: c_int, out: Out) -> Result<()> {
        of_file(fd, |link, attr| out.write(to_stat(link, attr)))
    }

    fn fstatat | fstatat64(dirfd: c_int, path: Path, out: Out, flags: c_int) -> Result<()> {
        stat_at(dirfd, &path, &out, flags)
    }

    // Programs built before glibc 2.33 first pass a version, and x86-64 has only one layout.
    fn __xstat | __xstat64(_: c_int, path: Path, out: Out) -> Result<()> {
        stat_at(AT_FDCWD, &path, &out, 0)
    }

    fn __lxstat | __lxstat64(_: c_int, path: Path, out: Out) -> Result<()> {
        stat_at(AT_FDCWD, &path, &out, AT_SYMLINK_NOFOLLOW)
    }

    fn __fxstat | __fxstat64(_: c_int, fd: c_int, out: Out) -> Result<()> {
        of_file(fd, |link, attr| out.write(to_stat(link, attr)))
    }

    fn __fxstatat | __fxstatat64(
        _: c_int, dirfd: c_int, path: Path, out: Out, flags: c_int,
    ) -> Result<()> {
        stat_at(dirfd, &path, &out, flags)
    }

    fn statx(
        dirfd: c_int, path: Path, flags: c_int, wanted: c_uint, out: Pointer<libc::statx>,
    ) -> Result<()> {
        let known = libc::STATX_BASIC_STATS | libc::STATX_BTIME | libc::STATX_MNT_ID;
        // Every answer is current, so neither flag for that matters. Both at once are an error.
        let sync = flags & libc::AT_STATX_SYNC_TYPE;
        let flags = if sync == libc::AT_STATX_SYNC_TYPE { flags } else { flags - sync };
        of_path(dirfd, &path, flags, |link, attr| {
            only_if(wanted & !known == 0)?;
            out.write(to_statx(link, attr, known))
        })
    }

    fn access | eaccess | euidaccess(path: Path, rwx: c_int) -> Result<()> {
        access_at(AT_FDCWD, &path, rwx, 0)
    }

    fn faccessat(dirfd: c_int, path: Path, rwx: c_int, flags: c_int) -> Result<()> {
        descriptors::promote(dirfd);
        access_at(dirfd, &path, rwx, flags)
    }

    // Compilers find a file's real path so, and a promoted descriptor has lost it.
    fn readlink(path: Path, out: Buffer) -> Result<usize> {
        read_link(&path, &out, usize::MAX)
    }

    fn readlinkat(_: c_int, path: Path, out: Buffer) -> Result<usize> {
        read_link(&path, &out, usize::MAX)
    }

    fn __readlink_chk(path: Path, out: Buffer, room: usize) -> Result<usize> {
        read_link(&path, &out, room)
    }

    fn __readlinkat_chk(_: c_int, path: Path, out: Buffer, room: usize) -> Result<usize> {
        read_link(&path, &out, room)
    }

    // RocksDB asks this of each new file. Any file on the mount gives the same answer.
    fn fstatfs | fstatfs64(fd: c_int, out: Pointer<libc::statfs>) -> Result<()> {
        with_file(fd, |file| {
            let (dir, out) = (CString::new(&*file.link.mount.dir).or_decline()?, out.checked()?);
            // SAFETY: The string is terminated, and the program has room for the answer.
            only_if(unsafe { libc::statfs(dir.as_ptr(), out) } == 0)
        })
    }
}

fn stat_at(dirfd: RawFd, path: &Path, out: &Out, flags: c_int) -> Result<()> {
    of_path(dirfd, path, flags, |link, attr| out.write(to_stat(link, attr)))
}

fn of_file(fd: RawFd, answer: impl FnOnce(&Link, &Attr) -> Result<()>) -> Result<()> {
    with_file(fd, |open| answer(&open.link, &open.file.stat()?))
}

fn of_path(
    dirfd: RawFd,
    path: &Path,
    flags: c_int,
    answer: impl FnOnce(&Link, &Attr) -> Result<()>,
) -> Result<()> {
    only_if(flags & !(AT_EMPTY_PATH | AT_SYMLINK_NOFOLLOW | libc::AT_NO_AUTOMOUNT) == 0)?;
    if flags & AT_EMPTY_PATH != 0 && path.is_empty() {
        return of_file(dirfd, answer);
    }
    with_place(dirfd, path, |_, link, place| {
        let attr = link.client.stat(place)?;
        only_if(flags & AT_SYMLINK_NOFOLLOW != 0 || attr.mode.file_type() != FileType::Symlink)?;
        answer(link, &attr)
    })
}

/// The real ids are the effective ones, or there would be no connection.
fn access_at(dirfd: RawFd, path: &Path, rwx: c_int, flags: c_int) -> Result<()> {
    with_place(dirfd, path, |_, link, place| {
        only_if(rwx & !0o7 == 0 && flags & !libc::AT_EACCESS == 0)?;
        only_if(rwx & libc::X_OK == 0 || !link.mount.is_noexec)?;
        let client = if rwx & libc::W_OK == 0 { &link.client } else { link.for_writing()? };
        client.access(place, rwx as u32)
    })
}

fn read_link(path: &Path, out: &Buffer, room: usize) -> Result<usize> {
    let Some(fd) = places::own_descriptor(path.bytes()?) else {
        places::promote_named(path);
        return Err(Declined);
    };
    with_file(fd, |file| {
        only_if((1..=room).contains(&out.len()))?;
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
