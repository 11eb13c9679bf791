//! Frees the deleted files to which the kernel no longer refers, although the count says so.
//!
//! The kernel does not send a `FORGET` again that a dead server had read, and a request that is
//! repeated may count its reference twice. So all inodes are examined after a recovery, and later
//! each one that a `FORGET` leaves with references. Only one without a name is let go: no lookup can
//! be bringing it to the kernel at that moment, and only such an inode wastes space.

use std::collections::HashSet;
use std::time::Duration;
use std::{mem, thread};

use wappa::Ino;
use wappa::sync::{Condvar, Mutex};
use zerocopy::IntoBytes;

use crate::abi::{FUSE_NOTIFY_INVAL_INODE, InvalInodeOut};
use crate::{Session, reply};

/// By then the kernel's own `FORGET` has come, if there is one. It could hit the number's next inode.
const SETTLING: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Leaks {
    doubtful: Mutex<HashSet<Ino>>,
    added: Condvar,
}

impl Session {
    /// Has these inodes examined.
    pub(crate) fn doubt_references(&self, inodes: impl FnOnce() -> Vec<Ino>) {
        if self.core.policy.is_recoverable {
            let inodes = inodes();
            if !inodes.is_empty() {
                self.leaks.doubtful.lock().extend(inodes);
                self.leaks.added.notify_one();
            }
        }
    }

    /// Runs for as long as the process does.
    pub fn free_leaked_inodes(&self) -> ! {
        loop {
            let mut doubtful = self.leaks.doubtful.lock();
            while doubtful.is_empty() {
                self.leaks.added.wait(&mut doubtful);
            }
            let mut inodes = mem::take(&mut *doubtful);
            drop(doubtful);
            if self.core.policy.is_stateless {
                // The file system may have to ask a network for each.
                inodes.retain(|&ino| self.has_left_kernel(ino));
            }
            inodes.retain(|&ino| {
                let mut is_leaked = false;
                self.core.release_if_nameless(ino, || {
                    is_leaked = self.has_left_kernel(ino);
                    false
                });
                is_leaked
            });
            thread::sleep(SETTLING);
            while !inodes.is_empty() && self.connection.has_requests() {
                thread::sleep(SETTLING / 100);
            }
            for ino in inodes {
                self.core.release_if_nameless(ino, || self.has_left_kernel(ino));
            }
        }
    }

    fn has_left_kernel(&self, ino: Ino) -> bool {
        let (code, notice) =
            (FUSE_NOTIFY_INVAL_INODE, InvalInodeOut { ino: ino.0, off: -1, len: 0 });
        let sent = reply::send(&self.connection.device, 0, code.cast_signed(), notice.as_bytes());
        sent == Err(rustix::io::Errno::NOENT)
    }
}
