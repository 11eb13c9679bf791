//! Closing, duplicating, locking, and the rest of `fcntl` and `ioctl`.

use std::ffi::{c_int, c_uint, c_ulong};
use std::os::fd::RawFd;

use rustix::fs::{AtFlags, StatxFlags};
use rustix::io::FdFlags;

use crate::descriptors::{self, promote, with_file};
use crate::entry::Call;
use crate::{Declined, Failure, Result, only_if, os, process};

const F_SET_RW_HINT: c_int = 1036;
const LOOP_SET_FD: c_ulong = 0x4c00;
const LOOP_CHANGE_FD: c_ulong = 0x4c06;
const LOOP_CONFIGURE: c_ulong = 0x4c0a;
const FIDEDUPERANGE: c_ulong = 0xc018_9436;

interpose! {
    #[cancellation_point]
    fn close | __close(fd: c_int) -> Result<()> {
        descriptors::close(fd)
    }

    fn close_range(first: c_uint, last: c_uint, flags: c_uint, call: Call) -> Result<c_int> {
        close_range(first, last, flags, call)
    }

    fn closefrom(first: c_int, call: Call) -> Result<usize> {
        descriptors::close_range(first.max(0)..=RawFd::MAX, || Ok(call.in_libc()))
    }

    fn dup(fd: c_int) -> Result<()> {
        descriptors::try_promote(fd).and(Err(Declined))
    }

    fn dup2 | __dup2 | dup3(from: c_int, to: c_int, call: Call) -> Result<c_int> {
        duplicate(from, to, call)
    }

    fn fcntl | fcntl64 | __fcntl(fd: c_int, command: c_int, argument: c_int) -> Result<c_int> {
        fcntl(fd, command, argument)
    }

    fn lockf | lockf64(fd: c_int) -> Result<c_int> {
        fcntl(fd, libc::F_SETLK, 0)
    }

    fn ioctl(fd: c_int, request: c_uint, argument: c_int) -> Result<()> {
        match c_ulong::from(request) {
            libc::FICLONE | LOOP_SET_FD | LOOP_CHANGE_FD => promote(argument),
            libc::FICLONERANGE | FIDEDUPERANGE | LOOP_CONFIGURE => descriptors::promote_all(),
            _ => {}
        }
        let set = |flags| rustix::io::fcntl_setfd(descriptors::borrow(fd)?, flags).or_fail();
        with_file(fd, |_| match c_ulong::from(request) {
            libc::FIOCLEX => set(FdFlags::CLOEXEC),
            libc::FIONCLEX => set(FdFlags::empty()),
            libc::TCGETS | libc::TIOCGWINSZ => Err(os(libc::ENOTTY)),
            _ => Err(Declined),
        })
    }

    // Interpreters ask this of each file. Its failure is a zero, like that of a pointer.
    fn isatty(fd: c_int) -> Result<*const std::ffi::c_void> {
        with_file(fd, |_| Err(os(libc::ENOTTY)))
    }
}

pub fn close_range(first: c_uint, last: c_uint, flags: c_uint, call: Call) -> Result<c_int> {
    if flags & libc::CLOSE_RANGE_UNSHARE != 0 {
        process::end();
    }
    only_if(flags == 0)?;
    let [first, last] = [first, last].map(|fd| RawFd::try_from(fd).unwrap_or(RawFd::MAX));
    descriptors::close_range(first..=last, || call.checked_in_libc())
}

pub fn duplicate(from: RawFd, to: RawFd, call: Call) -> Result<c_int> {
    only_if(from != to)?;
    descriptors::try_promote(from)?;
    descriptors::overwrite(to, || call.checked_in_libc())
}

pub fn fcntl(fd: RawFd, command: c_int, argument: c_int) -> Result<c_int> {
    // The placeholder itself keeps this flag.
    only_if(command != libc::F_GETFD && command != libc::F_SETFD)?;
    if command == libc::F_SETLK || command == libc::F_SETLKW {
        promote(fd);
        note_locked(fd)?;
    }
    let settable =
        libc::O_APPEND | libc::O_ASYNC | libc::O_DIRECT | libc::O_NOATIME | libc::O_NONBLOCK;
    with_file(fd, |file| match command {
        libc::F_GETFL => Ok(file.flags),
        libc::F_SETFL if (file.flags ^ argument) & settable == 0 => Ok(0),
        F_SET_RW_HINT => Ok(0),
        _ => Err(Declined),
    })
}

/// Gives the kernel every descriptor of the file behind `fd`, now and from now on.
fn note_locked(fd: RawFd) -> Result<()> {
    let process = process::with_current_mounts()?;
    only_if(!process.mounts.all().is_empty())?;
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    let facts =
        rustix::fs::statx(descriptors::borrow(fd)?, c"", flags, StatxFlags::INO).or_decline()?;
    let file = (rustix::fs::makedev(facts.stx_dev_major, facts.stx_dev_minor), facts.stx_ino);
    let is_on_fuse = process.mounts.all().iter().any(|mount| mount.entry.device == file.0);
    if is_on_fuse && !process.locked_files.contains(&file) {
        drop(process);
        let mut process = process::exclusive()?;
        process.promote_where(|_, open| (open.link.mount.device, open.file.ino()) == file);
        process.locked_files.insert(file);
    }
    Ok(())
}
