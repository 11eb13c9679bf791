//! Calls that start threads and programs, or that change the process's ids, limits and options.

use std::ffi::{c_int, c_uint};
use std::os::fd::RawFd;

use libc::*;

use crate::arguments::{Argument, Path, Pointer};
use crate::intercept::{self, Call, Verdict};
use crate::{Declined, Result, descriptors, process};

const ARCH_SET_FS: c_int = 0x1002;
const CLONE_INTO_CGROUP: u64 = 1 << 33;
const CLONE_CLEAR_SIGHAND: u64 = 1 << 32;

/// The `clone` flags that change nothing that the library relies on.
const HARMLESS: u64 = CLONE_INTO_CGROUP
    | (CLONE_CHILD_CLEARTID
        | CLONE_CHILD_SETTID
        | CLONE_PARENT_SETTID
        | CLONE_PIDFD
        | CLONE_SYSVSEM) as u64;
const THREAD: u64 =
    (CLONE_FILES | CLONE_FS | CLONE_SETTLS | CLONE_SIGHAND | CLONE_THREAD | CLONE_VM) as u64;
const VFORK: u64 = (CLONE_VFORK | CLONE_VM) as u64;

pub fn clone3(arguments: &Pointer<[u64; 8]>, call: Call) -> Result<Verdict> {
    let [flags, _, _, _, _, stack, _, tls] = arguments.read()?;
    clone(flags, stack, tls, call)
}

pub fn clone(flags: u64, stack: u64, tls: u64, call: Call) -> Result<Verdict> {
    match flags & !HARMLESS {
        0 if stack == 0 => Ok(Verdict::Return(process::fork(call)? as isize)),
        THREAD if is_of_libc(tls) => Ok(intercept::start_thread()),
        flags if flags & !CLONE_CLEAR_SIGHAND == VFORK => {
            // The child may use any descriptor, and cannot promote it.
            descriptors::promote_all();
            Ok(intercept::vfork())
        }
        _ => {
            intercept::stop();
            Err(Declined)
        }
    }
}

/// Whether `tls` is a thread control block of libc's, whose first and third words point to itself.
/// Only such threads have room for the library's thread-local variable.
fn is_of_libc(tls: u64) -> bool {
    // SAFETY: It is only read, and a fault is caught.
    let block = unsafe { Pointer::<[u64; 3]>::take(&mut [tls as usize].into_iter()) };
    block.read().is_ok_and(|[first, _, third]| first == tls && third == tls)
}

pub fn exec(dir: RawFd, path: Path) -> Result<Verdict> {
    descriptors::hand_over(dir)?;
    Path::hand_over(path)?;
    descriptors::promote_inherited();
    Ok(Verdict::PassAndReenter)
}

/// Ends the direct path before a call that sets `count` user or group ids, unless they stay the
/// same. `make` and others often set the ids that they already have.
pub fn before_ids(call: Call, count: usize) {
    let present = match call.number {
        SYS_setuid | SYS_setfsuid | SYS_setreuid | SYS_setresuid => {
            rustix::process::getuid().as_raw()
        }
        _ => rustix::process::getgid().as_raw(),
    };
    if call.arguments[..count].iter().any(|&id| ![present, c_uint::MAX].contains(&(id as c_uint))) {
        process::end();
    }
}

pub fn before_limit(resource: c_uint, new: usize) {
    match resource {
        RLIMIT_FSIZE if new != 0 => process::end(),
        // A promotion needs a free descriptor below the limit, so promote before the limit changes.
        RLIMIT_NOFILE if new != 0 => process::disconnect(),
        // A mapping of the image would count against the limit.
        RLIMIT_AS if new != 0 => process::disconnect(),
        _ => {}
    }
}

pub fn before_option(number: c_long, option: c_int) {
    const TRACE_ME: c_int = PTRACE_TRACEME as c_int;
    match (number, option) {
        (SYS_prctl, PR_SET_TSC | PR_SET_MM) => process::end(),
        (SYS_prctl, PR_SET_SECCOMP | intercept::PR_SET_SYSCALL_USER_DISPATCH)
        | (SYS_arch_prctl, ARCH_SET_FS)
        | (SYS_ptrace, TRACE_ME) => intercept::stop(),
        _ => {}
    }
}
