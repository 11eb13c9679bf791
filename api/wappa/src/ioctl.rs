//! What a host does before it passes on one of a file system's own ioctls.

use crate::maintenance::{self, GET_UUID, MAINTAIN, SCRUB, TUNE};
use crate::subvolume::requests::{self, CHANGE_SUBVOLUME, QUERY_SUBVOLUMES};
use crate::{Context, FileSystem, Ino, OpenFlags, Result};

/// The open file through which an ioctl came.
pub trait Descriptor {
    /// See [`Context::open_flags`].
    fn flags(&self) -> OpenFlags;

    /// See [`Context::check_writable`].
    fn check_writable(&self) -> Result<()>;

    /// The user who may tune and scrub the mount, besides root.
    fn mount_owner(&self) -> u32 {
        0
    }
}

/// Calls [`FileSystem::ioctl`], unless the command is a change that the mount does not allow.
/// The ioctls for maintenance and subvolumes go to those calls instead.
pub fn ioctl(
    fs: &dyn FileSystem,
    cx: &Context,
    descriptor: &dyn Descriptor,
    ino: Ino,
    command: u32,
    data: &mut [u8],
) -> Result<u32> {
    if matches!(command, TUNE | SCRUB | MAINTAIN | GET_UUID) {
        return maintenance::serve(fs, cx, descriptor, ino, command, data);
    }
    if matches!(command, CHANGE_SUBVOLUME | QUERY_SUBVOLUMES) {
        return requests::serve(fs, cx, descriptor, ino, command, data).map(|()| 0);
    }
    if is_change(command) {
        descriptor.check_writable()?;
    }
    fs.ioctl(&cx.through(descriptor), ino, command, data)
}

fn is_change(command: u32) -> bool {
    const RETURNS_DATA: u32 = 1 << 31;
    // Programs try these on any file to learn what it is, and their old numbers have no direction.
    const TERMINAL: u8 = b'T';
    const BLOCK_DEVICE: u8 = 0x12;
    command & RETURNS_DATA == 0 && !matches!((command >> 8) as u8, TERMINAL | BLOCK_DEVICE)
}
