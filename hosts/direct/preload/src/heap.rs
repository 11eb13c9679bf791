//! The library's own heap. It cannot use libc's, since a signal handler may call `open` while its
//! thread is in `malloc`, and a program's own `malloc` may call `open`.

use std::alloc::{GlobalAlloc, Layout};
use std::sync::{Mutex, MutexGuard};

use dlmalloc::Dlmalloc;

use crate::locked;

struct Heap(Mutex<Dlmalloc>);

#[global_allocator]
static HEAP: Heap = Heap(Mutex::new(Dlmalloc::new()));

/// Keeps all other threads from allocating.
pub fn lock() -> MutexGuard<'static, Dlmalloc> {
    locked(HEAP.0.lock())
}

// SAFETY: Each method passes its arguments to a method of `Dlmalloc` with the same contract.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: See above.
        unsafe { lock().malloc(layout.size(), layout.align()) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: See above.
        unsafe { lock().calloc(layout.size(), layout.align()) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: See above.
        unsafe { lock().free(block, layout.size(), layout.align()) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: See above.
        unsafe { lock().realloc(block, layout.size(), layout.align(), size) }
    }
}
