//! The shared memory: two halves, of which the second repeats the first.
//!
//! A record is some words and their checksum. It is written to one half and then to the other, so
//! neither a death in the middle nor a stray write leaves it unreadable.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use wappa::guard::Guarded;
use zerocopy::IntoBytes;

/// Invariant: `words` maps the whole of `file`, which cannot shrink.
pub struct Memory {
    file: OwnedFd,
    words: Guarded<NonNull<[AtomicU64]>>,
}

// SAFETY: it owns its mapping, as a `Box<[AtomicU64]>` owns its memory.
unsafe impl Send for Memory {}
// SAFETY: likewise.
unsafe impl Sync for Memory {}

const fn bytes_for(words: usize) -> usize {
    2 * words * size_of::<u64>()
}

impl Memory {
    /// Zeros, with so many words in each half.
    pub fn new(words: usize) -> io::Result<Memory> {
        let file =
            fs::memfd_create("wappa-oplog", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fs::ftruncate(&file, bytes_for(words) as u64)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK)?;
        Memory::map(file, words)
    }

    pub fn map(file: OwnedFd, words: usize) -> io::Result<Memory> {
        let (bytes, access) = (bytes_for(words), ProtFlags::READ | ProtFlags::WRITE);
        if !fs::fcntl_get_seals(&file)?.contains(SealFlags::SHRINK)
            || fs::fstat(&file)?.st_size as usize != bytes
        {
            return Err(io::Error::other("the op log has another layout"));
        }
        // SAFETY: the kernel chooses an address that nothing else uses. The advice only keeps the
        // mapping, which is large and mostly empty, out of core dumps.
        let base = unsafe {
            let base = mm::mmap(ptr::null_mut(), bytes, access, MapFlags::SHARED, &file, 0)?;
            let _ = mm::madvise(base, bytes, Advice::LinuxDontDump);
            base
        };
        let base = NonNull::new(base.cast()).ok_or(io::ErrorKind::OutOfMemory)?;
        Ok(Memory { file, words: Guarded::new(NonNull::slice_from_raw_parts(base, 2 * words)) })
    }

    #[inline]
    fn words(&self) -> &[AtomicU64] {
        // SAFETY: they are mapped until `drop`, and atomics may change under a shared reference.
        unsafe { self.words.as_ref() }
    }
}

impl AsFd for Memory {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: this is its own mapping, and nothing borrows it any more.
        let _ = unsafe { mm::munmap(self.words.as_ptr().cast(), size_of_val(self.words())) };
    }
}

/// The same words of both halves.
pub struct Region {
    memory: Arc<Memory>,
    words: Guarded<Range<usize>>,
}

/// Zeros are never a record.
#[inline]
fn checksum(record: &[u64]) -> u64 {
    1 << 32 | u64::from(wappa::crc32c(0, record.as_bytes()))
}

impl Region {
    pub fn new(memory: &Arc<Memory>, words: Range<usize>) -> Region {
        Region { memory: memory.clone(), words: Guarded::new(words) }
    }

    #[inline]
    pub fn copies(&self) -> [&[AtomicU64]; 2] {
        let words = self.memory.words();
        let (first, second) = words.split_at(words.len() / 2);
        let Range { start, end } = *self.words;
        [&first[start..end], &second[start..end]]
    }

    /// Writes a record. With its checksum, it takes one word more.
    #[inline]
    pub fn store(&self, at: usize, record: &[u64]) {
        let checksum = checksum(record);
        for copy in self.copies() {
            let place = &copy[at..=at + record.len()];
            place.iter().zip(record).for_each(|(to, &word)| to.store(word, Release));
            place[record.len()].store(checksum, Release);
        }
    }

    /// Fills `record` from the first copy that is intact, and returns whether one is.
    #[inline]
    pub fn load(&self, at: usize, record: &mut [u64]) -> bool {
        self.copies().into_iter().any(|copy| {
            let place = &copy[at..=at + record.len()];
            record.iter_mut().zip(place).for_each(|(word, from)| *word = from.load(Acquire));
            place[record.len()].load(Acquire) == checksum(record)
        })
    }

    /// Makes both copies of a record intact again, without changing the one that is.
    pub fn repair<const N: usize>(&self, at: usize) {
        let mut record = [0; N];
        if self.load(at, &mut record) {
            let words = record.into_iter().chain([checksum(&record)]);
            for copy in self.copies() {
                copy[at..].iter().zip(words.clone()).for_each(|(to, word)| to.store(word, Release));
            }
        }
    }

    /// The first word of a record in each copy, unchecked.
    #[inline]
    pub fn peek(&self, at: usize) -> [u64; 2] {
        self.copies().map(|copy| copy[at].load(Acquire))
    }

    /// Spoils a record whose first word is not zero.
    #[inline]
    pub fn erase(&self, at: usize) {
        self.copies().iter().for_each(|copy| copy[at].store(0, Release));
    }
}
