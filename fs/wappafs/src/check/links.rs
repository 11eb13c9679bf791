//! Checks inodes against the entries that name them: types, link counts, parents, and that every
//! directory can be reached from the root.

use alloc::vec::Vec;

use wappa::{FileType, Ino};
use wappa_store::Key;

use super::{Finding, Remedy};
use crate::format::{Entry, Inode, kind};

#[derive(Clone, Copy, PartialEq)]
enum Reach {
    Unknown,
    /// On the walk towards the root that is under way.
    Visiting,
    Settled,
}

#[derive(Clone, Copy)]
struct InodeNote {
    ino: Ino,
    parent: Ino,
    nlink: u32,
    names: u32,
    subdirectories: u32,
    /// A directory's entry, as an index into `Links::entries`.
    named_by: u32,
    file_type: FileType,
    reach: Reach,
}

#[derive(Clone, Copy)]
struct EntryNote {
    dir: Ino,
    ino: Ino,
    index: u32,
    file_type: FileType,
}

impl EntryNote {
    fn key(self) -> Key {
        Key::new(self.dir.0, kind::ENTRY, self.index.into())
    }
}

#[derive(Default)]
pub(super) struct Links {
    /// In the order of their numbers.
    inodes: Vec<InodeNote>,
    entries: Vec<EntryNote>,
    findings: Vec<Finding>,
}

impl Links {
    pub fn note_inode(&mut self, inode: &Inode) {
        self.inodes.push(InodeNote {
            ino: inode.attr.ino,
            parent: inode.parent,
            nlink: inode.attr.nlink,
            names: 0,
            subdirectories: 0,
            named_by: 0,
            file_type: inode.file_type(),
            reach: Reach::Unknown,
        });
    }

    /// The entry is in its bucket, so its index fits 32 bits.
    pub fn note_entry(&mut self, key: Key, Entry { ino, file_type }: Entry) {
        self.entries.push(EntryNote {
            dir: Ino(key.object()),
            ino,
            index: key.index() as u32,
            file_type,
        });
    }

    pub fn inodes(&self) -> usize {
        self.inodes.len()
    }

    /// The findings are in an order in which their remedies can be applied.
    pub fn check(mut self) -> Vec<Finding> {
        match self.position(Ino::ROOT) {
            Some(root) => (self.inodes[root].names, self.inodes[root].reach) = (1, Reach::Settled),
            None => self.find(
                Inode::key(Ino::ROOT),
                "is missing",
                Remedy::Recreate(FileType::Directory),
            ),
        }
        (0..self.entries.len()).for_each(|index| self.count_name(index));
        let mut nameless = Vec::new();
        for index in 0..self.inodes.len() {
            let note = self.inodes[index];
            let (key, is_dir) = (Inode::key(note.ino), note.file_type == FileType::Directory);
            if note.nlink == 0 {
                continue;
            }
            let links =
                if is_dir { note.subdirectories.saturating_add(2) } else { note.names.max(1) };
            if note.nlink != links {
                self.find(key, "miscounts its links", Remedy::Relink(links));
            }
            if note.names == 0 {
                nameless.push(key);
            } else if is_dir && note.parent != self.holder(note) {
                self.find(key, "is wrong about its parent", Remedy::Reparent(self.holder(note)));
            }
            if is_dir && let Some(member) = self.loop_above(index) {
                let entry = self.entries[self.inodes[member].named_by as usize];
                self.find(entry.key(), "closes a loop of directories", Remedy::Drop);
            }
        }
        nameless.into_iter().for_each(|key| self.find(key, "has no name", Remedy::Reconnect));
        self.findings
    }

    fn find(&mut self, key: Key, flaw: &'static str, remedy: Remedy) {
        self.findings.push(Finding { key, flaw, remedy });
    }

    fn position(&self, ino: Ino) -> Option<usize> {
        self.inodes.binary_search_by_key(&ino, |note| note.ino).ok()
    }

    /// The directory that has the entry of a directory with a name.
    fn holder(&self, dir: InodeNote) -> Ino {
        if dir.ino == Ino::ROOT { Ino::ROOT } else { self.entries[dir.named_by as usize].dir }
    }

    fn count_name(&mut self, index: usize) {
        let entry = self.entries[index];
        let is_dir = entry.file_type == FileType::Directory;
        let flaw = match self.position(entry.ino).map(|position| &mut self.inodes[position]) {
            None => "names an inode that is missing",
            Some(note) if note.nlink == 0 => "names an inode that was removed",
            Some(note) if note.file_type != entry.file_type => "names an inode of another type",
            Some(note) if is_dir && note.names > 0 => "is a directory's second name",
            Some(note) => {
                (note.names, note.named_by) = (note.names.saturating_add(1), index as u32);
                if is_dir && let Some(holder) = self.position(entry.dir) {
                    self.inodes[holder].subdirectories += 1;
                }
                return;
            }
        };
        self.find(entry.key(), flaw, Remedy::Drop);
    }

    /// Walks up from a directory as far as earlier walks have not, and returns a member of the loop
    /// that it runs into, if it does.
    fn loop_above(&mut self, start: usize) -> Option<usize> {
        let end = self.relabel(start, Reach::Unknown, Reach::Visiting);
        let member = end.filter(|&end| self.inodes[end].reach == Reach::Visiting);
        self.relabel(start, Reach::Visiting, Reach::Settled);
        member
    }

    /// Changes `from` to `to` up the chain of directories, and returns where that stops, unless the
    /// chain breaks off.
    fn relabel(&mut self, mut index: usize, from: Reach, to: Reach) -> Option<usize> {
        while self.inodes[index].reach == from {
            self.inodes[index].reach = to;
            let named = Some(self.inodes[index]).filter(|note| note.names > 0)?;
            index = self.position(self.holder(named))?;
        }
        Some(index)
    }
}
