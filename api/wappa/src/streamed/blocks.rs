//! The mover's reads and writes of the device, with their checksums and their transform.

use alloc::{vec, vec::Vec};

use super::mover::{File, Run};
use crate::block::BlockDevice;
use crate::{Checksum, Extent, Result, Span};

/// How much is copied at a time for a transform: the largest allocation that cannot fail in the
/// kernel.
const COPY_BYTES: usize = 128 << 10;
/// How many checksums are asked for at a time.
const CHECKSUM_BATCH: usize = 32;

/// A file's size before and after a write.
#[derive(Clone, Copy)]
pub(super) struct Sizes {
    pub old: u64,
    pub new: u64,
}

impl Sizes {
    /// Those of the `bytes` at `offset` that are to be part of the file.
    fn cut(self, bytes: &[u8], offset: u64) -> &[u8] {
        &bytes[..self.new.saturating_sub(offset).min(bytes.len() as u64) as usize]
    }
}

impl File<'_> {
    /// Reads the start of a run, copying only the partial units at the ends. A unit is a block if
    /// that has a checksum, and otherwise a sector.
    pub(super) fn read_run(&self, run: &Run, mut offset: u64, mut buffer: &mut [u8]) -> Result<()> {
        let (device, mut address) = run.address()?;
        let unit = if run.checksums { *self.mover.block_bytes } else { *self.mover.sector_bytes };
        let read = |address, into: &mut [u8]| match self.cx.is_direct() {
            true => device.read_direct(address, into),
            false => device.read(address, into),
        };
        while !buffer.is_empty() {
            let skip = offset % unit;
            let mut len = buffer.len() - buffer.len() % unit as usize;
            if skip == 0 && len > 0 {
                read(address, &mut buffer[..len])?;
                self.accept(run, offset, &mut buffer[..len])?;
            } else {
                let mut whole = vec![0; unit as usize];
                read(address.saturating_sub(skip), &mut whole)?;
                self.accept(run, offset - skip, &mut whole)?;
                len = buffer.len().min((unit - skip) as usize);
                buffer[..len].copy_from_slice(&whole[skip as usize..][..len]);
            }
            (address, offset) = (address + len as u64, offset + len as u64);
            buffer = &mut buffer[len..];
        }
        Ok(())
    }

    /// Verifies and decodes what was just read.
    #[inline(never)]
    fn accept(&self, run: &Run, offset: u64, units: &mut [u8]) -> Result<()> {
        if run.checksums {
            self.verify(offset, units)?;
        }
        if let Some(transform) = &self.mover.transform {
            transform.decode(&self.fs.getattr(&self.cx, self.ino)?, offset, units);
        }
        Ok(())
    }

    fn verify(&self, mut offset: u64, blocks: &mut [u8]) -> Result<()> {
        let block_bytes = *self.mover.block_bytes as usize;
        for batch in blocks.chunks_mut(CHECKSUM_BATCH * block_bytes) {
            let stored = &mut [Checksum::default(); CHECKSUM_BATCH][..batch.len() / block_bytes];
            self.fs.checksums(&self.cx, self.ino, offset, stored)?;
            for (block, stored) in batch.chunks_mut(block_bytes).zip(stored) {
                let found = Checksum::of(&block[..block_bytes.min(stored.len as usize)]);
                if found != *stored {
                    self.fs.mismatch(&self.cx, self.ino, offset, found)?;
                }
                stored.zero_rest(block);
                offset += block_bytes as u64;
            }
        }
        Ok(())
    }

    /// Makes `writes` of whole blocks, which follow each other in the file from `offset`. If the run
    /// has checksums, it adds theirs.
    pub(super) fn write_run(
        &self,
        run: &Run,
        offset: u64,
        writes: &[(u64, &[u8])],
        sizes: Sizes,
        checksums: &mut Vec<Checksum>,
    ) -> Result<()> {
        let (device, _) = run.address()?;
        if run.checksums && matches!(run.extent, Extent::Written(_)) {
            self.announce(Span::new(offset, run.len), writes[0].1, sizes)?;
        }
        let checksums = Some(checksums).filter(|_| run.checksums);
        if self.mover.transform.is_some() {
            return self.write_encoded(device, offset, writes, checksums);
        }
        self.send(device, writes)?;
        if let Some(checksums) = checksums {
            let block_bytes = *self.mover.block_bytes as usize;
            let blocks = writes.iter().flat_map(|(_, bytes)| bytes.chunks(block_bytes));
            checksums.extend(
                blocks
                    .zip((offset..).step_by(block_bytes))
                    .map(|(block, at)| Checksum::of(sizes.cut(block, at))),
            );
        }
        Ok(())
    }

    fn send(&self, device: &dyn BlockDevice, writes: &[(u64, &[u8])]) -> Result<()> {
        match self.cx.is_direct() {
            true => writes.iter().try_for_each(|&(at, bytes)| device.write_direct(at, bytes)),
            false => device.write_all(writes),
        }
    }

    /// Tells the file system of an overwrite, unless that only appends to a single block.
    fn announce(&self, span: Span, first_bytes: &[u8], sizes: Sizes) -> Result<()> {
        let (block_bytes, mut stored) = (*self.mover.block_bytes, [Checksum::default()]);
        let may_append = span.len == block_bytes && self.mover.transform.is_none();
        if may_append && span.end() > sizes.old {
            self.fs.checksums(&self.cx, self.ino, span.offset, &mut stored)?;
        }
        match stored[0].is_continued_by(sizes.cut(first_bytes, span.offset)) {
            true => Ok(()),
            false => self.fs.overwrite(&self.cx, self.ino, span),
        }
    }

    /// Makes `writes` from encoded copies. The zeros after the end of a file are encoded too, so
    /// each checksum covers its whole block.
    #[inline(never)]
    fn write_encoded(
        &self,
        device: &dyn BlockDevice,
        mut offset: u64,
        writes: &[(u64, &[u8])],
        mut checksums: Option<&mut Vec<Checksum>>,
    ) -> Result<()> {
        let file = self.fs.getattr(&self.cx, self.ino)?;
        for &(mut address, bytes) in writes {
            for mut copy in bytes.chunks(COPY_BYTES).map(<[u8]>::to_vec) {
                self.mover.transform.iter().for_each(|it| it.encode(&file, offset, &mut copy));
                self.send(device, &[(address, &copy)])?;
                if let Some(checksums) = &mut checksums {
                    checksums
                        .extend(copy.chunks(*self.mover.block_bytes as usize).map(Checksum::of));
                }
                (offset, address) = (offset + copy.len() as u64, address + copy.len() as u64);
            }
        }
        Ok(())
    }
}
