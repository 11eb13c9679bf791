//! What an inode's subvolume allows. The shadow makes and deletes none, and keeps no limits.

use wappa::{Errno, Ino, Result};

use crate::{change::key, draft::Draft};

pub const SUBVOLUME: u8 = 2;
/// The bits of an inode's number that are not its subvolume's.
pub const MAX_LOCAL: u64 = (1 << 36) - 1;
const READ_ONLY: u64 = 1 << 19;

pub fn subvolume(ino: Ino) -> u64 {
    ino.0 / (MAX_LOCAL + 1)
}

impl Draft<'_> {
    pub fn require_live(&self, ino: Ino) -> Result<()> {
        let number = subvolume(ino);
        let is_live = number == 0 || self.get(key(Ino(0), SUBVOLUME, number))?.is_some();
        if is_live { Ok(()) } else { Err(Errno::ESTALE) }
    }

    pub fn require_changeable(&self, ino: Ino) -> Result<()> {
        self.require_live(ino)?;
        if subvolume(ino) & READ_ONLY == 0 { Ok(()) } else { Err(Errno::EROFS) }
    }
}
