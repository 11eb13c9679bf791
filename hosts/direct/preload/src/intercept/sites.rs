//! The `syscall` instructions that the program has used.
//!
//! A declined call is made by its site's own stub, with the program's stack and registers, and the
//! stub then jumps back. So the library has no frame on the stack while a call blocks, switches
//! stacks, or returns twice.

use std::arch::global_asm;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicUsize};

use super::entry;

/// Large programs use a few hundred.
const MAX_SITES: usize = 1024;
pub const SYSCALL_BYTES: usize = 2;
const STUB_BYTES: usize = 16;

#[repr(C)]
pub struct Site {
    /// The address after the instruction, or zero in a free record. The stubs rely on this being
    /// the first field.
    pub resume: AtomicUsize,
    pub stub: AtomicUsize,
    /// The address of the entry code, through which the trampoline jumps.
    pub entry: AtomicUsize,
    /// Where the rewritten instruction jumps to, or zero.
    pub trampoline: AtomicUsize,
    pub traps: AtomicU32,
}

static SITES: [Site; MAX_SITES] = [const {
    Site {
        resume: AtomicUsize::new(0),
        stub: AtomicUsize::new(0),
        entry: AtomicUsize::new(0),
        trampoline: AtomicUsize::new(0),
        traps: AtomicU32::new(0),
    }
}; MAX_SITES];

// Each site has two stubs. After the call the first resumes the program, and the second enters the
// library again.
global_asm!(
    ".balign {stub_bytes}",
    ".globl wappa_stubs",
    ".hidden wappa_stubs",
    ".type wappa_stubs, @function",
    "wappa_stubs:",
    ".cfi_startproc simple",
    ".cfi_def_cfa rsp, 0",
    // Unwind information for backtraces. The return address is the site's first word. The site's
    // address is the 4-byte displacement at offset 5 of the stub, relative to offset 9.
    ".cfi_escape 0x10, 16, 13, 0x80, 0, 0x09, 0xf0, 0x1a, 0x12, 0x23, 5, 0x94, 4, 0x22, 0x23, 9",
    ".set .Lwappa_site, 0",
    ".rept {count}",
    "syscall",
    "mov rcx, [rip + {sites} + .Lwappa_site]",
    "jmp rcx",
    ".balign {stub_bytes}",
    "syscall",
    "lea r11, [rip + {sites} + .Lwappa_site]",
    "jmp wappa_reentry",
    ".balign {stub_bytes}",
    ".set .Lwappa_site, .Lwappa_site + {site_bytes}",
    ".endr",
    ".cfi_endproc",
    ".size wappa_stubs, . - wappa_stubs",
    sites = sym SITES,
    count = const MAX_SITES,
    site_bytes = const size_of::<Site>(),
    stub_bytes = const STUB_BYTES,
);

unsafe extern "C" {
    safe static wappa_stubs: u8;
}

/// Where in a site's stubs a thread is.
pub enum InStub {
    BeforeCall { reenters: bool },
    AfterCall { reenters: bool },
}

impl Site {
    /// Finds or makes the record, unless there is no room.
    pub fn find_or_add(resume: usize) -> Option<&'static Site> {
        let index = SITES.iter().position(|site| match site.resume.load(Relaxed) {
            0 => site
                .resume
                .compare_exchange(0, resume, SeqCst, SeqCst)
                .err()
                .is_none_or(|it| it == resume),
            known => known == resume,
        })?;
        let site = &SITES[index];
        site.stub.store((&raw const wappa_stubs).addr() + index * 2 * STUB_BYTES, Relaxed);
        site.entry.store(entry::address(), Relaxed);
        Some(site)
    }

    pub fn all() -> impl Iterator<Item = &'static Site> {
        SITES.iter().take_while(|site| site.resume.load(Relaxed) != 0)
    }

    pub fn of_stub(address: usize) -> Option<(&'static Site, InStub)> {
        let offset = address.checked_sub((&raw const wappa_stubs).addr())?;
        let (site, reenters) = (SITES.get(offset / STUB_BYTES / 2)?, offset / STUB_BYTES % 2 == 1);
        Some(match offset % STUB_BYTES {
            0 => (site, InStub::BeforeCall { reenters }),
            _ => (site, InStub::AfterCall { reenters }),
        })
    }

    pub fn instruction(&self) -> usize {
        self.resume.load(Relaxed) - SYSCALL_BYTES
    }

    pub fn reentering_stub(&self) -> usize {
        self.stub.load(Relaxed) + STUB_BYTES
    }
}
