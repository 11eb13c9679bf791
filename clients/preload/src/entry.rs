//! The way from one of libc's symbols to our function for it, and from there to libc's own.
//!
//! A symbol is a stub that leads to one trampoline. That saves the argument registers and asks
//! [`dispatch`] what to do: return a value, or restore them and *jump* to libc. So variadic
//! functions need nothing special, and no frame of ours is on the stack while libc blocks, is
//! cancelled, or runs a signal handler that never returns.

use std::arch::naked_asm;
use std::ffi::{CStr, c_int, c_void};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};
use std::{mem, slice};

use crate::thread::{self, Thread};
use crate::{Error, Result, os};

/// Defines libc's functions. The arguments are [`Argument`](crate::arguments::Argument)s, of which
/// the last may be left out, and the result is an [`Outcome`].
///
/// `#[cancellation_point]` marks those at which a thread may be cancelled.
macro_rules! interpose {
    ($(
        $(#[$mark:ident])?
        fn $($name:ident)|+ ($($argument:tt: $type:ty),* $(,)?) $(-> $outcome:ty)? $body:block
    )*) => {$(
        const _: () = {
            fn function($($argument: $type),*) $(-> $outcome)? $body

            fn adapter(_call: $crate::entry::Call) -> $crate::entry::Verdict {
                let _registers = &mut _call.registers.iter().copied();
                $crate::entry::Outcome::verdict(function($(
                    // SAFETY: The types are those of libc's function, whose caller vouches for
                    // them.
                    unsafe { <$type as $crate::arguments::Argument>::take(_call, _registers) }
                ),*))
            }

            const CANCELS: bool = interpose!(@cancels $($mark)?);
            $(interpose!(@symbol $name);)+
        };
    )*};
    (@cancels) => { false };
    (@cancels cancellation_point) => { true };
    (@symbol $name:ident) => {
        const _: () = {
            #[unsafe(link_section = "wappa_entries")]
            static ENTRY: $crate::entry::Entry =
                $crate::entry::Entry::new(concat!(stringify!($name), "\0"), adapter, CANCELS);

            #[unsafe(naked)]
            #[unsafe(export_name = stringify!($name))]
            extern "C" fn stub() {
                std::arch::naked_asm!(
                    "lea r11, [rip + {entry}]",
                    "jmp {trampoline}",
                    entry = sym ENTRY,
                    trampoline = sym $crate::entry::trampoline,
                )
            }
        };
    };
}

/// One interposed symbol.
pub struct Entry {
    name: &'static CStr,
    ours: fn(Call) -> Verdict,
    is_cancellation_point: bool,
    /// The next definition of the symbol, usually libc's. Null until it is looked up.
    next: AtomicPtr<c_void>,
}

impl Entry {
    pub const fn new(name: &'static str, ours: fn(Call) -> Verdict, cancels: bool) -> Entry {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else { unreachable!() };
        Entry { name, ours, is_cancellation_point: cancels, next: AtomicPtr::new(ptr::null_mut()) }
    }

    fn next(&self) -> *mut c_void {
        let known = self.next.load(Relaxed);
        if known.is_null() { self.look_up() } else { known }
    }

    #[cold]
    fn look_up(&self) -> *mut c_void {
        extern "C" fn missing() -> isize {
            thread::set_errno(libc::ENOSYS);
            -1
        }
        // `__xstat` and its kin remain for old programs only, and `dlsym` does not see them.
        let name = self.name.to_bytes();
        let old_version = match name.strip_suffix(b"64").unwrap_or(name) {
            b"__xstat" | b"__lxstat" | b"__fxstat" => Some(c"GLIBC_2.2.5"),
            b"__fxstatat" => Some(c"GLIBC_2.4"),
            _ => None,
        };
        let found = find(self.name, old_version).map_or(missing as *mut c_void, NonNull::as_ptr);
        self.next.store(found, Relaxed);
        found
    }
}

/// A symbol in the libraries that come after this one.
pub fn find(name: &CStr, version: Option<&CStr>) -> Option<NonNull<c_void>> {
    // SAFETY: The strings are terminated.
    let found = NonNull::new(unsafe {
        match version {
            Some(version) => libc::dlvsym(libc::RTLD_NEXT, name.as_ptr(), version.as_ptr()),
            None => libc::dlsym(libc::RTLD_NEXT, name.as_ptr()),
        }
    });
    if found.is_none() {
        // SAFETY: It only takes our failure away, which the program must not find there.
        unsafe { libc::dlerror() };
    }
    found
}

/// Looks every symbol up now, since `dlsym` must not run in a signal handler or before a `dlerror`.
pub fn find_all_in_libc() {
    unsafe extern "C" {
        static __start_wappa_entries: u8;
        static __stop_wappa_entries: u8;
    }
    let start = (&raw const __start_wappa_entries).cast::<Entry>();
    let count = ((&raw const __stop_wappa_entries).addr() - start.addr()) / size_of::<Entry>();
    // SAFETY: The linker puts those symbols around a section that holds nothing but entries.
    for entry in unsafe { slice::from_raw_parts(start, count) } {
        entry.next();
    }
}

/// The program's call, as it was made.
#[derive(Clone, Copy)]
pub struct Call<'a> {
    entry: &'a Entry,
    pub registers: &'a [usize; 6],
}

impl<'a> Call<'a> {
    /// A call of the same function with other arguments, which must be as good as the program's.
    pub fn with(self, registers: &'a [usize; 6]) -> Call<'a> {
        Call { registers, ..self }
    }

    /// Runs libc's function now, for one of ours that has work left afterwards. It must not block
    /// for long, or be a cancellation point.
    pub fn in_libc(self) -> usize {
        type Function = unsafe extern "C" fn(usize, ...) -> usize;
        let [a, b, c, d, e, f] = *self.registers;
        // SAFETY: These are the caller's own arguments, and a function ignores surplus registers.
        unsafe { mem::transmute::<*mut c_void, Function>(self.entry.next())(a, b, c, d, e, f) }
    }

    /// Likewise, for a function that returns an `int` and fails with -1.
    pub fn checked_in_libc(self) -> Result<c_int> {
        match self.in_libc() as c_int {
            -1 => Err(os(thread::errno())),
            value => Ok(value),
        }
    }
}

/// How a call ends.
pub enum Verdict {
    Return(isize),
    Fail { value: isize, errno: c_int },
    Decline,
}

/// What one of our functions may return.
pub trait Outcome {
    fn verdict(self) -> Verdict;
}

/// A function without a result only prepares for libc's.
impl Outcome for () {
    fn verdict(self) -> Verdict {
        Verdict::Decline
    }
}

macro_rules! outcomes {
    ($($type:ty: $value:pat => $word:expr, else $failed:expr;)*) => {$(
        impl Outcome for Result<$type> {
            fn verdict(self) -> Verdict {
                match self {
                    Ok($value) => Verdict::Return($word),
                    Err(Error::Os(errno)) => Verdict::Fail { value: $failed, errno: errno.code() },
                    Err(Error::Declined) => Verdict::Decline,
                }
            }
        }
    )*};
}

outcomes! {
    (): () => 0, else -1;
    c_int: value => value as isize, else -1;
    u64: value => value as isize, else -1;
    usize: value => value as isize, else -1;
    *const c_void: pointer => pointer.expose_provenance() as isize, else 0;
}

/// Comes back in `rax` and `rdx`.
#[repr(C)]
struct Exit {
    value: isize,
    /// Where to jump instead, unless it is null.
    target: *mut c_void,
}

/// Cancellation and signal handlers may unwind through this, so it holds nothing that needs a drop.
extern "C-unwind" fn dispatch(entry: &Entry, registers: &[usize; 6]) -> Exit {
    let thread = Thread::current();
    let decline = || Exit { value: 0, target: entry.next() };
    if thread.is_vfork_child() {
        return decline();
    }
    if thread.is_inside() {
        thread.hold_cancellation();
        return decline();
    }
    if entry.is_cancellation_point {
        thread::end_if_cancelled();
    }
    let mut exit = Exit { value: 0, target: ptr::null_mut() };
    let mut errno = thread::errno();
    thread.enter();
    run(&Call { entry, registers }, &mut exit, &mut errno);
    thread.leave();
    thread::set_errno(errno);
    exit
}

/// A panic cannot pass an `extern "C"` function, and ends the process here.
extern "C" fn run(call: &Call, exit: &mut Exit, errno: &mut c_int) {
    match (call.entry.ours)(*call) {
        Verdict::Return(value) => exit.value = value,
        Verdict::Fail { value, errno: cause } => (exit.value, *errno) = (value, cause),
        Verdict::Decline => exit.target = call.entry.next(),
    }
}

/// A stub jumps here with its [`Entry`] in `r11`. For a variadic function `rax` and the vector
/// registers are arguments too.
#[unsafe(naked)]
pub extern "C" fn trampoline() {
    naked_asm!(
        ".cfi_startproc",
        ".irp register, rax, r9, r8, rcx, rdx, rsi, rdi",
        "push \\register",
        ".cfi_adjust_cfa_offset 8",
        ".endr",
        "mov rdi, r11",
        "mov rsi, rsp",
        "sub rsp, 128",
        ".cfi_adjust_cfa_offset 128",
        ".irp n, 0, 1, 2, 3, 4, 5, 6, 7",
        "movups [rsp + 16 * \\n], xmm\\n",
        ".endr",
        "call {dispatch}",
        "test rdx, rdx",
        "jnz 2f",
        ".cfi_remember_state",
        "add rsp, 128 + 7 * 8",
        ".cfi_def_cfa_offset 8",
        "ret",
        ".cfi_restore_state",
        "2: mov r11, rdx",
        ".irp n, 0, 1, 2, 3, 4, 5, 6, 7",
        "movups xmm\\n, [rsp + 16 * \\n]",
        ".endr",
        "add rsp, 128",
        ".cfi_adjust_cfa_offset -128",
        ".irp register, rdi, rsi, rdx, rcx, r8, r9, rax",
        "pop \\register",
        ".cfi_adjust_cfa_offset -8",
        ".endr",
        "jmp r11",
        ".cfi_endproc",
        dispatch = sym dispatch,
    )
}
