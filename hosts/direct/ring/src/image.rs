//! What a client needs to read a file from the volume's image by itself.

use serde::{Deserialize, Serialize};
use wappa::Checksum;

/// The only size of block that clients read from the image.
pub const BLOCK_BYTES: usize = 4096;
/// A file's blocks are looked up in aligned *windows* of this many.
pub const WINDOW_BLOCKS: usize = 256;

/// Where the image is. The client opens it with its own rights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ImageName<'a> {
    /// Its `st_dev` and `st_ino`, since the path may lead elsewhere for the client.
    pub identity: (u64, u64),
    /// As the server sees it.
    pub path: &'a [u8],
}

/// One block of a file. The default is one that only the server can read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Block {
    /// Its offset in the image.
    pub address: u64,
    /// What must be found there.
    pub checksum: Checksum,
    /// Whether the image's page cache had it.
    pub is_cached: bool,
}

impl Block {
    /// The size of its encoding.
    pub const BYTES: usize = 16;

    /// A window has too many for postcard to be quick.
    #[inline]
    pub fn encode(self) -> [u8; Block::BYTES] {
        let Block { address, checksum: Checksum { crc, len }, is_cached } = self;
        let high = u64::from(crc) | u64::from(len as u16) << 32 | u64::from(is_cached) << 48;
        (u128::from(high) << 64 | u128::from(address)).to_le_bytes()
    }

    /// Any bytes are a block, whose checksum covers no more than a block.
    #[inline]
    pub fn decode(bytes: [u8; Block::BYTES]) -> Block {
        let bits = u128::from_le_bytes(bytes);
        let len = u32::from((bits >> 96) as u16).min(BLOCK_BYTES as u32);
        let checksum = Checksum { crc: (bits >> 64) as u32, len };
        Block { address: bits as u64, checksum, is_cached: bits >> 112 != 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_bytes_decode_to_a_block_that_encodes_to_itself() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..100_000 {
            let block = Block::decode((rng.u128(..) >> rng.u8(..128)).to_le_bytes());
            assert!(block.checksum.len as usize <= BLOCK_BYTES);
            assert_eq!(Block::decode(block.encode()), block);
        }
    }
}
