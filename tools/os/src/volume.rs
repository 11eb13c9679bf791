//! The size, label and UUID of a mounted volume, as lines of a mount's description.
//!
//! A server asks its file system directly, so that watching a mount adds no requests to its counters
//! and cannot hang on it. For the kernel host the command asks the kernel.

use std::fmt::Write;
use std::fs::File;
use std::os::unix::fs::MetadataExt;

use rustix::fs::{major, minor};
use rustix::ioctl::{Getter, ioctl};
use wappa::host::{GET_UUID, IOCTL_BYTES};
use wappa::{Context, FileSystem, Ino, StatFs};

use crate::message_ioctl;
use crate::mount_table::Entry;

/// Each key begins with this.
pub const PREFIX: &str = "volume.";

const FS_IOC_GETFSLABEL: u32 = 0x8100_9431;
/// Gives the UUID's length in one byte, and then the UUID.
const FS_IOC_GETFSUUID: u32 = 0x8011_1500;

/// Describes the volume of a file system in this process.
pub fn describe(fs: &dyn FileSystem, cx: &Context) -> String {
    let (config, mut label) = (fs.config(), [0; 256]);
    let has_label = fs.ioctl(cx, Ino::ROOT, FS_IOC_GETFSLABEL, &mut label).is_ok();
    let usage = fs.statfs(cx).ok().map(|usage| (usage, config.block_bytes.into()));
    lines(usage, has_label.then_some(label), fs.newest_uuid(cx).unwrap_or(config.uuid))
}

/// Describes the volume of a mount in the kernel, unless the caller cannot open its directory or
/// another mount covers that.
pub fn describe_mounted(mount: &Entry) -> Option<String> {
    let top = File::open(&mount.dir).ok()?;
    let device = top.metadata().ok()?.dev();
    if format!("{}:{}", major(device), minor(device)) != mount.device {
        return None;
    }
    let usage = rustix::fs::fstatvfs(&top).ok().map(|found| {
        let mut usage = StatFs::default();
        (usage.blocks, usage.blocks_available) = (found.f_blocks, found.f_bavail);
        (usage.files, usage.files_free) = (found.f_files, found.f_ffree);
        (usage, found.f_frsize)
    });
    // SAFETY: the command encodes the size of this array. It may write less, but the array is
    // initialized.
    let label = unsafe {
        let mut label = [0; 256];
        let command = rustix::ioctl::Updater::<FS_IOC_GETFSLABEL, [u8; 256]>::new(&mut label);
        ioctl(&top, command).ok().map(|()| label)
    };
    // SAFETY: the command encodes the size of this array, and the kernel fills all of it.
    let uuid = unsafe { ioctl(&top, Getter::<FS_IOC_GETFSUUID, [u8; 17]>::new()) };
    let [_, uuid @ ..] = uuid.unwrap_or_default();
    // The kernel knows only the UUID that the mount began with.
    let data = &mut [0; IOCTL_BYTES];
    let newest = message_ioctl(&top, GET_UUID, data).ok().and_then(|_| data.first_chunk().copied());
    Some(lines(usage, label, newest.unwrap_or(uuid)))
}

/// `usage` comes with the size of its blocks. What is not known is left out.
fn lines(usage: Option<(StatFs, u64)>, label: Option<[u8; 256]>, uuid: [u8; 16]) -> String {
    let mut text = String::new();
    let mut add = |key: &str, value: String| _ = writeln!(text, "{PREFIX}{key}={value}");
    if let Some((usage, block_bytes)) = usage.filter(|(usage, _)| usage.blocks > 0) {
        add("size_bytes", usage.blocks.saturating_mul(block_bytes).to_string());
        add("free_bytes", usage.blocks_available.saturating_mul(block_bytes).to_string());
        if usage.files > 0 {
            add("files", usage.files.saturating_sub(usage.files_free).to_string());
        }
    }
    if let Some(label) = label {
        // A label may hold a newline.
        add("label_hex", hex(label.split(|&byte| byte == 0).next().unwrap_or_default()));
    }
    if uuid != [0; 16] {
        add("uuid", show_uuid(&uuid));
    }
    text
}

/// A UUID in its usual form, with hyphens.
pub fn show_uuid(uuid: &[u8; 16]) -> String {
    [0..4, 4..6, 6..8, 8..10, 10..16].map(|part| hex(&uuid[part])).join("-")
}

/// The label in a description's `label_hex`.
pub fn parse_label(hex: &str) -> Option<Vec<u8>> {
    let byte = |at| u8::from_str_radix(hex.get(at..at + 2)?, 16).ok();
    (0..hex.len()).step_by(2).map(byte).collect()
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_are_given_only_where_they_are_counted() {
        let mut usage = StatFs::default();
        (usage.blocks, usage.blocks_available) = (4, 1);
        let sizes = "volume.size_bytes=2048\nvolume.free_bytes=512\n";
        assert_eq!(lines(Some((usage, 512)), None, [0; 16]), sizes);
        (usage.files, usage.files_free) = (10, 7);
        assert_eq!(lines(Some((usage, 512)), None, [0; 16]), format!("{sizes}volume.files=3\n"));
    }

    #[test]
    fn a_label_may_be_any_bytes() {
        let label: Vec<u8> = (1..=255).collect();
        assert_eq!(parse_label(&hex(&label)), Some(label));
        assert_eq!(["6", "zz", "aü"].map(parse_label), [None, None, None]);
    }
}
