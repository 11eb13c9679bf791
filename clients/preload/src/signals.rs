//! Keeps signal handlers out of the library, as the kernel keeps them out of a disk's system calls.
//!
//! A handler may call `write` or `open`, or never return, and the thread that it interrupts may
//! hold our locks. So the kernel is given a wrapper in its place. If the thread is inside, the
//! wrapper blocks the signal and sends it again, and it arrives when the thread leaves. A call that
//! no signal interrupts pays nothing.

use std::ffi::c_int;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::{mem, ptr};

use libc::{sighandler_t, siginfo_t, ucontext_t};

use crate::arguments::Pointer;
use crate::entry::Call;
use crate::thread::{self, Thread};
use crate::{Result, only_if, os};

const LAST_SIGNAL: c_int = 64;
const SIG_HOLD: sighandler_t = 2;

/// The instruction that raised one of these would raise it again, so they cannot wait.
const FAULTS: [c_int; 7] = [
    libc::SIGABRT,
    libc::SIGBUS,
    libc::SIGFPE,
    libc::SIGILL,
    libc::SIGSEGV,
    libc::SIGSYS,
    libc::SIGTRAP,
];

/// On x86-64 every handler gets all three, but without `SA_SIGINFO` the second is not filled in.
type Handler = unsafe extern "C-unwind" fn(c_int, *mut siginfo_t, *mut ucontext_t);

/// The program's handlers: for each signal the last one without `SA_SIGINFO`, and the last with it.
static HANDLERS: [[AtomicUsize; 2]; LAST_SIGNAL as usize + 1] =
    [const { [const { AtomicUsize::new(0) }; 2] }; LAST_SIGNAL as usize + 1];

static WRAPPERS: [Handler; 2] = [wrapper::<false>, wrapper::<true>];

interpose! {
    fn sigaction | __sigaction(
        signal: c_int,
        new: Pointer<libc::sigaction>,
        old: Pointer<libc::sigaction>,
    ) -> Result<()> {
        let handlers = Handlers::of(signal)?;
        let new = new.read().ok().map(|mut new| {
            let with_info = new.sa_flags & libc::SA_SIGINFO != 0;
            new.sa_sigaction = handlers.wrap(new.sa_sigaction, with_info);
            new
        });
        let mut previous = set_action(signal, new.as_ref())?;
        previous.sa_sigaction = handlers.unwrap(previous.sa_sigaction);
        old.write(previous).or(Ok(()))
    }

    fn signal | bsd_signal | ssignal | sysv_signal | __sysv_signal | sigset(
        signal: c_int,
        handler: usize,
        call: Call,
    ) -> Result<usize> {
        let handlers = Handlers::of(signal)?;
        let registers = [signal as usize, handlers.wrap(handler, false), 0, 0, 0, 0];
        match call.with(&registers).in_libc() {
            libc::SIG_ERR => Err(os(thread::errno())),
            previous => Ok(handlers.unwrap(previous)),
        }
    }
}

/// One signal's row of [`HANDLERS`], and what it held before this call.
struct Handlers {
    row: &'static [AtomicUsize; 2],
    before: [sighandler_t; 2],
}

impl Handlers {
    fn of(signal: c_int) -> Result<Handlers> {
        only_if((1..=LAST_SIGNAL).contains(&signal) && !FAULTS.contains(&signal))?;
        let row = &HANDLERS[signal as usize];
        Ok(Handlers { row, before: row.each_ref().map(|handler| handler.load(Acquire)) })
    }

    /// What to give the kernel for the program's `handler`.
    fn wrap(&self, handler: sighandler_t, with_info: bool) -> sighandler_t {
        let is_special =
            matches!(handler, libc::SIG_DFL | libc::SIG_IGN | libc::SIG_ERR | SIG_HOLD);
        if is_special || which_wrapper(handler).is_some() {
            return handler;
        }
        self.row[usize::from(with_info)].store(handler, Release);
        WRAPPERS[usize::from(with_info)] as sighandler_t
    }

    /// What to tell the program for the `handler` that the kernel had.
    fn unwrap(&self, handler: sighandler_t) -> sighandler_t {
        which_wrapper(handler).map_or(handler, |index| self.before[index])
    }
}

fn which_wrapper(handler: sighandler_t) -> Option<usize> {
    WRAPPERS.iter().position(|&wrapper| wrapper as sighandler_t == handler)
}

/// # Safety
///
/// Only the kernel calls it, or a handler that passes on what the kernel gave it.
unsafe extern "C-unwind" fn wrapper<const WITH_INFO: bool>(
    signal: c_int,
    info: *mut siginfo_t,
    context: *mut ucontext_t,
) {
    let thread = Thread::current();
    // SAFETY: The context is in this handler's frame. The kernel's mask is the first word of
    // libc's.
    let mask_on_return = || unsafe { &mut *(&raw mut (*context).uc_sigmask).cast::<u64>() };
    if thread.is_inside() {
        let errno = thread::errno();
        *mask_on_return() |= bit(signal);
        thread.defer(bit(signal));
        send_again(signal, WITH_INFO.then_some(info));
        return thread::set_errno(errno);
    }
    // The thread was just leaving. A call in the handler would unblock these for the handler alone.
    let deferred = thread.take_deferred();
    if deferred != 0 {
        *mask_on_return() &= !deferred;
    }
    let handler = HANDLERS[signal as usize][usize::from(WITH_INFO)].load(Acquire);
    // SAFETY: `wrap` stored the program's handler before the kernel learned of this wrapper.
    unsafe { mem::transmute::<sighandler_t, Handler>(handler)(signal, info, context) }
}

fn send_again(signal: c_int, info: Option<*mut siginfo_t>) {
    // With `SA_NODEFER` it is not blocked yet, and with `SA_RESETHAND` it has used its handler up.
    change_mask(libc::SIG_BLOCK, bit(signal));
    if let Ok(mut action) = set_action(signal, None)
        && action.sa_flags & libc::SA_RESETHAND != 0
        && action.sa_sigaction == libc::SIG_DFL
    {
        action.sa_sigaction = WRAPPERS[usize::from(info.is_some())] as sighandler_t;
        let _ = set_action(signal, Some(&action));
    }
    // SAFETY: The kernel only reads `info`, which it wrote itself.
    unsafe {
        let (process, thread) = (libc::getpid(), libc::gettid());
        match info {
            Some(info) => libc::syscall(libc::SYS_rt_tgsigqueueinfo, process, thread, signal, info),
            None => libc::syscall(libc::SYS_tgkill, process, thread, signal),
        };
    }
}

/// Returns the previous action. The thread must be inside, so that this reaches libc.
fn set_action(signal: c_int, new: Option<&libc::sigaction>) -> Result<libc::sigaction> {
    // SAFETY: Zeros are a valid action, and a new one has the program's handler or our wrapper.
    unsafe {
        let mut old = mem::zeroed();
        match libc::sigaction(signal, new.map_or(ptr::null(), ptr::from_ref), &mut old) {
            0 => Ok(old),
            _ => Err(os(thread::errno())),
        }
    }
}

fn bit(signal: c_int) -> u64 {
    1 << (signal - 1)
}

/// Blocks or unblocks the `signals` of a kernel's mask in this thread.
pub fn change_mask(how: c_int, signals: u64) {
    unsafe extern "C-unwind" {
        safe fn pthread_sigmask(how: c_int, set: &[u64; 16], old: Option<&mut [u64; 16]>) -> c_int;
    }
    let mut set = [0; 16];
    set[0] = signals;
    pthread_sigmask(how, &set, None);
}
