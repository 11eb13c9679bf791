//! What `mkfs` would destroy.
//!
//! Any byte that is not zero counts. The signatures only give the message a better name.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::fs::SeekFrom;
use rustix::io::Errno;
use wappa_os::Image;

/// Volumes of every kind put their marks within this distance of a device's ends.
const MARKED_BYTES: u64 = 8 << 20;
const CHUNK_BYTES: u64 = 1 << 20;

pub const OURS: &str = "a Wappa file system";
const OUR_SIGNATURE: &[u8] = b"WAPPA";

/// The boot signature comes last, since several of the others carry it too.
const SIGNATURES: &[(u64, &[u8], &str)] = &[
    (0, OUR_SIGNATURE, OURS),
    (0, b"XFSB", "an XFS file system"),
    (0, b"LUKS\xba\xbe", "a LUKS volume"),
    (0, b"hsqs", "a SquashFS file system"),
    (0, b"QFI\xfb", "a QEMU disk image"),
    (3, b"NTFS    ", "an NTFS file system"),
    (3, b"EXFAT   ", "an exFAT file system"),
    (54, b"FAT1", "a FAT file system"),
    (82, b"FAT32", "a FAT file system"),
    (512, b"EFI PART", "a partition table"),
    (512, b"LABELONE", "an LVM volume"),
    (1024, b"\x10\x20\xf5\xf2", "an F2FS file system"),
    (1080, b"\x53\xef", "an ext2, ext3 or ext4 file system"),
    (4086, b"SWAPSPACE2", "a swap area"),
    (4096, b"\xfc\x4e\x2b\xa9", "a RAID member"),
    (32769, b"CD001", "an ISO 9660 file system"),
    (65600, b"_BHRfS_M", "a Btrfs file system"),
    (510, b"\x55\xaa", "a partition table"),
];

/// Names what the image holds, or returns `None` if it is blank. Of a device, which may take hours
/// to read, only the ends are examined.
pub fn describe(image: &Image) -> io::Result<Option<&'static str>> {
    if let Some(name) = recognise(image)? {
        return Ok(Some(name));
    }
    let bytes = image.bytes()?;
    let blank = if image.is_device() {
        let [head, tail] = marked_ends(bytes);
        is_blank(image, head)? && is_blank(image, tail)?
    } else {
        is_blank(image, 0..bytes)?
    };
    Ok((!blank).then_some("data"))
}

/// Names what the image holds, if that has a signature.
pub fn recognise(image: &Image) -> io::Result<Option<&'static str>> {
    for &(offset, signature, name) in SIGNATURES {
        let mut found = vec![0; signature.len()];
        if image.file().read_at(&mut found, offset)? == found.len() && found == signature {
            return Ok(Some(name));
        }
    }
    Ok(None)
}

/// Whether `path` holds a Wappa volume. It takes no lock, so the volume may be mounted.
pub fn is_ours(path: &Path) -> bool {
    let mut found = [0; OUR_SIGNATURE.len()];
    File::open(path).and_then(|file| file.read_exact_at(&mut found, 0)).is_ok()
        && found == OUR_SIGNATURE
}

/// Erases a file, or the marks on a device, so that nothing mistakes it for what it was.
pub fn erase(image: &Image) -> io::Result<()> {
    let bytes = image.bytes()?;
    if !image.is_device() {
        return image.file().set_len(0).and_then(|()| image.file().set_len(bytes));
    }
    marked_ends(bytes).into_iter().try_for_each(|end| {
        image.file().write_all_at(&vec![0; (end.end - end.start) as usize], end.start)
    })
}

fn marked_ends(bytes: u64) -> [Range<u64>; 2] {
    [0..bytes.min(MARKED_BYTES), bytes.saturating_sub(MARKED_BYTES)..bytes]
}

fn is_blank(image: &Image, mut range: Range<u64>) -> io::Result<bool> {
    let mut buffer = vec![0; CHUNK_BYTES as usize];
    while !range.is_empty() {
        match rustix::fs::seek(image.file(), SeekFrom::Data(range.start)) {
            Ok(data) => range.start = data.min(range.end),
            Err(Errno::NXIO) => break,
            // Devices do not know their holes.
            Err(_) => {}
        }
        let chunk = &mut buffer[..CHUNK_BYTES.min(range.end - range.start) as usize];
        image.file().read_exact_at(chunk, range.start)?;
        if chunk.iter().fold(0, |seen, byte| seen | byte) != 0 {
            return Ok(false);
        }
        range.start += chunk.len() as u64;
    }
    Ok(true)
}
