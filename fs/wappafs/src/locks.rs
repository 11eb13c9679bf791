//! The inodes' locks.
//!
//! Whoever reads an inode's items in order to change them holds its lock for writing. Reading one
//! item takes no lock; reading several that must agree takes it for reading. Inodes share a fixed
//! table of locks, so an inode in memory costs nothing.

use alloc::boxed::Box;

use arrayvec::ArrayVec;
use wappa::Ino;
use wappa::sync::{ReadGuard, RwLock, WriteGuard};

/// A prime, so that evenly spaced numbers do not meet.
const STRIPES: u64 = 4093;

pub(crate) struct InodeLocks(Box<[RwLock<InodeItems>]>);

/// Names the locks' class for lockdep.
pub(crate) struct InodeItems;

fn stripe(ino: Ino) -> usize {
    (ino.0 % STRIPES) as usize
}

impl InodeLocks {
    pub fn new() -> InodeLocks {
        InodeLocks((0..STRIPES).map(|_| RwLock::new(InodeItems)).collect())
    }

    pub fn read(&self, ino: Ino) -> ReadGuard<'_, InodeItems> {
        self.0[stripe(ino)].read()
    }

    pub fn write(&self, ino: Ino) -> WriteGuard<'_, InodeItems> {
        self.0[stripe(ino)].write()
    }

    /// Locks several inodes, which may repeat, in the one order that everybody uses.
    pub fn write_all<const N: usize>(
        &self,
        inos: [Ino; N],
    ) -> ArrayVec<WriteGuard<'_, InodeItems>, N> {
        let (stripes, mut held, mut next) = (inos.map(stripe), ArrayVec::new(), 0);
        while let Some(&lowest) = stripes.iter().filter(|&&stripe| stripe >= next).min() {
            held.push(self.0[lowest].write());
            next = lowest + 1;
        }
        held
    }
}
