//! A memory file in this process's address space.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::{self, NonNull};

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

/// Invariant: `base` maps the whole of a file that is as large as a `T` and cannot shrink.
pub struct Mapping<T: Shared> {
    base: NonNull<T>,
}

/// # Safety
///
/// The type holds only atomics and cells of bytes, so any bits are a value and all may change.
pub unsafe trait Shared: Sync {}

// SAFETY: it owns its mapping, as a `Box<T>` owns its memory.
unsafe impl<T: Shared> Send for Mapping<T> {}
// SAFETY: likewise.
unsafe impl<T: Shared> Sync for Mapping<T> {}

impl<T: Shared> Mapping<T> {
    /// A file of zeros. Nobody can resize it, or seal it against a later server.
    pub fn create(name: &str) -> io::Result<OwnedFd> {
        let file = fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fs::ftruncate(&file, size_of::<T>() as u64)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok(file)
    }

    pub fn new(file: impl AsFd, access: ProtFlags) -> io::Result<Self> {
        let bytes = size_of::<T>();
        if !fs::fcntl_get_seals(&file)?.contains(SealFlags::SHRINK)
            || fs::fstat(&file)?.st_size as usize != bytes
        {
            return Err(io::Error::other("the shared memory has another layout"));
        }
        // SAFETY: the kernel chooses an address that nothing else uses. The advice keeps the mapping
        // out of core dumps, and from a forked child, which may give up its privileges.
        let base = unsafe {
            let base = mm::mmap(ptr::null_mut(), bytes, access, MapFlags::SHARED, &file, 0)?;
            let _ = mm::madvise(base, bytes, Advice::LinuxDontDump);
            let _ = mm::madvise(base, bytes, Advice::LinuxDontFork);
            base
        };
        Ok(Mapping { base: NonNull::new(base.cast()).ok_or(io::ErrorKind::OutOfMemory)? })
    }

    #[inline]
    pub fn get(&self) -> &T {
        // SAFETY: by the invariant it is mapped and aligned, and `Shared` allows whatever it holds.
        unsafe { self.base.as_ref() }
    }
}

impl<T: Shared> Drop for Mapping<T> {
    fn drop(&mut self) {
        // SAFETY: this is its own mapping, and nothing borrows it any more.
        let _ = unsafe { mm::munmap(self.base.as_ptr().cast(), size_of::<T>()) };
    }
}
