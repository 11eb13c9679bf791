//! A process's page table. It lies in memory files, which a successor can map too.

use alloc::vec::Vec;
use core::ptr::{self, NonNull};
use core::sync::atomic::AtomicU64;

use rustix::fd::OwnedFd;
use rustix::fs::{self, FallocateFlags, MemfdFlags};
use rustix::mm::{self, MapFlags, MremapFlags, ProtFlags};

use crate::pages::{Frame, PAGE_BYTES, Page, PageId};
use crate::{Errno, Result};

const FIRST_CAPACITY: usize = 1024;

/// A growable array in a memory file.
///
/// Invariant: `base` maps all `len` elements of `file`, and no other mapping of it is in use.
struct Array<T> {
    file: OwnedFd,
    base: NonNull<T>,
    len: usize,
}

// SAFETY: an array owns its mapping, as a `Box<[T]>` owns its memory.
unsafe impl<T: Send> Send for Array<T> {}
// SAFETY: likewise.
unsafe impl<T: Sync> Sync for Array<T> {}

impl<T> Array<T> {
    fn zeroed(len: usize) -> rustix::io::Result<Array<T>> {
        let file = fs::memfd_create("wappa-pages", MemfdFlags::CLOEXEC)?;
        fs::ftruncate(&file, (len * size_of::<T>()) as u64)?;
        Array::map(file)
    }

    fn map(file: OwnedFd) -> rustix::io::Result<Array<T>> {
        let len = fs::fstat(&file)?.st_size as usize / size_of::<T>();
        let bytes = len * size_of::<T>();
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses an address that nothing else uses.
        let base = unsafe { mm::mmap(ptr::null_mut(), bytes, access, MapFlags::SHARED, &file, 0) }?;
        Ok(Array { file, base: NonNull::new(base.cast()).ok_or(rustix::io::Errno::NOMEM)?, len })
    }

    fn grow_past(&mut self, index: usize) -> rustix::io::Result<()> {
        if index < self.len {
            return Ok(());
        }
        let len = (index + 1).next_power_of_two();
        let (old, new) = (self.len * size_of::<T>(), len * size_of::<T>());
        fs::ftruncate(&self.file, new as u64)?;
        // SAFETY: this is the array's own mapping, and `&mut self` means that nothing borrows it.
        let base =
            unsafe { mm::mremap(self.base.as_ptr().cast(), old, new, MremapFlags::MAYMOVE) }?;
        self.base = NonNull::new(base.cast()).ok_or(rustix::io::Errno::NOMEM)?;
        self.len = len;
        Ok(())
    }

    #[inline]
    fn at(&self, index: u32) -> NonNull<T> {
        assert!((index as usize) < self.len, "no such page");
        // SAFETY: the index is within the mapping.
        unsafe { self.base.add(index as usize) }
    }
}

impl<T> Drop for Array<T> {
    fn drop(&mut self) {
        // SAFETY: this is the array's own mapping, and nothing borrows it any more.
        let _ = unsafe { mm::munmap(self.base.as_ptr().cast(), self.len * size_of::<T>()) };
    }
}

/// Keeps the latches of different pages on different cache lines, and has room for the seal.
#[repr(C, align(64))]
struct PaddedFrame(Frame, AtomicU64);

pub(crate) struct PageTable {
    frames: Array<PaddedFrame>,
    pages: Array<Page>,
    /// The pages that the exclusive view must seal.
    pub opened: Vec<PageId>,
    /// Whether they stay open past its end.
    pub defers_seals: bool,
}

/// The files of the frames and of the pages.
pub type PageMemory = [OwnedFd; 2];

fn errno(error: rustix::io::Errno) -> Errno {
    Errno::new(error.raw_os_error())
}

impl PageTable {
    pub fn new() -> Result<PageTable> {
        let frames = Array::zeroed(FIRST_CAPACITY).map_err(errno)?;
        let pages = Array::zeroed(FIRST_CAPACITY).map_err(errno)?;
        Ok(PageTable { frames, pages, opened: Vec::new(), defers_seals: false })
    }

    pub fn share(&self) -> Result<PageMemory> {
        let copy = |file| rustix::io::fcntl_dupfd_cloexec(file, 0).map_err(errno);
        Ok([copy(&self.frames.file)?, copy(&self.pages.file)?])
    }

    /// The files must come from `share`, and that table must not be used again.
    pub unsafe fn adopt([frames, pages]: PageMemory) -> Result<PageTable> {
        let frames = Array::map(frames).map_err(errno)?;
        Ok(PageTable {
            frames,
            pages: Array::map(pages).map_err(errno)?,
            opened: Vec::new(),
            defers_seals: false,
        })
    }

    pub fn back(&mut self, page: u32) -> Result<()> {
        self.frames.grow_past(page as usize).map_err(errno)?;
        self.pages.grow_past(page as usize).map_err(errno)
    }

    pub fn release(&mut self, page: u32) {
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        // The machine's page may hold several of ours, and can be freed only as a whole.
        let count = (rustix::param::page_size() / PAGE_BYTES) as u32;
        let first = page - page % count;
        if (first..first + count).all(|it| it == page || self.frame(it).is_free()) {
            let bytes = |pages: u32| u64::from(pages) * PAGE_BYTES as u64;
            // If this fails, the page merely keeps its memory.
            let _ = fs::fallocate(&self.pages.file, punch, bytes(first), bytes(count));
        }
    }

    #[inline]
    pub fn frame(&self, page: u32) -> &Frame {
        // SAFETY: the element is mapped, and began as zeros, which are a valid frame.
        unsafe { &self.frames.at(page).as_ref().0 }
    }

    #[inline]
    pub fn seal(&self, page: u32) -> &AtomicU64 {
        // SAFETY: as in `frame`.
        unsafe { &self.frames.at(page).as_ref().1 }
    }

    pub fn frame_mut(&mut self, page: u32) -> &mut Frame {
        // SAFETY: as in `frame`, and `self` is borrowed mutably.
        unsafe { &mut self.frames.at(page).as_mut().0 }
    }

    #[inline]
    pub fn memory(&self, page: u32) -> NonNull<Page> {
        self.pages.at(page)
    }
}
