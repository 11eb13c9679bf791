//! NVMe commands, for a namespace's generic character device (`/dev/ngXnY`).

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use io_uring::{opcode::UringCmd80, squeue::Entry128, types::Fd};
use rustix::fs::{major, minor};
use rustix::ioctl::opcode;
use zerocopy::{Immutable, IntoBytes};

use crate::Span;
use crate::sysfs::Disk;

const NVME_URING_CMD_IO: u32 = opcode::read_write::<Command>(b'N', 0x80);
const NVME_IOCTL_IO_CMD: u32 = opcode::read_write::<Command>(b'N', 0x43);
const WRITE: u8 = 0x01;
const READ: u8 = 0x02;

/// `struct nvme_uring_cmd` of `linux/nvme_ioctl.h`, with the fields that a transfer uses. Those are
/// the same in `struct nvme_passthru_cmd`.
#[repr(C)]
#[derive(Default, Immutable, IntoBytes)]
struct Command {
    opcode: u8,
    _flags: [u8; 3],
    namespace: u32,
    _metadata: [u32; 4],
    buffer: u64,
    _metadata_bytes: u32,
    buffer_bytes: u32,
    first_block: [u32; 2],
    blocks_less_one: u32,
    _rest: [u32; 5],
}

const _: () = assert!(size_of::<Command>() == 72 && NVME_URING_CMD_IO == 0xc048_4e80);

/// The namespace under a block device.
pub struct Namespace {
    generic: File,
    id: u32,
    block_bytes: u64,
    /// The partition's offset, which must be added since commands address the whole namespace.
    start_bytes: u64,
    /// The longest command. Passthrough skips the block layer, which would otherwise split it.
    max_bytes: u64,
}

impl Namespace {
    /// The namespace of `disk`, if it is an NVMe namespace without per-block metadata to which this
    /// process may send commands.
    pub fn of(disk: &Disk, for_writing: bool) -> Option<Namespace> {
        let id = disk.number("nsid")?.try_into().ok()?;
        let block_bytes = disk.number("queue/logical_block_size")?;
        // Blocks with metadata need a buffer for it, and their checksums verified.
        if disk.number("metadata_bytes")? != 0 || !disk.start_bytes.is_multiple_of(block_bytes) {
            return None;
        }
        // At worst, each page of a buffer is a segment.
        let segments_bytes = disk.number("queue/max_segments")? * rustix::param::page_size() as u64;
        let max_bytes = segments_bytes.min(disk.number("queue/max_hw_sectors_kb")? << 10);
        let generic = open_node(&generic_sibling(&disk.dir)?, for_writing)?;
        Some(Namespace { generic, id, block_bytes, start_bytes: disk.start_bytes, max_bytes })
    }

    /// Whether one command can carry `span`.
    pub fn takes(&self, span: Span) -> bool {
        let len = span.len as u64;
        (1..=self.max_bytes).contains(&len)
            && len.is_multiple_of(self.block_bytes)
            && span.address.is_multiple_of(self.block_bytes)
    }

    /// A command that writes `span.len` bytes at `buffer`, for a span that this namespace takes.
    pub fn read(&self, span: Span, buffer: *mut u8) -> Entry128 {
        let command = self.command(READ, span, buffer);
        let mut bytes = [0; 80];
        bytes[..size_of::<Command>()].copy_from_slice(command.as_bytes());
        UringCmd80::new(Fd(self.generic.as_raw_fd()), NVME_URING_CMD_IO).cmd(bytes).build()
    }

    /// Writes `data`, in as many commands as it needs, and returns whether all have succeeded.
    pub fn write(&self, address: u64, data: &[u8]) -> bool {
        let part_bytes = (self.max_bytes - self.max_bytes % self.block_bytes).max(1) as usize;
        data.chunks(part_bytes).zip((address..).step_by(part_bytes)).all(|(part, address)| {
            let span = Span { address, len: part.len() };
            if !self.takes(span) {
                return false;
            }
            let (fd, mut command) =
                (self.generic.as_raw_fd(), self.command(WRITE, span, part.as_ptr()));
            // SAFETY: the call takes a `Command`, and reads only `part`, before it returns.
            unsafe { libc::ioctl(fd, NVME_IOCTL_IO_CMD as _, &raw mut command) == 0 }
        })
    }

    fn command(&self, opcode: u8, span: Span, buffer: *const u8) -> Command {
        let first_block = (self.start_bytes + span.address) / self.block_bytes;
        Command {
            opcode,
            namespace: self.id,
            buffer: buffer.expose_provenance() as u64,
            buffer_bytes: span.len as u32,
            first_block: [first_block as u32, (first_block >> 32) as u32],
            blocks_less_one: (span.len as u64 / self.block_bytes).saturating_sub(1) as u32,
            ..Command::default()
        }
    }
}

/// The directory of the generic device for the disk `nvmeXnY`. The two have the same parent and the
/// same Y, but X may count subsystems for one and controllers for the other.
fn generic_sibling(disk: &Path) -> Option<PathBuf> {
    let instance = |dir: &Path, prefix: &str| -> Option<u32> {
        dir.file_name()?.to_str()?.strip_prefix(prefix)?.split_once('n')?.1.parse().ok()
    };
    let wanted = instance(disk, "nvme")?;
    let mut siblings = fs::read_dir(disk.parent()?).ok()?.flatten().map(|entry| entry.path());
    siblings.find(|sibling| instance(sibling, "ng") == Some(wanted))
}

/// Opens the character device whose sysfs directory is `dir`, and checks its device number.
fn open_node(dir: &Path, for_writing: bool) -> Option<File> {
    let path = Path::new("/dev").join(dir.file_name()?);
    let file = File::options().read(true).write(for_writing).open(path).ok()?;
    let node = file.metadata().ok().filter(|node| node.file_type().is_char_device())?;
    let number = format!("{}:{}", major(node.rdev()), minor(node.rdev()));
    (fs::read_to_string(dir.join("dev")).ok()?.trim() == number).then_some(file)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_generic_device_may_have_another_number_than_its_disk() {
        let controller = tempfile::tempdir().unwrap();
        for name in ["nvme0n1", "nvme0n11", "nvme0n2", "ng3n1", "ng3n11"] {
            fs::create_dir(controller.path().join(name)).unwrap();
        }
        let sibling = |disk: &str| generic_sibling(&controller.path().join(disk));
        assert_eq!(sibling("nvme0n1"), Some(controller.path().join("ng3n1")));
        assert_eq!(sibling("nvme0n11"), Some(controller.path().join("ng3n11")));
        assert_eq!((sibling("nvme0n2"), sibling("sdn1")), (None, None));
    }
}
