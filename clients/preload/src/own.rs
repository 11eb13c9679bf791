//! The library's own descriptors. The program does not know of them, so it may close their numbers
//! or duplicate onto them. Before it does, the library lets go of everything and starts anew.

use std::ops::RangeInclusive;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Mutex;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

use rustix::process::{Resource, getrlimit};

use crate::{Failure, Result, locked};

static NUMBERS: Mutex<Vec<RawFd>> = Mutex::new(Vec::new());
static LOWEST_EVER: AtomicI32 = AtomicI32::new(RawFd::MAX);

/// False for nearly all of the program's descriptors, without a lock.
pub fn may_include(fd: RawFd) -> bool {
    fd >= LOWEST_EVER.load(Relaxed)
}

pub fn any_in(range: &RangeInclusive<RawFd>) -> bool {
    locked(NUMBERS.lock()).iter().any(|fd| range.contains(fd))
}

/// Marks a number as the library's, until it is dropped.
pub struct Claim(RawFd);

impl Claim {
    pub fn new(fd: RawFd) -> Claim {
        LOWEST_EVER.fetch_min(fd, Relaxed);
        locked(NUMBERS.lock()).push(fd);
        Claim(fd)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        locked(NUMBERS.lock()).retain(|&fd| fd != self.0);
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
