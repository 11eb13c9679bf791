//! The read cache. It is direct-mapped: a block of a file has only one possible position, and evicts
//! whatever was there. A block is valid as long as its lease is.

use wappa::Ino;
use wappa::sync::Mutex;
use wappa_ring::{BLOCK_BYTES, Lease, LeaseTable};

const SHARDS: usize = 256;
/// That makes 256 MiB in all. A shard's memory is allocated at its first use.
const SHARD_BLOCKS: usize = 256;

pub struct Blocks(Box<[Mutex<Shard>]>);

#[derive(Default)]
struct Shard {
    tags: Vec<Tag>,
    bytes: Vec<u8>,
}

#[derive(Clone, Copy, Default)]
struct Tag {
    ino: u64,
    block: u64,
    lease: Lease,
    /// Less than a block where the file ends.
    len: usize,
}

impl Default for Blocks {
    fn default() -> Blocks {
        Blocks((0..SHARDS).map(|_| Mutex::default()).collect())
    }
}

impl Blocks {
    /// A file's blocks get consecutive positions, so that they do not evict each other.
    fn position(&self, ino: Ino, block: u64) -> (&Mutex<Shard>, usize) {
        let index = (ino.0.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 48).wrapping_add(block) as usize;
        (&self.0[index / SHARD_BLOCKS % SHARDS], index % SHARD_BLOCKS)
    }

    /// Fills `buffer`, or as much as the file has. Returns `None` unless all of those blocks are
    /// cached under the same valid lease.
    pub fn read(
        &self,
        lease_table: &LeaseTable,
        ino: Ino,
        offset: u64,
        buffer: &mut [u8],
    ) -> Option<usize> {
        let (mut done, mut lease) = (0, None);
        while done < buffer.len() {
            let at = offset + done as u64;
            let (block, skip) = (at / BLOCK_BYTES as u64, at as usize % BLOCK_BYTES);
            let (shard, index) = self.position(ino, block);
            let shard = shard.lock();
            let tag = shard.tags.get(index).filter(|it| (it.ino, it.block) == (ino.0, block))?;
            if *lease.get_or_insert(tag.lease) != tag.lease || !lease_table.is_valid(&tag.lease) {
                return None;
            }
            let len = tag.len.saturating_sub(skip).min(buffer.len() - done);
            buffer[done..][..len]
                .copy_from_slice(&shard.bytes[index * BLOCK_BYTES + skip..][..len]);
            done += len;
            if tag.len < BLOCK_BYTES {
                break;
            }
        }
        Some(done)
    }

    /// Caches `data`, which begins with block `first`. A partial block is cached only if the file
    /// ends in it.
    pub fn insert(&self, ino: Ino, first: u64, data: &[u8], is_at_end: bool, lease: Lease) {
        let (whole, rest) = data.as_chunks::<BLOCK_BYTES>();
        let parts = whole.iter().map(|block| &block[..]).chain(is_at_end.then_some(rest));
        for (block, part) in (first..).zip(parts) {
            let (shard, index) = self.position(ino, block);
            let shard = &mut *shard.lock();
            if shard.tags.is_empty() {
                shard.tags = vec![Tag::default(); SHARD_BLOCKS];
                shard.bytes = vec![0; SHARD_BLOCKS * BLOCK_BYTES];
            }
            shard.tags[index] = Tag { ino: ino.0, block, lease, len: part.len() };
            shard.bytes[index * BLOCK_BYTES..][..part.len()].copy_from_slice(part);
        }
    }
}
