//! A first look at the tree to be copied, which finds most faults before the image is touched.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Result, ensure};
use rustix::fs::FileType;
use wappa_os::Image;

use super::walk::{self, Entry, Identity, Visitor};

/// What a name is taken to cost beyond its data, in space and in time.
pub const ENTRY_BYTES: u64 = 4096;

pub struct Survey {
    image: Option<Identity>,
    linked: HashSet<Identity>,
    entries: u64,
    /// Without holes, and once for each inode.
    pub data_bytes: u64,
}

impl Survey {
    pub fn of(top: &Path, image: &Image) -> Result<Survey> {
        let stat = rustix::fs::fstat(image.file())?;
        // A device's node is copied as any other.
        let image = (!image.is_device()).then(|| walk::identity(&stat));
        let mut survey = Survey { image, linked: HashSet::new(), entries: 0, data_bytes: 0 };
        walk::walk(top, &mut survey).map(|()| survey)
    }

    pub fn cost_bytes(&self) -> u64 {
        self.data_bytes + self.entries * ENTRY_BYTES
    }
}

impl Visitor for Survey {
    fn visit(&mut self, entry: &Entry) -> Result<()> {
        let identity = walk::identity(&entry.stat);
        ensure!(Some(identity) != self.image, "it is the image; put that outside the directory");
        self.entries += 1;
        let is_file = entry.kind() == FileType::RegularFile;
        if is_file && (entry.stat.st_nlink == 1 || self.linked.insert(identity)) {
            let mut offset = 0;
            while let Some(run) = entry.data_from(offset)? {
                self.data_bytes += run.end - run.start;
                offset = run.end;
            }
        }
        Ok(())
    }
}
