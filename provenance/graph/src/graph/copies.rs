//! Continues a file's history in the copies of its subvolume.
//!
//! One event stands for the copying of a whole tree. So a copied file is joined to its original only
//! when it is first mentioned, by the local number that they have in common.

use rustc_hash::FxHashMap;
use wappa::{Ino, Subvolume};

use super::{Graph, Index, NONE};

/// A subvolume that is a copy.
#[derive(Clone, Copy)]
struct Copy {
    source: u64,
    moment: Index,
}

#[derive(Default)]
pub struct Copies {
    /// By the subvolume's number.
    copies: FxHashMap<u64, Copy>,
    /// Whether a version's inputs leave out its original.
    pub are_ignored: bool,
}

fn subvolume(ino: u64) -> u64 {
    Subvolume::number_of(Ino(ino))
}

impl Graph<'_> {
    pub(super) fn note_copy(&mut self, source: u64, root: u64) {
        let copy = Copy { source: subvolume(source), moment: self.moment };
        self.copies.copies.insert(subvolume(root), copy);
    }

    pub(super) fn note_erasure(&mut self, root: u64) {
        let own = self.files.iter_mut().filter(|file| subvolume(file.ino) == subvolume(root));
        own.for_each(|file| file.is_dead = true);
    }

    /// Joins the first version of a file that no event has made to the version that it is a copy of.
    pub(super) fn find_original(&mut self, file: Index) {
        let (ino, mut moment) = (self.files[file as usize].ino, NONE);
        let (mut number, local) = (subvolume(ino), Subvolume::local_number(Ino(ino)));
        // A subvolume in between may never have had the file mentioned.
        while let Some(&copy) = self.copies.copies.get(&number).filter(|it| it.moment < moment) {
            (number, moment) = (copy.source, copy.moment);
            let Some(&other) = self.by_ino.get(&(number << Subvolume::LOCAL_BITS | local)) else {
                continue;
            };
            let mut version = self.files[other as usize].version;
            while let Some(later) = self.versions.get(version as usize)
                && self.nodes[later.node as usize].moment > moment
                && later.unix_ms.is_some()
            {
                version = later.earlier;
            }
            if let Some(original) = self.versions.get(version as usize) {
                self.nodes[original.node as usize].is_sealed = true;
                self.files[file as usize].kind = self.files[other as usize].kind;
                self.versions[self.files[file as usize].version as usize].original = version;
            }
            return;
        }
    }

    /// The version that this one is a copy of.
    pub fn original(&self, version: Index) -> Option<Index> {
        let original = self.versions[version as usize].original;
        Some(original).filter(|&it| it != NONE && !self.copies.are_ignored)
    }

    /// When a version or its original was last written, unless that was before the record begins.
    pub fn written_ms(&self, version: Index) -> Option<i64> {
        let first = std::iter::successors(Some(version), |&it| self.original(it)).last();
        self.versions[first.unwrap_or(version) as usize].unix_ms
    }
}
