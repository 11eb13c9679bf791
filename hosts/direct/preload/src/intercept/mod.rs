//! Catches every system call of the process, wherever its instruction lies.
//!
//! Syscall user dispatch turns each call from outside the library into a `SIGSYS`. That is slow, so
//! a *site*, which is one `syscall` instruction, is rewritten into a jump once it has been used a
//! few times. Traps and jumps lead to the same entry code.
//!
//! ```text
//! sites      the known sites, and the stubs that make their declined calls
//! entry      from a site to the table of calls, and back with every register as it was
//! rewrite    turns a site into a jump
//! signals    the program's actions and mask
//! delivery   traps, and running the program's handlers so that they see nothing of the above
//! thread     each thread's state and stack
//! runtime    what the library would otherwise need of libc
//! ```

mod delivery;
mod entry;
mod rewrite;
mod runtime;
pub mod signals;
mod sites;
mod thread;

use std::arch::asm;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{OnceLock, atomic::Ordering::Relaxed};

pub use self::entry::{Call, Verdict};
pub use self::rewrite::before_mprotect;
pub use self::runtime::{catch_fault, copy, probe, string_len};
pub use self::thread::Thread;
use crate::{Declined, Result, heap, os, process};

pub const PR_SET_SYSCALL_USER_DISPATCH: i32 = 59;

/// Whether calls are intercepted. The kernel reads this byte as every thread's dispatch selector,
/// where 1 means "send `SIGSYS`".
static IS_ON: AtomicBool = AtomicBool::new(false);
static HAS_THREADS: AtomicBool = AtomicBool::new(false);
/// The address range of the library's code, whose system calls are not intercepted.
static OWN_CODE: OnceLock<Range<usize>> = OnceLock::new();

/// Starts intercepting. `caught` has a bit for each signal that has a handler. There must be no
/// other thread.
pub fn start(caught: u64) -> Result<()> {
    let _ = OWN_CODE.set(rewrite::find_code()?);
    Thread::current().start()?;
    signals::wrap_handlers(caught)?;
    IS_ON.store(true, SeqCst);
    signals::emulate_sigsys_mask();
    Ok(())
}

/// Stops intercepting for good. It is called before a call that interception cannot survive.
pub fn stop() {
    process::end();
    if IS_ON.swap(false, SeqCst) {
        signals::unwrap_handlers(has_threads());
    }
    Thread::current().stop();
}

fn is_on() -> bool {
    IS_ON.load(Relaxed)
}

/// Whether the process has ever had a second thread.
pub fn has_threads() -> bool {
    HAS_THREADS.load(Relaxed)
}

/// Makes a call that starts a thread.
pub fn start_thread() -> Verdict {
    HAS_THREADS.store(true, Relaxed);
    Verdict::PassAndReenter
}

/// Makes a `vfork`, whose child runs in this thread's memory while the thread waits.
pub fn vfork() -> Verdict {
    Thread::current().begin_vfork();
    Verdict::PassAndReenter
}

/// Makes a `fork` while holding all of this module's locks, so that the child inherits none that
/// another thread holds.
pub fn fork(call: Call) -> Result<usize> {
    let child = {
        let _locks = (signals::lock(), rewrite::lock(), heap::lock());
        call.in_kernel()?
    };
    if child == 0 {
        HAS_THREADS.store(false, Relaxed);
    }
    Ok(child)
}

/// Makes a system call of the library's own.
///
/// # Safety
///
/// The arguments must be valid for the call, and the call must not break Rust's rules.
unsafe fn system_call<const N: usize>(number: i64, arguments: [usize; N]) -> Result<usize> {
    let ([a, b, c, d, e, f], result): ([usize; 6], isize);
    [a, b, c, d, e, f] = std::array::from_fn(|index| arguments.get(index).copied().unwrap_or(0));
    // SAFETY: The caller guarantees that the call is sound, and these are the registers that it
    // changes.
    unsafe {
        asm!(
            "syscall",
            inlateout("rax") number as isize => result,
            in("rdi") a, in("rsi") b, in("rdx") c, in("r10") d, in("r8") e, in("r9") f,
            lateout("rcx") _, lateout("r11") _,
            options(nostack),
        );
    }
    if (-4095..0).contains(&result) { Err(os(-result as i32)) } else { Ok(result as usize) }
}

/// Switches syscall user dispatch on or off for this thread. New threads and processes do not
/// inherit it.
fn dispatch_this_thread(is_on: bool) -> Result<()> {
    let (code, option) = (OWN_CODE.get().ok_or(Declined)?, PR_SET_SYSCALL_USER_DISPATCH as usize);
    let arguments = match is_on {
        true => [option, 1, code.start, code.len(), IS_ON.as_ptr().expose_provenance()],
        false => [option, 0, 0, 0, 0],
    };
    // SAFETY: The selector is static, and is only ever 0 or 1.
    unsafe { system_call(libc::SYS_prctl, arguments) }.map(drop)
}

/// Resumes interception in the child of a fork, after it has dropped its parent's connections.
pub fn resume_in_child() {
    if dispatch_this_thread(true).is_err() {
        stop();
    }
}
