//! Closing, duplicating, locking, hints, and the calls that take descriptors from memory.

use std::ffi::{c_int, c_uint, c_ulong};
use std::os::fd::RawFd;

use rustix::fs::{AtFlags, StatxFlags};
use rustix::io::FdFlags;

use super::copying;
use crate::arguments::Pointer;
use crate::descriptors::{self, any_placeholder, hand_over, with_file};
use crate::intercept::Call;
use crate::open_file::{OpenFile, is_range};
use crate::{Declined, Failure, Result, image, only_if, os, process};

const F_DUPFD_QUERY: c_int = 1027;
const F_SET_RW_HINT: c_int = 1036;
/// The ioctl types of terminals and sockets, whose arguments never contain a file's descriptor.
const PLAIN_IOCTLS: [u8; 2] = [b'T', 0x89];

pub fn close_range(first: c_uint, last: c_uint, flags: c_uint, call: Call) -> Result<usize> {
    if flags & libc::CLOSE_RANGE_UNSHARE != 0 {
        process::end();
    }
    only_if(flags == 0)?;
    let [first, last] = [first, last].map(|fd| RawFd::try_from(fd).unwrap_or(RawFd::MAX));
    descriptors::close_range(first..=last, || call.in_kernel())
}

pub fn duplicate(from: RawFd, to: RawFd, call: Call) -> Result<usize> {
    only_if(from != to)?;
    hand_over(from)?;
    descriptors::overwrite(to, || call.in_kernel())
}

pub fn seek(fd: RawFd, offset: i64, whence: c_int) -> Result<usize> {
    descriptors::forget_directory(fd);
    with_file(fd, |file| file.seek(offset, whence))
}

pub fn fcntl(fd: RawFd, command: c_int, argument: c_int, call: Call) -> Result<usize> {
    match command {
        libc::F_SETLK | libc::F_SETLKW => hand_over(fd).and_then(|()| note_locked(fd))?,
        // The server cannot learn of dnotify watches, so direct calls would not trigger them.
        libc::F_NOTIFY => process::end(),
        F_DUPFD_QUERY => hand_over(argument)?,
        _ => {}
    }
    let settable =
        libc::O_APPEND | libc::O_ASYNC | libc::O_DIRECT | libc::O_NOATIME | libc::O_NONBLOCK;
    with_file(fd, |file| match command {
        // The placeholder itself keeps this flag.
        libc::F_GETFD | libc::F_SETFD => call.in_kernel(),
        libc::F_GETFL => Ok(file.flags as usize),
        libc::F_SETFL if (file.flags ^ argument) & settable == 0 => Ok(0),
        F_SET_RW_HINT => Ok(0),
        _ => Err(Declined),
    })
}

/// Notes that the file behind `fd` has POSIX locks. From now on, all its descriptors are the
/// kernel's.
fn note_locked(fd: RawFd) -> Result<()> {
    let process = process::with_current_mounts()?;
    only_if(!process.mounts.all().is_empty())?;
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    let facts =
        rustix::fs::statx(descriptors::borrow(fd)?, c"", flags, StatxFlags::INO).or_decline()?;
    let file = (rustix::fs::makedev(facts.stx_dev_major, facts.stx_dev_minor), facts.stx_ino);
    let is_on_fuse = process.mounts.all().iter().any(|mount| mount.entry.device == file.0);
    let is_new = is_on_fuse && !process.locked_files.contains(&file);
    drop(process);
    image::before_lock(file);
    if is_new {
        let mut process = process::exclusive()?;
        process.promote_where(|_, open| (open.link.mount.device, open.file.ino()) == file);
        process.locked_files.insert(file);
    }
    Ok(())
}

pub fn ioctl(fd: RawFd, request: c_uint, argument: c_int) -> Result<()> {
    if c_ulong::from(request) == libc::FICLONE {
        match copying::clone(fd, argument) {
            Err(Declined) => {}
            outcome => return outcome,
        }
    }
    if !PLAIN_IOCTLS.contains(&((request >> 8) as u8)) {
        descriptors::promote_all();
    }
    let set = |flags| rustix::io::fcntl_setfd(descriptors::borrow(fd)?, flags).or_fail();
    with_file(fd, |_| match c_ulong::from(request) {
        libc::FIOCLEX => set(FdFlags::CLOEXEC),
        libc::FIONCLEX => set(FdFlags::empty()),
        libc::TCGETS | libc::TCGETS2 | libc::TIOCGWINSZ => Err(os(libc::ENOTTY)),
        _ => Err(Declined),
    })
}

// The next three are hints for the kernel's page cache, which a direct file does not use, so they
// only check their arguments.

pub fn advise(fd: RawFd, len: i64, advice: c_int) -> Result<()> {
    let known = libc::POSIX_FADV_NORMAL..=libc::POSIX_FADV_NOREUSE;
    with_file(fd, |_| only_if(len >= 0 && known.contains(&advice)))
}

pub fn read_ahead(fd: RawFd) -> Result<()> {
    with_file(fd, OpenFile::for_reading)
}

pub fn write_behind(fd: RawFd, offset: i64, len: i64, flags: c_uint) -> Result<()> {
    let known = libc::SYNC_FILE_RANGE_WAIT_BEFORE
        | libc::SYNC_FILE_RANGE_WRITE
        | libc::SYNC_FILE_RANGE_WAIT_AFTER;
    with_file(fd, |_| only_if(is_range(offset, len) && flags & !known == 0))
}

pub fn before_poll(watched: &Pointer<libc::pollfd>, count: c_uint) -> Result<()> {
    only_if(any_placeholder())?;
    (0..count as usize).try_for_each(|index| hand_over(watched.element(index).read()?.fd))?;
    Err(Declined)
}

/// Promotes the placeholders in the sets. The sets may be shorter than `count` says, since the
/// kernel reads them only up to the last open descriptor.
pub fn before_select(count: c_int, sets: [Pointer<u8>; 3]) -> Result<()> {
    for fd in descriptors::placeholders().filter(|&fd| fd < count) {
        let has = |byte: u8| byte & 1 << (fd % 8) != 0;
        if sets
            .iter()
            .any(|set| !set.is_null() && set.element(fd as usize / 8).read().is_ok_and(has))
        {
            hand_over(fd)?;
        }
    }
    Err(Declined)
}

/// Promotes all placeholders if a message has control data, which may pass descriptors. `sendmsg`
/// uses this too, since an `mmsghdr` begins with a `msghdr`.
pub fn before_send(messages: &Pointer<libc::mmsghdr>, count: c_uint) {
    let has_control = |index| {
        messages.element(index).cast::<libc::msghdr>().read().is_ok_and(|it| it.msg_controllen > 0)
    };
    if any_placeholder() && (0..count.min(libc::UIO_MAXIOV as c_uint) as usize).any(has_control) {
        descriptors::promote_all();
    }
}
