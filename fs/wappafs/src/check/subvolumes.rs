//! Checks the subvolumes' records against their inodes.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::vec::Vec;

use wappa::Ino;
use wappa_store::Key;

use super::{Finding, Remedy};
use crate::format::{Entry, Inode, Record, SubvolumeId, kind};

#[derive(Default)]
struct Note {
    recorded_root: Option<Ino>,
    has_recorded_root: bool,
    /// A directory whose parent lies outside, as a root's does.
    likely_root: Option<Ino>,
    has_names: bool,
}

/// The records come before all inodes.
#[derive(Default)]
pub(super) struct Subvolumes {
    live: BTreeMap<SubvolumeId, Note>,
    dead: BTreeSet<SubvolumeId>,
}

impl Subvolumes {
    /// Returns whether the item is well formed.
    pub fn note_item(&mut self, key: Key, value: &[u8]) -> bool {
        let id = SubvolumeId(key.index());
        if key.kind() == kind::DEAD_SUBVOLUME {
            let is_valid = id.is_valid() && value.is_empty() && !self.live.contains_key(&id);
            return is_valid && self.dead.insert(id);
        }
        let Some(record) = Record::decode(key, value) else { return false };
        self.live.insert(id, Note { recorded_root: Some(record.root), ..Note::default() });
        true
    }

    pub fn note_inode(&mut self, inode: &Inode) {
        let (ino, id) = (inode.attr.ino, SubvolumeId::of(inode.attr.ino));
        if id.is_top() {
            return;
        }
        let note = self.live.entry(id).or_default();
        note.has_names |= inode.attr.nlink > 0;
        if inode.attr.mode.is_dir() && inode.attr.nlink > 0 {
            note.has_recorded_root |= note.recorded_root == Some(ino);
            if SubvolumeId::of(inode.parent) != id {
                note.likely_root = Some(ino);
            }
        }
    }

    pub fn is_dead(&self, ino: Ino) -> bool {
        self.dead.contains(&SubvolumeId::of(ino))
    }

    /// Whether `dir` may have this entry. A record that is missing is put right first.
    pub fn may_name(&self, dir: Ino, entry: Entry) -> bool {
        let id = SubvolumeId::of(entry.ino);
        let root = self.live.get(&id).and_then(|note| note.recorded_root);
        id == SubvolumeId::of(dir)
            || entry.is_dir() && !id.is_top() && root.is_none_or(|root| root == entry.ino)
    }

    pub fn check(&self) -> Vec<Finding> {
        let finding = |(id, note): (&SubvolumeId, &Note)| {
            let flaw = match note.recorded_root {
                None => "is not recorded, but has inodes",
                Some(_) if note.has_names && !note.has_recorded_root => "has lost its root",
                Some(_) => return None,
            };
            Some(Finding { key: id.record_key(), flaw, remedy: Remedy::Register(note.likely_root) })
        };
        self.live.iter().filter_map(finding).collect()
    }
}
