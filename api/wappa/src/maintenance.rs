//! Tuning, growing, scrubbing and checking a mounted volume, and the ioctls that carry those calls on every host.

use alloc::vec::Vec;

use serde::{Deserialize, Serialize};

use crate::ioctl::Descriptor;
use crate::op::Message;
use crate::{Context, Errno, FileSystem, Ino, Result, Span};

/// The size of the ioctls' data: four bytes of length, and then an encoded message.
pub const IOCTL_BYTES: usize = 4096;
/// Takes a [`Tune`], and returns 1 if the format has changed. `wappa.ko` knows both numbers too.
pub const TUNE: u32 = read_write_command(0x58);
/// Takes a position, and gives a [`Scrubbed`].
pub const SCRUB: u32 = read_write_command(0x59);
/// Takes a [`Maintenance`]. The hosts let only an administrator give it.
pub const MAINTAIN: u32 = read_write_command(0x5c);
/// Gives the 16 bytes of [`FileSystem::newest_uuid`], to anyone.
pub const GET_UUID: u32 = read_write_command(0x5d);

/// The call of the same name. Each may be repeated if a recovery interrupts it.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the calls describe them")]
pub enum Maintenance {
    Enlarge {
        bytes: u64,
    },
    SetUuid([u8; 16]),
    OpenView(u64),
    /// The answer is no message, but the bytes themselves.
    ReadView {
        view: u64,
        offset: u64,
    },
    CloseView(u64),
}

pub(crate) const fn read_write_command(number: u32) -> u32 {
    3 << 30 | (IOCTL_BYTES as u32) << 16 | 0xb9 << 8 | number
}

/// What to change about a volume.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Tune {
    /// Converts it to the newest format.
    pub upgrade_format: bool,
    /// Gives it this label.
    pub label: Option<Vec<u8>>,
}

/// What one step of a scrub has found.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Scrubbed {
    /// Where the next step starts, unless this was the last.
    pub next: Option<u128>,
    /// How much file data it has read.
    pub bytes: u64,
    /// How much of that had no checksum and still has none, so that damage would go unnoticed.
    pub unchecked_bytes: u64,
    /// The parts of files that are damaged or cannot be read: at most [`MAX_DAMAGED`](Self::MAX_DAMAGED).
    pub damaged: Vec<(Ino, Span)>,
}

impl Scrubbed {
    /// How many damaged parts one step may report.
    pub const MAX_DAMAGED: usize = 128;

    /// Notes a damaged part, which may continue the last.
    pub fn note_damage(&mut self, ino: Ino, span: Span) {
        match self.damaged.last_mut() {
            Some((file, last)) if (*file, last.end()) == (ino, span.offset) => last.len += span.len,
            _ => self.damaged.push((ino, span)),
        }
    }

    /// Adds what the next step has found.
    pub fn add(&mut self, step: Scrubbed) {
        (self.next, self.bytes) = (step.next, self.bytes + step.bytes);
        self.unchecked_bytes += step.unchecked_bytes;
        step.damaged.into_iter().for_each(|(ino, span)| self.note_damage(ino, span));
    }
}

impl Message<'_> for Tune {}
impl Message<'_> for Scrubbed {}
impl Message<'_> for Maintenance {}
impl Message<'_> for u128 {}

/// Puts a message into an ioctl's data.
pub fn pack<'a>(message: &impl Message<'a>, data: &mut [u8]) -> Result<()> {
    let (len, rest) = data.split_first_chunk_mut().ok_or(Errno::EINVAL)?;
    *len = (message.encode_into(rest)? as u32).to_le_bytes();
    Ok(())
}

/// Takes a message out of an ioctl's data.
pub fn unpack<'a, T: Message<'a>>(data: &'a [u8]) -> Result<T> {
    let (len, rest) = data.split_first_chunk().ok_or(Errno::EINVAL)?;
    T::decode(rest.get(..u32::from_le_bytes(*len) as usize).ok_or(Errno::EINVAL)?)
}

/// Serves the ioctls above.
#[inline(never)]
pub(crate) fn serve(
    fs: &dyn FileSystem,
    cx: &Context,
    descriptor: &dyn Descriptor,
    ino: Ino,
    command: u32,
    data: &mut [u8],
) -> Result<u32> {
    if command == GET_UUID {
        *data.first_chunk_mut().ok_or(Errno::EINVAL)? = fs.newest_uuid(cx)?;
        return Ok(0);
    }
    if ![0, descriptor.mount_owner()].contains(&cx.caller().uid) {
        return Err(Errno::EPERM);
    }
    if command == TUNE {
        descriptor.check_writable()?;
        return fs.tune(cx, &unpack(data)?).map(u32::from);
    }
    if command == MAINTAIN {
        // Whoever was given only a part of the volume must not read or change the whole.
        if ino != Ino::ROOT {
            return Err(Errno::EXDEV);
        }
        return maintain(fs, cx, descriptor, data).map(|()| 0);
    }
    let scrubbed = fs.scrub(cx, unpack(data)?)?;
    pack(&scrubbed, data).map(|()| 0)
}

fn maintain(
    fs: &dyn FileSystem,
    cx: &Context,
    descriptor: &dyn Descriptor,
    data: &mut [u8],
) -> Result<()> {
    match unpack(data)? {
        Maintenance::Enlarge { bytes } => {
            descriptor.check_writable()?;
            pack(&fs.enlarge(cx, bytes)?, data)
        }
        Maintenance::SetUuid(uuid) => {
            descriptor.check_writable()?;
            fs.set_uuid(cx, uuid)
        }
        Maintenance::OpenView(view) => pack(&fs.open_view(cx, view)?, data),
        Maintenance::ReadView { view, offset } => {
            let bytes = fs.read_view(cx, view, offset)?;
            (bytes.len() == data.len()).then(|| data.copy_from_slice(&bytes)).ok_or(Errno::EIO)
        }
        Maintenance::CloseView(view) => fs.close_view(cx, view),
    }
}
