//! Buffers for whole blocks.

use alloc::vec::Vec;
use core::ops::{Deref, DerefMut};

use wappa::guard::Guarded;
use wappa::{Result, pages::Page, sync::Mutex};

use crate::layout::BLOCK_BYTES;

const MAX_POOLED: usize = 8;

/// Blocks in memory, aligned so that a device can use them in place.
#[derive(Hash)]
pub(crate) struct Buffer {
    bytes: Vec<u8>,
    start: usize,
}

impl Buffer {
    pub fn zeroed(blocks: usize) -> Result<Buffer> {
        let mut bytes = Vec::<u8>::new();
        bytes.try_reserve_exact((blocks + 1) * BLOCK_BYTES)?;
        Ok(Buffer::aligned_in(bytes, blocks))
    }

    /// The same, for so few blocks that the allocation cannot fail.
    pub fn small(blocks: usize) -> Buffer {
        Buffer::aligned_in(Vec::with_capacity((blocks + 1) * BLOCK_BYTES), blocks)
    }

    fn aligned_in(mut bytes: Vec<u8>, blocks: usize) -> Buffer {
        let start = bytes.as_ptr().addr().wrapping_neg() % BLOCK_BYTES;
        bytes.resize(start + blocks * BLOCK_BYTES, 0);
        Buffer { bytes, start }
    }

    pub fn page(&self) -> &Page {
        &self.as_chunks().0[0]
    }

    pub fn page_mut(&mut self) -> &mut Page {
        &mut self.as_chunks_mut().0[0]
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[self.start..]
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.bytes[self.start..]
    }
}

/// One block that is verified at each dereference. It starts as zeros.
#[derive(Hash)]
pub(crate) struct CheckedPage(Guarded<Buffer>);

impl CheckedPage {
    pub fn change<R>(&mut self, change: impl FnOnce(&mut Page) -> R) -> R {
        self.0.change(|buffer| change(buffer.page_mut()))
    }
}

impl Default for CheckedPage {
    fn default() -> CheckedPage {
        Buffer::small(1).into()
    }
}

impl Clone for CheckedPage {
    fn clone(&self) -> CheckedPage {
        let mut copy = Buffer::small(1);
        copy.copy_from_slice(&self.0);
        copy.into()
    }
}

impl From<Buffer> for CheckedPage {
    fn from(block: Buffer) -> CheckedPage {
        CheckedPage(Guarded::new(block))
    }
}

impl Deref for CheckedPage {
    type Target = Page;

    fn deref(&self) -> &Page {
        self.0.page()
    }
}

/// Spare buffers of one block each.
#[derive(Default)]
pub(crate) struct Pool(Mutex<Vec<Buffer>>);

impl Pool {
    pub fn take(&self) -> Buffer {
        let pooled = self.0.lock().pop();
        let buffer = pooled.unwrap_or_else(|| Buffer::small(1));
        super::verify("a buffer", || buffer.len() == BLOCK_BYTES);
        buffer
    }

    pub fn put_back(&self, buffer: Buffer) {
        let mut pool = self.0.lock();
        if pool.len() < MAX_POOLED {
            pool.push(buffer);
        }
    }
}
