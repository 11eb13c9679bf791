//! Finds a call that never returns, in user space, where the builder's budget is not compiled in.
//!
//! A timer on the thread's CPU time interrupts it every few milliseconds, and the handler looks at
//! how long the current call has run and how much stack it has taken. Such a call cannot be
//! unwound, since it can be at any instruction. So its thread is left in the handler for good.

use core::cell::{Cell, OnceCell};
use core::ffi::{c_int, c_void};
use core::{mem, ptr};
use std::io::{self, Write};
use std::prelude::rust_2024::*;
use std::process::{self, Command};
use std::sync::{Once, mpsc};
use std::{format, panic, thread, thread_local};

const SIGNAL: c_int = libc::SIGVTALRM;
const PERIOD_NS: libc::c_long = 5_000_000;
/// Half a second or more, which no step budget would cover.
const MAX_PERIODS: u32 = 100;
/// Far more than the kernel gives, since a debug build's frames are larger and a panic is printed
/// on the same stack.
const MAX_STACK_BYTES: usize = 1 << 20;
/// An endless recursion must not reach the end of this within a few dozen periods.
const THREAD_STACK_BYTES: usize = 512 << 20;
const MAX_FRAMES: usize = 32;

/// The call in progress on a thread.
#[derive(Clone, Copy)]
struct Watched {
    stack_top: usize,
    periods: u32,
}

type Reporter = Box<dyn Fn(String)>;

thread_local! {
    static CALL: Cell<Option<Watched>> = const { Cell::new(None) };
    static TIMER: Option<Timer> = Timer::start();
    static REPORTER: OnceCell<Reporter> = const { OnceCell::new() };
}

/// Makes one call to a policy. If it does not return, and [`supervise`] did not start this thread,
/// the process ends with a message.
pub fn watch<R>(call: impl FnOnce() -> R) -> R {
    struct Watching(Option<Watched>);

    impl Drop for Watching {
        fn drop(&mut self) {
            CALL.set(self.0);
        }
    }

    TIMER.with(|_| ());
    let _watching =
        Watching(CALL.replace(Some(Watched { stack_top: stack_address(), periods: 0 })));
    // Keeps the compiler from dropping or moving the store, which only the handler reads.
    core::sync::atomic::compiler_fence(core::sync::atomic::Ordering::SeqCst);
    call()
}

/// Does `work` on a new thread. If a watched call there does not return, the error says why and
/// where, and the thread is abandoned. A panic in `work` is passed on.
pub fn supervise<R: Send + 'static>(
    work: impl FnOnce() -> R + Send + 'static,
) -> io::Result<Result<R, String>> {
    let (sender, receiver) = mpsc::channel();
    thread::Builder::new().stack_size(THREAD_STACK_BYTES).spawn(move || {
        let reports = sender.clone();
        let report: Reporter = Box::new(move |why| _ = reports.send(Err(why)));
        REPORTER.with(|it| _ = it.set(report));
        _ = sender.send(Ok(panic::catch_unwind(panic::AssertUnwindSafe(work))));
    })?;
    let outcome = receiver.recv().map_err(io::Error::other)?;
    Ok(outcome.map(|result| result.unwrap_or_else(|cause| panic::resume_unwind(cause))))
}

#[inline(always)]
fn stack_address() -> usize {
    let marker = 0u8;
    ptr::from_ref(&marker).addr()
}

/// Sends [`SIGNAL`] to the thread that started it.
struct Timer(libc::timer_t);

impl Timer {
    fn start() -> Option<Timer> {
        static HANDLER: Once = Once::new();
        // SAFETY: zeroes are valid for these C structures, and each pointer is to a local that
        // outlives its call. `on_signal` has the type of a handler without SA_SIGINFO.
        unsafe {
            HANDLER.call_once(|| {
                let mut action: libc::sigaction = mem::zeroed();
                action.sa_sigaction = on_signal as extern "C" fn(c_int) as usize;
                action.sa_flags = libc::SA_RESTART;
                libc::sigaction(SIGNAL, &action, ptr::null_mut());
            });
            let (mut event, mut id): (libc::sigevent, libc::timer_t) = mem::zeroed();
            event.sigev_notify = libc::SIGEV_THREAD_ID;
            event.sigev_signo = SIGNAL;
            event.sigev_notify_thread_id = rustix::thread::gettid().as_raw_nonzero().get();
            if libc::timer_create(libc::CLOCK_THREAD_CPUTIME_ID, &mut event, &mut id) != 0 {
                return None;
            }
            let mut times: libc::itimerspec = mem::zeroed();
            (times.it_value.tv_nsec, times.it_interval.tv_nsec) = (PERIOD_NS, PERIOD_NS);
            libc::timer_settime(id, 0, &times, ptr::null_mut());
            Some(Timer(id))
        }
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        // SAFETY: `start` created it, and nothing else deletes it.
        unsafe { libc::timer_delete(self.0) };
    }
}

extern "C" fn on_signal(_: c_int) {
    // Printing a panic's backtrace can take seconds.
    let Some(call) = CALL.get().filter(|_| !thread::panicking()) else { return };
    CALL.set(Some(Watched { periods: call.periods + 1, ..call }));
    let cause = if call.stack_top.saturating_sub(stack_address()) > MAX_STACK_BYTES {
        "endless recursion: a call has used up its stack"
    } else if call.periods >= MAX_PERIODS {
        "endless loop: a call has not returned"
    } else {
        return;
    };
    // Inside the C library, the thread may hold a lock that the rest of this needs.
    let Some(frames) = Frames::of_interrupted_program() else { return };
    let why = format!("{cause} ({})", frames.place());
    REPORTER.with(|reporter| match reporter.get() {
        Some(report) => report(why),
        None => {
            _ = writeln!(io::stderr(), "the policy is stuck in an {why}");
            process::exit(1)
        }
    });
    loop {
        thread::park();
    }
}

/// The innermost addresses of a stack.
#[derive(Default)]
#[repr(C)]
struct Frames {
    addresses: [usize; MAX_FRAMES],
    len: usize,
}

unsafe extern "C" {
    /// The linker's bounds of this program's code.
    safe static __executable_start: u8;
    safe static etext: u8;

    fn _Unwind_Backtrace(
        visit: extern "C" fn(*mut c_void, &mut Frames) -> c_int,
        frames: &mut Frames,
    ) -> c_int;
    fn _Unwind_GetIPInfo(frame: *mut c_void, was_interrupted: &mut c_int) -> usize;
}

impl Frames {
    /// The frames that a signal has interrupted, unless it came in a shared library. This does not
    /// allocate, and unlike `std::backtrace` it does not walk all of a deep recursion.
    fn of_interrupted_program() -> Option<Frames> {
        extern "C" fn visit(frame: *mut c_void, frames: &mut Frames) -> c_int {
            let mut was_interrupted = 0;
            // SAFETY: the unwinder gives a frame that is valid during this call.
            let address = unsafe { _Unwind_GetIPInfo(frame, &mut was_interrupted) };
            if was_interrupted != 0 || frames.len > 0 {
                // A return address is just past its call.
                frames.addresses[frames.len] = address.saturating_sub((frames.len > 0).into());
                frames.len += 1;
            }
            (frames.len == MAX_FRAMES).into()
        }

        let mut frames = Frames::default();
        // SAFETY: `visit` has the type of a callback whose argument is `frames`.
        unsafe { _Unwind_Backtrace(visit, &mut frames) };
        let code = ptr::from_ref(&__executable_start).addr()..ptr::from_ref(&etext).addr();
        (frames.len == 0 || code.contains(&frames.addresses[0])).then_some(frames)
    }

    /// The innermost line that is not in the standard library or in this crate.
    fn place(&self) -> String {
        let start = ptr::from_ref(&__executable_start).addr();
        let offsets = self.addresses[..self.len].iter().map(|it| it.wrapping_sub(start));
        let mut addr2line = Command::new("addr2line");
        addr2line.args(["--inlines", &format!("--exe=/proc/{}/exe", process::id())]);
        let output = addr2line.args(offsets.map(|it| format!("{it:#x}"))).output();
        let lines = output.map(|it| String::from_utf8_lossy(&it.stdout).into_owned());
        let is_own = |line: &&str| {
            let foreign = ["/rustc/", "/rustlib/", "/wappa-sched/src/", "??"];
            !foreign.iter().any(|it| line.contains(it)) && !line.ends_with(":?")
        };
        let own = lines.iter().flat_map(|it| it.lines()).find(is_own);
        own.and_then(|it| it.split(" (").next()).unwrap_or("addr2line finds no line").into()
    }
}
