//! An index of the names in the copy. It is keyed by the source's inode numbers, since the record
//! identifies files by those.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// A directory entry: the directory's inode number, and a name in it.
pub type Location = (u64, OsString);

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(from = "BTreeMap<Location, u64>", into = "BTreeMap<Location, u64>")]
pub struct Index {
    by_location: BTreeMap<Location, u64>,
    by_inode: BTreeSet<(u64, Location)>,
}

impl From<BTreeMap<Location, u64>> for Index {
    fn from(by_location: BTreeMap<Location, u64>) -> Index {
        Index {
            by_inode: by_location.iter().map(|(location, &ino)| (ino, location.clone())).collect(),
            by_location,
        }
    }
}

impl From<Index> for BTreeMap<Location, u64> {
    fn from(index: Index) -> Self {
        index.by_location
    }
}

impl Index {
    pub fn get(&self, location: &Location) -> Option<u64> {
        self.by_location.get(location).copied()
    }

    pub fn locations_of(&self, ino: u64) -> impl Iterator<Item = &Location> {
        self.by_inode
            .range((ino, Location::default())..)
            .take_while(move |it| it.0 == ino)
            .map(|it| &it.1)
    }

    pub fn locations_in(&self, dir: u64) -> impl Iterator<Item = &Location> {
        self.by_location
            .range((dir, OsString::new())..)
            .map(|it| it.0)
            .take_while(move |it| it.0 == dir)
    }

    /// The path of a directory from `top`, if it is in the copy.
    pub fn path(&self, top: u64, mut dir: u64) -> Option<PathBuf> {
        let mut names = Vec::new();
        while dir != top {
            let (above, name) =
                self.locations_of(dir).next().filter(|_| names.len() <= self.by_location.len())?;
            dir = *above;
            names.push(name);
        }
        Some([&OsString::from(".")].into_iter().chain(names.into_iter().rev()).collect())
    }

    /// Adds an entry. `location` must not be in the index.
    pub fn insert(&mut self, location: Location, ino: u64) {
        self.by_inode.insert((ino, location.clone()));
        self.by_location.insert(location, ino);
    }

    /// Removes an entry, but not the entries below it.
    pub fn unlink(&mut self, location: &Location) -> Option<u64> {
        self.by_location
            .remove(location)
            .inspect(|&ino| _ = self.by_inode.remove(&(ino, location.clone())))
    }

    pub fn remove_tree(&mut self, location: &Location) {
        let mut to_remove = vec![location.clone()];
        while let Some(location) = to_remove.pop() {
            if let Some(ino) = self.unlink(&location) {
                to_remove.extend(self.locations_in(ino).cloned());
            }
        }
    }
}
