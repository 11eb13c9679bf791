//! What a write cache holds: bytes that extend a file, or whole blocks that overwrite parts of it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::BLOCK_BYTES;

/// An overwrite is a block's offset in the file, and then the block.
pub const OVERWRITE_BYTES: usize = size_of::<u64>() + BLOCK_BYTES;

/// One of a client's write caches, and whether it is for overwrites.
///
/// In a request, that only allows overwrites. A server that does not know of them finds the index
/// out of range, and grants nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cache(pub u8);

impl Cache {
    const OVERWRITES: u8 = 0x80;

    /// The cache with this index.
    pub fn new(index: u8, overwrites: bool) -> Cache {
        Cache(index | if overwrites { Cache::OVERWRITES } else { 0 })
    }

    /// Which of the client's it is. It may be out of range.
    pub fn index(self) -> u8 {
        self.0 & !Cache::OVERWRITES
    }

    /// Whether it is for overwrites.
    pub fn overwrites(self) -> bool {
        self.0 & Cache::OVERWRITES != 0
    }
}

/// Whether a write is one that a cache of overwrites can hold, in a file of this size.
pub fn is_overwrite(offset: u64, len: usize, size: u64) -> bool {
    (offset | len as u64).is_multiple_of(BLOCK_BYTES as u64)
        && offset.checked_add(len as u64).is_some_and(|end| end <= size)
}

/// The latest contents of each block in a cache of overwrites, by offset, unless it is malformed.
pub fn latest_overwrites(bytes: &[u8], size: u64) -> Option<BTreeMap<u64, &[u8]>> {
    let (overwrites, []) = bytes.as_chunks::<OVERWRITE_BYTES>() else { return None };
    let mut latest = BTreeMap::new();
    for overwrite in overwrites {
        let (offset, block) = overwrite.split_first_chunk()?;
        let offset = u64::from_le_bytes(*offset);
        is_overwrite(offset, block.len(), size).then(|| latest.insert(offset, block))?;
    }
    Some(latest)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn overwrite(offset: u64, byte: u8) -> Vec<u8> {
        [&offset.to_le_bytes()[..], &[byte; BLOCK_BYTES]].concat()
    }

    #[test]
    fn the_latest_overwrite_of_a_block_counts() {
        let bytes = [overwrite(4096, 1), overwrite(0, 2), overwrite(4096, 3)].concat();
        let latest = latest_overwrites(&bytes, 8192).unwrap();
        assert_eq!(Vec::from_iter(latest), [(0, &[2; 4096][..]), (4096, &[3; 4096])]);
    }

    #[test]
    fn an_overwrite_must_be_of_a_whole_block_in_the_file() {
        for offset in [1, 8192, u64::MAX - 4095] {
            assert_eq!(latest_overwrites(&overwrite(offset, 1), 12_287), None, "{offset}");
        }
        assert_eq!(latest_overwrites(&overwrite(0, 1)[..4000], 8192), None);
    }
}
