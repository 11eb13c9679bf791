//! The time that the kernel would give a file now.
//!
//! The kernel stamps cached writes, and the files of every other file system. So if our clock were
//! behind its clock, or ahead, a later file could look older. Until Linux 6.13 it used the coarse
//! clock. Since then it uses the later of that and the last precise stamp that it has given out,
//! which it shows only in the times of files.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use rustix::fs::{Timespec, Timestamps, UTIME_NOW};
use rustix::time::{ClockId, clock_gettime};
use wappa::Timestamp;

use crate::kernel;

/// A stamp cannot be this far ahead of the coarse clock, unless that has been set back.
const MAX_LEAD_NS: i64 = 100_000_000;

pub struct Clock {
    /// The file that the kernel is asked to stamp, if that is needed.
    pipe: Option<OwnedFd>,
    last_stamp: AtomicI64,
}

impl Clock {
    pub fn new() -> io::Result<Clock> {
        let pipe = kernel::is_from([6, 13]).then(io::pipe).transpose()?;
        Ok(Clock { pipe: pipe.map(|(end, _)| end.into()), last_stamp: AtomicI64::new(0) })
    }

    /// Makes no system call. It is never behind an earlier [`stamp`](Self::stamp).
    #[inline]
    pub fn now(&self) -> Timestamp {
        let (coarse, stamp) = (coarse(), self.last_stamp.load(Relaxed));
        if (coarse.0..coarse.0 + MAX_LEAD_NS).contains(&stamp) { Timestamp(stamp) } else { coarse }
    }

    /// Asks the kernel.
    pub fn stamp(&self) -> Timestamp {
        let Some(Ok(stamp)) = self.pipe.as_ref().map(touch) else { return coarse() };
        self.last_stamp.store(stamp.0, Relaxed);
        stamp
    }
}

fn touch(file: &OwnedFd) -> rustix::io::Result<Timestamp> {
    let now = Timespec { tv_sec: 0, tv_nsec: UTIME_NOW };
    rustix::fs::futimens(file, &Timestamps { last_access: now, last_modification: now })?;
    let stat = rustix::fs::fstat(file)?;
    Ok(Timestamp::from_parts(stat.st_mtime, stat.st_mtime_nsec as u32))
}

#[inline]
pub fn coarse() -> Timestamp {
    let time = clock_gettime(ClockId::RealtimeCoarse);
    Timestamp::from_parts(time.tv_sec, time.tv_nsec as u32)
}

#[cfg(test)]
mod tests {
    use rustix::fs::{MemfdFlags, memfd_create};

    use super::*;

    #[test]
    fn a_stamp_lies_between_those_that_the_kernel_gives_before_and_after() {
        let (clock, file) = (Clock::new().unwrap(), memfd_create("", MemfdFlags::CLOEXEC).unwrap());
        for _ in 0..1000 {
            let times = [touch(&file).unwrap(), clock.stamp(), clock.now(), touch(&file).unwrap()];
            assert!(times.is_sorted(), "{times:?}");
        }
    }
}
