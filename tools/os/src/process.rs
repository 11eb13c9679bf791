//! This process and others, as `/proc` describes them.
//!
//! A process's name may be any bytes, so these files are never required to be UTF-8.

use std::fs::{self, Metadata};
use std::iter;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::parent_id;
use std::path::PathBuf;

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

/// The name of a process, as `ps` shows it.
pub fn name(pid: u32) -> Option<String> {
    let name = fs::read(format!("/proc/{pid}/comm")).ok()?;
    Some(String::from_utf8_lossy(name.strip_suffix(b"\n")?).into_owned())
}

/// One field of `/proc/PID/status`, such as `State`.
pub fn status_field(pid: u32, field: &str) -> Option<String> {
    let status = fs::read(format!("/proc/{pid}/status")).ok()?;
    let value = |line: &str| Some(line.strip_prefix(field)?.strip_prefix(":\t")?.to_owned());
    String::from_utf8_lossy(&status).lines().find_map(value)
}

/// Whether an ancestor of this process holds an exclusive `flock` on `file`.
pub(crate) fn is_locked_by_ancestor(file: &Metadata) -> bool {
    let inode = format!("{:02x}:{:02x}:{}", major(file.dev()), minor(file.dev()), file.ino());
    let is_the_lock = |line: &str| {
        let words = Vec::from_iter(line.split_whitespace());
        matches!(words[..], ["lock:", _, "FLOCK", _, "WRITE", _, on, ..] if on == inode)
    };
    let descriptors = |pid| fs::read_dir(format!("/proc/{pid}/fdinfo")).into_iter().flatten();
    iter::successors(Some(parent_id()), |&pid| status_field(pid, "PPid")?.parse().ok())
        .flat_map(descriptors)
        .filter_map(|descriptor| fs::read_to_string(descriptor.ok()?.path()).ok())
        .any(|info| info.lines().any(is_the_lock))
}
