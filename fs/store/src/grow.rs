//! Enlarging a volume, mounted or not.
//!
//! Only the number of blocks in the superblock changes. The tables of the space map already reach
//! to the largest volume, and mark all that lies past the end as never written. So the new
//! blocks are free whatever they hold, and the log, which may be dirty, stays valid.
//!
//! Both superblocks name the same checkpoint and log throughout. So the volume is consistent
//! whichever of them is the newer after a power cut. A mount uses the new blocks only once both
//! are durable.

use alloc::format;
use core::sync::atomic::{AtomicU64, Ordering::Acquire, Ordering::Release};

use wappa::guard::Guarded;
use wappa::{Errno, Failure, Grow, Grown, Mount};

use crate::engine::Engine;
use crate::layout::{BLOCK_BYTES, Layout, MAX_BLOCKS};
use crate::{Schema, Store, memory, open, superblock};

const COUNT_BITS: u32 = MAX_BLOCKS.ilog2() + 1;

/// The layout of an open store, which is read without a lock.
pub(crate) struct GrowingLayout {
    /// The number of blocks. The bits above it are a checksum, against stray writes.
    blocks: AtomicU64,
    log_blocks: Guarded<u64>,
}

#[inline]
fn with_checksum(blocks: u64) -> u64 {
    (!blocks).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> COUNT_BITS << COUNT_BITS | blocks
}

impl GrowingLayout {
    pub fn new(layout: Layout) -> GrowingLayout {
        let blocks = with_checksum(layout.blocks).into();
        GrowingLayout { blocks, log_blocks: Guarded::new(layout.log_blocks) }
    }
}

impl Engine {
    #[inline]
    pub fn layout(&self) -> Layout {
        let word = self.layout.blocks.load(Acquire);
        let blocks = word & ((1 << COUNT_BITS) - 1);
        memory::verify("the volume's size", || word == with_checksum(blocks));
        Layout { blocks, log_blocks: *self.layout.log_blocks }
    }
}

impl Store {
    /// Serves [`FileSystem::enlarge`](wappa::FileSystem::enlarge). Transactions go on meanwhile.
    pub fn enlarge(&self, bytes: u64) -> wappa::Result<u64> {
        let engine = &self.engine;
        let mut superblock = engine.superblock.lock();
        self.check_writable()?;
        engine.disk.enlarge(0)?;
        let wanted =
            if bytes == u64::MAX { engine.disk.blocks() } else { bytes / BLOCK_BYTES as u64 };
        let blocks = Layout::for_device(wanted).blocks;
        if blocks > MAX_BLOCKS {
            return Err(Errno::EFBIG);
        }
        if blocks > engine.layout().blocks {
            engine.disk.enlarge(wanted * BLOCK_BYTES as u64)?;
            // The device's new length must be durable before a superblock relies on it.
            engine.disk.flush().map_err(|error| engine.state.fail("growing", error))?;
            engine.amend_superblock(&mut superblock, |next| next.enlarge(blocks))?;
            let view = engine.pages.shared();
            let mut space = engine.space.lock();
            engine.layout.blocks.store(with_checksum(blocks), Release);
            space.enlarge(&view, superblock.layout());
        }
        Ok(engine.layout().blocks * BLOCK_BYTES as u64)
    }
}

pub(crate) fn grow(mount: &Mount, schema: &Schema, how: &Grow) -> Result<Grown, Failure> {
    let refuse = |message| Err(Failure::new(Errno::EINVAL, message));
    let disk = open::disk(mount)?;
    let found = superblock::find(&disk, schema)?;
    found.superblock.check_writable(schema)?;
    let old = found.superblock.layout().blocks;
    let new = Layout::for_device(how.bytes / BLOCK_BYTES as u64).blocks;
    let grown = Grown::new(old * BLOCK_BYTES as u64, new * BLOCK_BYTES as u64);
    if new < old {
        let (bytes, advice) = (grown.old_bytes, "give a larger size, or copy to a new volume");
        return refuse(format!("the volume has {bytes} bytes and cannot shrink; {advice}"));
    }
    if new > MAX_BLOCKS {
        return refuse("the volume would be too large; give it at most 32 TiB".into());
    }
    if new > disk.blocks() && !mount.read_only {
        return refuse("the device is smaller than that; enlarge it first".into());
    }
    // Refuse a volume that would not mount. It must be repaired while its old size is still known.
    let engine = Engine::recover(mount, schema, disk, found.superblock)?;
    if mount.read_only || new == old {
        return Ok(grown);
    }

    // What we have read may still be in the device's cache, and so may the device's new length.
    engine.disk.flush()?;
    let mut superblock = engine.superblock.lock();
    if let Some(stale) = found.stale {
        superblock.write_copy(&engine.disk, stale.block)?;
    }
    superblock.change(|it| it.enlarge(new));
    superblock.write(&engine.disk)?;
    Ok(grown)
}
