//! The mounts that this process sees, from `/proc/self/mountinfo`.
//!
//! Paths may be any bytes. `procfs` cannot parse this file then, and does not undo its escapes.

use std::ffi::OsString;
use std::fs;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{Mode, OFlags};

/// One mount.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    id: String,
    /// The superblock's device number, as `MAJOR:MINOR`.
    pub device: String,
    /// Where it is mounted.
    pub dir: PathBuf,
    /// The type, such as `wappafs` or `fuseblk.wappafs`.
    pub fs_type: String,
    /// What was mounted.
    pub source: PathBuf,
    /// The user who mounted it, if it is served through FUSE.
    pub fuse_owner: Option<u32>,
    /// That user's group.
    pub fuse_group: Option<u32>,
}

/// Every mount.
pub fn all() -> Result<Vec<Entry>> {
    let table =
        fs::read("/proc/self/mountinfo").context("cannot list the mounts; is /proc mounted?")?;
    Ok(table.split(|&byte| byte == b'\n').filter_map(parse).collect())
}

/// The mount that holds `path`, and the canonical form of `path`. At the top of a mount this asks
/// the file system nothing, so it works when a server is dead, stuck or someone else's.
pub fn holding(path: &Path) -> Result<(Entry, PathBuf)> {
    let find = || {
        let file = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        let canonical = fs::read_link(crate::process::fd_path(&file))?;
        let info = fs::read_to_string(format!("/proc/self/fdinfo/{}", file.as_raw_fd()))?;
        let id = info.lines().find_map(|line| line.strip_prefix("mnt_id:")).map(str::trim);
        let entry = all()?.into_iter().find(|entry| Some(entry.id.as_str()) == id);
        anyhow::Ok((entry.context("its mount is not in the mount table")?, canonical))
    };
    find().with_context(|| format!("cannot find {}", path.display()))
}

fn parse(line: &[u8]) -> Option<Entry> {
    let text = |field: &[u8]| String::from_utf8_lossy(field).into_owned();
    let fields: Vec<_> = line.split(|&byte| byte == b' ').collect();
    let [id, _parent, device, _root, dir, rest @ ..] = &fields[..] else { return None };
    let [.., fs_type, source, options] = rest.get(..rest.iter().position(|f| f == b"-")? + 4)?
    else {
        return None;
    };
    let fs_type = text(fs_type);
    let options = if fs_type.starts_with("fuse") { text(options) } else { String::new() };
    let number = |name| options.split(',').find_map(|it| it.strip_prefix(name)?.parse().ok());
    Some(Entry {
        id: text(id),
        device: text(device),
        dir: unescape(dir),
        fuse_owner: number("user_id="),
        fuse_group: number("group_id="),
        fs_type,
        source: unescape(source),
    })
}

/// The kernel writes blanks and backslashes as a backslash and three octal digits.
fn unescape(mut field: &[u8]) -> PathBuf {
    let mut bytes = Vec::new();
    while let [first, rest @ ..] = field {
        let octal = || u8::from_str_radix(str::from_utf8(rest.get(..3)?).ok()?, 8).ok();
        let escaped = if *first == b'\\' { octal() } else { None };
        bytes.push(escaped.unwrap_or(*first));
        field = if escaped.is_some() { &rest[3..] } else { rest };
    }
    OsString::from_vec(bytes).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_gives_back_the_paths_as_they_are() {
        let line = r"61 25 0:52 / /a\040b\012\134ü rw shared:7 - fuse.x /i,\040m rw,user_id=7";
        let entry = parse(line.as_bytes()).unwrap();
        assert_eq!(entry.dir, Path::new("/a b\n\\ü"));
        assert_eq!(entry.source, Path::new("/i, m"));
        assert_eq!((entry.device.as_str(), entry.fuse_owner), ("0:52", Some(7)));
    }

    #[test]
    fn a_mount_point_need_not_be_utf8() {
        let entry = parse(b"61 25 0:52 / /\xff rw - tmpfs none rw").unwrap();
        assert_eq!(entry.dir.into_os_string().into_vec(), b"/\xff");
    }
}
