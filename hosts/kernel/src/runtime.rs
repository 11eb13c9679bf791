//! What Rust needs of its surroundings: an allocator, a panic handler and a logger.

use core::alloc::{GlobalAlloc, Layout};
use core::fmt::{self, Write};
use core::panic::PanicInfo;

use wappa::log::{self, Level, LevelFilter, Metadata, Record};

use crate::abi;

const LINE_BYTES: usize = 384;

unsafe extern "C" {
    /// It never returns, but objtool would warn if it were declared so.
    fn wappa_escape();
    safe fn wappa_panicking() -> bool;
    fn wappa_fail(reason: *const u8, len: usize);
    fn wappa_log(level: u32, text: *const u8, len: usize);
    safe fn wappa_alloc(size: usize, align: usize, zeroed: bool) -> *mut u8;
    fn wappa_free(memory: *mut u8, size: usize, align: usize);
}

struct Heap;

#[global_allocator]
static HEAP: Heap = Heap;

// SAFETY: the host returns null or a block of this size and alignment. It frees a block unasked
// only when no code of its mount can run again, and the build refuses the writable statics through
// which a block could reach another mount.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        wappa_alloc(layout.size(), layout.align(), false)
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        wappa_alloc(layout.size(), layout.align(), true)
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: the caller promises a block that this allocator made with this layout.
        unsafe { wappa_free(memory, layout.size(), layout.align()) }
    }
}

/// Prints into `buffer` as one line, as far as that fits, and returns the part that it used.
pub fn print_line<'a>(buffer: &'a mut [u8], text: fmt::Arguments) -> &'a [u8] {
    struct Line<'a> {
        buffer: &'a mut [u8],
        len: usize,
    }

    impl Write for Line<'_> {
        fn write_str(&mut self, text: &str) -> fmt::Result {
            text.chars().try_for_each(|c| {
                let c = if c.is_control() { ' ' } else { c };
                let room = self.buffer.get_mut(self.len..self.len + c.len_utf8());
                self.len += c.encode_utf8(room.ok_or(fmt::Error)?).len();
                Ok(())
            })
        }
    }

    let mut line = Line { buffer, len: 0 };
    // An error means that the line is full.
    let _ = line.write_fmt(text);
    &line.buffer[..line.len]
}

#[panic_handler]
fn panic(info: &PanicInfo) -> ! {
    let mut buffer = [0; LINE_BYTES];
    let reason = if wappa_panicking() {
        b"panicked while printing a panic"
    } else {
        print_line(&mut buffer, format_args!("{info}"))
    };
    // SAFETY: the text is valid. With the mount failed, the host frees what the skipped
    // destructors own. The locks that they would release stay locked, so no thread sees their data.
    unsafe {
        wappa_fail(reason.as_ptr(), reason.len());
        loop {
            wappa_escape();
        }
    }
}

struct Logger;

impl log::Log for Logger {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.level() <= Level::Info
    }

    #[inline(never)]
    fn log(&self, record: &Record) {
        let level = match record.level() {
            Level::Error => abi::LOG_ERROR,
            Level::Warn => abi::LOG_WARNING,
            _ => abi::LOG_INFO,
        };
        let mut buffer = [0; LINE_BYTES];
        let line = print_line(&mut buffer, *record.args());
        // SAFETY: the text is valid.
        unsafe { wappa_log(level, line.as_ptr(), line.len()) }
    }

    fn flush(&self) {}
}

/// Sends the `log` macros to the kernel's log.
pub fn start_logging() {
    if log::set_logger(&Logger).is_ok() {
        log::set_max_level(LevelFilter::Info);
    }
}
