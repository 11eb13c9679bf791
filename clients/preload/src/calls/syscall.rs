//! Libc's `syscall`, through which programs make the calls that libc lacks or once lacked.
//!
//! None of them is served directly. They get the same care as libc's functions for them.

#![expect(non_upper_case_globals, reason = "libc names the system calls so")]

use std::ffi::{c_int, c_uint};

use libc::*;

use super::{control, lifecycle, names};
use crate::descriptors::{self, promote};
use crate::entry::Call;
use crate::{Declined, Result, places, process};

interpose! {
    fn syscall(number: i64, a: usize, b: usize, c: usize, call: Call) -> Result<c_int> {
        match number {
            SYS_futex | SYS_gettid | SYS_getrandom | SYS_membarrier => {}

            SYS_close => return descriptors::close(a as c_int).map(|()| 0),
            SYS_close_range => {
                return control::close_range(a as c_uint, b as c_uint, c as c_uint, call);
            }
            SYS_dup2 | SYS_dup3 => return control::duplicate(a as c_int, b as c_int, call),
            SYS_fcntl => return control::fcntl(a as c_int, b as c_int, c as c_int),
            SYS_chdir | SYS_fchdir => return places::change_directory(|| call.checked_in_libc()),
            SYS_umask => return names::set_umask(a as c_uint, call),

            SYS_execve | SYS_execveat | SYS_sendmsg | SYS_sendmmsg | SYS_poll | SYS_ppoll
            | SYS_select | SYS_pselect6 => descriptors::promote_all(),
            SYS_mount | SYS_umount2 | SYS_move_mount | SYS_mount_setattr => {
                lifecycle::before_mounting();
            }
            SYS_prctl => lifecycle::before_prctl(a as c_int),
            SYS_setrlimit => lifecycle::before_limit(a as c_uint, b),
            SYS_prlimit64 => lifecycle::before_limit(b as c_uint, c),

            SYS_setuid | SYS_setreuid | SYS_setresuid | SYS_setfsuid | SYS_setgid | SYS_setregid
            | SYS_setresgid | SYS_setfsgid | SYS_setgroups | SYS_capset | SYS_chroot
            | SYS_pivot_root | SYS_unshare | SYS_setns | SYS_seccomp | SYS_landlock_restrict_self
            | SYS_fork | SYS_clone | SYS_clone3 => process::end(),
            // From now on descriptors reach the kernel in memory, where the library does not look.
            SYS_io_setup | SYS_io_uring_setup => process::end(),

            // To take another number for a descriptor only costs that file its speed.
            _ => call.registers[1..].iter().for_each(|&argument| promote(argument as c_int)),
        }
        Err(Declined)
    }
}
