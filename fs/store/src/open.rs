//! Starting an engine: on a new volume, or on the last checkpoint and its log.

use alloc::{format, sync::Arc};

use wappa::{Context, Errno, Failure, Mount, Start};

use crate::cache::read_node;
use crate::disk::Disk;
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::layout::{BLOCK_BYTES, Layout, MAX_BLOCKS, MIN_BLOCKS, Run, SUPERBLOCKS};
use crate::log::Replay;
use crate::memory::Buffer;
use crate::space::map::{Basis, Map, MapEntry, Part};
use crate::space::{Need, Space};
use crate::superblock::{Schema, Stale, Superblock, SuperblockBuffer};
use crate::tree::{Child, MAX_ROOT_LEVEL, Root, Step, Trees};

/// Reaches past the signatures of other file systems, which would confuse `blkid`.
const WIPED_BLOCKS: usize = 64;

pub(crate) fn disk(mount: &Mount) -> Result<Disk, Failure> {
    let device = mount.device()?;
    let sector_bytes = device.geometry().sector_bytes;
    if sector_bytes as usize > BLOCK_BYTES {
        let message = format!("sectors of {sector_bytes} bytes are too large; use at most 4096");
        return Err(Failure::new(Errno::EINVAL, message));
    }
    Ok(Disk::new(device.clone()))
}

/// Explains why the checkpoint or the log cannot be read.
fn unmountable(error: Error) -> Failure {
    Failure::new(error.errno, format!("{error}; check the device, and run `wappa fsck --repair`"))
}

pub(crate) fn read_root(disk: &Disk, superblock: &Superblock) -> Result<(Root, Buffer)> {
    let (block, checksum, layout) =
        (superblock.root_block, superblock.root_checksum, superblock.layout());
    let root = Root { child: Child::on_disk(block, checksum), level: superblock.root_level };
    if root.level.get() as usize > MAX_ROOT_LEVEL || !layout.holds(Run::at(block, 1)) {
        return Err(Error::damage(SUPERBLOCKS[0], "it names an impossible root"));
    }
    Ok((root, read_node(disk, layout, superblock.seed(), &Step::first(root))?))
}

impl Engine {
    /// An empty, writable store. The device holds no volume until its first checkpoint.
    pub fn format(
        cx: &Context,
        mount: &Mount,
        schema: &Schema,
        label: &[u8],
    ) -> Result<Arc<Engine>, Failure> {
        let disk = disk(mount)?;
        let refusal = match disk.blocks() {
            ..MIN_BLOCKS => Some("too small; give it at least 16 MiB"),
            MIN_BLOCKS..=MAX_BLOCKS => None,
            _ => Some("too large; give it at most 32 TiB"),
        };
        if let Some(refusal) = refusal {
            return Err(Failure::new(Errno::EINVAL, format!("the volume is {refusal}")));
        }
        let random = || (u128::from(cx.random()) << 64 | u128::from(cx.random())).to_le_bytes();
        let mut uuid = random();
        // Marks it as a random UUID (RFC 9562, version 4).
        (uuid[6], uuid[8]) = (uuid[6] & 0x0f | 0x40, uuid[8] & 0x3f | 0x80);
        let superblock = SuperblockBuffer::new(
            schema,
            Layout::for_device(disk.blocks()),
            uuid,
            random(),
            label,
        )?;

        let zeros = Buffer::zeroed(WIPED_BLOCKS)?;
        disk.write(SUPERBLOCKS[0], &zeros)?;
        disk.write(SUPERBLOCKS[1], &zeros[..BLOCK_BYTES])?;
        disk.flush()?;

        let trees = Trees::create(&mut mount.pages.exclusive(), None)?;
        let engine = Engine::assemble(mount, schema, disk, superblock, trees, Basis::Nothing)?;
        engine.live.lock().end.nonce = cx.random().into();
        engine.state.set_writable(true)?;
        Ok(engine)
    }

    /// The store as it was last durable, read-only. Nothing is written.
    pub fn recover(
        mount: &Mount,
        schema: &Schema,
        disk: Disk,
        superblock: SuperblockBuffer,
    ) -> Result<Arc<Engine>, Failure> {
        let engine = Engine::at_checkpoint(mount, schema, disk, superblock)?;
        let is_resumed = mount.start == Start::Resuming && mount.journal.is_some();
        engine
            .replay(if is_resumed { Replay::Resumed } else { Replay::Everything })
            .map_err(unmountable)?;
        Ok(engine)
    }

    /// The store as of its last checkpoint, read-only. The log is not replayed.
    pub fn at_checkpoint(
        mount: &Mount,
        schema: &Schema,
        disk: Disk,
        superblock: SuperblockBuffer,
    ) -> Result<Arc<Engine>, Failure> {
        let (root, contents) = read_root(&disk, &superblock).map_err(unmountable)?;
        let trees = Trees::create(&mut mount.pages.exclusive(), Some((root, contents.page())))?;
        Engine::assemble(mount, schema, disk, superblock, trees, Basis::OldMap)
    }

    /// Makes a read-only store writable.
    pub fn start_writing(&self, cx: &Context, stale: Option<Stale>) -> Result<()> {
        if self.state.needs_writing()? {
            return Ok(());
        }
        // A server that was killed may have left what we read in the device's cache. It must be
        // durable, in both superblocks, before we reuse a block that it shows as free.
        self.disk.flush()?;
        if let Some(Stale { block, .. }) = stale {
            self.superblock.lock().write_copy(&self.disk, block)?;
        }
        // A new nonce invalidates whatever lies in the log beyond its end. No commit may carry it
        // before the superblock does.
        let nonce = cx.random();
        let _no_commits = self.writer.lock();
        self.live.lock().end.nonce = nonce.into();
        self.expected.lock().start_afresh();
        self.state.set_writable(true)?;
        self.checkpoint()
    }

    #[inline(never)]
    pub fn assemble(
        mount: &Mount,
        schema: &Schema,
        disk: Disk,
        superblock: SuperblockBuffer,
        trees: Trees,
        basis: Basis,
    ) -> Result<Arc<Engine>, Failure> {
        let layout = superblock.layout();
        let entry = if basis == Basis::OldMap { superblock.map } else { MapEntry::default() };
        let map_root = Map { disk: &disk, layout }.read(Part::Root, entry).map_err(unmountable)?;
        let mut space = Space::new(layout, map_root.into(), basis);
        let writable = trees.header(&mount.pages.shared()).writable.get().into();
        space.reserve(writable, writable, Need::Recovery)?;
        Ok(Engine::new(mount, schema, disk, superblock, trees, space))
    }
}
