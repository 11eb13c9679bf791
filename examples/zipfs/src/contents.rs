//! Reading an entry's data, in chunks.
//!
//! No byte is given out before the whole entry has matched its checksum. Deflate can only be read
//! from its start, so that first pass also saves the decoder's state at intervals.

use alloc::collections::VecDeque;
use alloc::{boxed::Box, sync::Arc, vec::Vec};
use core::sync::atomic::Ordering::Relaxed;

use miniz_oxide::inflate::TINFLStatus;
use miniz_oxide::inflate::core::{DecompressorOxide, decompress, inflate_flags};
use wappa::block::BlockDevice;
use wappa::sync::Mutex;
use wappa::{Errno, Ino, Result};

use crate::format::{Entry, Method};
use crate::tree::Node;

const CHUNK_BYTES: u64 = 1 << 20;
/// How far back deflate may refer.
const WINDOW_BYTES: usize = 32 << 10;
const INPUT_BYTES: u64 = 128 << 10;
const MAX_CHUNKS: usize = 32;
const MAX_CHECKPOINTS: u64 = 128;
/// How many large entries keep their checkpoints.
const MAX_INDEXED: usize = 8;
const LOCKS: usize = 16;

pub struct Contents {
    archive: Arc<dyn BlockDevice>,
    chunks: Recent<(Ino, u64), Chunk, MAX_CHUNKS>,
    checkpoints: Recent<Ino, Vec<Cursor>, MAX_INDEXED>,
    /// Read-ahead asks for one chunk from several threads, and only one should decode it.
    locks: Vec<Mutex<()>>,
}

/// The last `N` values that were added.
struct Recent<K, V, const N: usize>(Mutex<VecDeque<(K, Arc<V>)>>);

impl<K: PartialEq, V, const N: usize> Recent<K, V, N> {
    fn get(&self, key: K) -> Option<Arc<V>> {
        self.0.lock().iter().find(|it| it.0 == key).map(|it| it.1.clone())
    }

    fn add(&self, key: K, value: V) -> Arc<V> {
        let (mut all, value) = (self.0.lock(), Arc::new(value));
        all.truncate(N - 1);
        all.push_front((key, value.clone()));
        value
    }
}

struct Chunk {
    /// They begin with the window before the chunk.
    bytes: Vec<u8>,
    start: usize,
    next: Cursor,
}

/// All that it takes to read on from the start of a chunk.
#[derive(Clone)]
struct Cursor {
    index: u64,
    /// What is left of the entry, in the archive.
    input: core::ops::Range<u64>,
    /// There is none for a stored entry.
    decoder: Option<Box<DecompressorOxide>>,
    window: Vec<u8>,
}

pub fn zeros(len: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(len)?;
    bytes.resize(len, 0);
    Ok(bytes)
}

impl Contents {
    pub fn new(archive: Arc<dyn BlockDevice>) -> Contents {
        let locks = (0..LOCKS).map(|_| Mutex::new(())).collect();
        Contents {
            archive,
            chunks: Recent(Mutex::default()),
            checkpoints: Recent(Mutex::default()),
            locks,
        }
    }

    pub fn read(&self, ino: Ino, node: &Node, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        let len = node.entry.size.saturating_sub(offset).min(buffer.len() as u64) as usize;
        let mut done = 0;
        while done < len {
            let position = offset + done as u64;
            let chunk = self.chunk(ino, node, position / CHUNK_BYTES)?;
            let bytes = &chunk.bytes[chunk.start + (position % CHUNK_BYTES) as usize..];
            let part = bytes.len().min(len - done);
            buffer[done..][..part].copy_from_slice(&bytes[..part]);
            done += part;
        }
        Ok(len)
    }

    #[inline(never)]
    fn chunk(&self, ino: Ino, node: &Node, index: u64) -> Result<Arc<Chunk>> {
        let _lock = self.locks[ino.0 as usize % LOCKS].lock();
        if let Some(chunk) = self.chunks.get((ino, index)) {
            return Ok(chunk);
        }
        let previous = index.checked_sub(1).and_then(|index| self.chunks.get((ino, index)));
        let mut cursor = match (previous, self.checkpoints.get(ino), node.entry.method) {
            (Some(previous), ..) => previous.next.clone(),
            (_, _, Some(Method::Stored)) if node.is_verified.load(Relaxed) => {
                let first = self.first_cursor(&node.entry)?;
                Cursor {
                    index,
                    input: first.input.start + index * CHUNK_BYTES..first.input.end,
                    ..first
                }
            }
            (_, Some(saved), _) => {
                saved.iter().rfind(|it| it.index <= index).ok_or(Errno::EIO)?.clone()
            }
            _ => return self.verify(ino, node, index),
        };
        loop {
            let chunk = self.decode(&node.entry, cursor)?;
            if chunk.next.index > index {
                return Ok(self.chunks.add((ino, index), chunk));
            }
            cursor = chunk.next;
        }
    }

    /// Reads the whole entry, and returns one chunk of it.
    #[inline(never)]
    fn verify(&self, ino: Ino, node: &Node, wanted: u64) -> Result<Arc<Chunk>> {
        let count = node.entry.size.div_ceil(CHUNK_BYTES);
        let (mut cursor, mut checksum) =
            (self.first_cursor(&node.entry)?, crc32fast::Hasher::new());
        let (mut checkpoints, mut found) = (Vec::new(), None);
        for index in 0..count {
            if count > 1 && index % count.div_ceil(MAX_CHECKPOINTS) == 0 {
                checkpoints.push(cursor.clone());
            }
            let chunk = self.decode(&node.entry, cursor)?;
            checksum.update(&chunk.bytes[chunk.start..]);
            cursor = chunk.next.clone();
            found = found.or((index == wanted).then_some(chunk));
        }
        let found =
            found.filter(|_| checksum.finalize() == node.entry.checksum).ok_or(Errno::EIO)?;
        node.is_verified.store(true, Relaxed);
        if count > 1 {
            self.checkpoints.add(ino, checkpoints);
        }
        Ok(self.chunks.add((ino, wanted), found))
    }

    #[inline(never)]
    fn first_cursor(&self, entry: &Entry) -> Result<Cursor> {
        let (method, start) =
            (entry.method.ok_or(Errno::EOPNOTSUPP)?, entry.data_offset(&*self.archive)?);
        let decoder = (method == Method::Deflated).then(Box::default);
        Ok(Cursor {
            index: 0,
            input: start..start + entry.compressed_size,
            decoder,
            window: Vec::new(),
        })
    }

    #[inline(never)]
    fn decode(&self, entry: &Entry, mut cursor: Cursor) -> Result<Chunk> {
        let rest = entry.size - cursor.index * CHUNK_BYTES;
        let (start, len) = (cursor.window.len(), rest.min(CHUNK_BYTES));
        let mut bytes = zeros(start + len as usize)?;
        bytes[..start].copy_from_slice(&cursor.window);
        cursor.index += 1;
        cursor.window.clear();
        if let Some(decoder) = &mut cursor.decoder {
            self.inflate(decoder, &mut cursor.input, &mut bytes, start)?;
            match rest > CHUNK_BYTES {
                true => cursor.window.extend_from_slice(&bytes[bytes.len() - WINDOW_BYTES..]),
                false => cursor.decoder = None,
            }
        } else if cursor.input.start + len <= cursor.input.end {
            self.archive.read_at(cursor.input.start, &mut bytes)?;
            cursor.input.start += len;
        } else {
            return Err(Errno::EIO);
        }
        Ok(Chunk { bytes, start, next: cursor })
    }

    /// Fills `bytes` from `done` on.
    fn inflate(
        &self,
        decoder: &mut DecompressorOxide,
        input: &mut core::ops::Range<u64>,
        bytes: &mut [u8],
        mut done: usize,
    ) -> Result<()> {
        let flags = inflate_flags::TINFL_FLAG_USING_NON_WRAPPING_OUTPUT_BUF
            | inflate_flags::TINFL_FLAG_HAS_MORE_INPUT;
        let mut buffer = zeros((input.end - input.start).min(INPUT_BYTES) as usize)?;
        while done < bytes.len() {
            let part = &mut buffer[..(input.end - input.start).min(INPUT_BYTES) as usize];
            self.archive.read_at(input.start, part)?;
            let (status, consumed, produced) = decompress(decoder, part, bytes, done, flags);
            (input.start, done) = (input.start + consumed as u64, done + produced);
            let goes_on = status == TINFLStatus::NeedsMoreInput && consumed > 0;
            if done < bytes.len() && !goes_on {
                return Err(Errno::EIO);
            }
        }
        Ok(())
    }
}
