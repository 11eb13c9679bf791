//! The library's state for the calling thread.
//!
//! A thread is *inside* from the entry code to the exit code. It then runs on a stack of the
//! library's, since the program's stack may be as small as a goroutine's. It may hold locks, so
//! signals are deferred until it leaves.

use std::arch::{asm, global_asm};
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64, AtomicUsize};

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
use rustix::thread::gettid;

use super::{dispatch_this_thread, signals};
use crate::{Failure, Result};

const STACK_BYTES: usize = 128 << 10;

// `thread_local!` in a shared library goes through `__tls_get_addr`, which may call `malloc`.
global_asm!(
    ".pushsection .tbss, \"awT\", @nobits",
    ".balign {align}",
    ".globl wappa_thread",
    ".hidden wappa_thread",
    "wappa_thread: .zero {size}",
    ".popsection",
    align = const align_of::<Thread>(),
    size = const size_of::<Thread>(),
);

/// A thread's state, which starts as all zeros. The fields are atomic because the thread's own
/// signal handlers use them.
#[repr(C)]
pub struct Thread {
    /// The entry code reads this field and the next as one word, and passes the call to the kernel
    /// if either is set.
    pub(super) is_inside: AtomicBool,
    /// A `vfork` child is using this thread's memory.
    pub(super) is_vforked: AtomicBool,
    /// The thread has entered after a `PassAndReenter` call, and not before a call.
    pub(super) has_reentered: AtomicBool,
    pub(super) is_dispatched: AtomicBool,
    /// Whether the program believes that `SIGSYS` is blocked. It never really is, since the kernel
    /// kills a thread that traps with the signal blocked.
    pub(super) blocks_sigsys: AtomicBool,
    pub(super) has_faulted: AtomicBool,
    /// Whether `blocks_sigbus` is up to date. Whatever may change the mask clears this.
    pub(super) knows_mask: AtomicBool,
    pub(super) blocks_sigbus: AtomicBool,
    /// The thread that has called `vfork`.
    vfork_parent: AtomicI32,
    pub(super) errno: AtomicI32,
    /// The signals that are blocked until the thread leaves, in the format of the kernel's mask.
    pub(super) deferred: AtomicU64,
    /// The top of the library's stack.
    pub(super) own_stack: AtomicUsize,
    /// The stack that the entry code switches to, or zero to stay on the current one.
    pub(super) entry_stack: AtomicUsize,

    // The program's registers, while the thread is inside.
    pub(super) rax: AtomicUsize,
    pub(super) arguments: [AtomicUsize; 6],
    pub(super) rsp: AtomicUsize,
    /// Where the exit jumps to.
    pub(super) target: AtomicUsize,
}

impl Thread {
    pub fn current() -> &'static Thread {
        let thread: *const Thread;
        // SAFETY: This is the initial-exec way to a thread's variable, for which zeros are valid.
        // The reference is only used by that thread, so it ends before the variable does.
        unsafe {
            asm!(
                "mov {0}, fs:[0]",
                "add {0}, [rip + wappa_thread@GOTTPOFF]",
                out(reg) thread,
                options(pure, readonly, nostack),
            );
            &*thread
        }
    }

    pub(super) fn start(&self) -> Result<()> {
        let (rights, flags) =
            (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::STACK);
        // SAFETY: The kernel chooses a free address.
        let stack = unsafe { mmap_anonymous(ptr::null_mut(), STACK_BYTES, rights, flags) };
        let top = stack.or_decline()?.expose_provenance() + STACK_BYTES;
        self.own_stack.store(top, Relaxed);
        self.entry_stack.store(top, Relaxed);
        dispatch_this_thread(true).map(|()| self.is_dispatched.store(true, Relaxed))
    }

    pub(super) fn stop(&self) {
        if self.is_dispatched.swap(false, Relaxed) {
            let _ = dispatch_this_thread(false);
        }
        signals::restore_sigsys_mask();
    }

    pub(super) fn begin_vfork(&self) {
        self.vfork_parent.store(gettid().as_raw_pid(), Relaxed);
        self.is_vforked.store(true, Relaxed);
    }

    pub(super) fn is_vfork_parent(&self) -> bool {
        self.is_vforked.load(Relaxed) && self.vfork_parent.load(Relaxed) == gettid().as_raw_pid()
    }

    /// Ends the thread, and frees the stack that it is running on.
    pub fn exit(&self, status: i32) {
        signals::change_mask(libc::SIG_BLOCK, !0);
        // SAFETY: With signals blocked, nothing uses the stack between the two calls. If there is
        // none, the address is not a valid one and the first call fails.
        unsafe {
            asm!(
                "syscall",
                "mov edi, edx",
                "mov eax, {exit}",
                "syscall",
                exit = const libc::SYS_exit,
                in("rax") libc::SYS_munmap,
                in("rdi") self.own_stack.load(Relaxed).wrapping_sub(STACK_BYTES),
                in("rsi") STACK_BYTES,
                in("edx") status,
                options(noreturn, nostack),
            )
        }
    }

    /// Runs `work` on the library's stack. The thread must be outside, with all signals blocked.
    pub(super) fn on_own_stack(&self, work: extern "C" fn()) {
        let top = self.own_stack.load(Relaxed);
        if top == 0 {
            return work();
        }
        // SAFETY: Nothing else is on that stack or can get there, and `work` keeps `r12`.
        unsafe {
            asm!(
                "xchg rsp, r12",
                "call {work}",
                "mov rsp, r12",
                work = in(reg) work,
                inout("r12") top => _,
                clobber_abi("C"),
            );
        }
    }
}
