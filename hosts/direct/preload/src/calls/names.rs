//! Opening, making, removing and renaming.

use std::ffi::{c_int, c_uint};
use std::os::fd::{AsFd, IntoRawFd, RawFd};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use libc::{O_ACCMODE, O_CLOEXEC, O_CREAT, O_DIRECTORY, O_TRUNC};
use rustix::io::FdFlags;
use wappa_client::raw::Place;

use crate::arguments::Path;
use crate::descriptors::PrivateFd;
use crate::mounts::Link;
use crate::open_file::{O_LARGEFILE, OpenFile};
use crate::paths::{components, with_place};
use crate::process::{self, Process};
use crate::{Declined, Failure, Result, descriptors, only_if};

const PLAIN_FLAGS: c_int = O_ACCMODE
    | libc::O_APPEND
    | O_CLOEXEC
    | O_CREAT
    | libc::O_DIRECT
    | O_DIRECTORY
    | libc::O_EXCL
    | O_LARGEFILE
    | libc::O_NOATIME
    | libc::O_NOCTTY
    | libc::O_NOFOLLOW
    | libc::O_NONBLOCK
    | libc::O_SYNC
    | O_TRUNC;

static UMASK: AtomicU32 = AtomicU32::new(0);

pub fn note_umask(mask: u32) {
    UMASK.store(mask & 0o777, Relaxed);
}

pub fn open(dirfd: RawFd, path: &Path, flags: c_int, mode: u32) -> Result<usize> {
    let changes = flags & (O_ACCMODE | O_CREAT | O_TRUNC) != 0;
    if changes && is_security_label(path.bytes()?) {
        process::end();
    }
    only_if(flags & !PLAIN_FLAGS == 0 && flags & O_ACCMODE != O_ACCMODE)?;
    with_place(dirfd, path, |process, link, place| {
        let client = if changes { link.for_writing()? } else { &link.client };
        let mode = if flags & O_CREAT == 0 { 0 } else { mode & 0o7777 };
        let placeholder = process.new_placeholder(link, flags & O_CLOEXEC != 0)?;
        let open = |flags| client.open(place, flags, mode, UMASK.load(Relaxed));
        // The server opens a directory only if it is asked for one.
        let may_retry = !changes && flags & O_DIRECTORY == 0 && link.opens_files.load(Relaxed);
        let (file, is_directory) = match open(flags) {
            Err(Declined) if may_retry => (open(flags | O_DIRECTORY)?, true),
            opened => (opened?, flags & O_DIRECTORY != 0),
        };
        if !is_directory && !link.opens_files.load(Relaxed) {
            link.opens_files.store(true, Relaxed);
        }
        let base = is_directory.then(|| process.base_at(link, place, file.ino()));
        let file = OpenFile::new(file, link.clone(), place, flags, base);
        if !process.locked_files.contains(&(link.mount.device, file.file.ino())) {
            return Ok(process.install(placeholder, file)? as usize);
        }
        // The process has POSIX locks on this file, so promote at once. A later promotion would
        // close a descriptor of the file, and that would drop the locks.
        let root = PrivateFd::copy_of(placeholder)?;
        let fd = file.to_kernel(root.as_fd())?;
        if flags & O_CLOEXEC == 0 {
            rustix::io::fcntl_setfd(&fd, FdFlags::empty()).or_fail()?;
        }
        Ok(fd.into_raw_fd() as usize)
    })
}

/// Whether the path is under `/proc/*/attr`, where a process writes to have a security module
/// confine it.
fn is_security_label(path: &[u8]) -> bool {
    path.starts_with(b"/proc/") && components(path).any(|name| name == b"attr")
}

pub fn mkdir(dirfd: RawFd, path: &Path, mode: u32) -> Result<()> {
    let umask = UMASK.load(Relaxed);
    with_place(dirfd, path, |_, link, at| link.for_writing()?.mkdir(at, mode & 0o1777, umask))
}

pub fn unlink(dirfd: RawFd, path: &Path, flags: c_int) -> Result<()> {
    with_place(dirfd, path, |process, link, place| {
        process.promote_below(link, place);
        only_if(flags == 0)?;
        link.for_writing()?.unlink(place)
    })
}

pub fn rename(from: (RawFd, Path), to: (RawFd, Path), flags: c_uint) -> Result<()> {
    with_place(from.0, &from.1, |process, link, from| {
        process.promote_below(link, from);
        process.with_place(to.0, to.1.bytes()?, |other, to| {
            process.promote_below(other, to);
            only_if(other.mount.id == link.mount.id && flags & !libc::RENAME_NOREPLACE == 0)?;
            link.for_writing()?.rename(from, to, flags != 0)
        })
    })
}

pub fn before_permissions(dirfd: RawFd, path: &Path) -> Result<()> {
    only_if(descriptors::any_placeholder())?;
    with_place(dirfd, path, |process, _, place| {
        process.promote_where(|_, file| file.base.is_some() && file.is_below(place));
        Err(Declined)
    })
}

impl Process {
    /// Promotes the files at or below `place` before their paths change, so that the kernel can
    /// still open them by name.
    fn promote_below(&self, link: &Link, place: Place) {
        if descriptors::any_placeholder() {
            self.promote_where(|_, file| {
                file.link.mount.id == link.mount.id && file.is_below(place)
            });
        }
    }
}
