//! The library's table of descriptors. It holds the file behind each placeholder, the location of
//! each directory that a path has started from, and a mark for the library's own descriptors.
//!
//! A call holds its descriptor's lock shared, so closing or promoting the descriptor waits for the
//! call. For a descriptor that is not in the table, the cost is one atomic load.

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
use crate::paths::Base;
use crate::process::{self, Process};
use crate::{Declined, Error, Failure, Result, intercept, locked, only_if};

/// Higher numbers are left to the kernel. The pages of unused slots are never touched.
const SLOT_COUNT: usize = 1 << 13;
/// A fork has to promote all placeholders, and each promotion takes several FUSE requests.
const MAX_PLACEHOLDERS: usize = 256;

#[repr(u8)]
enum Slot {
    Nothing = NOTHING,
    File(Box<OpenFile>) = FILE,
    Directory(Arc<Base>) = DIRECTORY,
}

const NOTHING: u8 = 0;
const FILE: u8 = 1;
const DIRECTORY: u8 = 2;
const OWN: u8 = 3;

static SLOTS: [RwLock<Slot>; SLOT_COUNT] = [const { RwLock::new(Slot::Nothing) }; SLOT_COUNT];
/// Each slot's discriminant, or `OWN`, for reading without the slot's lock.
static KINDS: [AtomicU8; SLOT_COUNT] = [const { AtomicU8::new(NOTHING) }; SLOT_COUNT];
/// The highest descriptor whose slot has ever been used.
static HIGHEST_EVER: AtomicI32 = AtomicI32::new(0);
static PLACEHOLDERS: AtomicUsize = AtomicUsize::new(0);

/// A slot that is locked for a change.
struct LockedSlot(RawFd, RwLockWriteGuard<'static, Slot>);

impl LockedSlot {
    fn lock(_: &Process, fd: RawFd) -> Result<LockedSlot> {
        only_if(kind(fd) != OWN)?;
        Ok(LockedSlot(fd, locked(SLOTS.get(fd as usize).ok_or(Declined)?.write())))
    }

    fn replace(&mut self, new: Slot) -> Slot {
        let kind = match new {
            Slot::Nothing => NOTHING,
            Slot::File(_) => FILE,
            Slot::Directory(_) => DIRECTORY,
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

/// Declines for a descriptor of the library's, which the program believes to be closed.
pub fn check_not_own(fd: RawFd) -> Result<()> {
    only_if(kind(fd) != OWN)
}

pub fn placeholders() -> impl Iterator<Item = RawFd> {
    let count = PLACEHOLDERS.load(Acquire);
    (0..=if count == 0 { -1 } else { HIGHEST_EVER.load(Relaxed) }).filter(|&fd| is_placeholder(fd))
}

pub fn any_placeholder() -> bool {
    PLACEHOLDERS.load(Acquire) > 0
}

fn occupied_in(range: RangeInclusive<RawFd>) -> impl Iterator<Item = RawFd> {
    (*range.start()..=HIGHEST_EVER.load(Relaxed).min(*range.end()))
        .filter(|&fd| kind(fd) != NOTHING)
}

/// Borrows one of the program's descriptors, for a system call of the library's.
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

/// Like [`with_file`], but first checks the mount table, since the mount may have become read-only.
#[inline]
pub fn with_file_to_change<T>(fd: RawFd, call: impl FnOnce(&OpenFile) -> Result<T>) -> Result<T> {
    only_if(is_placeholder(fd))?;
    process::with_current_mounts()?.with_file(fd, call)
}

/// Makes `fd` valid for the kernel. A placeholder is promoted. If the number is one of the
/// library's own, the library disconnects, which frees it.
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

/// Whether a promotion failed for lack of a free descriptor. Disconnecting frees the library's own.
fn lacks_number(outcome: &Result<()>) -> bool {
    matches!(outcome, Err(Error::Os(errno)) if errno.code() == libc::EMFILE)
}

pub fn promote_all() {
    promote_where(|_| true);
}

/// Promotes the placeholders that will survive an `exec`.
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

/// Closes a placeholder. For any other descriptor it clears the slot and declines, so that the
/// kernel closes it.
pub fn close(fd: RawFd) -> Result<()> {
    only_if(kind(fd) != NOTHING)?;
    let process = process::shared()?;
    let mut slot = LockedSlot::lock(&process, fd)?;
    let outcome = match &mut *slot.1 {
        Slot::File(open) => open.file.try_close(),
        _ => Err(Declined),
    };
    // If the server declines the close, the placeholder stays, and is then promoted.
    if !is_placeholder(fd) || outcome != Err(Declined) {
        slot.replace(Slot::Nothing);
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

/// Runs `duplicate`, which replaces `fd` as `dup2` does, and clears the slot if that succeeds.
pub fn overwrite<T>(fd: RawFd, duplicate: impl FnOnce() -> Result<T>) -> Result<T> {
    if kind(fd) == NOTHING {
        // The program takes the number for free, but another thread may have it for a moment, to
        // open the image, to connect or to promote. A number that stays open is the program's, and
        // closing it may block.
        only_if(intercept::has_threads())?;
        let _process = process::exclusive()?;
        return only_if(closes_on_exec(fd).is_err()).and_then(|()| duplicate());
    }
    let process = process::shared()?;
    let mut slot = LockedSlot::lock(&process, fd)?;
    duplicate().inspect(|_| drop(slot.replace(Slot::Nothing)))
}

/// Runs `close`, which closes all descriptors in `range`, and clears their slots if that succeeds.
pub fn close_range<T>(range: RangeInclusive<RawFd>, close: impl Fn() -> Result<T>) -> Result<T> {
    let mut process = process::exclusive()?;
    if range.clone().take_while(|&fd| (fd as usize) < SLOT_COUNT).any(|fd| kind(fd) == OWN) {
        process.release_descriptors();
    }
    let outcome = close()?;
    for fd in occupied_in(range) {
        LockedSlot::lock(&process, fd)?.replace(Slot::Nothing);
    }
    Ok(outcome)
}

/// The lowest free descriptor, taken before its file is opened. Dropping it closes it.
pub struct Placeholder(OwnedFd);

impl AsFd for Placeholder {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Process {
    pub fn with_file<T>(&self, fd: RawFd, call: impl FnOnce(&OpenFile) -> Result<T>) -> Result<T> {
        match &*locked(SLOTS[fd as usize].read()) {
            Slot::File(file) => call(file),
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
        LockedSlot::lock(self, placeholder.0.as_raw_fd())?.replace(Slot::File(Box::new(file)));
        Ok(placeholder.0.into_raw_fd())
    }

    /// Promotes the placeholders that are `wanted`. Returns false if it ran out of descriptors. A
    /// file that could not be promoted stays direct.
    pub fn promote_where(&self, wanted: impl Fn(RawFd, &OpenFile) -> bool) -> bool {
        // Check under the shared lock first, so as not to wait for calls on files that are not
        // wanted.
        placeholders()
            .filter(|&fd| self.with_file(fd, |file| only_if(wanted(fd, file))).is_ok())
            .all(|fd| !lacks_number(&self.promote_if(fd, |file| wanted(fd, file))))
    }

    fn promote_if(&self, fd: RawFd, wanted: impl FnOnce(&OpenFile) -> bool) -> Result<()> {
        let mut slot = LockedSlot::lock(self, fd)?;
        if let Slot::File(file) = &*slot.1
            && wanted(file)
        {
            let flags = if closes_on_exec(fd)? { DupFlags::CLOEXEC } else { DupFlags::empty() };
            // SAFETY: The slot's lock keeps the placeholder open, and this never closes it.
            let mut number = ManuallyDrop::new(unsafe { OwnedFd::from_raw_fd(fd) });
            rustix::io::dup3(file.to_kernel(number.as_fd())?, &mut number, flags).or_fail()?;
            slot.replace(Slot::Nothing);
        }
        Ok(())
    }

    /// Empties every slot. Any placeholder that is left can no longer be read or written.
    pub fn forget_descriptors(&mut self, dispose: fn(Box<OpenFile>)) {
        for mut slot in occupied_in(0..=RawFd::MAX).flat_map(|fd| LockedSlot::lock(self, fd)) {
            if let Slot::File(file) = slot.replace(Slot::Nothing) {
                dispose(file);
            }
        }
    }

    pub fn directory(&self, fd: RawFd) -> Option<Arc<Base>> {
        match &*locked(SLOTS.get(fd as usize)?.read()) {
            Slot::Directory(base) => Some(base.clone()),
            _ => None,
        }
    }

    pub fn set_directory(&self, fd: RawFd, base: Option<Arc<Base>>) {
        if let Ok(mut slot) = LockedSlot::lock(self, fd)
            && !matches!(*slot.1, Slot::File(_))
        {
            slot.replace(base.map_or(Slot::Nothing, Slot::Directory));
        }
    }
}

/// Marks a descriptor as the library's own, until this is dropped. The program believes that the
/// number is free, so the library disconnects before any call of the program's uses it.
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

/// A descriptor of the library's own, with a high number that programs seldom reach.
pub struct PrivateFd {
    _claim: Claim,
    fd: OwnedFd,
}

impl PrivateFd {
    pub fn copy_of(fd: impl AsFd) -> Result<PrivateFd> {
        // A higher number would enlarge the kernel's descriptor table, which each fork copies.
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX).min(1024);
        let fd = rustix::io::fcntl_dupfd_cloexec(fd, (limit - limit / 16) as RawFd).or_decline()?;
        Ok(PrivateFd { _claim: Claim::new(fd.as_raw_fd()), fd })
    }
}

impl AsFd for PrivateFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
