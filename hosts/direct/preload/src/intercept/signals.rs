//! The program's signal actions and mask.
//!
//! The kernel is given a wrapper in place of each handler. The library needs `SIGSYS` for its
//! traps, so the program's action and mask for that signal are only emulated. The library also
//! catches `SIGSEGV` and `SIGBUS`, to survive a call with a bad pointer.

use std::arch::global_asm;
use std::ffi::c_int;
use std::ptr;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, MutexGuard};

use libc::{SIG_BLOCK, SIG_UNBLOCK, SIGBUS, SIGSEGV, SIGSYS};

use super::delivery::{Handler, on_sigsys, wrapper};
use super::{Thread, Verdict, system_call};
use crate::arguments::Pointer;
use crate::{Declined, Result, locked, only_if};

const LAST_SIGNAL: c_int = 64;
const MASK_BYTES: usize = 8;
pub(super) const DEFAULT: u64 = 0;
pub(super) const IGNORE: u64 = 1;

const SA_SIGINFO: u64 = 4;
const SA_RESTORER: u64 = 0x0400_0000;
const SA_ONSTACK: u64 = 0x0800_0000;
const SA_RESTART: u64 = 0x1000_0000;
pub(super) const SA_RESETHAND: u64 = 0x8000_0000;

/// The stack needed for a signal frame with AVX-512 state, and for the handler of a trap.
const FRAME_BYTES: usize = 6 << 10;
pub(super) const fn bit(signal: c_int) -> u64 {
    1 << (signal - 1)
}

/// Signals that cannot be deferred, because the faulting instruction would raise them again.
pub(super) const FAULTS: u64 =
    bit(SIGBUS) | bit(libc::SIGFPE) | bit(libc::SIGILL) | bit(SIGSEGV) | bit(libc::SIGTRAP);
/// The standard signals that do not mean a crash. Real-time signals are left out, since libc uses
/// some itself.
const NON_FATAL: u64 = (bit(SIGSYS) - 1) & !FAULTS & !bit(libc::SIGABRT);
/// These have a handler of ours even if the program has none.
pub(super) const ALWAYS_CAUGHT: u64 = bit(SIGBUS) | bit(SIGSEGV) | bit(SIGSYS);

/// The kernel's `struct sigaction`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Action {
    pub(super) handler: u64,
    pub(super) flags: u64,
    pub(super) restorer: u64,
    pub(super) mask: u64,
}

/// The program's [`Action`] for each signal whose handler is ours. Wrappers read it without a lock.
static ACTIONS: [[AtomicU64; 4]; LAST_SIGNAL as usize + 1] =
    [const { [const { AtomicU64::new(0) }; 4] }; LAST_SIGNAL as usize + 1];
static CHANGING: Mutex<()> = Mutex::new(());
/// Whether traps use the alternate signal stack. They do so only once the program's routine signals
/// do, as in Go, whose other stacks are too small. A stack that exists only for crashes may have
/// been freed or be shared.
static TRAPS_ON_SIGNAL_STACK: AtomicBool = AtomicBool::new(false);

// Unwinders recognise a signal frame by exactly these bytes, provided that no function covers the
// byte before them.
global_asm!(
    ".globl wappa_restorer",
    ".hidden wappa_restorer",
    "nop",
    "wappa_restorer: .byte 0x48, 0xc7, 0xc0, {sigreturn}, 0, 0, 0",
    "syscall",
    "ud2",
    sigreturn = const libc::SYS_rt_sigreturn,
);

unsafe extern "C" {
    safe static wappa_restorer: u8;
}

impl Action {
    pub(super) fn of_program(signal: c_int) -> Action {
        let [handler, flags, restorer, mask] =
            ACTIONS[signal as usize].each_ref().map(|it| it.load(SeqCst));
        Action { handler, flags, restorer, mask }
    }

    fn is_ours(&self) -> bool {
        self.restorer == (&raw const wappa_restorer).addr() as u64 && self.handler > IGNORE
    }

    /// Records this as the program's action, and installs the library's stand-in for it in the
    /// kernel. Returns the kernel's previous action.
    fn install(self, signal: c_int) -> Result<Action> {
        let mask = self.mask & !(bit(libc::SIGKILL) | bit(libc::SIGSTOP));
        let values = [self.handler, self.flags, self.restorer, mask];
        ACTIONS[signal as usize]
            .iter()
            .zip(values)
            .rev()
            .for_each(|(it, value)| it.store(value, SeqCst));
        let (handler, flags, mask): (Handler, _, _) = match self.handler {
            _ if signal == SIGSYS => {
                let stack = if TRAPS_ON_SIGNAL_STACK.load(Relaxed) { SA_ONSTACK } else { 0 };
                (on_sigsys, SA_RESTART | stack, !0)
            }
            DEFAULT if ALWAYS_CAUGHT & bit(signal) != 0 => (wrapper, 0, 0),
            DEFAULT | IGNORE => return set_action(signal, Some(&self)),
            _ => (wrapper, self.flags & !SA_RESETHAND, mask),
        };
        let (handler, flags) = (handler as usize as u64, flags | SA_SIGINFO | SA_RESTORER);
        let restorer = (&raw const wappa_restorer).addr() as u64;
        set_action(signal, Some(&Action { handler, flags, restorer, mask }))
    }
}

pub(super) fn lock() -> MutexGuard<'static, ()> {
    locked(CHANGING.lock())
}

fn signals_in(mask: u64) -> impl Iterator<Item = c_int> {
    (1..=LAST_SIGNAL).filter(move |&signal| mask & bit(signal) != 0)
}

pub(super) fn wrap_handlers(caught: u64) -> Result<()> {
    // An ignored `SIGSYS` must stay ignored across `exec`, which a handler of ours would undo.
    only_if(set_action(SIGSYS, None)?.handler != IGNORE)?;
    signals_in(caught | ALWAYS_CAUGHT)
        .try_for_each(|it| set_action(it, None)?.install(it).map(drop))
}

/// Gives the kernel the program's own handlers back. With other threads, a trap may still be
/// pending, so `SIGSYS` stays ours until a real one arrives.
pub(super) fn unwrap_handlers(has_threads: bool) {
    let _changing = lock();
    for signal in signals_in(if has_threads { !bit(SIGSYS) } else { !0 }) {
        if set_action(signal, None).is_ok_and(|it| it.is_ours()) {
            let _ = set_action(signal, Some(&Action::of_program(signal)));
        }
    }
}

pub fn sigaction(
    signal: c_int,
    new: Pointer<Action>,
    old: Pointer<Action>,
    size: usize,
) -> Result<()> {
    only_if((1..=LAST_SIGNAL).contains(&signal) && size == MASK_BYTES)?;
    let new = new.read_unless_null()?;
    if signal == SIGSYS && new.is_some_and(|it| it.handler == IGNORE) {
        super::stop();
        return Err(Declined);
    }
    let _changing = lock();
    only_if(super::is_on())?;
    let known = Action::of_program(signal);
    let previous = new.map_or_else(|| set_action(signal, None), |new| new.install(signal))?;
    if new.is_some_and(|it| it.flags & SA_ONSTACK != 0 && it.handler > IGNORE)
        && NON_FATAL & bit(signal) != 0
        && !TRAPS_ON_SIGNAL_STACK.swap(true, Relaxed)
    {
        Action::of_program(SIGSYS).install(SIGSYS)?;
    }
    let previous = if previous.is_ours() { known } else { previous };
    if old.is_null() { Ok(()) } else { old.write(previous).or(Err(crate::os(libc::EFAULT))) }
}

pub fn sigprocmask(how: c_int, new: Pointer<u64>, old: Pointer<u64>) -> Verdict {
    let Thread { blocks_sigsys: blocks, knows_mask, .. } = Thread::current();
    knows_mask.store(false, Relaxed);
    // Crash handlers probe addresses with a bad `how`, while they have `SIGSEGV` blocked.
    let new = (SIG_BLOCK..=libc::SIG_SETMASK).contains(&how).then(|| new.read().ok()).flatten();
    if new.is_some_and(|it| it & bit(SIGSYS) != 0) || blocks.load(Relaxed) && !old.is_null() {
        return Verdict::PassAndReenter;
    }
    if new.is_some() && how == libc::SIG_SETMASK {
        blocks.store(false, Relaxed);
    }
    Verdict::Pass
}

/// Whether a `SIGBUS` in this thread would reach the library. If the signal is blocked or ignored,
/// the kernel ends the process instead.
pub fn catches_sigbus() -> bool {
    let Thread { knows_mask, blocks_sigbus, .. } = Thread::current();
    if !knows_mask.load(Relaxed) {
        blocks_sigbus.store(change_mask(SIG_BLOCK, 0) & bit(SIGBUS) != 0, Relaxed);
        knows_mask.store(true, Relaxed);
    }
    !blocks_sigbus.load(Relaxed) && Action::of_program(SIGBUS).handler != IGNORE
}

/// Stops intercepting if the new signal stack is too small for a trap's frame. The program itself
/// may never get a signal there.
pub fn before_sigaltstack(new: Pointer<libc::stack_t>) {
    if new.read().is_ok_and(|it| it.ss_flags & libc::SS_DISABLE == 0 && it.ss_size < FRAME_BYTES) {
        super::stop();
    }
}

/// Unblocks `SIGSYS`, and remembers whether it was blocked.
pub(super) fn emulate_sigsys_mask() {
    let was_blocked = change_mask(SIG_UNBLOCK, bit(SIGSYS)) & bit(SIGSYS) != 0;
    Thread::current().blocks_sigsys.store(was_blocked, Relaxed);
}

/// Blocks `SIGSYS` again if the program believes it blocked. The thread must not trap until
/// [`emulate_sigsys_mask`] is called again.
pub(super) fn restore_sigsys_mask() {
    if Thread::current().blocks_sigsys.load(Relaxed) {
        change_mask(SIG_BLOCK, bit(SIGSYS));
    }
}

/// Returns the previous action.
pub(super) fn set_action(signal: c_int, new: Option<&Action>) -> Result<Action> {
    let (new, mut old) = (new.map_or(ptr::null(), ptr::from_ref), Action::default());
    let arguments =
        [signal as usize, new.expose_provenance(), (&raw mut old).expose_provenance(), MASK_BYTES];
    // SAFETY: Both are actions, and a new one has the program's handler or ours.
    unsafe { system_call(libc::SYS_rt_sigaction, arguments) }.map(|_| old)
}

/// Returns the thread's previous mask.
pub(super) fn change_mask(how: c_int, signals: u64) -> u64 {
    let mut old = 0u64;
    let [new_at, old_at] =
        [&raw const signals, (&raw mut old).cast_const()].map(|it| it.expose_provenance());
    // SAFETY: Both are masks.
    let _ = unsafe {
        system_call(libc::SYS_rt_sigprocmask, [how as usize, new_at, old_at, MASK_BYTES])
    };
    old
}
