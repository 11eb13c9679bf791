//! The files that no client has changed since the kernel last opened them, whose pages it may keep.
//!
//! Any file may drop out, and a new server knows of none. That only costs the kernel its pages.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use wappa::Ino;
use wappa_ring::LeaseTable;

/// Inode numbers, by their place in the lease table. The inode's lock orders all uses of a place.
pub struct Unchanged(Box<[AtomicU64]>);

impl Unchanged {
    pub fn new() -> Unchanged {
        Unchanged((0..=u16::MAX).map(|_| 0.into()).collect())
    }

    /// Adds a file, and returns whether it was missing.
    pub fn insert(&self, ino: Ino) -> bool {
        self.place(ino).swap(ino.0, Relaxed) != ino.0
    }

    #[inline]
    pub fn remove(&self, ino: Ino) {
        self.place(ino).store(0, Relaxed);
    }

    fn place(&self, ino: Ino) -> &AtomicU64 {
        &self.0[usize::from(LeaseTable::place(ino))]
    }
}
