//! The checksums of file data.

use alloc::collections::BTreeSet;
use core::ops::Range;

use wappa::{Checksum, Errno, Ino, Mapping, Result};

use crate::change::{Key, field, key, split};
use crate::{disk::BLOCK_BYTES, draft::Draft};

pub const CHECKSUMS: u8 = 96;
/// The first key of the write intents, which name the regions in which data is being overwritten.
pub const FIRST_INTENT: Key = key(Ino(1 << 57), 0, 0);
const ITEM_BLOCKS: u64 = 64;
const REGION_BLOCKS: u64 = 4096;
const SLOT_BYTES: usize = 6;

fn item_key(ino: Ino, block: u64) -> Key {
    key(ino, CHECKSUMS, block / ITEM_BLOCKS)
}

fn slot_offset(block: u64) -> usize {
    (block % ITEM_BLOCKS) as usize * SLOT_BYTES
}

impl Draft<'_> {
    pub fn with_flags(&self, mut mapping: Mapping) -> Mapping {
        mapping.checksums = self.volume.disk.has_checksums();
        mapping
    }

    pub fn checksums(&self, ino: Ino, offset: u64, out: &mut [Checksum]) -> Result<()> {
        let mut item = (None, alloc::vec::Vec::new());
        for (block, out) in (offset / BLOCK_BYTES..).zip(out) {
            let key = item_key(ino, block);
            if item.0 != Some(key) {
                item = (Some(key), self.get(key)?.unwrap_or_default());
            }
            let at = slot_offset(block);
            *out = Checksum {
                crc: field(&item.1, at, 4) as u32,
                len: field(&item.1, at + 4, 2) as u32,
            };
        }
        Ok(())
    }

    /// Whether the checksums of `blocks` may be others in the last commit.
    pub fn has_changed_checksums(&self, ino: Ino, blocks: Range<u64>) -> bool {
        let keys = item_key(ino, blocks.start)..=item_key(ino, blocks.end - 1);
        self.volume.overlay.range(keys).next().is_some()
    }

    /// Every intent is an earlier server's, and so excuses a mismatch.
    pub fn mismatch(&self, ino: Ino, offset: u64) -> Result<()> {
        if self.get(FIRST_INTENT + key(ino, 0, offset / BLOCK_BYTES / REGION_BLOCKS))?.is_some() {
            return Ok(());
        }
        wappa::log::error!("shadow: inode {} is damaged at byte {offset}", ino.0);
        Err(Errno::EIO)
    }

    /// Gives the first of `blocks` the `new` checksums, and the rest none.
    pub fn set_checksums(&mut self, ino: Ino, blocks: Range<u64>, new: &[Checksum]) -> Result<()> {
        if blocks.is_empty() || !self.volume.disk.has_checksums() {
            return Ok(());
        }
        let stored = self.scan(item_key(ino, blocks.start)..=item_key(ino, blocks.end - 1));
        let mut keys = BTreeSet::new();
        for item in stored {
            keys.insert(item?.0);
        }
        keys.extend(blocks.clone().take(new.len()).map(|block| item_key(ino, block)));
        for key in keys {
            let (mut item, first) =
                (self.get(key)?.unwrap_or_default(), split(key).2 * ITEM_BLOCKS);
            item.resize(ITEM_BLOCKS as usize * SLOT_BYTES, 0);
            for block in blocks.start.max(first)..blocks.end.min(first + ITEM_BLOCKS) {
                let it = new.get((block - blocks.start) as usize).copied().unwrap_or_default();
                let slot = u64::from(it.crc) | u64::from(it.len) << 32;
                item[slot_offset(block)..][..SLOT_BYTES]
                    .copy_from_slice(&slot.to_le_bytes()[..SLOT_BYTES]);
            }
            match item.chunks(SLOT_BYTES).rposition(|slot| field(slot, 4, 2) != 0) {
                Some(last) => self.put(key, &item[..(last + 1) * SLOT_BYTES]),
                None => self.delete(key)?,
            }
        }
        Ok(())
    }
}
