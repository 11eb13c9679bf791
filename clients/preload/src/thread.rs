//! What the library knows about the calling thread.
//!
//! A thread is *inside* while it runs one of our functions. The libc calls that it makes then are
//! the library's own, and go straight to libc. Since it may hold locks, neither a signal handler
//! nor a cancellation gets to run until it leaves.

use std::arch::{asm, global_asm};
use std::ffi::c_int;
use std::ptr;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, compiler_fence};

use crate::signals;

const PTHREAD_CANCEL_ENABLE: c_int = 0;
const PTHREAD_CANCEL_DISABLE: c_int = 1;

unsafe extern "C-unwind" {
    safe fn pthread_testcancel();
    safe fn pthread_setcancelstate(state: c_int, old: Option<&mut c_int>) -> c_int;
}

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

/// Starts as zeros. The fields are atomic for the thread's own signal handlers.
pub struct Thread {
    inside: AtomicBool,
    /// Whether [`Thread::leave`] must allow cancellation again.
    holds_cancellation: AtomicBool,
    /// A `vfork` child runs on its parent's thread, in its parent's memory.
    vfork_depth: AtomicU32,
    /// The signals that are blocked until the thread leaves, as the kernel's mask.
    deferred: AtomicU64,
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

    pub fn is_inside(&self) -> bool {
        self.inside.load(Relaxed)
    }

    pub fn enter(&self) {
        self.inside.store(true, Relaxed);
        compiler_fence(SeqCst);
    }

    /// The handlers of deferred signals run now, and need not return.
    pub fn leave(&self) {
        if self.holds_cancellation.load(Relaxed) {
            self.holds_cancellation.store(false, Relaxed);
            pthread_setcancelstate(PTHREAD_CANCEL_ENABLE, None);
        }
        compiler_fence(SeqCst);
        self.inside.store(false, Relaxed);
        compiler_fence(SeqCst);
        if self.deferred.load(Relaxed) != 0 {
            signals::change_mask(libc::SIG_UNBLOCK, self.take_deferred());
        }
    }

    /// Keeps the library's own calls from being cancellation points, until the thread leaves.
    pub fn hold_cancellation(&self) {
        let mut old = PTHREAD_CANCEL_DISABLE;
        pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, Some(&mut old));
        self.holds_cancellation.fetch_or(old == PTHREAD_CANCEL_ENABLE, Relaxed);
    }

    pub fn defer(&self, signals: u64) {
        self.deferred.fetch_or(signals, Relaxed);
    }

    pub fn take_deferred(&self) -> u64 {
        self.deferred.swap(0, Relaxed)
    }

    pub fn is_vfork_child(&self) -> bool {
        self.vfork_depth.load(Relaxed) > 0
    }

    /// Notes that `vfork` has returned, first in the child and then in the parent.
    pub fn return_from_vfork(&self, in_child: bool) {
        let depth = self.vfork_depth.load(Relaxed);
        self.vfork_depth.store(if in_child { depth + 1 } else { depth.saturating_sub(1) }, Relaxed);
    }
}

/// Unwinds the thread if another has asked for that.
pub fn end_if_cancelled() {
    pthread_testcancel();
}

pub fn errno() -> c_int {
    // SAFETY: Libc gives the address of this thread's variable.
    unsafe { ptr::read(libc::__errno_location()) }
}

pub fn set_errno(errno: c_int) {
    // SAFETY: As in `errno`.
    unsafe { ptr::write(libc::__errno_location(), errno) }
}
