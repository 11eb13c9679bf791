//! An index of the names in the copy. It is keyed by the source's inode numbers, since the record
//! identifies files by those.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// A directory entry: the directory's inode number, and a name in it.
pub type Spot = (u64, OsString);

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(from = "BTreeMap<Spot, u64>", into = "BTreeMap<Spot, u64>")]
pub struct Index {
    by_spot: BTreeMap<Spot, u64>,
    by_inode: BTreeSet<(u64, Spot)>,
}

impl From<BTreeMap<Spot, u64>> for Index {
    fn from(by_spot: BTreeMap<Spot, u64>) -> Index {
        Index {
            by_inode: by_spot.iter().map(|(spot, &ino)| (ino, spot.clone())).collect(),
            by_spot,
        }
    }
}

impl From<Index> for BTreeMap<Spot, u64> {
    fn from(index: Index) -> Self {
        index.by_spot
    }
}

impl Index {
    pub fn get(&self, spot: &Spot) -> Option<u64> {
        self.by_spot.get(spot).copied()
    }

    pub fn spots_of(&self, ino: u64) -> impl Iterator<Item = &Spot> {
        self.by_inode
            .range((ino, Spot::default())..)
            .take_while(move |it| it.0 == ino)
            .map(|it| &it.1)
    }

    pub fn spots_in(&self, dir: u64) -> impl Iterator<Item = &Spot> {
        self.by_spot
            .range((dir, OsString::new())..)
            .map(|it| it.0)
            .take_while(move |it| it.0 == dir)
    }

    /// The path of a directory from `top`, if it is in the copy.
    pub fn path(&self, top: u64, mut dir: u64) -> Option<PathBuf> {
        let mut names = Vec::new();
        while dir != top {
            let (above, name) =
                self.spots_of(dir).next().filter(|_| names.len() <= self.by_spot.len())?;
            dir = *above;
            names.push(name);
        }
        Some([&OsString::from(".")].into_iter().chain(names.into_iter().rev()).collect())
    }

    /// Adds an entry. `spot` must not be in the index.
    pub fn insert(&mut self, spot: Spot, ino: u64) {
        self.by_inode.insert((ino, spot.clone()));
        self.by_spot.insert(spot, ino);
    }

    /// Removes an entry, but not the entries below it.
    pub fn unlink(&mut self, spot: &Spot) -> Option<u64> {
        self.by_spot.remove(spot).inspect(|&ino| _ = self.by_inode.remove(&(ino, spot.clone())))
    }

    pub fn remove_tree(&mut self, spot: &Spot) {
        let mut doomed = vec![spot.clone()];
        while let Some(spot) = doomed.pop() {
            if let Some(ino) = self.unlink(&spot) {
                doomed.extend(self.spots_in(ino).cloned());
            }
        }
    }
}
