//! A read that a worker makes straight from the device.

use wappa::{Checksum, Extent, Ino, Span};
use wappa_ring::{DATA_BYTES, Result};

use super::Call;

/// What to read from the device for some bytes of a file.
pub(super) struct Located {
    pub address: u64,
    pub len: usize,
    /// Which of those bytes are wanted.
    pub wanted: std::ops::Range<usize>,
    /// One for each block, if the file system keeps them. Whole blocks are then read.
    pub checksums: Vec<Checksum>,
}

impl Located {
    /// The wanted part of `bytes`, if they are sound. If not, the file system has to judge them.
    pub fn verified<'a>(&self, bytes: &'a [u8]) -> Option<&'a [u8]> {
        let block_bytes = self.len / self.checksums.len().max(1);
        let blocks = bytes.get(..self.len)?.chunks(block_bytes).zip(&self.checksums);
        let is_sound = blocks.enumerate().all(|(index, (block, checksum))| {
            let needed = block_bytes.min(self.wanted.end - index * block_bytes);
            !checksum.is_known() || checksum.len as usize >= needed && checksum.matches(block)
        });
        bytes.get(self.wanted.clone()).filter(|_| is_sound)
    }
}

impl Call<'_> {
    /// Where the start of `span` is on the device, if it is there.
    pub(super) fn locate(&self, ino: Ino, span: Span) -> Result<Option<Located>> {
        let mapping = self.fs.map(self.cx, ino, span)?;
        let holds = (mapping.span.offset..mapping.span.end()).contains(&span.offset);
        let (Extent::Written(start), 0, true) = (mapping.extent, mapping.device, holds) else {
            return Ok(None);
        };
        let unit = if mapping.checksums { self.request.core.config.block_bytes.into() } else { 1 };
        let first = span.offset - span.offset % unit;
        let end = span.end().min(mapping.span.end()).min(first + DATA_BYTES as u64);
        let len = (end - first).next_multiple_of(unit) as usize;
        let mut checksums = Vec::new();
        if mapping.checksums {
            checksums.resize(len / unit as usize, Checksum::default());
            self.fs.checksums(self.cx, ino, first, &mut checksums)?;
        }
        let wanted = (span.offset - first) as usize..(end - first) as usize;
        let address = first.checked_sub(mapping.span.offset).and_then(|it| start.checked_add(it));
        Ok(address.map(|address| Located { address, len, wanted, checksums }))
    }
}
