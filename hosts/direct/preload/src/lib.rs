//! `libwappa_preload.so`, which `wappa run` loads into unmodified programs. `docs/guides/run.md` is
//! the user's view.
//!
//! The library sees every system call of the process. It either answers the call through a direct
//! mount's rings, or *declines* it, and then the kernel gets the same call. Declining is always
//! correct, since the kernel serves the same files. So only the plain cases are handled here.
//!
//! A file that was opened directly is represented by a *placeholder*: an `O_PATH` descriptor of the
//! mount's root, which reserves the descriptor's number and keeps the mount busy. Before the kernel
//! or another process could use that descriptor, it is *promoted*: the same file is opened through
//! the kernel, and takes over the number for good. Duplicating a descriptor promotes it too, so the
//! library never has to share a file offset.
//!
//! The modules, from the outside in:
//!
//! - `intercept` leads from a `syscall` instruction to `calls`, and back.
//! - `calls` has the table of system calls. `arguments` gives the registers their types.
//! - `paths` finds which of the `mounts` a path leads into. `descriptors` holds each `open_file`.
//! - `process` has the lock around all of that, and ends the direct path.
//! - `image` says when files may be read from a mount's image.
//!
//! Lock order: the process, a descriptor, its position, the signal actions, the rewriter, the heap.

#![cfg(all(target_os = "linux", target_env = "gnu", target_arch = "x86_64"))]

mod arguments;
mod calls;
mod descriptors;
mod heap;
mod image;
mod intercept;
mod mount_table;
mod mounts;
mod open_file;
mod paths;
mod proc_files;
mod process;

use std::ffi::c_char;
use std::sync::{LockResult, PoisonError};

use wappa_client::raw::Error::Declined;
use wappa_client::raw::{Errno, Error, Result};

use crate::proc_files::Status;

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = {
    extern "C" fn constructor() {
        let _ = start();
    }
    constructor
};

fn start() -> Result<()> {
    let status = Status::of("self")?;
    only_if(status.number("Threads", 10)? == 1 && status.number("TracerPid", 10)? == 0)?;
    // A seccomp filter may kill the process for one of the library's calls. The filters that pid 1
    // has too are the container's, and those do not.
    let filters = |status: &Status| status.number("Seccomp_filters", 10).unwrap_or(0);
    only_if(filters(&status) == 0 || filters(&status) == filters(&Status::of("1")?))?;
    calls::note_umask(status.number("Umask", 8)? as u32);
    intercept::start(status.number("SigCgt", 16)?)
}

/// AddressSanitizer refuses to start unless it is the first library, in case another library
/// defines the functions that it wraps. This one defines none, so the check is switched off.
#[unsafe(no_mangle)]
extern "C" fn __asan_default_options() -> *const c_char {
    c"verify_asan_link_order=0".as_ptr()
}

/// The error with this `errno`.
const fn os(code: i32) -> Error {
    Error::Os(Errno::new(code))
}

/// Declines unless this is a case that the library handles.
fn only_if(plain: bool) -> Result<()> {
    if plain { Ok(()) } else { Err(Declined) }
}

/// Converts the failure of one of the library's own system calls.
trait Failure<T> {
    /// Declines, so that the kernel gets the program's call.
    fn or_decline(self) -> Result<T>;
    /// Fails the program's call with the same error.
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
