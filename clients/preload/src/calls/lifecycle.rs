//! Starting programs, and changing what the process is. `fork` itself is in `process`.

use std::arch::naked_asm;
use std::ffi::{c_int, c_uint};

use rustix::process::{getgid, getuid};

use crate::arguments::Path;
use crate::descriptors::{self, promote_all, promote_inherited};
use crate::entry::Call;
use crate::places::promote_named;
use crate::thread::{self, Thread};
use crate::{Result, only_if, process};

interpose! {
    fn execl | execle | execlp | execv | execve | execvp | execvpe(program: Path) {
        promote_named(&program);
        promote_inherited();
    }

    fn fexecve | execveat(fd: c_int) {
        descriptors::promote(fd);
        promote_inherited();
    }

    fn system | popen | wordexp() {
        promote_inherited();
    }

    // An action may duplicate a descriptor that would close on exec.
    fn posix_spawn | posix_spawnp | pidfd_spawn | pidfd_spawnp(
        _: usize, program: Path, actions: usize,
    ) {
        promote_named(&program);
        if actions == 0 { promote_inherited() } else { promote_all() }
    }

    // This is behind `pthread_atfork`, which other libraries' constructors may call before ours
    // runs.
    fn __register_atfork() {
        process::handle_forks();
    }

    // Unlike `fork`, this runs no handlers.
    fn _Fork(call: Call) -> Result<c_int> {
        only_if(process::lock_for_fork())?;
        let child = call.checked_in_libc();
        process::unlock_after_fork(matches!(child, Ok(0)));
        child
    }

    // `make` and others set the ids that they have already.
    fn setuid | seteuid | setfsuid(id: c_uint) {
        end_unless_all(getuid().as_raw(), &[id]);
    }

    fn setreuid(real: c_uint, effective: c_uint) {
        end_unless_all(getuid().as_raw(), &[real, effective]);
    }

    fn setresuid(real: c_uint, effective: c_uint, saved: c_uint) {
        end_unless_all(getuid().as_raw(), &[real, effective, saved]);
    }

    fn setgid | setegid | setfsgid(id: c_uint) {
        end_unless_all(getgid().as_raw(), &[id]);
    }

    fn setregid(real: c_uint, effective: c_uint) {
        end_unless_all(getgid().as_raw(), &[real, effective]);
    }

    fn setresgid(real: c_uint, effective: c_uint, saved: c_uint) {
        end_unless_all(getgid().as_raw(), &[real, effective, saved]);
    }

    // A child of `clone` may share anything with its parent, and runs no handlers.
    fn setgroups | initgroups | capset | chroot | pivot_root | unshare | setns | clone | __clone() {
        process::end();
    }

    fn prctl(option: c_int) {
        before_prctl(option);
    }

    fn setrlimit | setrlimit64(resource: c_uint, new: usize) {
        before_limit(resource, new);
    }

    fn prlimit | prlimit64(_: c_int, resource: c_uint, new: usize) {
        before_limit(resource, new);
    }

    fn mount | umount | umount2 | move_mount | mount_setattr() {
        before_mounting();
    }
}

fn end_unless_all(present: c_uint, new: &[c_uint]) {
    if new.iter().any(|&id| id != present && id != c_uint::MAX) {
        process::end();
    }
}

/// A process that confines itself may forbid the calls that the library makes.
pub fn before_prctl(option: c_int) {
    if option == libc::PR_SET_SECCOMP {
        process::end();
    }
}

pub fn before_limit(resource: c_uint, new: usize) {
    if resource == libc::RLIMIT_FSIZE && new != 0 {
        process::end();
    }
}

/// Open files make a mount busy, and the next path must see the new table however soon it comes.
pub fn before_mounting() {
    if let Ok(mut process) = process::exclusive() {
        process.let_go();
    }
}

/// The child overwrites the stack, so the return address waits in a register, as it does in libc.
#[unsafe(naked)]
#[unsafe(no_mangle)]
extern "C" fn vfork() -> c_int {
    naked_asm!(
        "push rax",
        "call {before}",
        "pop rax",
        "pop rsi",
        "mov eax, {number}",
        "syscall",
        "push rsi",
        "mov edi, eax",
        "jmp {after}",
        number = const libc::SYS_vfork,
        before = sym before_vfork,
        after = sym after_vfork,
    )
}

#[unsafe(naked)]
#[unsafe(no_mangle)]
extern "C" fn __vfork() -> c_int {
    naked_asm!("jmp {}", sym vfork)
}

/// The child may use any descriptor, and cannot promote it.
extern "C" fn before_vfork() {
    let thread = Thread::current();
    if !thread.is_inside() && !thread.is_vfork_child() {
        thread.enter();
        promote_all();
        thread.leave();
    }
}

extern "C" fn after_vfork(result: c_int) -> c_int {
    if result < 0 {
        thread::set_errno(-result);
        return -1;
    }
    Thread::current().return_from_vfork(result == 0);
    result
}
