//! A file's write cache, which collects writes in the ring until the server takes them.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};

use rustix::time::{ClockId, clock_gettime};
use wappa::Timestamp;
use wappa_ring::{BLOCK_BYTES, CACHE_BYTES, CACHES, Cache, OVERWRITE_BYTES, Ring, is_overwrite};

#[derive(Default)]
pub struct WriteCache {
    /// Where the last write ended, if there has been one.
    end: Option<u64>,
    /// Which of the client's caches is this file's, until it is closed.
    index: Option<u8>,
    /// What the server has last allowed. It may have closed the cache since.
    grant: Option<Grant>,
    /// How many bytes the cache holds.
    len: usize,
}

#[derive(Clone, Copy)]
enum Grant {
    Appends,
    Overwrites { size: u64 },
}

impl WriteCache {
    /// Takes a write if it can, and returns where that ends. With no `offset`, it is an append.
    #[inline]
    pub fn add(&mut self, ring: &Ring, data: &[u8], offset: Option<u64>) -> Option<u64> {
        let index = self.index?.into();
        let (fill, bytes) = ring.cache(index);
        let (offset, len) = match self.grant? {
            Grant::Appends => {
                let len = Some(self.len + data.len()).filter(|&len| len <= CACHE_BYTES)?;
                let offset = self.continued_end(offset)?;
                bytes.copy_from(self.len, data);
                (offset, len)
            }
            Grant::Overwrites { size } => {
                let offset = offset.filter(|&offset| is_overwrite(offset, data.len(), size))?;
                let len = self.len + data.len() / BLOCK_BYTES * OVERWRITE_BYTES;
                (len <= CACHE_BYTES).then_some(())?;
                for (number, block) in data.chunks(BLOCK_BYTES).enumerate() {
                    let at = self.len + number * OVERWRITE_BYTES;
                    bytes.copy_from(at, &(offset + (number * BLOCK_BYTES) as u64).to_le_bytes());
                    bytes.copy_from(at + size_of::<u64>(), block);
                }
                (offset, len)
            }
        };
        let now = clock_gettime(ClockId::RealtimeCoarse);
        let now = Timestamp::from_parts(now.tv_sec, now.tv_nsec as u32);
        ring.written_at(index).store(now.0, Relaxed);
        fill.grow(self.len, len).then_some(())?;
        (self.end, self.len) = (Some(offset + data.len() as u64), len);
        self.end
    }

    /// The cache to ask for with a write, if more of its kind are likely to follow. `busy` has a
    /// bit for each of the client's caches that is taken.
    pub fn request(&mut self, busy: &AtomicU32, len: usize, offset: Option<u64>) -> Option<Cache> {
        let may_overwrite =
            self.end.is_some() && offset.is_some_and(|offset| is_overwrite(offset, len, u64::MAX));
        (may_overwrite || self.continued_end(offset).is_some()).then_some(())?;
        if self.index.is_none() {
            let take =
                |busy: u32| ((busy.trailing_ones() as usize) < CACHES).then(|| busy | (busy + 1));
            self.index = Some(busy.fetch_update(AcqRel, Relaxed, take).ok()?.trailing_ones() as u8);
        }
        self.index.map(|index| Cache::new(index, may_overwrite))
    }

    /// Comes before a request to write, which makes the server close the cache.
    pub fn note_request(&mut self) {
        (self.grant, self.len) = (None, 0);
    }

    /// Hears where the server has ended that write, and the file's size if it has granted the cache.
    pub fn note_answer(&mut self, end: u64, size: Option<u64>) {
        self.end = Some(end);
        self.grant =
            size.map(|size| if size == end { Grant::Appends } else { Grant::Overwrites { size } });
    }

    /// Gives the cache back, once the file is closed.
    pub fn release(&mut self, busy: &AtomicU32) {
        if let Some(index) = self.index.take() {
            busy.fetch_and(!(1 << index), AcqRel);
        }
    }

    fn continued_end(&self, offset: Option<u64>) -> Option<u64> {
        self.end.filter(|&end| offset.is_none_or(|offset| offset == end))
    }
}
