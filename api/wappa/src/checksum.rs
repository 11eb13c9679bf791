//! Checksums of file data, which a mapped file system keeps and the host computes.

use crate::crc32c;

/// What one block holds: `len` bytes with this CRC-32C, and then zeros. The default stands for a
/// block that has no checksum.
///
/// The zeros need not be on the device. So an append to a file's last block leaves its checksum
/// true, even if a power cut tears the write.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(C)]
pub struct Checksum {
    /// The CRC-32C of the bytes that it covers.
    pub crc: u32,
    /// How many bytes it covers, from the start of the block.
    pub len: u32,
}

impl Checksum {
    /// The checksum of a block that holds `bytes`, and then zeros.
    #[inline]
    pub fn of(bytes: &[u8]) -> Checksum {
        Checksum { crc: crc32c(0, bytes), len: bytes.len() as u32 }
    }

    /// Whether it says anything about its block.
    #[inline]
    pub fn is_known(self) -> bool {
        self.len > 0
    }

    /// Whether `block` starts with the bytes that it covers.
    #[inline]
    pub fn matches(self, block: &[u8]) -> bool {
        block.get(..self.len as usize).is_some_and(|covered| crc32c(0, covered) == self.crc)
    }

    /// Zeroes what follows the covered bytes, in a block that was just read.
    #[inline]
    pub fn zero_rest(self, block: &mut [u8]) {
        if let Some(rest) = block.get_mut(self.len as usize..).filter(|_| self.is_known()) {
            rest.fill(0);
        }
    }

    /// Whether writing `bytes` over its block only adds to what it covers. Such a write needs no
    /// [`overwrite`](crate::FileSystem::overwrite).
    pub fn is_continued_by(self, bytes: &[u8]) -> bool {
        self.is_known() && self.matches(bytes)
    }
}
