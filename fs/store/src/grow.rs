//! Enlarging a volume that is not mounted.
//!
//! Only the number of blocks in the superblock changes. The tables of the space map already reach
//! to the largest volume, and mark all that lies past the end as never written. So the new
//! blocks are free whatever they hold, and the log, which may be dirty, stays valid.
//!
//! Both superblocks name the same checkpoint and log throughout. So the volume is consistent
//! whichever of them is the newer after a power cut.

use alloc::format;

use wappa::{Errno, Failure, Grow, Grown, Mount};

use crate::engine::Engine;
use crate::layout::{BLOCK_BYTES, Layout, MAX_BLOCKS};
use crate::{Schema, open, superblock};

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
