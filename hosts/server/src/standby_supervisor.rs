//! The process that takes the supervisor's place.
//!
//! It shares the supervisor's descriptor table, so the supervisor's death closes nothing, and no
//! server, client or tool loses its connection. It only waits for that death. Then it runs the server
//! program, with the [saved state](crate::succession) as standard input.
//!
//! Running a program gives it a table of its own. So it first leaves a fork with the old table, which
//! stands in until the new supervisor has a standby. When one standby replaces another, both exist for
//! a moment. Only the one that is *appointed* in the state's file takes over.

use std::ffi::{CString, OsString, c_char};
use std::fs::File;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::{env, io, process, ptr};

use anyhow::Result;
use rustix::fs::{Mode, OFlags, RawDir};
use rustix::process::getpid;
use rustix::thread::{Timespec, nanosleep};

use crate::child::Program;
use crate::link::readable;
use crate::process::Process;
use crate::succession::{RESUME, ROLE, STATE_BYTES};

/// The memory for a new program may be short for a while: 30 s in all.
const EXEC_ATTEMPTS: u32 = 600;
const EXEC_RETRY: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };

/// How many supervisors in a row may die before they have a standby of their own.
const MAX_FORKS: u32 = 20;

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
        let arguments = Words::new(program.command_line());
        // SAFETY: `stand_by` makes only system calls, and never returns.
        let Some(process) = (unsafe { fork() })? else {
            stand_by(&supervisor, state, &executable, [&arguments, &environment])
        };
        let standby =
            StandbySupervisor { process, _supervisor: supervisor, _executable: executable };
        appoint(state, standby.process.pid)?;
        Ok(standby)
    }
}

/// The fork that stands in for this supervisor's standby, when it has just taken over.
pub fn stand_in(state: BorrowedFd) -> Option<Process> {
    Process::open(appointed(state).filter(|&pid| pid != process::id())?).ok()
}

fn appoint(state: BorrowedFd, pid: u32) -> io::Result<()> {
    Ok(rustix::io::pwrite(state, &pid.to_le_bytes(), STATE_BYTES).map(drop)?)
}

fn appointed(state: BorrowedFd) -> Option<u32> {
    let mut bytes = [0; 4];
    rustix::io::pread(state, &mut bytes, STATE_BYTES).ok().map(|_| u32::from_le_bytes(bytes))
}

/// Starts a process that shares the descriptors. Returns `None` in that process.
///
/// # Safety
///
/// Other threads may have held locks, so the child must make only system calls. It must not return
/// to code that closes a descriptor.
unsafe fn fork() -> io::Result<Option<Process>> {
    let (flags, mut pidfd) = (libc::CLONE_FILES | libc::CLONE_PIDFD | libc::SIGCHLD, -1);
    // SAFETY: the kernel writes only `pidfd`, and the caller answers for the child.
    match unsafe {
        libc::syscall(libc::SYS_clone, flags as usize, 0usize, &raw mut pidfd, 0usize, 0usize)
    } {
        -1 => Err(io::Error::last_os_error()),
        0 => Ok(None),
        // SAFETY: the kernel has just made it for us.
        pid => Ok(Some(Process::new(pid as u32, unsafe { OwnedFd::from_raw_fd(pidfd) }))),
    }
}

impl Drop for StandbySupervisor {
    fn drop(&mut self) {
        self.process.end();
    }
}

fn stand_by(supervisor: &Process, state: BorrowedFd, executable: &File, words: [&Words; 2]) -> ! {
    let mut parent = None;
    for _ in 0..MAX_FORKS {
        let watched = parent.as_ref().unwrap_or(supervisor);
        while !readable([watched.as_fd()], None).is_ok_and(|[has_ended]| has_ended) {
            let _ = nanosleep(&EXEC_RETRY);
        }
        let pid = getpid().as_raw_pid().cast_unsigned();
        if appointed(state) != Some(pid) {
            break;
        }
        parent = Process::open(pid).ok();
        // SAFETY: the child goes on with this function.
        match parent.is_some().then(|| unsafe { fork() }) {
            Some(Ok(None)) => continue,
            Some(Ok(Some(child))) => _ = appoint(state, child.pid),
            _ => {}
        }
        take_over(state, executable, words);
        break;
    }
    // SAFETY: it runs none of the supervisor's code.
    unsafe { libc::_exit(1) }
}

/// Returns only if it fails.
fn take_over(state: BorrowedFd, executable: &File, words: [&Words; 2]) {
    let [arguments, environment] = words.map(|it| it.pointers.as_ptr());
    for _ in 0..EXEC_ATTEMPTS {
        if keep_all_open().and_then(|()| rustix::stdio::dup2_stdin(state)).is_ok() {
            // SAFETY: both are lists of strings that end with a null pointer.
            unsafe { libc::fexecve(executable.as_raw_fd(), arguments, environment) };
        }
        let _ = nanosleep(&EXEC_RETRY);
    }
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
