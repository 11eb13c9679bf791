//! A client's memory. Only that client and the server map it.

use std::cell::UnsafeCell;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicI64, AtomicU32, Ordering::Relaxed};
use std::{io, ptr, slice};

use rustix::io::ReadWriteFlags;
use rustix::mm::ProtFlags;
use wappa::Ino;

use crate::mapping::{Mapping, Shared};
use crate::protocol::{Doorbell, Fill, Slot};

/// How many requests a client can have under way.
pub const SLOTS: usize = 16;
/// The most data in one request or answer.
pub const DATA_BYTES: usize = 256 << 10;
/// The longest request: two whole paths fit.
pub const REQUEST_BYTES: usize = (9 << 10) - 8;
/// The longest answer.
pub const ANSWER_BYTES: usize = 256 - 8;
/// How many write caches a client has.
pub const CACHES: usize = 8;
/// The size of each.
pub const CACHE_BYTES: usize = 256 << 10;
/// The most workers that a server can have.
pub const MAX_WORKERS: usize = 32;

const PARKING_CELLS: usize = 4096;

/// Bytes that the other side may change at any moment.
#[repr(transparent)]
pub struct Bytes<const N: usize>(UnsafeCell<[u8; N]>);

// SAFETY: the safe methods only copy, and every pattern of bits is a byte.
unsafe impl<const N: usize> Sync for Bytes<N> {}

impl<const N: usize> Bytes<N> {
    /// Panics unless the span lies within.
    #[inline]
    fn at(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= N && len <= N - offset);
        self.0.get().cast::<u8>().wrapping_add(offset)
    }

    /// Fills `to` with the first bytes.
    #[inline]
    pub fn copy_to(&self, to: &mut [u8]) {
        // SAFETY: `at` has checked the span, and `to` is private memory.
        unsafe { ptr::copy_nonoverlapping(self.at(0, to.len()), to.as_mut_ptr(), to.len()) }
    }

    /// Overwrites the bytes from `offset` on.
    #[inline]
    pub fn copy_from(&self, offset: usize, from: &[u8]) {
        // SAFETY: as for `copy_to`.
        unsafe { ptr::copy_nonoverlapping(from.as_ptr(), self.at(offset, from.len()), from.len()) }
    }

    /// Has the kernel copy what it has cached of a file here, without waiting for the device.
    pub fn read_cached(&self, file: impl AsFd, offset: u64, len: usize) -> io::Result<usize> {
        // SAFETY: `at` has checked the span. Only its address is used, and only by the kernel.
        let space = unsafe { slice::from_raw_parts_mut(self.at(0, len), len) };
        let mut spaces = [io::IoSliceMut::new(space)];
        Ok(rustix::io::preadv2(file, &mut spaces, offset, ReadWriteFlags::NOWAIT)?)
    }

    /// The first bytes, in place.
    ///
    /// # Safety
    ///
    /// Nobody else uses them meanwhile, which only a client can know, and only of a slot that it
    /// owns and that has no request waiting.
    #[expect(clippy::mut_from_ref, reason = "the caller vouches for exclusion")]
    #[inline]
    pub unsafe fn in_place(&self, len: usize) -> &mut [u8] {
        // SAFETY: `at` has checked the span, and the caller the rest.
        unsafe { slice::from_raw_parts_mut(self.at(0, len), len) }
    }
}

/// A word with a cache line to itself.
#[repr(C, align(64))]
struct Line(AtomicU32);

#[repr(C, align(64))]
struct WriteCache {
    fill: AtomicU32,
    written_at: AtomicI64,
}

/// A short message shares a cache line with its number.
#[repr(C, align(64))]
struct Letter<const N: usize> {
    number: AtomicU32,
    len: AtomicU32,
    bytes: Bytes<N>,
}

#[repr(C, align(4096))]
struct Pages<const N: usize>(Bytes<N>);

/// What one thread needs lies in the first page.
#[repr(C)]
struct Layout {
    home: Line,
    doorbells: [Line; MAX_WORKERS],
    fills: [WriteCache; CACHES],
    /// An answer has its own place, since a successor may need the request again.
    letters: [Letters; SLOTS],
    parking: [AtomicU32; PARKING_CELLS],
    data: [Pages<DATA_BYTES>; SLOTS],
    caches: [Pages<CACHE_BYTES>; CACHES],
}

#[repr(C)]
struct Letters {
    answer: Letter<ANSWER_BYTES>,
    request: Letter<REQUEST_BYTES>,
}

// SAFETY: it holds only atomics and `Bytes`.
unsafe impl Shared for Layout {}

impl<const N: usize> Letter<N> {
    #[inline]
    fn write(&self, bytes: &[u8]) {
        self.len.store(bytes.len() as u32, Relaxed);
        self.bytes.copy_from(0, bytes);
    }

    #[inline]
    fn read<'a>(&self, copy: &'a mut [u8; N]) -> &'a [u8] {
        let copy = &mut copy[..N.min(self.len.load(Relaxed) as usize)];
        self.bytes.copy_to(copy);
        copy
    }
}

/// One side's view of a client's memory. An index that is out of range panics.
pub struct Ring(Mapping<Layout>);

impl Ring {
    /// The file for a new client.
    pub fn create() -> io::Result<OwnedFd> {
        Mapping::<Layout>::create("wappa-ring")
    }

    /// Maps that file.
    pub fn map(file: impl AsFd) -> io::Result<Ring> {
        Mapping::new(file, ProtFlags::READ | ProtFlags::WRITE).map(Ring)
    }

    /// The worker that the client should ask by name. Only the client reads it.
    #[inline]
    pub fn home(&self) -> &AtomicU32 {
        &self.0.get().home.0
    }

    /// The way to a worker.
    #[inline]
    pub fn doorbell(&self, worker: usize) -> Doorbell<'_> {
        Doorbell(&self.0.get().doorbells[worker].0)
    }

    /// The state of a slot.
    #[inline]
    pub fn slot(&self, slot: usize) -> Slot<'_> {
        let Letters { answer, request } = &self.0.get().letters[slot];
        Slot { asked: &request.number, answered: &answer.number }
    }

    /// Puts an encoded request in a slot.
    #[inline]
    pub fn write_request(&self, slot: usize, bytes: &[u8]) {
        self.0.get().letters[slot].request.write(bytes);
    }

    /// Copies it out.
    #[inline]
    pub fn read_request<'a>(&self, slot: usize, copy: &'a mut [u8; REQUEST_BYTES]) -> &'a [u8] {
        self.0.get().letters[slot].request.read(copy)
    }

    /// Puts an encoded answer in a slot.
    #[inline]
    pub fn write_answer(&self, slot: usize, bytes: &[u8]) {
        self.0.get().letters[slot].answer.write(bytes);
    }

    /// Copies it out.
    #[inline]
    pub fn read_answer<'a>(&self, slot: usize, copy: &'a mut [u8; ANSWER_BYTES]) -> &'a [u8] {
        self.0.get().letters[slot].answer.read(copy)
    }

    /// The data of a slot's request or answer.
    #[inline]
    pub fn data(&self, slot: usize) -> &Bytes<DATA_BYTES> {
        &self.0.get().data[slot].0
    }

    /// A write cache.
    #[inline]
    pub fn cache(&self, cache: usize) -> (Fill<'_>, &Bytes<CACHE_BYTES>) {
        (Fill(&self.0.get().fills[cache].fill), &self.0.get().caches[cache].0)
    }

    /// When the client last wrote there, as a [`Timestamp`](wappa::Timestamp).
    #[inline]
    pub fn written_at(&self, cache: usize) -> &AtomicI64 {
        &self.0.get().fills[cache].written_at
    }

    /// Where the client leaves the number of a handle of this inode that it may want again. Whoever
    /// exchanges that for zero owns the handle.
    #[inline]
    pub fn parking(&self, ino: Ino) -> &AtomicU32 {
        &self.0.get().parking[Ring::parking_cell(ino)]
    }

    /// Inodes with the same cell take turns in it.
    pub const fn parking_cell(ino: Ino) -> usize {
        ino.0 as usize % PARKING_CELLS
    }
}
