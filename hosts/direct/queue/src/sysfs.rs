//! Reads the sysfs attributes of the disk that holds a block device.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::fs::{Dev, major, minor};

/// The unit of a partition's `start`, whatever the disk's block size.
const SECTOR_BYTES: u64 = 512;

pub struct Disk {
    /// The whole disk's directory.
    pub dir: PathBuf,
    /// Where the block device starts on it. Zero unless that is a partition.
    pub start_bytes: u64,
}

impl Disk {
    pub fn numbered(device: Dev) -> Option<Disk> {
        let dir = fs::canonicalize(format!("/sys/dev/block/{}:{}", major(device), minor(device)));
        let dir = dir.ok()?;
        if !dir.join("partition").try_exists().ok()? {
            return Some(Disk { dir, start_bytes: 0 });
        }
        let start_bytes = number(&dir.join("start"))? * SECTOR_BYTES;
        Some(Disk { dir: dir.parent()?.into(), start_bytes })
    }

    pub fn number(&self, attribute: &str) -> Option<u64> {
        number(&self.dir.join(attribute))
    }
}

fn number(path: &Path) -> Option<u64> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}
