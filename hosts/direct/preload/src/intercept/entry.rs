//! The entry and exit code, which leads from a site to the table of calls and back.
//!
//! A `syscall` instruction changes only `rax`, `rcx` and `r11`, so this code must preserve
//! everything else, including the flags and the program's stack. Of the vector registers it saves
//! only those of SSE, since the library's code uses no others.

use std::arch::global_asm;
use std::mem::offset_of;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use libc::{
    REG_R8, REG_R9, REG_R10, REG_R11, REG_RAX, REG_RCX, REG_RDI, REG_RDX, REG_RIP, REG_RSI,
};

use super::sites::{InStub, Site};
use super::{Thread, rewrite, signals, system_call};
use crate::{Result, calls};

/// The program's system call.
#[derive(Clone, Copy)]
pub struct Call {
    pub number: i64,
    pub arguments: [usize; 6],
}

impl Call {
    /// Makes the call in the kernel now, for a caller that has more to do afterwards. Signals are
    /// deferred meanwhile, so the call must not block for long.
    pub fn in_kernel(self) -> Result<usize> {
        // SAFETY: The program has made this very call.
        unsafe { system_call(self.number, self.arguments) }
    }
}

/// How a call ends.
pub enum Verdict {
    /// The call returns this value, or minus an errno.
    Return(isize),
    /// The kernel makes the call.
    Pass,
    /// Like `Pass`, for a call that reads, changes or passes on the signal mask. The kernel has the
    /// program's true mask during the call, and each thread that returns from it enters the library
    /// again.
    PassAndReenter,
}

global_asm!(
    ".irp name, entry, reentry, entered, exit, left",
    ".globl wappa_\\name",
    ".hidden wappa_\\name",
    ".endr",
    ".cfi_startproc",
    ".cfi_undefined rip",
    // Both entries get the site in `r11`.
    "wappa_reentry:",
    "mov rcx, [rip + wappa_thread@GOTTPOFF]",
    "mov byte ptr fs:[rcx + {is_inside}], 1",
    "mov byte ptr fs:[rcx + {has_reentered}], 1",
    "jmp wappa_entered",

    "wappa_entry:",
    "movzx ecx, byte ptr [rip + {is_on}]",
    "jrcxz 2f",
    "mov rcx, [rip + wappa_thread@GOTTPOFF]",
    "movzx ecx, word ptr fs:[rcx + {is_inside}]",
    "jrcxz 3f",
    "2: jmp [r11 + {stub}]",
    "3: mov rcx, [rip + wappa_thread@GOTTPOFF]",
    "mov byte ptr fs:[rcx + {is_inside}], 1",

    "wappa_entered:",
    "mov fs:[rcx + {rax}], rax",
    "seto al",
    "lahf",
    "add rcx, fs:[0]",
    "mov [rcx + {arguments}], rdi",
    "mov [rcx + {arguments} + 8], rsi",
    "mov [rcx + {arguments} + 16], rdx",
    "mov [rcx + {arguments} + 24], r10",
    "mov [rcx + {arguments} + 32], r8",
    "mov [rcx + {arguments} + 40], r9",
    "mov [rcx + {rsp}], rsp",
    "mov rdi, rcx",
    "mov rsi, r11",
    "mov rcx, [rdi + {entry_stack}]",
    "lea rdx, [rsp - {red_zone}]",
    "test rcx, rcx",
    "cmovz rcx, rdx",
    "and rcx, -16",
    "lea rsp, [rcx - 17 * 16]",
    "mov [rsp + 16 * 16], rax",
    ".irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15",
    "movaps [rsp + 16 * \\n], xmm\\n",
    ".endr",
    "call {dispatch}",
    ".irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15",
    "movaps xmm\\n, [rsp + 16 * \\n]",
    ".endr",
    "mov r11, [rip + wappa_thread@GOTTPOFF]",
    "add r11, fs:[0]",
    "mov rax, [rsp + 16 * 16]",
    "add al, 127",
    "sahf",
    "mov rsp, [r11 + {rsp}]",

    // A signal may arrive anywhere from here on. `finish_exit` then does the rest.
    "wappa_exit:",
    "mov rcx, [r11 + {deferred}]",
    "jrcxz 4f",
    "mov r8, r11",
    "mov eax, {sigprocmask}",
    "mov edi, {unblock}",
    "lea rsi, [r11 + {deferred}]",
    "mov edx, 0",
    "mov r10d, 8",
    "syscall",
    "mov r11, r8",
    "mov qword ptr [r11 + {deferred}], 0",
    "4: mov rax, [r11 + {rax}]",
    "mov rdi, [r11 + {arguments}]",
    "mov rsi, [r11 + {arguments} + 8]",
    "mov rdx, [r11 + {arguments} + 16]",
    "mov r10, [r11 + {arguments} + 24]",
    "mov r8, [r11 + {arguments} + 32]",
    "mov r9, [r11 + {arguments} + 40]",
    "mov rcx, [r11 + {target}]",
    "mov byte ptr [r11 + {is_inside}], 0",
    "wappa_left: jmp rcx",
    ".cfi_endproc",
    is_on = sym super::IS_ON,
    dispatch = sym dispatch,
    stub = const offset_of!(Site, stub),
    is_inside = const offset_of!(Thread, is_inside),
    has_reentered = const offset_of!(Thread, has_reentered),
    deferred = const offset_of!(Thread, deferred),
    entry_stack = const offset_of!(Thread, entry_stack),
    rax = const offset_of!(Thread, rax),
    arguments = const offset_of!(Thread, arguments),
    rsp = const offset_of!(Thread, rsp),
    target = const offset_of!(Thread, target),
    red_zone = const 128,
    sigprocmask = const libc::SYS_rt_sigprocmask,
    unblock = const libc::SIG_UNBLOCK,
);

unsafe extern "C" {
    safe static wappa_reentry: u8;
    safe static wappa_entry: u8;
    safe static wappa_entered: u8;
    safe static wappa_exit: u8;
    safe static wappa_left: u8;
}

pub fn address() -> usize {
    (&raw const wappa_entry).addr()
}

/// A panic cannot pass an `extern "C"` function, and ends the process here.
extern "C" fn dispatch(thread: &Thread, site: &Site) {
    let resume = site.resume.load(Relaxed);
    if thread.has_reentered.load(Relaxed) {
        after_call(thread);
        return thread.target.store(resume, Relaxed);
    }
    rewrite::if_hot(site);
    // The kernel too takes the number from the low half.
    let number = (thread.rax.load(Relaxed) as i32).into();
    let arguments = thread.arguments.each_ref().map(|it| it.load(Relaxed));
    let target = match calls::serve(Call { number, arguments }) {
        Verdict::Return(value) => {
            thread.rax.store(value as usize, Relaxed);
            resume
        }
        Verdict::Pass => site.stub.load(Relaxed),
        Verdict::PassAndReenter => {
            signals::restore_sigsys_mask();
            site.reentering_stub()
        }
    };
    thread.target.store(target, Relaxed);
}

#[cold]
fn after_call(thread: &Thread) {
    thread.has_reentered.store(false, Relaxed);
    let is_vfork_child = thread.is_vforked.load(Relaxed) && thread.rax.load(Relaxed) == 0;
    if is_vfork_child {
        return;
    }
    thread.is_vforked.store(false, Relaxed);
    if super::is_on() && !thread.is_dispatched.load(Relaxed) && thread.start().is_err() {
        super::stop();
    }
    if super::is_on() {
        signals::emulate_sigsys_mask();
    }
}

/// A thread's registers, as a signal has found them.
pub type Registers = [i64; 23];

/// Makes a thread that has trapped continue at the entry, as if its site had been rewritten.
pub fn redirect(registers: &mut Registers, site: &Site) {
    registers[REG_R11 as usize] = std::ptr::from_ref(site).expose_provenance() as i64;
    registers[REG_RIP as usize] = address() as i64;
}

/// What the signal handler must do in place of the code that [`step_out`] made the thread skip.
#[derive(Default)]
pub struct SkippedWork {
    /// The signals that the exit would have unblocked.
    pub deferred: u64,
    /// Whether the thread has the program's true mask, for a [`Verdict::PassAndReenter`].
    pub has_true_mask: bool,
}

/// Moves an interrupted thread out of the library's code, to just before or after its site, which
/// is where the program's handler expects it. Returns `None` if the signal must be deferred
/// instead.
pub fn step_out(thread: &Thread, registers: &mut Registers) -> Option<SkippedWork> {
    let [reentry, entered, exit, left] = [&wappa_reentry, &wappa_entered, &wappa_exit, &wappa_left]
        .map(|it| (&raw const *it).addr());
    let (mut rip, mut skipped) = (registers[REG_RIP as usize] as usize, SkippedWork::default());
    if (exit..left).contains(&rip) {
        (rip, skipped.deferred) = finish_exit(thread, registers);
    } else if thread.is_inside.load(Relaxed) || (reentry..address()).contains(&rip) {
        return None;
    } else if rip == left {
        rip = registers[REG_RCX as usize] as usize;
    } else if (address()..entered).contains(&rip) {
        let site = std::ptr::with_exposed_provenance::<Site>(registers[REG_R11 as usize] as usize);
        // SAFETY: This part of the entry has its site in that register.
        rip = unsafe { &*site }.instruction();
    }
    // Re-entry matters only to a new thread or after a `vfork`. For any other thread it just
    // emulates the mask again, which the handler can do.
    let is_new = !thread.is_dispatched.load(Relaxed) || thread.is_vforked.load(Relaxed);
    (rip, skipped.has_true_mask) = match Site::of_stub(rip) {
        Some((_, InStub::AfterCall { reenters: true })) if is_new => return None,
        Some((site, InStub::AfterCall { reenters })) => (site.resume.load(Relaxed), reenters),
        Some((site, InStub::BeforeCall { reenters })) => {
            if reenters && thread.is_vforked.swap(false, SeqCst) {
                skipped.deferred |= thread.deferred.swap(0, SeqCst);
            }
            (site.instruction(), reenters)
        }
        None => (rewrite::site_of_trampoline(rip).map_or(rip, Site::instruction), false),
    };
    registers[REG_RIP as usize] = rip as i64;
    // The parent of a `vfork` gets here if this signal's frame lies on top of another signal's.
    (!thread.is_vfork_parent()).then_some(skipped)
}

/// Does the work of the exit code on the saved registers. Returns the exit's target and the
/// deferred signals.
fn finish_exit(thread: &Thread, registers: &mut Registers) -> (usize, u64) {
    registers[REG_RAX as usize] = thread.rax.load(Relaxed) as i64;
    let names = [REG_RDI, REG_RSI, REG_RDX, REG_R10, REG_R8, REG_R9];
    for (name, value) in names.into_iter().zip(&thread.arguments) {
        registers[name as usize] = value.load(Relaxed) as i64;
    }
    let (target, deferred) = (thread.target.load(Relaxed), thread.deferred.swap(0, SeqCst));
    thread.is_inside.store(false, SeqCst);
    // Another signal may have come between the last two steps.
    (target, deferred | thread.deferred.swap(0, SeqCst))
}
