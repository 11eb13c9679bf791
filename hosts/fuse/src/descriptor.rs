//! The open file through which an ioctl came.
//!
//! The kernel passes an ioctl on from a read-only mount too, and does not say from which mount it
//! is. So the server looks that up in `/proc`.

use std::fs;

use wappa::host::Descriptor;
use wappa::{Errno, Ino, OpenFlags, Result};

pub struct CallersFile<'a> {
    /// The volume's device number, as `MAJOR:MINOR`.
    pub device: &'a str,
    pub thread: u32,
    pub ino: Ino,
    pub flags: OpenFlags,
}

struct Mount<'a> {
    id: &'a str,
    is_writable: bool,
}

impl Descriptor for CallersFile<'_> {
    fn flags(&self) -> OpenFlags {
        self.flags
    }

    fn mount_owner(&self) -> u32 {
        rustix::process::geteuid().as_raw()
    }

    /// A mount cannot become read-only while it has a file open for writing.
    fn check_writable(&self) -> Result<()> {
        let is_writable = self.flags.contains(OpenFlags::WRITE) || self.is_on_writable_mount();
        if is_writable { Ok(()) } else { Err(Errno::EROFS) }
    }
}

impl CallersFile<'_> {
    /// False if that cannot be shown.
    fn is_on_writable_mount(&self) -> bool {
        let table = fs::read(format!("/proc/{}/mountinfo", self.thread)).unwrap_or_default();
        let table = String::from_utf8_lossy(&table);
        let mut mounts: Vec<_> = table.lines().filter_map(|it| self.parse_mount(it)).collect();
        // Anyone may read a mount table, but only root and the user may look at open files.
        if let Some(ids) = self.mounts_where_open() {
            mounts.retain(|mount| ids.iter().any(|id| id == mount.id));
        }
        !mounts.is_empty() && mounts.iter().all(|mount| mount.is_writable)
    }

    /// `None` for a mount of another volume.
    fn parse_mount<'a>(&self, line: &'a str) -> Option<Mount<'a>> {
        let fields: Vec<_> = line.split(' ').collect();
        let [id, _parent, device, _root, _dir, options, .., volume_options] = fields[..] else {
            return None;
        };
        let is_writable = [options, volume_options].iter().all(|it| it.starts_with("rw"));
        (device == self.device).then_some(Mount { id, is_writable })
    }

    /// The mounts on which the caller has an inode of this number open.
    fn mounts_where_open(&self) -> Option<Vec<String>> {
        let (mut ids, mut has_seen_any, ino) = (Vec::new(), false, self.ino.0.to_string());
        for entry in fs::read_dir(format!("/proc/{}/fdinfo", self.thread)).ok()?.flatten() {
            let Ok(facts) = fs::read_to_string(entry.path()) else { continue };
            let field = |key| facts.lines().find_map(|it| it.strip_prefix(key)).map(str::trim);
            has_seen_any = true;
            // Linux before 5.14 does not tell the inode.
            if field("ino:").is_none_or(|it| it == ino) {
                ids.extend(field("mnt_id:").map(String::from));
            }
        }
        has_seen_any.then_some(ids)
    }
}
