//! A cache of the generations of recently used inodes. Most calls give only an inode number, and
//! asking the base for the generation costs more than the rest of an event.

use alloc::boxed::Box;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use wappa::{Ino, Result};

use crate::event::FileId;

const SLOTS: u64 = 1024;

/// A direct-mapped cache. Each slot has an inode number in its high 32 bits and the generation in
/// its low 32. `forget` clears the slot, and the host always calls that before a number is reused.
pub struct Generations(Box<[AtomicU64]>);

impl Generations {
    pub fn new() -> Generations {
        Generations((0..SLOTS).map(|_| AtomicU64::new(0)).collect())
    }

    fn slot(&self, ino: u64) -> &AtomicU64 {
        &self.0[(ino % SLOTS) as usize]
    }

    #[inline]
    pub fn identify(&self, ino: Ino, ask: impl FnOnce() -> Result<FileId>) -> Result<FileId> {
        match self.slot(ino.0).load(Relaxed) {
            slot if slot >> 32 == ino.0 => Ok(FileId { ino: ino.0, generation: slot as u32 }),
            _ => ask().inspect(|&file| self.remember(file)),
        }
    }

    pub fn remember(&self, file: FileId) {
        if u32::try_from(file.ino).is_ok() {
            self.slot(file.ino).store(file.ino << 32 | u64::from(file.generation), Relaxed);
        }
    }

    pub fn forget(&self, ino: Ino) {
        self.slot(ino.0).store(0, Relaxed);
    }
}
