//! Threads with a descriptor table of their own, which may outlive a server that is killed.
//!
//! Not even SIGKILL ends a thread that waits for writeback or for an unmount, and both need a server in
//! order to finish. Nor does it interrupt a flush. The supervisor learns that a server is gone when the
//! link closes, so such a thread must not hold the link open.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::path::Path;
use std::{io, thread};

use wappa_fuse::Unmount;

const STANDARD_ERROR: u32 = 2;

/// Gives this thread descriptors of its own, and closes all but `kept` and standard error.
pub fn keep_only(kept: BorrowedFd) {
    let close = |first: u32, last: u32| {
        // SAFETY: the flag makes the table this thread's alone first, and every caller promises that
        // the thread uses no other descriptor that it has now.
        first > last
            || unsafe { libc::close_range(first, last, libc::CLOSE_RANGE_UNSHARE as i32) } == 0
    };
    let kept = kept.as_raw_fd().unsigned_abs().max(STANDARD_ERROR);
    if !(close(kept + 1, u32::MAX) && close(STANDARD_ERROR + 1, kept - 1) && close(0, 0)) {
        log::debug!("cannot part with descriptors: {}", io::Error::last_os_error());
    }
}

/// Runs `wait` on an isolated thread. It must use no descriptor but `kept`.
pub fn run(kept: BorrowedFd, wait: impl FnOnce() -> io::Result<()> + Send) -> io::Result<()> {
    thread::scope(|scope| {
        let isolated = thread::Builder::new().spawn_scoped(scope, || {
            keep_only(kept);
            wait()
        });
        isolated?.join().map_err(|_| io::Error::other("the thread panicked"))?
    })
}

pub fn unmount(dir: &Path, how: Unmount) -> io::Result<()> {
    run(io::stderr().as_fd(), || wappa_fuse::unmount(dir, how))
}
