//! Finding the watches of inotify and fanotify, of which FUSE tells nothing.
//!
//! Before the kernel adds a watch it checks the caller's permission, and on a shared mount it asks
//! for the attributes to do so. `/proc` then shows which call the caller is in.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use wappa::Ino;

use crate::Core;

/// With more descriptors than this, assuming a watcher is cheaper than looking for one.
const MAX_DESCRIPTORS: u64 = 256;

/// Who may be about to watch an inode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Watcher {
    /// Its watches can be looked up.
    Thread(u32),
    /// One that the server may not look at.
    Hidden,
}

impl Watcher {
    /// Judges a thread that has asked for attributes, by the system call that it is in, if known.
    pub fn behind(thread: u32, system_call: Option<i64>) -> Option<Watcher> {
        let is_watcher = match system_call {
            Some(number) => matches!(number, libc::SYS_inotify_add_watch | libc::SYS_fanotify_mark),
            // Yama hides the call, but not the descriptors.
            None => {
                let process = Path::new("/proc").join(thread.to_string());
                if fs::read_link(process.join("cwd")).is_err() {
                    return Some(Watcher::Hidden);
                }
                fs::metadata(process.join("fd")).is_ok_and(|it| it.size() > MAX_DESCRIPTORS)
                    || notification_groups(&process).next().is_some()
            }
        };
        is_watcher.then_some(Watcher::Thread(thread))
    }
}

/// The `fdinfo` of each of a process's descriptors of inotify and fanotify.
fn notification_groups(process: &Path) -> impl Iterator<Item = PathBuf> {
    let descriptors = fs::read_dir(process.join("fd")).into_iter().flatten().flatten();
    let is_group = |link: PathBuf| {
        link == Path::new("anon_inode:inotify") || link == Path::new("anon_inode:[fanotify]")
    };
    descriptors
        .filter(move |it| fs::read_link(it.path()).is_ok_and(is_group))
        .map(|it| process.join("fdinfo").join(it.file_name()))
}

impl Core {
    /// The mount's inodes that have a watch, each with a process that has it. This reads much of
    /// `/proc`.
    pub fn watched_inodes(&self) -> HashMap<Ino, u32> {
        let mut watched = HashMap::new();
        for process in fs::read_dir("/proc").into_iter().flatten().flatten() {
            let Some(pid) = process.file_name().to_str().and_then(|it| it.parse().ok()) else {
                continue;
            };
            for info in notification_groups(&process.path()).flat_map(fs::read_to_string) {
                let inodes =
                    info.lines().filter_map(|line| watched_inode(line, &self.device_number));
                watched.extend(inodes.map(|ino| (ino, pid)));
            }
        }
        watched
    }
}

/// `device` is `MAJOR:MINOR`.
fn watched_inode(line: &str, device: &str) -> Option<Ino> {
    let field =
        |key| u64::from_str_radix(line.split(' ').find_map(|it| it.strip_prefix(key))?, 16).ok();
    let number = field("sdev:")?;
    field("ino:").filter(|_| device == format!("{}:{}", number >> 20, number & 0xf_ffff)).map(Ino)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_watch_is_known_by_its_device_and_inode() {
        let line = "inotify wd:1 ino:1f sdev:700002 mask:100 ignored_mask:0";
        assert_eq!(watched_inode(line, "7:2"), Some(Ino(31)));
        assert_eq!(watched_inode(line, "0:2"), None);
        assert_eq!(watched_inode("ino:\t1057", "7:2"), None);
    }
}
