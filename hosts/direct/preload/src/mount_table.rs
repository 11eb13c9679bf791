//! Parses the FUSE mounts in `/proc/self/mountinfo`. Any of them may be a direct one.
//!
//! The `procfs` crate cannot be used here: it goes through libc, and needs paths to be UTF-8.

use std::str::FromStr;

/// One FUSE mount.
#[derive(Clone, PartialEq, Eq)]
pub struct Entry {
    pub id: u64,
    /// The mount that this one is in.
    pub parent_id: u64,
    pub device: u64,
    pub dir: Vec<u8>,
    /// Whether the server resolves a path below `dir` as the kernel does. That is so if the mount
    /// shows the whole volume, has no id mapping, and has nothing mounted in or over it.
    pub is_plain: bool,
    pub is_read_only: bool,
    pub is_noexec: bool,
}

pub fn parse(table: &[u8]) -> Vec<Entry> {
    let lines = || table.split(|&byte| byte == b'\n');
    let mut mounts: Vec<_> = lines().filter_map(parse_line).collect();
    if !mounts.is_empty() {
        for parent_id in lines().filter_map(|line| number::<u64>(split(line, b' ').nth(1)?)) {
            mounts.iter_mut().filter(|it| it.id == parent_id).for_each(|it| it.is_plain = false);
        }
    }
    mounts
}

fn parse_line(line: &[u8]) -> Option<Entry> {
    let fs_type = split(line, b' ').skip_while(|&field| field != b"-").nth(1)?;
    if !fs_type.starts_with(b"fuse.") && !fs_type.starts_with(b"fuseblk.") {
        return None;
    }
    let fields: Vec<_> = split(line, b' ').collect();
    let [id, parent_id, device, root, dir, options, ..] = fields[..] else { return None };
    let mut device = split(device, b':').map(number);
    let has = |wanted: &[u8]| split(options, b',').any(|option| option == wanted);
    Some(Entry {
        id: number(id)?,
        parent_id: number(parent_id)?,
        device: rustix::fs::makedev(device.next()??, device.next()??),
        dir: unescape(dir),
        is_plain: root == b"/" && !has(b"idmapped"),
        is_read_only: has(b"ro") || split(fields.last()?, b',').next() == Some(b"ro"),
        is_noexec: has(b"noexec"),
    })
}

fn split(text: &[u8], separator: u8) -> impl Iterator<Item = &[u8]> {
    text.split(move |&byte| byte == separator)
}

pub fn number<T: FromStr>(digits: &[u8]) -> Option<T> {
    str::from_utf8(digits).ok()?.parse().ok()
}

/// Every backslash begins three octal digits, which stand for one byte.
fn unescape(field: &[u8]) -> Vec<u8> {
    let mut parts = split(field, b'\\');
    let mut bytes = parts.next().unwrap_or_default().to_vec();
    for (digits, rest) in parts.filter_map(|part| part.split_at_checked(3)) {
        bytes.push(digits.iter().fold(0, |byte, digit| byte << 3 | digit & 7));
        bytes.extend(rest);
    }
    bytes
}
