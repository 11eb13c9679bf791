//! The library's own versions of the libc functions that it and `std` call.
//!
//! Libc's versions would change `errno`, and vector registers that a system call must preserve.
//! They also act on thread cancellation, and a sanitizer may have replaced them. The linker binds
//! the library's calls to these versions, which are hidden from the program.

use std::arch::global_asm;
use std::mem::offset_of;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::compiler_fence;

use super::Thread;
use super::entry::Registers;
use crate::{Result, only_if};

global_asm!(
    include_str!("runtime.s"),
    errno = const offset_of!(Thread, errno),
    close = const libc::SYS_close,
    fcntl = const libc::SYS_fcntl,
    mmap = const libc::SYS_mmap,
    mremap = const libc::SYS_mremap,
    munmap = const libc::SYS_munmap,
);

unsafe extern "C" {
    safe static wappa_may_fault: u8;
    safe static wappa_after_fault: u8;

    /// Reads a byte of each page. `len` must not be zero.
    #[link_name = "wappa_probe"]
    pub fn probe(start: *const u8, len: usize);

    // These need their own names. The compiler would replace calls under libc's names with inline
    // code, where a fault is not caught.
    #[link_name = "wappa_copy"]
    pub fn copy(to: *mut u8, from: *const u8, len: usize);

    #[link_name = "wappa_string_len"]
    pub fn string_len(start: *const u8) -> usize;
}

/// Runs `work`, and declines if one of the memory functions in `runtime.s` hit a bad address in it.
/// Such a function returns early.
#[inline]
pub fn catch_fault<T>(work: impl FnOnce() -> T) -> Result<T> {
    let (outcome, has_faulted) = (work(), &Thread::current().has_faulted);
    compiler_fence(SeqCst);
    let is_sound = !has_faulted.load(Relaxed);
    has_faulted.store(false, Relaxed);
    only_if(is_sound).map(|()| outcome)
}

/// If a fault happened in one of those memory functions, makes the function return, and returns
/// true.
pub fn recover(thread: &Thread, registers: &mut Registers) -> bool {
    let [start, end] =
        [&raw const wappa_may_fault, &raw const wappa_after_fault].map(|it| it.addr() as i64);
    let rip = &mut registers[libc::REG_RIP as usize];
    let is_there = (start..end).contains(rip);
    if is_there {
        *rip = end;
        thread.has_faulted.store(true, Relaxed);
    }
    is_there
}
