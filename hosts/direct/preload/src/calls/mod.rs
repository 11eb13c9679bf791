//! The table of system calls.
//!
//! A row lists a call's leading arguments, and optionally an action. If there is no action, or it
//! declines, any placeholder that an `Fd` or `Path` argument refers to is promoted, and the kernel
//! makes the call. An action that only prepares for the kernel therefore ends by declining. A call
//! with no row goes to the kernel untouched.

#![expect(non_upper_case_globals, reason = "libc names the system calls so")]

mod attributes;
mod control;
mod copying;
mod lifecycle;
mod listing;
mod names;
mod status;
mod sync;

use libc::*;

pub use self::listing::Listing;
pub use self::names::note_umask;
use crate::arguments::{Argument, Array, Buffer, Fd, Path, Pointer, Text};
use crate::descriptors::{self, with_file, with_file_to_change};
use crate::intercept::{self, Call, Thread, Verdict, signals};
use crate::open_file::At;
use crate::{Error, Result, paths, process};

type Vectors = Array<Buffer>;
type Stat = Pointer<stat>;
type Offset = Pointer<i64>;
type Bits = Pointer<u8>;

const SYS_cachestat: c_long = 451;
const SYS_lsm_set_self_attr: c_long = 460;
/// This call and later ones are unknown to the library, and may do anything with a descriptor.
const FIRST_UNKNOWN: c_long = SYS_mseal + 1;

macro_rules! table {
    ($call:ident; $($number:pat, ($($name:tt: $kind:ty),*) $(=> $action:expr)?;)*) => {
        pub fn serve($call: Call) -> Verdict {
            let outcome = match $call.number {
                $($number => (|| {
                    let _registers = &mut $call.arguments.into_iter();
                    // SAFETY: The table has the kinds that the kernel takes for this call.
                    $(let $name = unsafe { <$kind as Argument>::take(_registers) };)*
                    $(match Outcome::verdict($action) {
                        Verdict::Pass => {}
                        verdict => return Ok(verdict),
                    })?
                    let _registers = &mut $call.arguments.into_iter();
                    // SAFETY: As above.
                    $(<$kind as Argument>::hand_over(unsafe { <$kind as Argument>::take(_registers) })?;)*
                    Ok(Verdict::Pass)
                })(),)*
                _ => Ok(Verdict::Pass),
            };
            outcome.unwrap_or_else(verdict_of)
        }
    };
}

table! { call;
    // Data.
    SYS_read, (fd: Fd, buffer: Buffer) => with_file(fd, |it| it.read(&[buffer], At::Position));
    SYS_pread64, (fd: Fd, buffer: Buffer, at: i64) => with_file(fd, |it| it.read(&[buffer], At::Offset(at)));
    SYS_readv, (fd: Fd, parts: Vectors) => with_file(fd, |it| it.read(parts.get()?, At::Position));
    SYS_preadv, (fd: Fd, parts: Vectors, at: i64) => with_file(fd, |it| it.read(parts.get()?, At::Offset(at)));
    SYS_preadv2, (fd: Fd, parts: Vectors, at: i64, _: usize, flags: c_int)
        => with_file(fd, |it| it.read(parts.get()?, At::with_flags(at, flags)?));
    SYS_write, (fd: Fd, buffer: Buffer) => with_file_to_change(fd, |it| it.write(&[buffer], At::Position));
    SYS_pwrite64, (fd: Fd, buffer: Buffer, at: i64)
        => with_file_to_change(fd, |it| it.write(&[buffer], At::Offset(at)));
    SYS_writev, (fd: Fd, parts: Vectors) => with_file_to_change(fd, |it| it.write(parts.get()?, At::Position));
    SYS_pwritev, (fd: Fd, parts: Vectors, at: i64)
        => with_file_to_change(fd, |it| it.write(parts.get()?, At::Offset(at)));
    SYS_pwritev2, (fd: Fd, parts: Vectors, at: i64, _: usize, flags: c_int)
        => with_file_to_change(fd, |it| it.write(parts.get()?, At::with_flags(at, flags)?));
    SYS_lseek, (fd: Fd, offset: i64, whence: c_int) => control::seek(fd, offset, whence);
    SYS_ftruncate, (fd: Fd, len: i64) => with_file_to_change(fd, |it| it.set_len(len));
    SYS_fallocate, (fd: Fd, mode: c_int, at: i64, len: i64) => with_file_to_change(fd, |it| it.allocate(mode, at, len));
    SYS_copy_file_range, (from: Fd, source: Offset, to: Fd, target: Offset, len: usize, flags: c_uint)
        => copying::copy_range((from, source), (to, target), len, flags);
    SYS_fsync | SYS_fdatasync, (fd: Fd) => with_file(fd, |it| it.file.sync(call.number == SYS_fdatasync));
    SYS_sync, () => sync::all();
    SYS_syncfs, (fd: Fd) => sync::one(fd);
    SYS_fadvise64, (fd: Fd, _: i64, len: i64, advice: c_int) => control::advise(fd, len, advice);
    SYS_readahead, (fd: Fd) => control::read_ahead(fd);
    SYS_sync_file_range, (fd: Fd, at: i64, len: i64, flags: c_uint) => control::write_behind(fd, at, len, flags);
    SYS_getdents64, (fd: Fd, buffer: Buffer) => listing::read(fd, &buffer);

    // Names.
    SYS_open, (path: Path, flags: c_int, mode: c_uint) => names::open(AT_FDCWD, &path, flags, mode);
    SYS_openat, (dir: Fd, path: Path, flags: c_int, mode: c_uint) => names::open(dir, &path, flags, mode);
    SYS_creat, (path: Path, mode: c_uint) => names::open(AT_FDCWD, &path, O_CREAT | O_WRONLY | O_TRUNC, mode);
    SYS_mkdir, (path: Path, mode: c_uint) => names::mkdir(AT_FDCWD, &path, mode);
    SYS_mkdirat, (dir: Fd, path: Path, mode: c_uint) => names::mkdir(dir, &path, mode);
    SYS_unlink, (path: Path) => names::unlink(AT_FDCWD, &path, 0);
    SYS_unlinkat, (dir: Fd, path: Path, flags: c_int) => names::unlink(dir, &path, flags);
    SYS_rmdir, (path: Path) => names::unlink(AT_FDCWD, &path, AT_REMOVEDIR);
    SYS_rename, (from: Path, to: Path) => names::rename((AT_FDCWD, from), (AT_FDCWD, to), 0);
    SYS_renameat, (from_dir: Fd, from: Path, to_dir: Fd, to: Path) => names::rename((from_dir, from), (to_dir, to), 0);
    SYS_renameat2, (from_dir: Fd, from: Path, to_dir: Fd, to: Path, flags: c_uint)
        => names::rename((from_dir, from), (to_dir, to), flags);
    SYS_umask, (mask: c_uint) => note_umask(mask);
    SYS_chdir, (path: Path) => paths::change_directory(Path::hand_over(path), call);
    SYS_fchdir, (fd: Fd) => paths::change_directory(Fd::hand_over(fd), call);

    // Attributes.
    SYS_stat, (path: Path, out: Stat) => status::stat(AT_FDCWD, &path, &out, 0);
    SYS_lstat, (path: Path, out: Stat) => status::stat(AT_FDCWD, &path, &out, AT_SYMLINK_NOFOLLOW);
    SYS_fstat, (fd: Fd, out: Stat) => status::fstat(fd, &out);
    SYS_newfstatat, (dir: Fd, path: Path, out: Stat, flags: c_int) => status::stat(dir, &path, &out, flags);
    SYS_statx, (dir: Fd, path: Path, flags: c_int, wanted: c_uint, out: Pointer<statx>)
        => status::statx(dir, &path, flags, wanted, &out);
    SYS_access, (path: Path, rwx: c_int) => status::access(AT_FDCWD, &path, rwx, 0);
    SYS_faccessat, (dir: Fd, path: Path, rwx: c_int) => status::access(dir, &path, rwx, 0);
    SYS_faccessat2, (dir: Fd, path: Path, rwx: c_int, flags: c_int) => status::access(dir, &path, rwx, flags);
    SYS_readlink, (path: Path, out: Buffer) => status::read_link(&path, &out);
    SYS_readlinkat, (_: Fd, path: Path, out: Buffer) => status::read_link(&path, &out);
    SYS_fchmod, (fd: Fd, mode: c_uint) => attributes::chmod(fd, mode);
    SYS_fchown, (fd: Fd, uid: c_uint, gid: c_uint) => attributes::chown(fd, uid, gid);
    SYS_utimensat, (fd: Fd, path: Path, times: Pointer<[timespec; 2]>, flags: c_int)
        => attributes::set_times(fd, &path, &times, flags);
    SYS_fsetxattr, (fd: Fd, name: Text, value: Buffer, flags: c_int) => attributes::set_xattr(fd, &name, &value, flags);
    SYS_fgetxattr, (fd: Fd, name: Text, out: Buffer) => attributes::get_xattr(fd, &name, &out);
    SYS_flistxattr, (fd: Fd, out: Buffer) => attributes::list_xattrs(fd, &out);
    // The placeholder is on the same mount, so the kernel can answer without a promotion.
    SYS_fstatfs, (fd: Fd) => with_file(fd, |_| call.in_kernel());

    // Descriptors.
    SYS_close, (fd: Fd) => descriptors::close(fd);
    SYS_close_range, (first: c_uint, last: c_uint, flags: c_uint) => control::close_range(first, last, flags, call);
    SYS_dup2 | SYS_dup3, (from: Fd, to: Fd) => control::duplicate(from, to, call);
    SYS_fcntl, (fd: Fd, command: c_int, argument: c_int) => control::fcntl(fd, command, argument, call);
    SYS_ioctl, (fd: Fd, request: c_uint, argument: c_int) => control::ioctl(fd, request, argument);
    SYS_poll | SYS_ppoll, (watched: Pointer<pollfd>, count: c_uint) => control::before_poll(&watched, count);
    SYS_select | SYS_pselect6, (count: c_int, read: Bits, write: Bits, other: Bits)
        => control::before_select(count, [read, write, other]);
    SYS_sendmsg, (_: Fd, first: Pointer<mmsghdr>) => control::before_send(&first, 1);
    SYS_sendmmsg, (_: Fd, first: Pointer<mmsghdr>, count: c_uint) => control::before_send(&first, count);
    SYS_io_setup | SYS_io_uring_setup | SYS_io_uring_enter | SYS_io_uring_register, () => process::note_async_io();

    // Calls that always go to the kernel, after their arguments have been promoted.
    SYS_dup | SYS_flock | SYS_getdents | SYS_vmsplice | SYS_cachestat
        | SYS_fremovexattr | SYS_open_by_handle_at
        | SYS_finit_module | SYS_quotactl_fd | SYS_inotify_rm_watch | SYS_signalfd | SYS_signalfd4
        | SYS_timerfd_settime | SYS_timerfd_gettime | SYS_pidfd_send_signal
        | SYS_epoll_wait | SYS_epoll_pwait | SYS_epoll_pwait2
        | SYS_accept | SYS_accept4 | SYS_bind | SYS_connect | SYS_listen | SYS_shutdown
        | SYS_getsockname | SYS_getpeername | SYS_getsockopt | SYS_setsockopt
        | SYS_sendto | SYS_recvfrom | SYS_recvmsg | SYS_recvmmsg, (_: Fd);
    SYS_sendfile | SYS_tee | SYS_pidfd_getfd | SYS_kexec_file_load, (_: Fd, _: Fd);
    SYS_splice | SYS_epoll_ctl, (_: Fd, _: usize, _: Fd);
    SYS_mmap, (_: usize, _: usize, _: usize, _: usize, _: Fd);
    SYS_truncate | SYS_utime | SYS_utimes | SYS_statfs | SYS_getxattr | SYS_listxattr
        | SYS_swapon | SYS_acct | SYS_link | SYS_symlink | SYS_mknod, (_: Path);
    SYS_symlinkat, (_: Path, _: Fd);
    SYS_openat2 | SYS_mknodat | SYS_futimesat | SYS_name_to_handle_at
        | SYS_open_tree | SYS_fspick | SYS_inotify_add_watch, (_: Fd, _: Path);
    // Promoting a directory opens it, so do that before its permissions may forbid it.
    SYS_chmod | SYS_chown | SYS_lchown | SYS_setxattr | SYS_lsetxattr | SYS_removexattr, (path: Path)
        => names::before_permissions(AT_FDCWD, &path);
    SYS_fchmodat | SYS_fchmodat2 | SYS_fchownat, (dir: Fd, path: Path) => names::before_permissions(dir, &path);
    SYS_linkat, (_: Fd, _: Path, _: Fd);
    SYS_fanotify_mark, (_: Fd, _: usize, _: usize, _: Fd, _: Path);
    SYS_bpf | SYS_kcmp | SYS_perf_event_open | SYS_landlock_add_rule, () => descriptors::promote_all();

    // Threads and programs.
    SYS_fork, () => lifecycle::clone(0, 0, 0, call);
    SYS_vfork, () => lifecycle::clone((CLONE_VM | CLONE_VFORK) as u64, 0, 0, call);
    SYS_clone, (flags: c_uint, stack: usize, _: usize, _: usize, tls: usize)
        => lifecycle::clone((flags & !(CSIGNAL as c_uint)).into(), stack as u64, tls as u64, call);
    SYS_clone3, (arguments: Pointer<[u64; 8]>) => lifecycle::clone3(&arguments, call);
    SYS_execve, (path: Path) => lifecycle::exec(AT_FDCWD, path);
    SYS_execveat, (dir: Fd, path: Path) => lifecycle::exec(dir, path);
    SYS_exit, (status: c_int) => Thread::current().exit(status);
    SYS_rt_sigaction, (signal: c_int, new: Pointer<signals::Action>, old: Pointer<signals::Action>, size: usize)
        => signals::sigaction(signal, new, old, size);
    SYS_rt_sigprocmask, (how: c_int, new: Pointer<u64>, old: Pointer<u64>) => signals::sigprocmask(how, new, old);
    SYS_sigaltstack, (new: Pointer<stack_t>) => signals::before_sigaltstack(new);
    SYS_mprotect | SYS_pkey_mprotect, (start: usize, len: usize, rights: c_int) => intercept::before_mprotect(start, len, rights);

    // The process's ids, limits and namespaces.
    SYS_setuid | SYS_setfsuid | SYS_setgid | SYS_setfsgid, () => lifecycle::before_ids(call, 1);
    SYS_setreuid | SYS_setregid, () => lifecycle::before_ids(call, 2);
    SYS_setresuid | SYS_setresgid, () => lifecycle::before_ids(call, 3);
    SYS_setrlimit, (resource: c_uint, new: usize) => lifecycle::before_limit(resource, new);
    SYS_prlimit64, (_: c_int, resource: c_uint, new: usize) => lifecycle::before_limit(resource, new);
    SYS_prctl | SYS_arch_prctl | SYS_ptrace, (option: c_int) => lifecycle::before_option(call.number, option);
    SYS_mount | SYS_umount2 | SYS_move_mount | SYS_mount_setattr | SYS_fsconfig, () => process::disconnect();
    SYS_setgroups | SYS_capset | SYS_chroot | SYS_pivot_root | SYS_unshare | SYS_setns
        | SYS_landlock_restrict_self | SYS_lsm_set_self_attr, () => process::end();
    // The rings and caches would count against the limit on locked memory.
    SYS_mlockall, () => process::end();
    SYS_seccomp | SYS_rt_sigreturn, () => intercept::stop();
    FIRST_UNKNOWN.., () => descriptors::promote_all();
}

/// The types that an action may return.
trait Outcome {
    fn verdict(self) -> Verdict;
}

impl Outcome for Verdict {
    fn verdict(self) -> Verdict {
        self
    }
}

/// An action without a result only prepares for the kernel.
impl Outcome for () {
    fn verdict(self) -> Verdict {
        Verdict::Pass
    }
}

impl Outcome for Result<()> {
    fn verdict(self) -> Verdict {
        self.map(|()| 0usize).verdict()
    }
}

impl Outcome for Result<usize> {
    fn verdict(self) -> Verdict {
        self.map_or_else(verdict_of, |value| Verdict::Return(value as isize))
    }
}

impl Outcome for Result<Verdict> {
    fn verdict(self) -> Verdict {
        self.unwrap_or_else(verdict_of)
    }
}

fn verdict_of(error: Error) -> Verdict {
    match error {
        Error::Os(errno) => Verdict::Return(-errno.code() as isize),
        Error::Declined => Verdict::Pass,
    }
}
