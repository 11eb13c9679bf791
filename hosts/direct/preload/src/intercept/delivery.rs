//! The signal handlers that the kernel calls: one for the `SIGSYS` of a trapped call, and a wrapper
//! around each of the program's handlers.
//!
//! The program's handler may call `write` or `open`, or never return, while the thread that it
//! interrupts holds the library's locks. So if the thread is inside the library, the wrapper defers
//! the signal: it blocks the signal and sends it again, and the signal arrives when the thread
//! leaves.

use std::ffi::c_int;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::{mem, ptr};

use libc::{REG_RIP, SIG_BLOCK, SIG_UNBLOCK, SIGSYS, siginfo_t, ucontext_t};

use super::entry::SkippedWork;
use super::signals::{
    ALWAYS_CAUGHT, Action, DEFAULT, FAULTS, IGNORE, SA_RESETHAND, bit, change_mask, set_action,
};
use super::sites::{SYSCALL_BYTES, Site};
use super::{Thread, entry, rewrite, runtime, system_call};

const SYS_USER_DISPATCH: c_int = 2;
const AUDIT_ARCH_X86_64: u32 = 0xc000_003e;

/// The room that the library needs on a signal stack: for its own frames, and for one more
/// signal's.
const MIN_SIGNAL_STACK_BYTES: usize = 20 << 10;

pub type Handler = unsafe extern "C-unwind" fn(c_int, *mut siginfo_t, *mut ucontext_t);

/// One signal's frame.
struct Frame<'a> {
    signal: c_int,
    info: &'a siginfo_t,
    context: &'a mut ucontext_t,
}

impl Frame<'_> {
    /// The signal mask that the thread gets when the handler returns. The kernel's mask is the
    /// first word of libc's `sigset_t`.
    fn mask(&mut self) -> &mut u64 {
        // SAFETY: It is the start of that field, and aligned.
        unsafe { &mut *(&raw mut self.context.uc_sigmask).cast() }
    }

    /// Sends the signal to this thread again. It arrives when the handler returns, or later if it
    /// is blocked then.
    fn send_again(&self) {
        change_mask(SIG_BLOCK, bit(self.signal));
        let (process, thread) = (rustix::process::getpid(), rustix::thread::gettid());
        let [process, thread] = [process, thread].map(|it| it.as_raw_pid() as usize);
        let arguments =
            [process, thread, self.signal as usize, ptr::from_ref(self.info).expose_provenance()];
        // SAFETY: The kernel only reads the information, which it has written itself.
        let _ = unsafe { system_call(libc::SYS_rt_tgsigqueueinfo, arguments) };
    }

    fn defer(&mut self, thread: &Thread) {
        *self.mask() |= bit(self.signal);
        thread.deferred.fetch_or(bit(self.signal), SeqCst);
        self.send_again();
    }

    /// Installs the program's own action in the kernel, and lets the kernel deliver the signal
    /// again.
    fn leave_to_kernel(&self) {
        let _ = set_action(self.signal, Some(&Action::of_program(self.signal)));
        self.send_again();
    }

    /// The bytes that are left of the signal stack, if the frame is on it.
    fn room_on_signal_stack(&self) -> Option<usize> {
        let stack = self.context.uc_stack;
        ptr::from_ref(self.context)
            .addr()
            .checked_sub(stack.ss_sp.addr())
            .filter(|it| *it < stack.ss_size)
    }

    fn stop_intercepting(&mut self, thread: &Thread) {
        extern "C" fn stop() {
            super::stop();
        }
        let mask = change_mask(SIG_BLOCK, !0);
        thread.on_own_stack(stop);
        change_mask(libc::SIG_SETMASK, mask);
        if thread.blocks_sigsys.swap(false, Relaxed) {
            *self.mask() |= bit(SIGSYS);
        }
    }

    fn do_skipped_work(&mut self, thread: &Thread, skipped: &SkippedWork) {
        *self.mask() &= !skipped.deferred;
        if skipped.has_true_mask && super::is_on() {
            thread.blocks_sigsys.store(*self.mask() & bit(SIGSYS) != 0, Relaxed);
            *self.mask() &= !bit(SIGSYS);
        }
    }

    /// Decides whether the program's handler runs now. If so, returns the handler, and whether the
    /// interrupted code believes that it has `SIGSYS` blocked.
    #[inline(never)]
    fn prepare(&mut self, thread: &Thread) -> Option<(u64, bool)> {
        let registers = &mut self.context.uc_mcontext.gregs;
        let is_fault = FAULTS & bit(self.signal) != 0 && self.info.si_code > 0;
        if is_fault && runtime::recover(thread, registers) {
            return None;
        }
        let Some(skipped) = entry::step_out(thread, registers).or(is_fault.then(Default::default))
        else {
            self.defer(thread);
            return None;
        };
        self.do_skipped_work(thread, &skipped);
        let action = Action::of_program(self.signal);
        if action.handler <= IGNORE {
            match action.handler {
                DEFAULT if ALWAYS_CAUGHT & bit(self.signal) != 0 => self.leave_to_kernel(),
                // Another thread has just reset the action, and is about to tell the kernel.
                DEFAULT => self.send_again(),
                _ => {}
            }
            return None;
        }
        if action.flags & SA_RESETHAND != 0 {
            let _ = set_action(self.signal, Some(&Action { handler: DEFAULT, ..action }));
        }
        if let Some(room) = self.room_on_signal_stack() {
            // Stay on the signal stack while the handler runs. If the thread switched to the
            // library's stack, the kernel would put the next signal's frame over this one.
            thread.entry_stack.store(0, Relaxed);
            if room < MIN_SIGNAL_STACK_BYTES
                && !thread.is_inside.load(Relaxed)
                && !thread.is_vforked.load(Relaxed)
            {
                self.stop_intercepting(thread);
            }
        }
        let blocks_sigsys = thread.blocks_sigsys.load(Relaxed);
        let unblocked = skipped.deferred & !action.mask & !bit(self.signal) | bit(SIGSYS);
        if change_mask(SIG_UNBLOCK, unblocked) & bit(SIGSYS) != 0 {
            thread.blocks_sigsys.store(true, Relaxed);
        }
        Some((action.handler, blocks_sigsys))
    }
}

/// Stands in for each of the program's handlers. A handler may unwind through it, so it holds
/// nothing that needs a drop.
///
/// # Safety
///
/// Only the kernel calls it.
pub unsafe extern "C-unwind" fn wrapper(
    signal: c_int,
    info: *mut siginfo_t,
    context: *mut ucontext_t,
) {
    // SAFETY: Both are in this signal's frame, and each borrow ends before the next begins.
    let frame = || unsafe { Frame { signal, info: &*info, context: &mut *context } };
    let thread = Thread::current();
    let stack = thread.entry_stack.load(Relaxed);
    let Some((handler, blocks_sigsys)) = frame().prepare(thread) else { return };
    let has_true_mask = *frame().mask() & bit(SIGSYS) != 0;
    thread.knows_mask.store(false, Relaxed);
    // SAFETY: It is the program's handler. On x86-64 every handler may be given all three.
    unsafe { mem::transmute::<u64, Handler>(handler)(signal, info, context) };
    thread.knows_mask.store(false, Relaxed);
    thread.entry_stack.store(stack, Relaxed);
    if super::is_on() {
        thread.blocks_sigsys.store(blocks_sigsys, Relaxed);
        // The handler may have changed the mask that the thread returns to.
        if !has_true_mask {
            *frame().mask() &= !bit(SIGSYS);
        }
    }
}

/// Handles a trapped system call, or a real `SIGSYS`.
///
/// # Safety
///
/// Only the kernel calls it, with all signals blocked.
pub unsafe extern "C-unwind" fn on_sigsys(
    signal: c_int,
    info: *mut siginfo_t,
    context: *mut ucontext_t,
) {
    // SAFETY: Both are in this signal's frame. The architecture is the eighth word of a trap's
    // information, which libc does not name.
    let (mut frame, architecture) = unsafe {
        (Frame { signal, info: &*info, context: &mut *context }, info.cast::<u32>().add(7).read())
    };
    let thread = Thread::current();
    let is_trap = frame.info.si_code == SYS_USER_DISPATCH && thread.is_dispatched.load(Relaxed);
    let registers = &mut frame.context.uc_mcontext.gregs;
    if !is_trap {
        let Some(skipped) = entry::step_out(thread, registers) else { return frame.defer(thread) };
        frame.do_skipped_work(thread, &skipped);
        if !thread.is_vforked.load(Relaxed) {
            frame.stop_intercepting(thread);
        }
        return frame.leave_to_kernel();
    }
    match Site::find_or_add(registers[REG_RIP as usize] as usize) {
        Some(site) if architecture == AUDIT_ARCH_X86_64 => {
            rewrite::count_trap(site);
            entry::redirect(registers, site);
        }
        _ => {
            registers[REG_RIP as usize] -= SYSCALL_BYTES as i64;
            frame.stop_intercepting(thread);
        }
    }
}
