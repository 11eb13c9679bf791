//! Rewrites a frequently used `syscall` instruction into a jump.
//!
//! The instruction has two bytes, and a jump needs five. So the bytes that follow it stay as they
//! are, and also serve as the jump's displacement. That determines where the jump lands, and a
//! *trampoline* is mapped there. No other instruction changes, so none has to be decoded, and other
//! threads may run anywhere meanwhile. A site that cannot be rewritten keeps trapping.

use std::ffi::{c_int, c_void};
use std::mem::offset_of;
use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Mutex, MutexGuard};
use std::{arch::asm, ptr, slice};

use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect};

use super::entry;
use super::sites::Site;
use crate::{Declined, Failure, Result, locked, only_if};

/// A rewrite costs about as much as this many traps.
const HOT_TRAPS: u32 = 16;
const PAGE_BYTES: usize = 4096;
const CACHE_LINE_BYTES: usize = 64;
const TRAMPOLINE_BYTES: usize = 14;
/// The main thread's stack may grow this far.
const MAX_STACK_BYTES: usize = 16 << 30;

const SYSCALL: [u8; 2] = [0x0f, 0x05];
const JUMP: u8 = 0xe9;
/// A prefix that changes nothing.
const REX: u8 = 0x40;

/// Libc follows each `syscall` with a comparison to -4096 or -4095. Read as a displacement, those
/// bytes lead this far below the site.
const LIBC_DISPLACEMENT: usize = 256 << 20;
const LIBC_MARGIN: usize = 128 << 10;

pub struct Rewriter {
    /// The code of the objects that were loaded at the start. Other code may be unmapped or
    /// changed, and is never rewritten.
    code: Vec<Range<usize>>,
    /// Kept free for libc's trampolines.
    reserved: Range<usize>,
    pages: Vec<usize>,
    stack: usize,
}

static REWRITER: Mutex<Rewriter> =
    Mutex::new(Rewriter { code: Vec::new(), reserved: 0..0, pages: Vec::new(), stack: 0 });

pub fn lock() -> MutexGuard<'static, Rewriter> {
    locked(REWRITER.lock())
}

/// Notes where the program's code is, and returns the range of the library's own.
pub fn find_code() -> Result<Range<usize>> {
    extern "C" fn note(object: *mut libc::dl_phdr_info, _: usize, code: *mut c_void) -> c_int {
        // SAFETY: The loader describes an object, and passes on the vector from below.
        let (object, code) = unsafe { (&*object, &mut *code.cast::<Vec<Range<usize>>>()) };
        // SAFETY: The object has that many headers.
        for segment in unsafe { slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into()) }
        {
            if (segment.p_type, segment.p_flags) == (libc::PT_LOAD, libc::PF_R | libc::PF_X) {
                let start = object.dlpi_addr.wrapping_add(segment.p_vaddr) as usize;
                code.push(start..start + segment.p_filesz as usize);
            }
        }
        0
    }
    let mut code = Vec::<Range<usize>>::new();
    // SAFETY: `note` expects this vector.
    unsafe { libc::dl_iterate_phdr(Some(note), (&raw mut code).cast()) };
    let around = |address| code.iter().find(|it| it.contains(&address)).cloned().ok_or(Declined);
    let (own, libc) =
        (around(entry::address())?, around((libc::gnu_get_libc_version as *const ()).addr())?);
    let start = page_of(libc.start.wrapping_sub(LIBC_DISPLACEMENT));
    let len = page_of(libc.len() + LIBC_MARGIN);
    let reserved = map(start, len).map_or(0..0, |()| start..start + len);
    *lock() = Rewriter { code, reserved, pages: Vec::new(), stack: (&raw const len).addr() };
    Ok(own)
}

/// Stops rewriting code whose protection the program changes, since it may be patching that code
/// itself.
pub fn before_mprotect(start: usize, len: usize, rights: c_int) {
    if rights & libc::PROT_EXEC != 0 {
        lock().code.retain(|code| code.end <= start || start.saturating_add(len) <= code.start);
    }
}

#[inline]
pub fn if_hot(site: &Site) {
    if site.traps.load(Relaxed) == HOT_TRAPS {
        site.traps.store(HOT_TRAPS + 1, Relaxed);
        let _ = lock().rewrite(site);
    }
}

pub fn count_trap(site: &Site) {
    let _ = site.traps.fetch_update(Relaxed, Relaxed, |it| (it < HOT_TRAPS).then_some(it + 1));
}

pub fn site_of_trampoline(address: usize) -> Option<&'static Site> {
    Site::all().find(|site| match site.trampoline.load(SeqCst) {
        0 => false,
        start => (start..start + TRAMPOLINE_BYTES).contains(&address),
    })
}

impl Rewriter {
    #[cold]
    fn rewrite(&mut self, site: &Site) -> Result<()> {
        let at = site.instruction();
        only_if(self.code.iter().any(|code| code.contains(&at) && at + 7 <= code.end))?;
        // SAFETY: That code is mapped and readable.
        let old = unsafe { ptr::with_exposed_provenance::<[u8; 7]>(at).read() };
        // The displacement must not hold another site, which might be rewritten later.
        only_if(old.starts_with(&SYSCALL) && !old[2..].windows(2).any(|it| it == SYSCALL))?;

        let landing = |[first, second]: [u8; 2]| {
            let (end, displacement) = match first {
                JUMP => (at + 5, [second, old[2], old[3], old[4]]),
                _ => (at + 6, [old[2], old[3], old[4], old[5]]),
            };
            end.wrapping_add_signed(i32::from_le_bytes(displacement) as isize)
        };
        // Across two cache lines, other processors may see half a store.
        let is_atomic =
            |new: &[u8; 2]| new[1] == old[1] || !(at + 1).is_multiple_of(CACHE_LINE_BYTES);
        // Without the prefix, the second byte is the displacement's lowest, and any value will do.
        let choices = [[REX, JUMP], [JUMP, old[1]], [JUMP, 0x45], [JUMP, 0x85], [JUMP, 0xc5]];
        let mut choices = choices.into_iter().filter(is_atomic);
        let new = choices.find(|&new| self.make_room(landing(new), at).is_ok()).ok_or(Declined)?;

        // mov r11, SITE; jmp [r11 + entry]
        let address = ptr::from_ref(site).expose_provenance().to_le_bytes();
        let jump = [0x41, 0xff, 0x63, offset_of!(Site, entry) as u8];
        let (trampoline, start) = ([&[0x49, 0xbb], &address[..], &jump].concat(), landing(new));
        // SAFETY: These pages are ours, and no other trampoline is there.
        change_code(start..start + TRAMPOLINE_BYTES, || unsafe {
            ptr::with_exposed_provenance_mut::<u8>(start)
                .copy_from(trampoline.as_ptr(), TRAMPOLINE_BYTES);
        })?;
        site.trampoline.store(start, SeqCst);
        // SAFETY: One store replaces the instruction with another that has the same effect.
        change_code(at..at + 2, || unsafe {
            asm!("mov [{}], {:x}", in(reg) at, in(reg) u16::from_le_bytes(new), options(nostack));
        })
    }

    /// Maps the pages for a trampoline at `start`, or declines if the place is not free.
    fn make_room(&mut self, start: usize, site: usize) -> Result<()> {
        let last = start.checked_add(TRAMPOLINE_BYTES - 1).ok_or(Declined)?;
        only_if(start < site || self.stack.saturating_sub(last) > MAX_STACK_BYTES)?;
        only_if(site_of_trampoline(start).or(site_of_trampoline(last)).is_none())?;
        for page in [start, last].map(page_of) {
            if !self.reserved.contains(&page) && !self.pages.contains(&page) {
                map(page, PAGE_BYTES)?;
                self.pages.push(page);
            }
        }
        Ok(())
    }
}

const fn page_of(address: usize) -> usize {
    address & !(PAGE_BYTES - 1)
}

fn map(start: usize, len: usize) -> Result<()> {
    // Null pointers have to keep faulting, even for root.
    only_if(start >= 1 << 20)?;
    let flags = MapFlags::PRIVATE | MapFlags::FIXED_NOREPLACE;
    // SAFETY: It replaces nothing.
    let mapped = unsafe {
        mmap_anonymous(ptr::with_exposed_provenance_mut(start), len, ProtFlags::empty(), flags)
    };
    mapped.or_decline().map(drop)
}

/// Makes code writable while `change` runs. The pages stay executable throughout, since other
/// threads may be running there.
fn change_code(bytes: Range<usize>, change: impl FnOnce()) -> Result<()> {
    let (start, usual) = (page_of(bytes.start), MprotectFlags::READ | MprotectFlags::EXEC);
    // SAFETY: The pages hold code, which loses no right that it needs.
    let allow = |rights| unsafe {
        mprotect(ptr::with_exposed_provenance_mut(start), bytes.end - start, rights)
    };
    allow(usual | MprotectFlags::WRITE).or_decline()?;
    change();
    allow(usual).or_decline()
}
