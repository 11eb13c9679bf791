//! What an inode's subvolume allows. The shadow makes and deletes none, and keeps no limits.

use wappa::{Errno, Ino, Result};

use crate::change::{field, key};
use crate::draft::Draft;

pub const SUBVOLUME: u8 = 2;
/// The bits of an inode's number that are not its subvolume's.
pub const MAX_LOCAL: u64 = (1 << 36) - 1;
pub const READ_ONLY: u64 = 1 << 19;

pub fn subvolume(ino: Ino) -> u64 {
    ino.0 / (MAX_LOCAL + 1)
}

impl Draft<'_> {
    /// What the subvolume changes its inodes' generations by. It must be live.
    pub fn salt(&self, ino: Ino) -> Result<u32> {
        match subvolume(ino) {
            0 => Ok(0),
            number => {
                let record = self.get(key(Ino(0), SUBVOLUME, number))?.ok_or(Errno::ESTALE)?;
                Ok((field(&record, 16, 4) ^ field(&record, 24, 4)) as u32)
            }
        }
    }

    pub fn require_changeable(&self, ino: Ino) -> Result<()> {
        self.salt(ino)?;
        if subvolume(ino) & READ_ONLY == 0 { Ok(()) } else { Err(Errno::EROFS) }
    }
}
