//! What is installed on this machine: programs, and the kernel's file systems.

use std::path::PathBuf;
use std::{env, fs};

use anyhow::{Context, Result};
use rustix::fs::Access;

/// An ordinary user's `PATH` lacks these.
const ADMINISTRATORS_DIRS: [&str; 2] = ["/usr/sbin", "/sbin"];

/// Finds a program on the `PATH` or among the administrator's.
pub fn program(name: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_else(|| "/usr/bin".into());
    let dirs = env::split_paths(&path).chain(ADMINISTRATORS_DIRS.map(PathBuf::from));
    let runs = |file: &PathBuf| file.is_file() && rustix::fs::access(file, Access::EXEC_OK).is_ok();
    dirs.map(|dir| dir.join(name)).find(runs)
}

/// A type of file system that the kernel has.
pub struct FileSystemType {
    /// Whether it is mounted from a block device.
    pub needs_device: bool,
}

/// The type `name`, if it is built into the kernel or its module is loaded.
pub fn file_system(name: &str) -> Result<Option<FileSystemType>> {
    let known = fs::read_to_string("/proc/filesystems").context("cannot read /proc/filesystems")?;
    let mut known = known.lines().filter_map(|line| line.split_once('\t'));
    let found = known.find(|(_, listed)| *listed == name);
    Ok(found.map(|(mark, _)| FileSystemType { needs_device: mark != "nodev" }))
}
