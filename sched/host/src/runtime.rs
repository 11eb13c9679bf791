//! What Rust needs of its surroundings: an allocator, and handlers for a panic and for a call
//! that has used up its budget.

use core::alloc::{GlobalAlloc, Layout};
use core::fmt::{self, Display, Write};
use core::panic::PanicInfo;

use crate::{abi, journal};

struct InstanceHeap;

#[global_allocator]
static ALLOCATOR: InstanceHeap = InstanceHeap;

// SAFETY: the host gives null or a fitting block, from the heap of the instance that is being
// called. No block can reach another instance: the build refuses writable statics, and state is
// copied.
unsafe impl GlobalAlloc for InstanceHeap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        abi::wappa_sched_alloc(layout.size(), layout.align())
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller got the block from `alloc`, with this layout.
        unsafe { abi::wappa_sched_free(block, layout.size(), layout.align()) }
    }
}

/// Passes the reason for this call's failure to the host.
pub fn explain(why: &dyn Display) {
    struct Host;

    impl Write for Host {
        fn write_str(&mut self, text: &str) -> fmt::Result {
            // SAFETY: the bytes are valid.
            unsafe { abi::wappa_sched_explain(text.as_ptr(), text.len()) };
            Ok(())
        }
    }

    // Only `why` itself can fail, and then the host has as much as there is.
    let _ = write!(Host, "{why}");
}

#[panic_handler]
fn fail(panic: &PanicInfo) -> ! {
    if abi::wappa_sched_begin_panic() {
        journal::finish(None);
        // The message comes first, since the host's buffer is short and a long path could fill it.
        explain(&format_args!("panic: {}", panic.message()));
        panic.location().inspect(|at| explain(&format_args!(" ({}:{})", at.file(), at.line())));
    }
    escape()
}

/// The checks that the builder adds call this, with a message that names the cause and the place.
/// It has no checks itself, and calls nothing that has until the budget is extended.
///
/// # Safety
///
/// `text` must point to `len` bytes.
#[unsafe(no_mangle)]
unsafe extern "C" fn wappa_budget_exceeded(text: *const u8, len: usize) -> ! {
    if abi::wappa_sched_begin_panic() {
        // SAFETY: the caller guarantees that the bytes are valid.
        unsafe { abi::wappa_sched_explain(text, len) };
        journal::finish(None);
    }
    escape()
}

#[inline(always)]
fn escape() -> ! {
    loop {
        // SAFETY: the host never runs this instance again, and frees its memory only after every
        // CPU has left it.
        unsafe { abi::wappa_sched_escape() }
    }
}
