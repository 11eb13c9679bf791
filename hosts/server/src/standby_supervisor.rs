//! The process that takes the supervisor's place.
//!
//! It shares the supervisor's descriptor table, so the supervisor's death closes nothing, and no
//! server, client or tool loses its connection. It only waits for that death. Then it runs the server
//! program, with the [saved state](crate::succession) as standard input.

use std::ffi::{CString, OsString, c_char};
use std::fs::File;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::{env, io, process, ptr};

use anyhow::Result;
use rustix::fs::{Mode, OFlags, RawDir};
use rustix::thread::{Timespec, nanosleep};

use crate::child::Program;
use crate::link::readable;
use crate::process::Process;
use crate::succession::{RESUME, ROLE};

/// The memory for a new program may be short for a while: 30 s in all.
const EXEC_ATTEMPTS: u32 = 600;
const EXEC_RETRY: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };

/// Dropping this ends the process.
pub struct StandbySupervisor {
    pub process: Process,
    /// The descriptors that it uses.
    _supervisor: Process,
    _executable: File,
}

/// Strings as `exec` takes them.
struct Words {
    _owned: Vec<CString>,
    pointers: Vec<*const c_char>,
}

impl Words {
    fn new(words: impl IntoIterator<Item = OsString>) -> Words {
        let owned = Vec::from_iter(words.into_iter().flat_map(|it| CString::new(it.into_vec())));
        let pointers = owned.iter().map(|it| it.as_ptr()).chain([ptr::null()]).collect();
        Words { _owned: owned, pointers }
    }
}

impl StandbySupervisor {
    /// `state` must stay open for as long as this lasts.
    pub fn start(program: &Program, state: BorrowedFd) -> Result<StandbySupervisor> {
        let (supervisor, executable) = (Process::open(process::id())?, program.open()?);
        let variables =
            env::vars_os().filter(|it| it.0 != ROLE).chain([(ROLE.into(), RESUME.into())]);
        let environment = Words::new(variables.map(|it| [it.0, it.1].join("=".as_ref())));
        let (arguments, mut pidfd) = (Words::new(program.command_line()), -1);
        let flags = libc::c_long::from(libc::CLONE_FILES | libc::CLONE_PIDFD | libc::SIGCHLD);
        // SAFETY: this is a fork. Other threads may have held locks, so the child makes only system
        // calls. It never returns, and so closes none of the descriptors that it shares.
        match unsafe {
            libc::syscall(libc::SYS_clone, flags, 0usize, &raw mut pidfd, 0usize, 0usize)
        } {
            -1 => Err(io::Error::last_os_error().into()),
            0 => stand_by(&supervisor, state, &executable, [&arguments, &environment]),
            pid => Ok(StandbySupervisor {
                // SAFETY: the kernel has just made it for us.
                process: Process::new(pid as u32, unsafe { OwnedFd::from_raw_fd(pidfd) }),
                _supervisor: supervisor,
                _executable: executable,
            }),
        }
    }
}

impl Drop for StandbySupervisor {
    fn drop(&mut self) {
        self.process.end();
    }
}

fn stand_by(supervisor: &Process, state: BorrowedFd, executable: &File, words: [&Words; 2]) -> ! {
    while !readable([supervisor.as_fd()], None).is_ok_and(|[has_ended]| has_ended) {
        let _ = nanosleep(&EXEC_RETRY);
    }
    let [arguments, environment] = words.map(|it| it.pointers.as_ptr());
    for _ in 0..EXEC_ATTEMPTS {
        if keep_all_open().and_then(|()| rustix::stdio::dup2_stdin(state)).is_ok() {
            // SAFETY: both are lists of strings that end with a null pointer.
            unsafe { libc::fexecve(executable.as_raw_fd(), arguments, environment) };
        }
        let _ = nanosleep(&EXEC_RETRY);
    }
    // SAFETY: it runs none of the supervisor's code.
    unsafe { libc::_exit(1) }
}

/// Lets all descriptors survive `exec`.
fn keep_all_open() -> rustix::io::Result<()> {
    let dir = rustix::fs::open(c"/proc/self/fd", OFlags::DIRECTORY, Mode::empty())?;
    let mut buffer = [MaybeUninit::uninit(); 4096];
    let mut entries = RawDir::new(dir, &mut buffer);
    while let Some(entry) = entries.next() {
        if let Some(number) = entry?.file_name().to_str().ok().and_then(|it| it.parse().ok()) {
            // SAFETY: this only changes a flag.
            unsafe { libc::fcntl(number, libc::F_SETFD, 0) };
        }
    }
    Ok(())
}
