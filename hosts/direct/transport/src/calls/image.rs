//! Telling a client where a file lies in the image, so that it can read there with no request.
//!
//! The server gives away no descriptor: the client has to open the image with its own rights.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;

use rustix::process::{FlockType, fcntl_getlk};
use wappa::{Checksum, Extent, Ino, OpenFlags, Span};
use wappa_ring::{Answer, BLOCK_BYTES, Block, Error, ImageName, Result, WINDOW_BLOCKS};

use super::walk::PATH_BYTES;
use super::{Call, Scratch, require};
use crate::handles::Opened;

const BLOCK: u64 = BLOCK_BYTES as u64;
/// A shorter extent is not worth a system call that asks whether it is cached.
const MIN_PROBED_BLOCKS: usize = 16;

impl Call<'_> {
    /// The image, if the client is one that is likely to be able to open it.
    fn shared_image(&self) -> Option<&File> {
        let uid = self.client.peer.caller.uid;
        let is_trusted = uid == 0 || uid == self.transport.owner;
        let fits = self.request.core.config.block_bytes as usize == BLOCK_BYTES && self.is_steady();
        self.transport.mapped_device.get().filter(|_| is_trusted && fits)
    }

    pub(super) fn name_image(&self, scratch: &mut Scratch) -> Result<Answer> {
        let buffer = scratch.buffer(2 * PATH_BYTES as u32)?;
        let encode = |image: &File| {
            let path = fs::read_link(format!("/proc/self/fd/{}", image.as_raw_fd())).ok()?;
            let identity = image.metadata().map(|it| (it.dev(), it.ino())).ok()?;
            let name = ImageName { identity, path: path.as_os_str().as_bytes() };
            postcard::to_slice(&name, buffer).ok().map(|bytes| bytes.len())
        };
        // The lock may be the client's, which it would lose when it closes the image.
        let is_unlocked =
            |image: &&File| matches!(fcntl_getlk(image, &FlockType::WriteLock.into()), Ok(None));
        let len = self.shared_image().filter(is_unlocked).and_then(encode).unwrap_or(0);
        self.client.ring.data(self.ticket.slot).copy_from(0, &buffer[..len]);
        Ok(Answer::Read { len: len as u32, is_at_end: true, lease: None })
    }

    /// The lease is the one that covers the file's data, so whatever can move a block ends it.
    pub(super) fn map_window(
        &mut self,
        file: &Opened,
        window: u64,
        scratch: &mut Scratch,
    ) -> Result<Answer> {
        require(file.flags.contains(OpenFlags::READ))?;
        let _lock = self.request.lock_shared(file.ino);
        let (attr, lease) = self.begin_read(file)?;
        let image = self.shared_image().ok_or(Error::Declined)?;
        let start = window.saturating_mul(WINDOW_BLOCKS as u64 * BLOCK);
        let count = attr.size.saturating_sub(start).div_ceil(BLOCK).min(WINDOW_BLOCKS as u64);
        let buffer = scratch.buffer(count as u32 * Block::BYTES as u32)?;
        let (blocks, mut done) = (buffer.as_chunks_mut().0, 0);
        while done < blocks.len() {
            let offset = start + done as u64 * BLOCK;
            done += self.map_extent(image, file.ino, offset, &mut blocks[done..])?;
        }
        self.client.ring.data(self.ticket.slot).copy_from(0, buffer);
        Ok(Answer::Mapped { blocks: count as u32, size: attr.size, lease })
    }

    /// Fills in the blocks of the extent at `offset`, and returns how many that is.
    ///
    /// A lease outlives a server that nobody replaces, and the image may then be put to other use. So
    /// a client gets only blocks whose checksums would show that.
    fn map_extent(
        &self,
        image: &File,
        ino: Ino,
        offset: u64,
        blocks: &mut [[u8; Block::BYTES]],
    ) -> Result<usize> {
        let mapping = self.fs.map(self.cx, ino, Span::new(offset, blocks.len() as u64 * BLOCK))?;
        require((mapping.span.offset..mapping.span.end()).contains(&offset))?;
        let count = (mapping.span.end() - offset).div_ceil(BLOCK).min(blocks.len() as u64) as usize;
        let (Extent::Written(start), 0, true) = (mapping.extent, mapping.device, mapping.checksums)
        else {
            blocks[..count].fill(Block::default().encode());
            return Ok(count);
        };
        let first = start.saturating_add(offset - mapping.span.offset);
        let checksums = &mut [Checksum::default(); WINDOW_BLOCKS][..count];
        self.fs.checksums(self.cx, ino, offset, checksums)?;
        let is_cached =
            count >= MIN_PROBED_BLOCKS && wappa_queue::is_cached(image, first, count * BLOCK_BYTES);
        for ((block, &checksum), index) in blocks.iter_mut().zip(&*checksums).zip(0..) {
            *block = Block { address: first.saturating_add(index * BLOCK), checksum, is_cached }
                .encode();
        }
        Ok(count)
    }
}
