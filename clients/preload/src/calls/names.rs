//! Opening, making, removing and renaming.

use std::ffi::{c_int, c_uint};
use std::os::fd::{IntoRawFd, RawFd};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use libc::{AT_FDCWD, O_CLOEXEC, O_CREAT, O_TRUNC, O_WRONLY};
use rustix::io::FdFlags;

use crate::arguments::Path;
use crate::entry::Call;
use crate::open_file::{O_LARGEFILE, OpenFile};
use crate::places::{promote_named, with_place};
use crate::{Declined, Error, Failure, Result, only_if, streams};

const PLAIN_FLAGS: c_int = libc::O_ACCMODE
    | libc::O_APPEND
    | O_CLOEXEC
    | O_CREAT
    | libc::O_DIRECT
    | libc::O_EXCL
    | O_LARGEFILE
    | libc::O_NOATIME
    | libc::O_NOCTTY
    | libc::O_NOFOLLOW
    | libc::O_NONBLOCK
    | libc::O_SYNC
    | O_TRUNC;

const UNKNOWN: u32 = u32::MAX;
static UMASK: AtomicU32 = AtomicU32::new(UNKNOWN);

interpose! {
    #[cancellation_point]
    fn open | open64 | __open | __open64(path: Path, flags: c_int, mode: c_uint) -> Result<RawFd> {
        open_at(AT_FDCWD, &path, flags, mode)
    }

    #[cancellation_point]
    fn openat | openat64(dirfd: c_int, path: Path, flags: c_int, mode: c_uint) -> Result<RawFd> {
        open_at(dirfd, &path, flags, mode)
    }

    // The fortified forms have no mode. If one is needed, libc ends the program.
    #[cancellation_point]
    fn __open_2 | __open64_2(path: Path, flags: c_int) -> Result<RawFd> {
        only_if(flags & O_CREAT == 0).and_then(|()| open_at(AT_FDCWD, &path, flags, 0))
    }

    #[cancellation_point]
    fn __openat_2 | __openat64_2(dirfd: c_int, path: Path, flags: c_int) -> Result<RawFd> {
        only_if(flags & O_CREAT == 0).and_then(|()| open_at(dirfd, &path, flags, 0))
    }

    #[cancellation_point]
    fn creat | creat64(path: Path, mode: c_uint) -> Result<RawFd> {
        open_at(AT_FDCWD, &path, O_CREAT | O_WRONLY | O_TRUNC, mode)
    }

    fn mkdir(path: Path, mode: c_uint) -> Result<()> {
        mkdir_at(AT_FDCWD, &path, mode)
    }

    fn mkdirat(dirfd: c_int, path: Path, mode: c_uint) -> Result<()> {
        mkdir_at(dirfd, &path, mode)
    }

    fn unlink(path: Path) -> Result<()> {
        unlink_at(AT_FDCWD, &path)
    }

    fn unlinkat(dirfd: c_int, path: Path, flags: c_int) -> Result<()> {
        only_if(flags == 0).and_then(|()| unlink_at(dirfd, &path))
    }

    fn remove(path: Path) -> Result<()> {
        match unlink_at(AT_FDCWD, &path) {
            Err(Error::Os(errno)) if errno.code() == libc::EISDIR => Err(Declined),
            outcome => outcome,
        }
    }

    fn rename(from: Path, to: Path) -> Result<()> {
        rename_at((AT_FDCWD, from), (AT_FDCWD, to), 0)
    }

    fn renameat(from_dirfd: c_int, from: Path, to_dirfd: c_int, to: Path) -> Result<()> {
        rename_at((from_dirfd, from), (to_dirfd, to), 0)
    }

    fn renameat2(
        from_dirfd: c_int, from: Path, to_dirfd: c_int, to: Path, flags: c_uint,
    ) -> Result<()> {
        rename_at((from_dirfd, from), (to_dirfd, to), flags)
    }

    fn umask(mask: c_uint, call: Call) -> Result<c_int> {
        set_umask(mask, call)
    }
}

fn open_at(dirfd: RawFd, path: &Path, flags: c_int, mode: u32) -> Result<RawFd> {
    if flags & !PLAIN_FLAGS != 0 || flags & libc::O_ACCMODE == libc::O_ACCMODE {
        promote_named(path);
        return Err(Declined);
    }
    with_place(dirfd, path, |process, link, place| {
        let changes = flags & (libc::O_ACCMODE | O_CREAT | O_TRUNC) != 0;
        let client = if changes { link.for_writing()? } else { &link.client };
        let (mode, umask) = if flags & O_CREAT == 0 { (0, 0) } else { (mode & 0o7777, umask()?) };
        let placeholder = process.new_placeholder(flags & O_CLOEXEC != 0)?;
        let file =
            OpenFile::new(client.open(place, flags, mode, umask)?, link.clone(), place, flags);
        if !process.locked_files.contains(&(link.mount.device, file.file.ino())) {
            return process.install(placeholder, file);
        }
        // Promoting would close a descriptor of the file, and that would drop the process's locks.
        drop(placeholder);
        let fd = file.to_kernel()?;
        if flags & O_CLOEXEC == 0 {
            rustix::io::fcntl_setfd(&fd, FdFlags::empty()).or_fail()?;
        }
        Ok(fd.into_raw_fd())
    })
}

fn mkdir_at(dirfd: RawFd, path: &Path, mode: u32) -> Result<()> {
    with_place(dirfd, path, |_, link, at| link.for_writing()?.mkdir(at, mode & 0o1777, umask()?))
}

fn unlink_at(dirfd: RawFd, path: &Path) -> Result<()> {
    with_place(dirfd, path, |_, link, place| link.for_writing()?.unlink(place))
}

fn rename_at(from: (RawFd, Path), to: (RawFd, Path), flags: c_uint) -> Result<()> {
    let outcome = with_place(from.0, &from.1, |process, link, from| {
        only_if(flags & !libc::RENAME_NOREPLACE == 0)?;
        process.with_place(to.0, to.1.bytes()?, |other, to| {
            only_if(other.mount.id == link.mount.id)?;
            link.for_writing()?.rename(from, to, flags != 0)
        })
    });
    // Directories are renamed by the kernel.
    if matches!(outcome, Err(Declined)) {
        streams::anchor_all(&*crate::process::shared()?);
    }
    outcome
}

pub fn set_umask(mask: u32, call: Call) -> Result<c_int> {
    UMASK.store(mask & 0o777, Relaxed);
    call.checked_in_libc()
}

/// Asking with the system call would change it for a moment, under the feet of other threads.
fn umask() -> Result<u32> {
    if UMASK.load(Relaxed) == UNKNOWN {
        let status = std::fs::read("/proc/self/status").or_decline()?;
        let status = String::from_utf8_lossy(&status);
        let digits = status.lines().find_map(|line| line.strip_prefix("Umask:\t"));
        let mask = digits.and_then(|digits| u32::from_str_radix(digits, 8).ok()).ok_or(Declined)?;
        let _ = UMASK.compare_exchange(UNKNOWN, mask, Relaxed, Relaxed);
    }
    Ok(UMASK.load(Relaxed))
}
