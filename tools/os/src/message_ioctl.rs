//! The ioctls by which the tools send messages to a mounted file system.

use std::fs::File;

use rustix::ioctl::{Ioctl, IoctlOutput, Opcode, ioctl};
use wappa::Errno;
use wappa::host::IOCTL_BYTES;

struct Request<'a>(u32, &'a mut [u8; IOCTL_BYTES]);

// SAFETY: `message_ioctl` checks that the command encodes the size of the buffer.
unsafe impl Ioctl for Request<'_> {
    type Output = IoctlOutput;
    const IS_MUTATING: bool = true;

    fn opcode(&self) -> Opcode {
        self.0
    }

    fn as_ptr(&mut self) -> *mut std::ffi::c_void {
        self.1.as_mut_ptr().cast()
    }

    unsafe fn output_from_ptr(
        output: IoctlOutput,
        _: *mut std::ffi::c_void,
    ) -> rustix::io::Result<IoctlOutput> {
        Ok(output)
    }
}

/// Gives one of the commands in `wappa::host`, and returns its result.
pub fn message_ioctl(
    file: &File,
    command: u32,
    data: &mut [u8; IOCTL_BYTES],
) -> wappa::Result<i32> {
    assert_eq!(command & 0x3fff_ff00, (IOCTL_BYTES as u32) << 16 | 0xb9 << 8);
    // SAFETY: `Request` describes the command. Another file system does not know its number.
    unsafe { ioctl(file, Request(command, data)) }.map_err(|errno| Errno::new(errno.raw_os_error()))
}
