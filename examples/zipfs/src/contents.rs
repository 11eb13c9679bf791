//! Reading an entry's data, in chunks.
//!
//! No byte is given out before the whole entry has matched its checksum. Deflate can only be read
//! from its start, so that first pass also saves checkpoints from which to read on.

use alloc::collections::VecDeque;
use alloc::{sync::Arc, vec, vec::Vec};
use core::sync::atomic::Ordering::Relaxed;

use wappa::block::BlockDevice;
use wappa::sync::Mutex;
use wappa::{Errno, Ino, Result};

use crate::cursor::{CHUNK_BYTES, Checkpoint, Cursor};
use crate::format::Method;
use crate::tree::Node;

const MAX_CHUNKS: usize = 32;
const MAX_CHECKPOINTS: u64 = 128;
/// How many large entries keep their checkpoints.
const MAX_INDEXED: usize = 8;
const LOCKS: usize = 16;

pub struct Contents {
    archive: Arc<dyn BlockDevice>,
    chunks: Recent<(Ino, u64), Chunk, MAX_CHUNKS>,
    checkpoints: Recent<Ino, Vec<Checkpoint>, MAX_INDEXED>,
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
    bytes: Vec<u8>,
    /// The first to read the next chunk takes this.
    next: Mutex<Option<Cursor>>,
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
            let bytes = &chunk.bytes[(position % CHUNK_BYTES) as usize..];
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
        let (archive, entry, start) = (&*self.archive, &node.entry, index * CHUNK_BYTES);
        let previous = index.checked_sub(1).and_then(|index| self.chunks.get((ino, index)));
        let previous = previous.and_then(|chunk| chunk.next.lock().take());
        let mut cursor = match (previous, self.checkpoints.get(ino), entry.method) {
            (Some(previous), ..) => previous,
            (_, _, Some(Method::Stored)) if node.is_verified.load(Relaxed) => {
                Cursor::new(entry, &Checkpoint::first(archive, entry)?.skip_stored(start))
            }
            (_, Some(saved), _) => {
                Cursor::new(entry, saved.iter().rfind(|it| it.position <= start).ok_or(Errno::EIO)?)
            }
            _ => return self.verify(ino, node, start),
        };
        while cursor.position() < start {
            cursor.read_chunk(archive, &mut |_| {})?;
        }
        let bytes = cursor.read_chunk(archive, &mut |_| {})?;
        let next = Some(cursor).filter(|it| it.position() < entry.size).into();
        Ok(self.chunks.add((ino, index), Chunk { bytes, next }))
    }

    /// Reads the whole entry, and returns the chunk that starts at `wanted`.
    #[inline(never)]
    fn verify(&self, ino: Ino, node: &Node, wanted: u64) -> Result<Arc<Chunk>> {
        let (archive, entry) = (&*self.archive, &node.entry);
        let first = Checkpoint::first(archive, entry)?;
        let (mut cursor, mut checksum) = (Cursor::new(entry, &first), crc32fast::Hasher::new());
        let (mut checkpoints, mut found) = (vec![first], None);
        let interval = (entry.size / MAX_CHECKPOINTS).max(CHUNK_BYTES);
        while cursor.position() < entry.size {
            let start = cursor.position();
            let bytes = cursor.read_chunk(archive, &mut |boundary| {
                if checkpoints
                    .last()
                    .is_some_and(|it| boundary.position() >= it.position + interval)
                {
                    checkpoints.extend(boundary.checkpoint());
                }
            })?;
            checksum.update(&bytes);
            found = found.or((start == wanted).then_some(bytes));
        }
        let bytes = found.filter(|_| checksum.finalize() == entry.checksum).ok_or(Errno::EIO)?;
        node.is_verified.store(true, Relaxed);
        if entry.size > CHUNK_BYTES {
            self.checkpoints.add(ino, checkpoints);
        }
        Ok(self.chunks.add((ino, wanted / CHUNK_BYTES), Chunk { bytes, next: None.into() }))
    }
}
