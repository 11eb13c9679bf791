//! File contents, which are stored as one item for each chunk of 512 bytes. A chunk that is missing
//! or short reads as zeros.

use alloc::vec::Vec;
use core::ops::ControlFlow::{self, Continue};

use wappa::{Attr, Context, Result};
use wappa_store::{Key, Need, Transaction, Tree::Durable};

use crate::TinyFs;
use crate::items::{CHUNK, keys, put_inode};

const CHUNK_BYTES: u64 = 512;
/// The most data that one transaction writes. A transaction must be bounded, so a large write takes
/// several.
const STEP_BYTES: usize = 64 << 10;

impl TinyFs {
    pub(crate) fn read_data(&self, file: &Attr, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        let len = file.size.saturating_sub(offset).min(buffer.len() as u64);
        let (buffer, end) = (&mut buffer[..len as usize], offset + len);
        buffer.fill(0);
        let key = |at: u64| Key::new(file.ino.0, CHUNK, at / CHUNK_BYTES);
        self.store.scan(Durable, key(offset)..=key(end), |key, chunk| -> ControlFlow<()> {
            let start = key.index() * CHUNK_BYTES;
            let from = chunk.iter().skip(offset.saturating_sub(start) as usize);
            let to = buffer.iter_mut().skip(start.saturating_sub(offset) as usize);
            to.zip(from).for_each(|(to, from)| *to = *from);
            Continue(())
        })?;
        Ok(buffer.len())
    }

    pub(crate) fn write_data(
        &self,
        cx: &Context,
        file: &mut Attr,
        mut offset: u64,
        data: &[u8],
    ) -> Result<()> {
        for step in data.chunks(STEP_BYTES) {
            let mut change = Transaction::new(Need::Growth);
            self.put_data(&mut change, file, offset, step)?;
            offset += step.len() as u64;
            put_inode(&mut change, file)?;
            self.store.apply(cx, &change)?;
        }
        Ok(())
    }

    pub(crate) fn put_data(
        &self,
        change: &mut Transaction,
        file: &mut Attr,
        mut offset: u64,
        mut data: &[u8],
    ) -> Result<()> {
        while !data.is_empty() {
            let skip = (offset % CHUNK_BYTES) as usize;
            let (part, rest) = data.split_at(data.len().min(CHUNK_BYTES as usize - skip));
            let (key, mut chunk) = self.chunk(file, offset)?;
            chunk.resize(chunk.len().max(skip + part.len()), 0);
            chunk[skip..][..part.len()].copy_from_slice(part);
            change.put(Durable, key, &chunk);
            (offset, data) = (offset + part.len() as u64, rest);
        }
        file.size = file.size.max(offset);
        file.allocated = file.size.next_multiple_of(CHUNK_BYTES);
        Ok(())
    }

    /// Removes the data past the file's new size. Whole chunks are removed at once, and the
    /// shortened last chunk is added to `change`.
    pub(crate) fn cut_data(
        &self,
        cx: &Context,
        change: &mut Transaction,
        file: &mut Attr,
    ) -> Result<()> {
        self.remove_all(cx, keys(file.ino, CHUNK, file.size.div_ceil(CHUNK_BYTES)))?;
        let (key, chunk) = self.chunk(file, file.size)?;
        if let Some(kept @ [_, ..]) = chunk.get(..(file.size % CHUNK_BYTES) as usize) {
            change.put(Durable, key, kept);
        }
        file.allocated = file.allocated.min(file.size.next_multiple_of(CHUNK_BYTES));
        Ok(())
    }

    fn chunk(&self, file: &Attr, offset: u64) -> Result<(Key, Vec<u8>)> {
        let key = Key::new(file.ino.0, CHUNK, offset / CHUNK_BYTES);
        Ok((key, self.store.get(Durable, key, <[u8]>::to_vec)?.unwrap_or_default()))
    }
}
