//! Files whose first bytes are an item.

use alloc::vec::Vec;

use wappa::{Attr, FileType, Ino, Result};

use crate::change::{Key, MAX_VALUE_BYTES, key};
use crate::draft::Draft;

fn inline_key(ino: Ino) -> Key {
    key(ino, 72, 0)
}

impl Draft<'_> {
    /// A file's inline bytes, which may be none.
    pub fn inline(&self, ino: Ino) -> Result<Vec<u8>> {
        Ok(self.get(inline_key(ino))?.unwrap_or_default())
    }

    /// Counts the inline bytes of a file that has no blocks.
    pub fn with_inline(&self, mut attr: Attr) -> Result<Attr> {
        if attr.mode.file_type() == FileType::Regular && attr.allocated == 0 {
            attr.allocated = self.inline(attr.ino)?.len().next_multiple_of(512) as u64;
        }
        Ok(attr)
    }

    pub fn write_inline(&mut self, ino: Ino, data: &[u8]) -> Result<bool> {
        let fits = (1..=MAX_VALUE_BYTES).contains(&data.len()) && self.room().is_ok();
        if !fits || !self.volume.disk.has_checksums() {
            return Ok(false);
        }
        self.finish_truncation(ino, u64::MAX)?;
        let mut inode = self.file(ino)?;
        if self.has_first_block(ino)? || inode.attr.size > data.len() as u64 {
            return Ok(false);
        }
        inode.attr.size = data.len() as u64;
        self.save(&inode);
        self.put(inline_key(ino), data);
        Ok(true)
    }

    /// Keeps at most `len` of a file's inline bytes.
    pub fn cut_inline(&mut self, ino: Ino, len: u64) -> Result<()> {
        match self.inline(ino)?.get(..len as usize) {
            Some([]) => self.delete(inline_key(ino))?,
            Some(kept) => self.put(inline_key(ino), kept),
            None => {}
        }
        Ok(())
    }
}
