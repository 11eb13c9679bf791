//! What the library knows about descriptors: the file behind each placeholder, where each directory
//! is that a path has started from, and which are its own.
//!
//! A call holds its descriptor's lock, shared, so closing or promoting waits for it. A descriptor
//! that the library knows nothing of costs one load.

use std::mem::{self, ManuallyDrop};
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicI32, AtomicU8, AtomicUsize};
use std::sync::{Arc, RwLock, RwLockWriteGuard};

use rustix::io::{DupFlags, FdFlags};
use rustix::process::{Resource, getrlimit};

use crate::mounts::Link;
use crate::open_file::OpenFile;
use crate::places::Base;
use crate::process::{self, Process};
use crate::{Declined, Error, Failure, Result, locked, only_if};

/// Higher numbers are left to the kernel. The pages of unused slots are never touched.
const SLOT_COUNT: usize = 1 << 13;
/// A fork has to promote them all, and each takes several requests through the kernel.
const MAX_PLACEHOLDERS: usize = 256;

#[repr(u8)]
enum Known {
    Nothing = NOTHING,
    File(Box<OpenFile>) = FILE,
    Directory(Arc<Base>) = DIRECTORY,
}

const NOTHING: u8 = 0;
const FILE: u8 = 1;
const DIRECTORY: u8 = 2;
const OWN: u8 = 3;

static SLOTS: [RwLock<Known>; SLOT_COUNT] = [const { RwLock::new(Known::Nothing) }; SLOT_COUNT];
/// Each slot's discriminant, or `OWN`.
static KINDS: [AtomicU8; SLOT_COUNT] = [const { AtomicU8::new(NOTHING) }; SLOT_COUNT];
/// Among the slots that have held something.
static HIGHEST_EVER: AtomicI32 = AtomicI32::new(0);
static PLACEHOLDERS: AtomicUsize = AtomicUsize::new(0);

/// A slot that is locked for a change.
struct Changing(RawFd, RwLockWriteGuard<'static, Known>);

impl Changing {
    fn lock(_: &Process, fd: RawFd) -> Result<Changing> {
        only_if(kind(fd) != OWN)?;
        Ok(Changing(fd, locked(SLOTS.get(fd as usize).ok_or(Declined)?.write())))
    }

    fn replace(&mut self, new: Known) -> Known {
        let kind = match new {
            Known::Nothing => NOTHING,
            Known::File(_) => FILE,
            Known::Directory(_) => DIRECTORY,
        };
        if self.0 > HIGHEST_EVER.load(Relaxed) {
            HIGHEST_EVER.fetch_max(self.0, Relaxed);
        }
        if kind == FILE {
            PLACEHOLDERS.fetch_add(1, Relaxed);
        }
        if KINDS[self.0 as usize].swap(kind, Release) == FILE {
            PLACEHOLDERS.fetch_sub(1, Release);
        }
        mem::replace(&mut self.1, new)
    }
}

fn kind(fd: RawFd) -> u8 {
    KINDS.get(fd as usize).map_or(NOTHING, |kind| kind.load(Acquire))
}

pub fn is_placeholder(fd: RawFd) -> bool {
    kind(fd) == FILE
}

pub fn placeholders() -> impl Iterator<Item = RawFd> {
    let count = PLACEHOLDERS.load(Acquire);
    (0..=if count == 0 { -1 } else { HIGHEST_EVER.load(Relaxed) }).filter(|&fd| is_placeholder(fd))
}

pub fn any_placeholder() -> bool {
    PLACEHOLDERS.load(Acquire) > 0
}

fn known_in(range: RangeInclusive<RawFd>) -> impl Iterator<Item = RawFd> {
    (*range.start()..=HIGHEST_EVER.load(Relaxed).min(*range.end()))
        .filter(|&fd| kind(fd) != NOTHING)
}

/// One of the program's descriptors, for a system call.
pub fn borrow<'a>(fd: RawFd) -> Result<BorrowedFd<'a>> {
    only_if(fd >= 0 || fd == libc::AT_FDCWD)?;
    // SAFETY: The program has passed it for this call. If it is not open, the kernel says so.
    Ok(unsafe { BorrowedFd::borrow_raw(fd) })
}

/// Runs `call` on the file behind a placeholder.
#[inline]
pub fn with_file<T>(fd: RawFd, call: impl FnOnce(&OpenFile) -> Result<T>) -> Result<T> {
    only_if(is_placeholder(fd))?;
    process::shared()?.with_file(fd, call)
}

/// Likewise, after a look at whether its mount has become read-only.
#[inline]
pub fn with_file_to_change<T>(fd: RawFd, call: impl FnOnce(&OpenFile) -> Result<T>) -> Result<T> {
    only_if(is_placeholder(fd))?;
    process::with_current_mounts()?.with_file(fd, call)
}

/// Readies `fd` for the kernel: a placeholder is promoted, and one of the library's own is closed.
#[inline]
pub fn hand_over(fd: RawFd) -> Result<()> {
    match kind(fd) {
        FILE => promote(fd),
        OWN => {
            process::disconnect();
            Ok(())
        }
        _ => Ok(()),
    }
}

#[cold]
fn promote(fd: RawFd) -> Result<()> {
    let outcome = process::shared()?.promote_if(fd, |_| true);
    if lacks_number(&outcome) {
        process::disconnect();
        return Ok(());
    }
    outcome
}

/// Whether a promotion has found no free number to work with. Letting go frees some.
fn lacks_number(outcome: &Result<()>) -> bool {
    matches!(outcome, Err(Error::Os(errno)) if errno.code() == libc::EMFILE)
}

pub fn promote_all() {
    promote_where(|_| true);
}

/// Promotes those that will survive an `exec`.
pub fn promote_inherited() {
    promote_where(|fd| !matches!(closes_on_exec(fd), Ok(true)));
}

fn promote_where(wanted: impl Fn(RawFd) -> bool) {
    if any_placeholder() && process::shared().is_ok_and(|it| !it.promote_where(|fd, _| wanted(fd)))
    {
        process::disconnect();
    }
}

fn closes_on_exec(fd: RawFd) -> Result<bool> {
    Ok(rustix::io::fcntl_getfd(borrow(fd)?).or_fail()?.contains(FdFlags::CLOEXEC))
}

/// Closes a placeholder. For another descriptor it gets ready for the kernel's `close`, and
/// declines.
pub fn close(fd: RawFd) -> Result<()> {
    only_if(kind(fd) != NOTHING)?;
    let process = process::shared()?;
    let mut slot = Changing::lock(&process, fd)?;
    let outcome = match &mut *slot.1 {
        Known::File(open) => open.file.try_close(),
        _ => Err(Declined),
    };
    // A file whose close the server declines stays, to be promoted.
    if !is_placeholder(fd) || outcome != Err(Declined) {
        slot.replace(Known::Nothing);
    }
    if outcome != Err(Declined) {
        // SAFETY: The program is closing it.
        unsafe { rustix::io::close(fd) };
    }
    outcome
}

pub fn forget_directory(fd: RawFd) {
    if kind(fd) == DIRECTORY
        && let Ok(process) = process::shared()
    {
        process.set_directory(fd, None);
    }
}

/// Runs `duplicate`, which closes `fd` and puts something else there unless it fails.
pub fn overwrite<T>(fd: RawFd, duplicate: impl FnOnce() -> Result<T>) -> Result<T> {
    only_if(kind(fd) != NOTHING)?;
    let process = process::shared()?;
    let mut slot = Changing::lock(&process, fd)?;
    duplicate().inspect(|_| drop(slot.replace(Known::Nothing)))
}

/// Runs `close`, which closes all descriptors in `range` unless it fails.
pub fn close_range<T>(range: RangeInclusive<RawFd>, close: impl Fn() -> Result<T>) -> Result<T> {
    let mut process = process::exclusive()?;
    if range.clone().take_while(|&fd| (fd as usize) < SLOT_COUNT).any(|fd| kind(fd) == OWN) {
        process.let_go();
    }
    let outcome = close()?;
    for fd in known_in(range) {
        Changing::lock(&process, fd)?.replace(Known::Nothing);
    }
    Ok(outcome)
}

/// The lowest free descriptor, taken before its file is opened. Dropping it gives it back.
pub struct Placeholder(OwnedFd);

impl AsFd for Placeholder {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Process {
    pub fn with_file<T>(&self, fd: RawFd, call: impl FnOnce(&OpenFile) -> Result<T>) -> Result<T> {
        match &*locked(SLOTS[fd as usize].read()) {
            Known::File(file) => call(file),
            _ => Err(Declined),
        }
    }

    pub fn new_placeholder(&self, link: &Link, close_on_exec: bool) -> Result<Placeholder> {
        only_if(!self.has_async_io && PLACEHOLDERS.load(Relaxed) < MAX_PLACEHOLDERS)?;
        let fd = link.open_root(close_on_exec)?;
        // Paths such as `/dev/stdout` lead to the standard streams.
        only_if((3..SLOT_COUNT as RawFd).contains(&fd.as_raw_fd())).map(|()| Placeholder(fd))
    }

    pub fn install(&self, placeholder: Placeholder, file: OpenFile) -> Result<RawFd> {
        Changing::lock(self, placeholder.0.as_raw_fd())?.replace(Known::File(Box::new(file)));
        Ok(placeholder.0.into_raw_fd())
    }

    /// Returns false if it has run out of numbers. A file that cannot be promoted still works here.
    pub fn promote_where(&self, wanted: impl Fn(RawFd, &OpenFile) -> bool) -> bool {
        // Looking first does not wait for the calls on other files.
        placeholders()
            .filter(|&fd| self.with_file(fd, |file| only_if(wanted(fd, file))).is_ok())
            .all(|fd| !lacks_number(&self.promote_if(fd, |file| wanted(fd, file))))
    }

    fn promote_if(&self, fd: RawFd, wanted: impl FnOnce(&OpenFile) -> bool) -> Result<()> {
        let mut slot = Changing::lock(self, fd)?;
        if let Known::File(file) = &*slot.1
            && wanted(file)
        {
            let flags = if closes_on_exec(fd)? { DupFlags::CLOEXEC } else { DupFlags::empty() };
            // SAFETY: The slot's lock keeps the placeholder open, and this never closes it.
            let mut number = ManuallyDrop::new(unsafe { OwnedFd::from_raw_fd(fd) });
            rustix::io::dup3(file.to_kernel(number.as_fd())?, &mut number, flags).or_fail()?;
            slot.replace(Known::Nothing);
        }
        Ok(())
    }

    /// Empties every slot. A placeholder that is left can no longer be read or written.
    pub fn forget_descriptors(&mut self, dispose: fn(Box<OpenFile>)) {
        for mut slot in known_in(0..=RawFd::MAX).flat_map(|fd| Changing::lock(self, fd)) {
            if let Known::File(file) = slot.replace(Known::Nothing) {
                dispose(file);
            }
        }
    }

    pub fn directory(&self, fd: RawFd) -> Option<Arc<Base>> {
        match &*locked(SLOTS.get(fd as usize)?.read()) {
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

/// Marks a number as the library's own, until it is dropped. The program does not know of it, so
/// before a call of the program's gets to that number, the library lets go of everything.
pub struct Claim(Option<&'static AtomicU8>);

impl Claim {
    pub fn new(fd: RawFd) -> Claim {
        Claim(KINDS.get(fd as usize).inspect(|kind| kind.store(OWN, Release)))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.0.inspect(|kind| kind.store(NOTHING, Release));
    }
}

/// A descriptor with a number that programs seldom reach.
pub struct Hidden {
    _claim: Claim,
    fd: OwnedFd,
}

impl Hidden {
    pub fn copy_of(fd: impl AsFd) -> Result<Hidden> {
        // A higher number would make the kernel's table larger, which each fork copies.
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX).min(1024);
        let fd = rustix::io::fcntl_dupfd_cloexec(fd, (limit - limit / 16) as RawFd).or_decline()?;
        Ok(Hidden { _claim: Claim::new(fd.as_raw_fd()), fd })
    }
}

impl AsFd for Hidden {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
