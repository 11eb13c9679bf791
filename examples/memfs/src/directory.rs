//! The entries of a directory, indexed by name and by position in a listing.
//!
//! A name gets the next position when it is added, and keeps it until it is removed. So a listing
//! that resumes from a position neither misses nor repeats a name, whatever changed meanwhile.

use alloc::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};
use wappa::{DirEntry, Errno, FileType, Ino, Name, Result};

use crate::handover::SavedDirectory;

/// The inode that a directory entry refers to.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Child {
    pub ino: Ino,
    pub file_type: FileType,
}

pub struct Directory {
    pub parent: Ino,
    positions: BTreeMap<Arc<[u8]>, u64>,
    entries: BTreeMap<u64, (Arc<[u8]>, Child)>,
    next_position: u64,
}

impl Directory {
    pub fn new(parent: Ino) -> Directory {
        Directory { parent, positions: BTreeMap::new(), entries: BTreeMap::new(), next_position: 0 }
    }

    pub fn save(&self) -> SavedDirectory {
        let entries =
            self.entries.iter().map(|(&at, (name, child))| (at, name.to_vec().into(), *child));
        SavedDirectory {
            parent: self.parent,
            next_position: self.next_position,
            entries: entries.collect(),
        }
    }

    pub fn restore(&mut self, saved: SavedDirectory) {
        (self.parent, self.next_position) = (saved.parent, saved.next_position);
        for (position, name, child) in saved.entries {
            let name = Arc::<[u8]>::from(name.into_vec());
            self.positions.insert(name.clone(), position);
            self.entries.insert(position, (name, child));
        }
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn get(&self, name: Name) -> Option<Child> {
        Some(self.entries.get(self.positions.get(name.as_bytes())?)?.1)
    }

    /// Adds a name, or makes an existing one refer to `child`.
    pub fn set(&mut self, name: Name, child: Child) {
        let name = Arc::<[u8]>::from(name.as_bytes());
        let position = *self.positions.entry(name.clone()).or_insert(self.next_position);
        self.next_position = self.next_position.max(position + 1);
        self.entries.entry(position).or_insert((name, child)).1 = child;
    }

    pub fn remove(&mut self, name: Name) -> Result<()> {
        let position = self.positions.remove(name.as_bytes()).ok_or(Errno::ENOENT)?;
        self.entries.remove(&position);
        Ok(())
    }

    pub fn list(&self, position: u64) -> impl Iterator<Item = Result<DirEntry<'_>>> {
        self.entries.range(position..).map(|(position, (name, child))| {
            Ok(DirEntry::new(Name::new(name)?, child.ino, child.file_type, position + 1))
        })
    }
}
