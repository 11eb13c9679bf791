//! Locks, for a file system that keeps them itself. Otherwise the kernel does. One of `flock` comes
//! as a lock on the whole file, whose owner stands for the open file.

use wappa::{Errno, Lock, LockKind, Result};
use wappa_core::RESENT;

use super::Call;
use crate::abi::structures;

structures! {
    FileLock = fuse_file_lock { start: u64, end: u64, r#type: u32, pid: u32 }
    LkIn = fuse_lk_in { fh: u64, owner: u64, lk: FileLock, _lk_flags: u32, _pad: u32 }
    InterruptIn = fuse_interrupt_in { unique: u64 }
}

/// In the order of `F_RDLCK`, `F_WRLCK` and `F_UNLCK`.
const KINDS: [LockKind; 3] = [LockKind::Read, LockKind::Write, LockKind::Unlock];
const END_OF_FILE: u64 = i64::MAX as u64;

fn decode(request: &LkIn) -> Result<Lock> {
    let FileLock { start, end, r#type, pid } = request.lk;
    let kind = *KINDS.get(r#type as usize).ok_or(Errno::EINVAL)?;
    Ok(Lock::new(kind, start, end, request.owner, pid))
}

fn encode(lock: &Lock) -> FileLock {
    let r#type = KINDS.iter().take_while(|&&kind| kind != lock.kind).count() as u32;
    FileLock { start: lock.first, end: lock.last, r#type, pid: lock.pid }
}

fn unlock_all(owner: u64) -> Lock {
    Lock::new(LockKind::Unlock, 0, END_OF_FILE, owner, 0)
}

impl Call<'_> {
    pub(super) fn getlk(&self, request: &LkIn) -> Result<FileLock> {
        let conflict = self.fs.getlk(self.cx, self.ino, &decode(request)?)?;
        Ok(encode(&conflict.unwrap_or(unlock_all(request.owner))))
    }

    /// After `EAGAIN`, the session parks a request that may wait.
    pub(super) fn setlk(&self, request: &LkIn) -> Result<()> {
        let lock = decode(request)?;
        self.open_files().add_lock_owner(request.fh, lock.owner)?;
        self.fs
            .setlk(self.cx, self.ino, &lock)
            .inspect(|()| self.session.pool.parked.locks_changed())
    }

    pub(super) fn release_locks(&self, owner: u64) {
        match self.fs.setlk(&self.cx.without_parking(), self.ino, &unlock_all(owner)) {
            Ok(()) => self.session.pool.parked.locks_changed(),
            Err(errno) => log::warn!("cannot release the locks on inode {}: {errno}", self.ino.0),
        }
    }

    /// Only a wait can be interrupted. Every other request runs to its end.
    pub(super) fn interrupt(&self, interrupt: InterruptIn) -> Result<()> {
        self.core().interrupt(interrupt.unique);
        // The kernel may name a request that it has sent again by either of its ids.
        for id in [interrupt.unique & !RESENT, interrupt.unique | RESENT] {
            self.session.pool.parked.wake(id);
        }
        Ok(())
    }
}
