//! Decoding an entry from a checkpoint on, a chunk at a time.

use alloc::{boxed::Box, vec::Vec};
use core::ops::Range;

use miniz_oxide::inflate::TINFLStatus;
use miniz_oxide::inflate::core::inflate_flags::{
    TINFL_FLAG_HAS_MORE_INPUT, TINFL_FLAG_STOP_ON_BLOCK_BOUNDARY,
    TINFL_FLAG_USING_NON_WRAPPING_OUTPUT_BUF,
};
use miniz_oxide::inflate::core::{BlockBoundaryState, DecompressorOxide, decompress};
use wappa::block::BlockDevice;
use wappa::{Errno, Result};

use crate::contents::zeros;
use crate::format::{Entry, Method};

pub const CHUNK_BYTES: u64 = 1 << 20;
/// How far back deflate may refer.
const WINDOW_BYTES: usize = 32 << 10;
const INPUT_BYTES: u64 = 128 << 10;
const FLAGS: u32 = TINFL_FLAG_USING_NON_WRAPPING_OUTPUT_BUF
    | TINFL_FLAG_HAS_MORE_INPUT
    | TINFL_FLAG_STOP_ON_BLOCK_BOUNDARY;

/// A place between two of deflate's blocks. A decoder is too large to be copied on a kernel's stack,
/// but there it has next to no state.
pub struct Checkpoint {
    pub position: u64,
    /// What is left of the entry, in the archive.
    input: Range<u64>,
    state: BlockBoundaryState,
    window: Vec<u8>,
}

impl Checkpoint {
    pub fn first(archive: &dyn BlockDevice, entry: &Entry) -> Result<Checkpoint> {
        entry.method.ok_or(Errno::EOPNOTSUPP)?;
        let start = entry.data_offset(archive)?;
        let input = start..start + entry.compressed_size;
        Ok(Checkpoint { position: 0, input, state: Default::default(), window: Vec::new() })
    }

    /// An entry that is not compressed can be read from anywhere.
    pub fn skip_stored(self, position: u64) -> Checkpoint {
        Checkpoint { position, input: self.input.start + position..self.input.end, ..self }
    }
}

pub struct Cursor {
    position: u64,
    size: u64,
    input: Range<u64>,
    /// There is none for a stored entry.
    decoder: Option<Box<DecompressorOxide>>,
    /// The window, and during a read what has been decoded.
    output: Vec<u8>,
    filled: usize,
}

impl Cursor {
    #[inline(never)]
    pub fn new(entry: &Entry, from: &Checkpoint) -> Cursor {
        let is_deflated = entry.method == Some(Method::Deflated);
        Cursor {
            position: from.position,
            size: entry.size,
            input: from.input.clone(),
            decoder: is_deflated.then(|| new_decoder(&from.state)),
            output: from.window.clone(),
            filled: from.window.len(),
        }
    }

    pub fn position(&self) -> u64 {
        self.position
    }

    /// There is one only between two blocks.
    pub fn checkpoint(&self) -> Option<Checkpoint> {
        let state = self.decoder.as_ref()?.block_boundary_state()?;
        let (input, window) = (self.input.clone(), self.window().to_vec());
        Some(Checkpoint { position: self.position, input, state, window })
    }

    fn window(&self) -> &[u8] {
        &self.output[self.filled.saturating_sub(WINDOW_BYTES)..self.filled]
    }

    /// Reads up to the next multiple of [`CHUNK_BYTES`], and calls `between_blocks` on the way.
    #[inline(never)]
    pub fn read_chunk(
        &mut self,
        archive: &dyn BlockDevice,
        between_blocks: &mut dyn FnMut(&Cursor),
    ) -> Result<Vec<u8>> {
        let len = (self.size - self.position).min(CHUNK_BYTES - self.position % CHUNK_BYTES);
        if self.decoder.is_none() {
            let mut bytes = zeros(len as usize)?;
            if self.input.start + len > self.input.end {
                return Err(Errno::EIO);
            }
            archive.read_at(self.input.start, &mut bytes)?;
            (self.input.start, self.position) = (self.input.start + len, self.position + len);
            return Ok(bytes);
        }
        let start = self.filled;
        self.output.try_reserve_exact(len as usize)?;
        self.output.resize(start + len as usize, 0);
        self.inflate(archive, between_blocks)?;
        let window = if self.position < self.size { self.window().to_vec() } else { Vec::new() };
        self.filled = window.len();
        let mut bytes = core::mem::replace(&mut self.output, window);
        bytes.drain(..start);
        Ok(bytes)
    }

    /// Fills the rest of `output`.
    fn inflate(
        &mut self,
        archive: &dyn BlockDevice,
        between_blocks: &mut dyn FnMut(&Cursor),
    ) -> Result<()> {
        let mut buffer = zeros((self.input.end - self.input.start).min(INPUT_BYTES) as usize)?;
        let mut unread = 0..0;
        while self.filled < self.output.len() {
            if unread.is_empty() {
                unread = 0..(self.input.end - self.input.start).min(INPUT_BYTES) as usize;
                archive.read_at(self.input.start, &mut buffer[unread.clone()])?;
            }
            let decoder = self.decoder.as_mut().ok_or(Errno::EIO)?;
            let (status, consumed, produced) =
                decompress(decoder, &buffer[unread.clone()], &mut self.output, self.filled, FLAGS);
            (unread.start, self.filled) = (unread.start + consumed, self.filled + produced);
            self.input.start += consumed as u64;
            self.position += produced as u64;
            match status {
                TINFLStatus::BlockBoundary => between_blocks(self),
                TINFLStatus::NeedsMoreInput if consumed > 0 => {}
                _ if self.filled == self.output.len() => {}
                _ => return Err(Errno::EIO),
            }
        }
        Ok(())
    }
}

/// In this form the compiler builds the decoder's 10 KiB on the heap, and not on the stack first.
#[inline(never)]
fn new_decoder(state: &BlockBoundaryState) -> Box<DecompressorOxide> {
    Box::new(DecompressorOxide::from_block_boundary_state(state))
}
