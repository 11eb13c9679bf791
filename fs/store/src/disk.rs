//! The device in blocks, with buffers for it and a log line for whatever goes wrong.

use alloc::{sync::Arc, vec::Vec};
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use wappa::{Errno, Result, Span, block::BlockDevice, log};

use crate::layout::{BLOCK_BYTES, Run};
use crate::memory::{Buffer, Pool, Staging};
use crate::numbers::BlockNumber;

pub(crate) struct Disk {
    device: Arc<dyn BlockDevice>,
    pub pool: Pool,
    pub blocks_read: AtomicU64,
    pub blocks_written: AtomicU64,
    pub flushes: AtomicU64,
}

impl Disk {
    pub fn new(device: Arc<dyn BlockDevice>) -> Disk {
        let (pool, blocks_read, blocks_written, flushes) = Default::default();
        Disk { device, pool, blocks_read, blocks_written, flushes }
    }

    pub fn blocks(&self) -> u64 {
        self.device.geometry().bytes / BLOCK_BYTES as u64
    }

    pub fn read(&self, block: BlockNumber, buffer: &mut [u8]) -> Result<()> {
        self.blocks_read.fetch_add((buffer.len() / BLOCK_BYTES) as u64, Relaxed);
        let result = self.device.read(block.offset_bytes(), buffer);
        result.inspect_err(|errno| log::error!("cannot read block {block}: {errno}"))
    }

    /// Reads one block into a buffer from the pool. Returning it there saves an allocation.
    pub fn read_block(&self, block: BlockNumber) -> Result<Buffer> {
        let mut buffer = self.pool.take();
        self.read(block, &mut buffer)?;
        Ok(buffer)
    }

    pub fn write(&self, block: BlockNumber, data: &[u8]) -> Result<()> {
        self.blocks_written.fetch_add((data.len() / BLOCK_BYTES) as u64, Relaxed);
        let result = self.device.write(block.offset_bytes(), data);
        result.inspect_err(|errno| log::error!("cannot write block {block}: {errno}"))
    }

    /// Writes the first blocks of `data` across `runs`, all at once.
    pub fn scatter(&self, runs: impl Iterator<Item = Run>, data: &Staging) -> Result<()> {
        let (mut writes, mut done) = (Vec::new(), 0);
        for run in runs {
            let (mut address, len) = (run.first().offset_bytes(), run.len as usize * BLOCK_BYTES);
            for slice in data.slices(done..done + len) {
                writes.push((address, slice));
                address += slice.len() as u64;
            }
            done += len;
        }
        self.blocks_written.fetch_add((done / BLOCK_BYTES) as u64, Relaxed);
        self.device.write_all(&writes).inspect_err(|errno| {
            let blocks: Vec<_> = writes.iter().map(|write| write.0 / BLOCK_BYTES as u64).collect();
            log::error!("cannot write at one of the blocks {blocks:?}: {errno}");
        })
    }

    pub fn flush(&self) -> Result<()> {
        self.flushes.fetch_add(1, Relaxed);
        self.device.flush().inspect_err(|errno| log::error!("cannot flush the device: {errno}"))
    }

    pub fn discard(&self, run: Run) -> Result<()> {
        let bytes = u64::from(run.len) * BLOCK_BYTES as u64;
        self.device.discard(Span::new(run.first().offset_bytes(), bytes))
    }
}

/// What is wrong with a block that was read.
#[derive(Clone, Copy)]
pub(crate) struct Damage {
    pub block: BlockNumber,
    pub flaw: &'static str,
    pub errno: Errno,
}

impl Damage {
    pub fn new(block: BlockNumber, flaw: &'static str) -> Damage {
        Damage { block, flaw, errno: Errno::EUCLEAN }
    }

    pub fn unreadable(block: BlockNumber, errno: Errno) -> Damage {
        Damage { block, flaw: "it cannot be read", errno }
    }
}

impl core::fmt::Display for Damage {
    fn fmt(&self, f: &mut core::fmt::Formatter) -> core::fmt::Result {
        write!(f, "block {} is damaged: {}", self.block, self.flaw)
    }
}

impl From<Damage> for Errno {
    #[cold]
    fn from(damage: Damage) -> Errno {
        if damage.errno == Errno::EUCLEAN {
            log::error!("{damage}; unmount and run fsck");
        }
        damage.errno
    }
}
