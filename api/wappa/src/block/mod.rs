//! Block devices.
//!
//! A write that has returned can be read back, but a power cut may drop it, reorder it with others
//! or tear it between sectors, until a later [`flush`](BlockDevice::flush) has returned.

mod cache;

use alloc::vec;

pub use self::cache::{BlockMut, BlockRef, BufferCache, CachedBlocks};
use crate::{Errno, Result, Span};

/// Up to this much, copying is cheaper than separate reads for the partial sectors at the ends.
const SMALL_READ_BYTES: usize = 64 << 10;

/// A device's size and alignment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Geometry {
    /// The capacity. An image file may end inside a sector. The rest of that sector reads as zeros,
    /// and a write of anything else there fails.
    pub bytes: u64,
    /// What offsets and lengths must be multiples of: a power of two.
    pub sector_bytes: u32,
}

impl Geometry {
    /// A geometry with these fields.
    pub const fn new(bytes: u64, sector_bytes: u32) -> Geometry {
        Geometry { bytes, sector_bytes }
    }

    /// Where the last sector ends.
    pub const fn padded_bytes(&self) -> u64 {
        self.bytes.next_multiple_of(self.sector_bytes as u64)
    }
}

/// Uncached access to a device. Buffers need no alignment, and I/O has ended when a call returns.
pub trait BlockDevice: Send + Sync {
    /// The size and alignment.
    fn geometry(&self) -> Geometry;

    /// Fills `buffer` from `offset`.
    fn read(&self, offset: u64, buffer: &mut [u8]) -> Result<()>;

    /// Like [`read`](Self::read), but past any cache of the host's.
    fn read_direct(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.read(offset, buffer)
    }

    /// Writes `data` at `offset`.
    fn write(&self, offset: u64, data: &[u8]) -> Result<()>;

    /// Like [`write`](Self::write), but it waits until the data has left any cache of the host's.
    fn write_direct(&self, offset: u64, data: &[u8]) -> Result<()> {
        self.write(offset, data)?;
        self.write_out(Span::new(offset, data.len() as u64))
    }

    /// Makes durable every write that returned before this call, the host's own included.
    fn flush(&self) -> Result<()>;

    /// Queues several writes at once, in no order, and waits for all.
    fn write_all(&self, writes: &[(u64, &[u8])]) -> Result<()> {
        writes.iter().try_for_each(|&(offset, data)| self.write(offset, data))
    }

    /// Writes `data` durably (FUA). It promises nothing about other writes.
    fn write_through(&self, offset: u64, data: &[u8]) -> Result<()> {
        self.write(offset, data)?;
        self.flush()
    }

    /// Waits until what was written to `span` has left any cache of the host's. It is not yet durable.
    fn write_out(&self, _span: Span) -> Result<()> {
        Ok(())
    }

    /// Says that the contents of `span` no longer matter. It fails with `EOPNOTSUPP` if the device
    /// cannot do that, and with `EBUSY` if only this span cannot be discarded now.
    fn discard(&self, _span: Span) -> Result<()> {
        Err(Errno::EOPNOTSUPP)
    }

    /// Whether unused blocks cost space elsewhere until they are discarded, as in a sparse image.
    fn is_sparse(&self) -> bool {
        false
    }

    /// Makes the [`geometry`](Self::geometry) cover `bytes`, or fails with `ENOSPC`. The host
    /// measures the device again, and may lengthen an image file. The next flush makes that durable.
    fn enlarge(&self, bytes: u64) -> Result<()> {
        if bytes <= self.geometry().bytes { Ok(()) } else { Err(Errno::ENOSPC) }
    }
}

impl dyn BlockDevice + '_ {
    /// Fills `buffer` from any `offset`, aligned or not. It fails with `EIO` if the device ends first.
    pub fn read_at(&self, mut offset: u64, mut buffer: &mut [u8]) -> Result<()> {
        let Geometry { bytes, sector_bytes } = self.geometry();
        if offset.checked_add(buffer.len() as u64).is_none_or(|end| end > bytes) {
            return Err(Errno::EIO);
        }
        let sector_bytes = sector_bytes as usize;
        while !buffer.is_empty() {
            let skipped = (offset % sector_bytes as u64) as usize;
            let len = if skipped == 0 && buffer.len() > SMALL_READ_BYTES.max(sector_bytes) {
                let len = buffer.len() - buffer.len() % sector_bytes;
                self.read(offset, &mut buffer[..len])?;
                len
            } else {
                let wanted = (skipped + buffer.len()).min(SMALL_READ_BYTES.max(sector_bytes));
                let mut sectors = vec![0; wanted.next_multiple_of(sector_bytes)];
                self.read(offset - skipped as u64, &mut sectors)?;
                buffer[..wanted - skipped].copy_from_slice(&sectors[skipped..wanted]);
                wanted - skipped
            };
            (offset, buffer) = (offset + len as u64, &mut buffer[len..]);
        }
        Ok(())
    }
}
