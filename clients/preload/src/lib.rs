//! `libwappa_preload.so`, which `wappa run` loads into unmodified programs. `docs/run.md` is the
//! user's view.
//!
//! The library defines many of libc's functions. Each either answers over a direct mount's rings or
//! *declines*, and then libc's own function runs with the same arguments. Declining is always
//! right, since the kernel serves the same files, so only plain cases are handled here.
//!
//! A file that was opened directly has a *placeholder*: a real descriptor that holds its number and
//! can do nothing. Before the kernel or another process could get to use it, it is *promoted*: the
//! same file, opened through the kernel, takes over the number for good. Duplicating promotes too,
//! so an offset is never shared here.
//!
//! From the outside in:
//!
//! - `entry` leads from a symbol to a function in `calls`, and on to libc. `arguments` gives the
//!   registers their types.
//! - `thread`, `signals` and `heap` make it safe to be called from a signal handler, a `vfork`
//!   child or a thread that gets cancelled.
//! - `places` finds the mount in `mounts` that a path leads into. `descriptors` holds each
//!   `open_file`, and `streams` each `DIR`.
//! - `process` has the lock around all that, and handles forks and the end of the direct path.
//!
//! Locks are taken in this order: the process, a descriptor or stream, a file's position, the heap.

#![cfg(all(target_os = "linux", target_env = "gnu", target_arch = "x86_64"))]

#[macro_use]
mod entry;

mod arguments;
mod calls;
mod descriptors;
mod heap;
mod mount_table;
mod mounts;
mod open_file;
mod own;
mod places;
mod process;
mod signals;
mod streams;
mod thread;

use std::sync::{LockResult, PoisonError};

use wappa_client::raw::Error::Declined;
use wappa_client::raw::{Errno, Error, Result};

/// The loader runs this. Other libraries' constructors may come first, and their calls are
/// declined.
#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = {
    extern "C" fn start() {
        entry::find_all_in_libc();
        // That library makes only raw system calls, and would hand placeholders to the kernel.
        if entry::find(c"io_uring_queue_init", None).is_none() {
            process::start();
        }
    }
    start
};

/// The error with this `errno`.
const fn os(code: i32) -> Error {
    Error::Os(Errno::new(code))
}

/// Declines unless this is a case that the library handles.
fn only_if(plain: bool) -> Result<()> {
    if plain { Ok(()) } else { Err(Declined) }
}

/// What to make of a failure in one of the library's own system calls.
trait Failure<T> {
    /// Libc's function gets to try, and to report in its own way.
    fn or_decline(self) -> Result<T>;
    /// The program's call fails.
    fn or_fail(self) -> Result<T>;
}

impl<T, E: Into<std::io::Error>> Failure<T> for std::result::Result<T, E> {
    fn or_decline(self) -> Result<T> {
        self.map_err(|_| Declined)
    }

    fn or_fail(self) -> Result<T> {
        self.map_err(|error| os(error.into().raw_os_error().unwrap_or(libc::EIO)))
    }
}

/// A panic ends the process, so no lock is ever found poisoned.
fn locked<Guard>(result: LockResult<Guard>) -> Guard {
    result.unwrap_or_else(PoisonError::into_inner)
}
