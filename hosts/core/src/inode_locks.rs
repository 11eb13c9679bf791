//! The exclusion that the `FileSystem` trait promises, in one table for all transports.
//!
//! On a mount that only FUSE serves, the VFS already locks an inode around every change of its names
//! and attributes. But the kernel revalidates a name without locking the directory, and its
//! readahead, writeback and asynchronous direct I/O run beside a truncation or a `fallocate`. So
//! whoever reads a directory or moves data takes a shared lock here, and whoever must not meet them
//! an exclusive one. On a shared mount the core also takes the locks that the VFS would.
//!
//! Inodes share a fixed number of locks. To rule out deadlock, a request first takes the tree lock
//! if it needs that, and then all its inode locks at once. After that it may only *try* for more.
//!
//! A request keeps its locks until [`Attempt::unlock`] or its end. On a shared mount that is after
//! the answer, so that if the server dies, its successor finds the names as the request left them.

use std::cell::Cell;

use wappa::Ino;
use wappa::sync::RwLock;

use crate::{Attempt, Holder, Request};

const STRIPE_BITS: u32 = 12;
/// A rename's two directories and two inodes, and [`RENAME_LOCK`].
pub const MAX_LOCKED: usize = 5;
/// Renames between directories lock this number too, and so run one at a time.
pub const RENAME_LOCK: Ino = Ino(0);

pub struct InodeLocks {
    /// Whoever follows a path holds it shared, and whoever moves, removes or restricts a directory
    /// holds it exclusively.
    tree: RwLock<()>,
    stripes: Box<[RwLock<()>]>,
}

impl Default for InodeLocks {
    fn default() -> InodeLocks {
        let stripes = (0..1 << STRIPE_BITS).map(|_| RwLock::new(())).collect();
        InodeLocks { tree: RwLock::new(()), stripes }
    }
}

/// Which lock an inode has. The number is folded as in the direct host's lease table, since inodes
/// that share an entry there must share a lock. Fibonacci hashing then spreads runs and strides.
#[inline]
pub fn stripe(ino: Ino) -> usize {
    let folded = (ino.0 ^ ino.0 >> 16 ^ ino.0 >> 32 ^ ino.0 >> 48) as u16;
    (u32::from(folded).wrapping_mul(0x9e37_79b9) >> (u32::BITS - STRIPE_BITS)) as usize
}

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Shared,
    Exclusive,
}

/// The locks of one attempt. Guards would make the attempt's lifetime invariant, so they are leaked.
///
/// Invariant: every lock that is named here has been taken by this attempt, in the table of the
/// attempt's own core, and not yet released.
#[derive(Default)]
pub struct HeldLocks {
    tree: Cell<Option<Mode>>,
    shared: Cell<Option<usize>>,
    /// Several of these may have the same stripe.
    exclusive: [Cell<Option<Ino>>; MAX_LOCKED],
}

impl HeldLocks {
    #[inline]
    fn inodes(&self) -> impl Iterator<Item = Ino> {
        self.exclusive.iter().map_while(Cell::get)
    }

    #[inline]
    fn has_exclusive(&self, wanted: usize) -> bool {
        self.inodes().any(|ino| stripe(ino) == wanted)
    }
}

/// Releases a shared inode lock when it is dropped, unless the request held the lock before.
#[must_use]
pub struct SharedLock<'a>(Option<&'a Attempt<'a>>);

impl SharedLock<'_> {
    /// Keeps the lock for the rest of the request.
    #[inline]
    pub fn keep(mut self) {
        self.0 = None;
    }
}

impl Drop for SharedLock<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.iter().for_each(|attempt| attempt.unlock_shared());
    }
}

#[expect(unsafe_code, reason = "the guards have been leaked; see `HeldLocks`")]
impl Attempt<'_> {
    /// Releases all the request's locks.
    #[inline]
    pub fn unlock(&self) {
        let (table, held) = (&self.core.inode_locks, &self.locks);
        // Backwards, so that a stripe is released with the first inode that had it.
        for index in (0..held.inodes().count()).rev() {
            let Some(ino) = held.exclusive[index].take() else { continue };
            self.core.direct().iter().for_each(|direct| direct.end_change(ino));
            if !held.has_exclusive(stripe(ino)) {
                // SAFETY: `held` named the stripe until now, and no longer does.
                unsafe { table.stripes[stripe(ino)].force_unlock_write() };
            }
        }
        self.unlock_shared();
        match held.tree.take() {
            // SAFETY: `held` named the lock, in this mode, until now.
            Some(Mode::Shared) => unsafe { table.tree.force_unlock_read() },
            // SAFETY: likewise.
            Some(Mode::Exclusive) => unsafe { table.tree.force_unlock_write() },
            None => {}
        }
    }

    #[inline]
    fn unlock_shared(&self) {
        if let Some(stripe) = self.locks.shared.take() {
            // SAFETY: `locks` named the stripe as shared until now.
            unsafe { self.core.inode_locks.stripes[stripe].force_unlock_read() };
        }
    }
}

impl<'a> Request<'a> {
    /// Whether the request holds the lock of any inode.
    #[inline]
    pub fn holds_inode_lock(&self) -> bool {
        let held = &self.attempt.locks;
        held.shared.get().is_some() || held.inodes().next().is_some()
    }

    /// Keeps changes of a directory's names, or of a file's size, out. The request must hold either
    /// this inode's lock already or no inode lock at all.
    #[inline]
    pub fn lock_shared(&self, ino: Ino) -> SharedLock<'a> {
        let (held, stripe) = (&self.attempt.locks, stripe(ino));
        if held.shared.get() == Some(stripe) || held.has_exclusive(stripe) {
            return SharedLock(None);
        }
        assert!(!self.holds_inode_lock(), "inode locks were taken out of order");
        std::mem::forget(self.attempt.core.inode_locks.stripes[stripe].read());
        held.shared.set(Some(stripe));
        SharedLock(Some(self.attempt))
    }

    /// Locks up to five inodes exclusively. The request must hold either all these locks already or
    /// no inode lock at all.
    #[inline]
    pub fn lock(&self, inodes: &[Ino]) {
        let held = &self.attempt.locks;
        if self.holds_inode_lock() {
            let is_held = |wanted: &Ino| held.inodes().any(|ino| ino == *wanted);
            return assert!(inodes.iter().all(is_held), "inode locks were taken out of order");
        }
        let mut space = [RENAME_LOCK; MAX_LOCKED];
        let sorted = &mut space[..inodes.len()];
        sorted.copy_from_slice(inodes);
        sorted.sort_unstable_by_key(|&ino| stripe(ino));
        for &ino in &*sorted {
            self.add_lock(ino, |lock| Some(lock.write()));
        }
    }

    /// Adds an exclusive lock to those that the request holds, if that takes no waiting.
    #[inline]
    pub fn try_lock(&self, ino: Ino) -> bool {
        self.add_lock(ino, RwLock::try_write)
    }

    /// Takes the locks that the VFS holds for a request of the kernel's, if that is not enough.
    #[inline]
    pub fn lock_if_shared(&self, inodes: &[Ino]) {
        if self.core.policy.is_shared {
            self.lock(inodes);
        }
    }

    /// Keeps every path leading where it does, before any inode is locked.
    #[inline]
    pub fn lock_tree_shared(&self) {
        if self.attempt.locks.tree.get().is_none() {
            std::mem::forget(self.attempt.core.inode_locks.tree.read());
            self.attempt.locks.tree.set(Some(Mode::Shared));
        }
    }

    /// Waits until nobody follows a path, and keeps them out. The request must hold no lock.
    pub fn lock_tree(&self) {
        let held = &self.attempt.locks;
        assert!(held.tree.get().is_none() && !self.holds_inode_lock(), "the tree lock comes first");
        std::mem::forget(self.attempt.core.inode_locks.tree.write());
        held.tree.set(Some(Mode::Exclusive));
    }

    /// Likewise, before a change of where a path leads or of who may follow it.
    pub(crate) fn lock_paths(&self) {
        self.lock_tree();
        self.core.direct().iter().for_each(|direct| direct.invalidate_paths(self));
    }

    /// Releases the request's exclusive inode locks while `wait` waits for other requests. It is for
    /// a mount that is not shared, where the VFS keeps the names as they are meanwhile.
    pub fn unlocked(&self, wait: impl FnOnce()) {
        let inodes: Vec<Ino> = self.attempt.locks.inodes().collect();
        self.attempt.unlock();
        wait();
        self.lock(&inodes);
    }

    #[inline]
    fn add_lock<G>(&self, ino: Ino, lock: impl FnOnce(&'a RwLock<()>) -> Option<G>) -> bool {
        let (held, stripe) = (&self.attempt.locks, stripe(ino));
        if held.inodes().any(|other| other == ino) {
            return true;
        }
        let Some(vacant) = held.exclusive.get(held.inodes().count()) else { return false };
        if !held.has_exclusive(stripe) {
            let Some(guard) = lock(&self.attempt.core.inode_locks.stripes[stripe]) else {
                return false;
            };
            std::mem::forget(guard);
        }
        vacant.set(Some(ino));
        if let Some(direct) = self.core.direct() {
            direct.begin_change(ino);
            if self.attempt.header.holder == Holder::Kernel {
                direct.recall(self, ino);
            }
        }
        true
    }
}
