//! The device, addressed in blocks. Its errors name the request that failed.

use alloc::{sync::Arc, vec::Vec};
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use wappa::{Span, block::BlockDevice};

use crate::error::{Error, Request, Result};
use crate::layout::{BLOCK_BYTES, Run};
use crate::memory::{Buffer, Pool, Staging};
use crate::numbers::BlockNumber;
use crate::view::ViewSlot;

pub(crate) struct Disk {
    device: Arc<dyn BlockDevice>,
    pub pool: Pool,
    pub view: ViewSlot,
    pub blocks_read: AtomicU64,
    pub blocks_written: AtomicU64,
    pub flushes: AtomicU64,
}

impl Disk {
    pub fn new(device: Arc<dyn BlockDevice>) -> Disk {
        // A standby's device was measured when it started, and the volume may have grown since. If
        // this fails, the volume is refused as truncated.
        let _ = device.enlarge(0);
        let (pool, view, blocks_read, blocks_written, flushes) = Default::default();
        Disk { device, pool, view, blocks_read, blocks_written, flushes }
    }

    pub fn enlarge(&self, bytes: u64) -> wappa::Result<()> {
        self.device.enlarge(bytes)
    }

    pub fn blocks(&self) -> u64 {
        self.device.geometry().bytes / BLOCK_BYTES as u64
    }

    pub fn read(&self, block: BlockNumber, buffer: &mut [u8]) -> Result<()> {
        self.blocks_read.fetch_add((buffer.len() / BLOCK_BYTES) as u64, Relaxed);
        let result = self.device.read(block.offset_bytes(), buffer);
        result.map_err(|errno| Error::device(Request::Read(block), errno))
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
        result.map_err(|errno| Error::device(Request::Write(block), errno))
    }

    /// Writes a superblock or a block of the space map. An open view keeps what was there.
    pub fn overwrite(&self, block: BlockNumber, data: &[u8]) -> Result<()> {
        self.view.preserve(self, block);
        self.write(block, data)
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
        self.device.write_all(&writes).map_err(|errno| {
            let first = writes.first().map_or(0, |(address, _)| address / BLOCK_BYTES as u64);
            Error::device(Request::WriteBatch(BlockNumber::new(first)), errno)
        })
    }

    pub fn flush(&self) -> Result<()> {
        self.flushes.fetch_add(1, Relaxed);
        self.device.flush().map_err(|errno| Error::device(Request::Flush, errno))
    }

    pub fn discard(&self, run: Run) -> wappa::Result<()> {
        let bytes = u64::from(run.len) * BLOCK_BYTES as u64;
        self.device.discard(Span::new(run.first().offset_bytes(), bytes))
    }
}
