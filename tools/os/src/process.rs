//! This process and others, as `/proc` describes them.
//!
//! A process's name may be any bytes. `procfs` allows for that in `stat`, but not in `status`.

use std::fs::{self, Metadata};
use std::iter;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::parent_id;
use std::path::PathBuf;

use procfs::ProcResult;
use procfs::process::{MMPermissions, MMapPath, Process, Stat};
use rustix::fs::{major, minor};
use wappa::{Caller, Context};

/// The context for a call that this process makes on its own behalf, not for an application.
pub fn own_context() -> Context<'static> {
    let (uid, gid) = (rustix::process::geteuid(), rustix::process::getegid());
    Context::current(Caller::new(uid.as_raw(), gid.as_raw(), std::process::id()))
}

/// The link in `/proc` that leads to the open `file`, even after that has been renamed or removed.
pub fn fd_path(file: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_fd().as_raw_fd()).into()
}

/// The directory of a process in `/proc`.
pub fn open(pid: u32) -> ProcResult<Process> {
    Process::new(pid.cast_signed())
}

/// The name, state, parent and exit status of a process, unless it is gone or hidden.
pub fn stat(pid: u32) -> Option<Stat> {
    open(pid).and_then(|process| process.stat()).ok()
}

/// The name of a process, as `ps` shows it.
pub fn name(pid: u32) -> Option<String> {
    Some(stat(pid)?.comm)
}

/// Whether a thread can be seen, and has no fatal signal pending. The kernel shows each as `SIGKILL`.
pub fn will_live(tid: u32) -> bool {
    stat(tid).is_some_and(|stat| stat.signal & 1 << (libc::SIGKILL - 1) == 0)
}

/// Whether a debugger is attached to a process.
pub fn is_traced(pid: u32) -> bool {
    let status = fs::read(format!("/proc/{pid}/status")).unwrap_or_default();
    let mut lines = status.split(|&byte| byte == b'\n');
    lines.find_map(|line| line.strip_prefix(b"TracerPid:\t")).is_some_and(|tracer| tracer != b"0")
}

/// Takes the pages of code out of this process's resident set. Those that it still uses come back
/// from the page cache.
pub fn unmap_resident_code() -> ProcResult<()> {
    for map in Process::myself()?.maps()? {
        if map.perms.contains(MMPermissions::EXECUTE) && matches!(map.pathname, MMapPath::Path(_)) {
            let (start, end) = (map.address.0 as usize, map.address.1 as usize);
            // SAFETY: code that is mapped from a file has never been written, so it reads the same
            // afterwards.
            unsafe { libc::madvise(start as *mut _, end - start, libc::MADV_DONTNEED) };
        }
    }
    Ok(())
}

/// Whether an ancestor of this process holds an exclusive `flock` on `file`.
pub(crate) fn is_locked_by_ancestor(file: &Metadata) -> bool {
    let inode = format!("{:02x}:{:02x}:{}", major(file.dev()), minor(file.dev()), file.ino());
    let is_the_lock = |line: &str| {
        let words = Vec::from_iter(line.split_whitespace());
        matches!(words[..], ["lock:", _, "FLOCK", _, "WRITE", _, on, ..] if on == inode)
    };
    let descriptors = |pid| fs::read_dir(format!("/proc/{pid}/fdinfo")).into_iter().flatten();
    iter::successors(Some(parent_id()), |&pid| stat(pid)?.ppid.try_into().ok())
        .flat_map(descriptors)
        .filter_map(|descriptor| fs::read_to_string(descriptor.ok()?.path()).ok())
        .any(|info| info.lines().any(is_the_lock))
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn a_name_need_not_be_utf8() {
        let mut shell = Command::new("sh");
        shell.args(["-c", r"printf 'a) \377' >/proc/self/comm; echo; read line"]);
        let mut child = shell.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        child.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
        assert_eq!(name(child.id()).unwrap(), "a) \u{fffd}");
        assert_eq!(stat(child.id()).unwrap().ppid.cast_unsigned(), std::process::id());
        child.wait().unwrap();
    }
}
