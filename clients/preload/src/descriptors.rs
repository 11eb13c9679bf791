//! What the library knows about the program's descriptors: the file behind each placeholder, and
//! where each directory is that a path has started from.
//!
//! A call holds its descriptor's lock, shared, so closing or promoting waits for it. A descriptor
//! that the library knows nothing of costs one load.

use std::mem::{self, ManuallyDrop};
use std::ops::RangeInclusive;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicI32, AtomicU8, AtomicUsize};
use std::sync::{Arc, RwLock, RwLockWriteGuard};

use rustix::fs::{Mode, OFlags};
use rustix::io::{DupFlags, FdFlags};
use rustix::net::{AddressFamily, SocketFlags, SocketType};

use crate::open_file::OpenFile;
use crate::own::{self, Hidden};
use crate::places::Base;
use crate::process::{self, Process};
use crate::{Declined, Failure, Result, locked, only_if};

/// Higher numbers are left to the kernel. The pages of unused slots are never touched.
const SLOT_COUNT: usize = 1 << 16;

#[repr(u8)]
enum Known {
    Nothing = 0,
    File(Box<OpenFile>) = FILE,
    Directory(Arc<Base>) = DIRECTORY,
}

const FILE: u8 = 1;
const DIRECTORY: u8 = 2;

struct Slot {
    known: RwLock<Known>,
    /// The discriminant of `known`.
    kind: AtomicU8,
}

static SLOTS: [Slot; SLOT_COUNT] =
    [const { Slot { known: RwLock::new(Known::Nothing), kind: AtomicU8::new(0) } }; SLOT_COUNT];
static HIGHEST_EVER: AtomicI32 = AtomicI32::new(0);
static PLACEHOLDERS: AtomicUsize = AtomicUsize::new(0);

/// A slot that is locked for a change.
struct Changing(RawFd, RwLockWriteGuard<'static, Known>);

impl Changing {
    fn lock(_: &Process, fd: RawFd) -> Result<Changing> {
        Ok(Changing(fd, locked(SLOTS.get(fd as usize).ok_or(Declined)?.known.write())))
    }

    fn replace(&mut self, new: Known) -> Known {
        let kind = match new {
            Known::Nothing => 0,
            Known::File(_) => FILE,
            Known::Directory(_) => DIRECTORY,
        };
        if self.0 > HIGHEST_EVER.load(Relaxed) {
            HIGHEST_EVER.fetch_max(self.0, Relaxed);
        }
        if kind == FILE {
            PLACEHOLDERS.fetch_add(1, Relaxed);
        }
        if SLOTS[self.0 as usize].kind.swap(kind, Release) == FILE {
            PLACEHOLDERS.fetch_sub(1, Release);
        }
        mem::replace(&mut self.1, new)
    }
}

fn kind(fd: RawFd) -> u8 {
    SLOTS.get(fd as usize).map_or(0, |slot| slot.kind.load(Acquire))
}

pub fn is_placeholder(fd: RawFd) -> bool {
    kind(fd) == FILE
}

pub fn any_placeholder() -> bool {
    PLACEHOLDERS.load(Acquire) > 0
}

fn known_in(range: RangeInclusive<RawFd>) -> impl Iterator<Item = RawFd> {
    (*range.start()..=HIGHEST_EVER.load(Relaxed).min(*range.end())).filter(|&fd| kind(fd) != 0)
}

/// One of the program's descriptors, for a system call.
pub fn borrow<'a>(fd: RawFd) -> Result<BorrowedFd<'a>> {
    only_if(fd >= 0 || fd == libc::AT_FDCWD)?;
    // SAFETY: The program has passed it for this call. If it is not open, the kernel says so.
    Ok(unsafe { BorrowedFd::borrow_raw(fd) })
}

/// Runs `call` on the file behind a placeholder. If that declines, the placeholder is promoted.
pub fn with_file<T>(fd: RawFd, call: impl FnOnce(&OpenFile) -> Result<T>) -> Result<T> {
    only_if(is_placeholder(fd))?;
    let process = process::shared()?;
    let outcome = match &*locked(SLOTS[fd as usize].known.read()) {
        Known::File(file) => call(file),
        _ => return Err(Declined),
    };
    if matches!(outcome, Err(Declined)) {
        process.promote_if(fd, |_| true)?;
    }
    outcome
}

/// Readies `fd` for the kernel.
pub fn try_promote(fd: RawFd) -> Result<()> {
    if is_placeholder(fd) { process::shared()?.promote_if(fd, |_| true) } else { Ok(()) }
}

/// Likewise. If that fails it stays inert, and the kernel answers `EBADF`.
pub fn promote(fd: RawFd) {
    let _ = try_promote(fd);
}

pub fn promote_all() {
    if any_placeholder()
        && let Ok(process) = process::shared()
    {
        process.promote_all();
    }
}

/// Promotes those that will survive an `exec`.
pub fn promote_inherited() {
    if any_placeholder()
        && let Ok(process) = process::shared()
    {
        process.promote_where(|fd, _| !matches!(closes_on_exec(fd), Ok(true)));
    }
}

fn closes_on_exec(fd: RawFd) -> Result<bool> {
    Ok(rustix::io::fcntl_getfd(borrow(fd)?).or_fail()?.contains(FdFlags::CLOEXEC))
}

/// Closes a placeholder. For another descriptor it gets ready for the kernel's `close`, and
/// declines.
pub fn close(fd: RawFd) -> Result<()> {
    vacate_own(fd)?;
    only_if(kind(fd) != 0)?;
    let process = process::shared()?;
    let Known::File(file) = Changing::lock(&process, fd)?.replace(Known::Nothing) else {
        return Err(Declined);
    };
    // SAFETY: The program is closing it.
    unsafe { rustix::io::close(fd) };
    file.close()
}

/// For a descriptor that libc is going to close by itself.
pub fn forget_directory(fd: RawFd) {
    if kind(fd) == DIRECTORY
        && let Ok(process) = process::shared()
    {
        process.set_directory(fd, None);
    }
}

/// Runs `duplicate`, which closes `fd` and puts something else there unless it fails.
pub fn overwrite<T>(fd: RawFd, duplicate: impl FnOnce() -> Result<T>) -> Result<T> {
    vacate_own(fd)?;
    only_if(kind(fd) != 0)?;
    let process = process::shared()?;
    let mut slot = Changing::lock(&process, fd)?;
    duplicate().inspect(|_| drop(slot.replace(Known::Nothing)))
}

/// Runs `close`, which closes all descriptors in `range` unless it fails.
pub fn close_range<T>(range: RangeInclusive<RawFd>, close: impl Fn() -> Result<T>) -> Result<T> {
    let mut process = process::exclusive()?;
    if own::any_in(&range) {
        process.let_go();
    }
    let outcome = close()?;
    for fd in known_in(range) {
        Changing::lock(&process, fd)?.replace(Known::Nothing);
    }
    Ok(outcome)
}

fn vacate_own(fd: RawFd) -> Result<()> {
    if own::may_include(fd) && process::shared().map(|_process| own::any_in(&(fd..=fd)))? {
        process::exclusive()?.let_go();
    }
    Ok(())
}

/// The lowest free descriptor, taken before its file is opened. Dropping it gives it back.
pub struct Placeholder(OwnedFd);

impl Process {
    pub fn new_placeholder(&self, close_on_exec: bool) -> Result<Placeholder> {
        let inert = match self.inert.get() {
            Some(inert) => inert,
            None => new_inert().map(|new| self.inert.get_or_init(|| new))?,
        };
        let fd = match close_on_exec {
            true => rustix::io::fcntl_dupfd_cloexec(inert, 0).or_decline()?,
            false => rustix::io::dup(inert).or_decline()?,
        };
        // Libc writes to the standard streams behind our back.
        only_if((3..SLOT_COUNT as RawFd).contains(&fd.as_raw_fd())).map(|()| Placeholder(fd))
    }

    pub fn install(&self, placeholder: Placeholder, file: OpenFile) -> Result<RawFd> {
        Changing::lock(self, placeholder.0.as_raw_fd())?.replace(Known::File(Box::new(file)));
        Ok(placeholder.0.into_raw_fd())
    }

    pub fn promote_all(&self) {
        self.promote_where(|_, _| true);
    }

    pub fn promote_where(&self, wanted: impl Fn(RawFd, &OpenFile) -> bool) {
        for fd in known_in(0..=RawFd::MAX) {
            // A file that cannot be promoted still works here, and is inert for all others.
            let _ = self.promote_if(fd, |file| wanted(fd, file));
        }
    }

    fn promote_if(&self, fd: RawFd, wanted: impl FnOnce(&OpenFile) -> bool) -> Result<()> {
        let mut slot = Changing::lock(self, fd)?;
        if let Known::File(file) = &*slot.1
            && wanted(file)
        {
            let flags = if closes_on_exec(fd)? { DupFlags::CLOEXEC } else { DupFlags::empty() };
            // SAFETY: The slot's lock keeps the placeholder open, and this never closes it.
            let mut number = ManuallyDrop::new(unsafe { OwnedFd::from_raw_fd(fd) });
            rustix::io::dup3(file.to_kernel()?, &mut number, flags).or_fail()?;
            slot.replace(Known::Nothing);
        }
        Ok(())
    }

    /// Empties every slot. The placeholders that are left stay inert.
    pub fn forget_descriptors(&mut self, dispose: fn(Box<OpenFile>)) {
        for mut slot in known_in(0..=RawFd::MAX).flat_map(|fd| Changing::lock(self, fd)) {
            if let Known::File(file) = slot.replace(Known::Nothing) {
                dispose(file);
            }
        }
    }

    pub fn directory(&self, fd: RawFd) -> Option<Arc<Base>> {
        match &*locked(SLOTS.get(fd as usize)?.known.read()) {
            Known::Directory(base) => Some(base.clone()),
            _ => None,
        }
    }

    pub fn set_directory(&self, fd: RawFd, base: Option<Arc<Base>>) {
        if let Ok(mut slot) = Changing::lock(self, fd)
            && !matches!(*slot.1, Known::File(_))
        {
            slot.replace(base.map_or(Known::Nothing, Known::Directory));
        }
    }
}

/// An `O_PATH` descriptor of a closed socket. It cannot be read, written, mapped or opened anew, so
/// a call that gets past the library fails instead of reaching some other file.
fn new_inert() -> Result<Hidden> {
    let socket = rustix::net::socket_with(
        AddressFamily::UNIX,
        SocketType::DGRAM,
        SocketFlags::CLOEXEC,
        None,
    );
    let socket = socket.or_decline()?;
    let path = format!("/proc/thread-self/fd/{}", socket.as_raw_fd());
    let inert = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
    Hidden::copy_of(inert.or_decline()?)
}
