//! The library's own copies of the functions of libc that it and `std` call.
//!
//! Libc's would change vector registers that a system call keeps, as well as `errno`. They act on a
//! thread's cancellation, and a sanitizer may have replaced them. The linker binds our calls to
//! these, which are hidden from the program.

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

    // Under libc's names, the compiler would put code of its own in their place.
    #[link_name = "wappa_copy"]
    pub fn copy(to: *mut u8, from: *const u8, len: usize);

    #[link_name = "wappa_string_len"]
    pub fn string_len(start: *const u8) -> usize;
}

/// Declines if one of the functions for memory has met a bad address during `work`, and has
/// returned early.
#[inline]
pub fn catch_fault<T>(work: impl FnOnce() -> T) -> Result<T> {
    let (outcome, has_faulted) = (work(), &Thread::current().has_faulted);
    compiler_fence(SeqCst);
    let is_sound = !has_faulted.load(Relaxed);
    has_faulted.store(false, Relaxed);
    only_if(is_sound).map(|()| outcome)
}

/// Has such a function return, if that is where the fault was.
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
