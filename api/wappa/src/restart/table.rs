//! The table that joins the host's inode numbers and handles to the file system's own.

use alloc::collections::BTreeMap;
use alloc::{sync::Arc, vec::Vec};

use serde::{Deserialize, Serialize};

use super::records::{INODE, LINK, OPEN_FILE, PendingRename, RENAME, Record, Records, key};
use crate::name_tree::NameTree;
use crate::{Attr, Errno, FileType, Handle, Ino, OpenFlags, Result, sys};

pub struct Table {
    pub entries: Entries,
    records: Option<Arc<dyn Records>>,
    /// It starts at random, since a request that is sent again may have a handle that is gone.
    next_handle: u64,
    /// Whether any file may be left from before the restart.
    has_unopened: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Entries {
    inodes: NameTree<Inode>,
    /// The host's number of each inode that has been found since the restart, by its own.
    host_numbers: BTreeMap<Ino, Ino>,
    files: BTreeMap<u64, OpenFile>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Inode {
    own: Ino,
    generation: u32,
    file_type: FileType,
    /// Otherwise `own` is an earlier instance's number.
    is_found: bool,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct OpenFile {
    pub ino: Ino,
    /// There are none for a directory.
    pub flags: Option<OpenFlags>,
    /// There is none until it has been opened since the restart.
    pub own: Option<Handle>,
}

/// The next step towards an inode's own number.
pub enum Step {
    Found(Ino),
    /// Look `ino` up. It is the one that is sought, or a directory above that.
    LookUp {
        ino: Ino,
        dir: Ino,
        own_dir: Ino,
        name: Vec<u8>,
    },
    /// Ask for `ino`, which has no name, by the number that it had.
    Ask {
        ino: Ino,
        old: Ino,
    },
}

impl Inode {
    fn found(attr: &Attr) -> Inode {
        let (generation, file_type) = (attr.generation, attr.mode.file_type());
        Inode { own: attr.ino, generation, file_type, is_found: true }
    }

    fn may_be(&self, attr: &Attr) -> bool {
        (self.generation, self.file_type) == (attr.generation, attr.mode.file_type())
    }
}

impl Default for Entries {
    fn default() -> Entries {
        let root =
            Inode { own: Ino::ROOT, generation: 0, file_type: FileType::Directory, is_found: true };
        let mut host_numbers = BTreeMap::new();
        host_numbers.insert(Ino::ROOT, Ino::ROOT);
        Entries { inodes: NameTree::new(root), host_numbers, files: BTreeMap::new() }
    }
}

impl Table {
    pub fn new(records: Option<Arc<dyn Records>>) -> Table {
        Table {
            entries: Entries::default(),
            records,
            next_handle: sys::random() >> 2,
            has_unopened: false,
        }
    }

    /// Takes over the entries of a predecessor, whose records are there already.
    pub fn adopt(&mut self, mut entries: Entries, keeps_numbers: bool) {
        if !keeps_numbers {
            entries.inodes.values_mut().for_each(|inode| inode.is_found = inode.own == Ino::ROOT);
            entries.host_numbers = Entries::default().host_numbers;
            entries.files.values_mut().for_each(|file| file.own = None);
        }
        self.has_unopened = entries.files.values().any(|file| file.own.is_none());
        self.entries = entries;
    }

    /// Reads the records, and returns the renames that were under way.
    pub fn load(&mut self) -> Vec<PendingRename> {
        let all = self.records.as_ref().map_or(Vec::new(), |records| records.all());
        let of_kind = |kind| all.iter().filter(move |record| record.kind == kind);
        let Entries { inodes, files, .. } = &mut self.entries;
        for &Record { numbers: [ino, own, identity], .. } in of_kind(INODE) {
            if let Some(file_type) = FileType::from_d_type(identity as u8) {
                let generation = (identity >> 8) as u32;
                inodes.enter(Ino(ino), || Inode {
                    own: Ino(own),
                    generation,
                    file_type,
                    is_found: false,
                });
            }
        }
        for Record { numbers: [dir, ino, _], bytes, .. } in of_kind(LINK) {
            inodes.link(Ino(*dir), bytes, Ino(*ino));
        }
        for &Record { numbers: [handle, ino, mode], .. } in of_kind(OPEN_FILE) {
            let flags = (mode & 1 == 0).then(|| OpenFlags::from_bits_truncate((mode >> 1) as u32));
            files.insert(handle, OpenFile { ino: Ino(ino), flags, own: None });
            self.has_unopened = true;
        }
        of_kind(RENAME).filter_map(PendingRename::decode).collect()
    }

    pub fn host_number(&self, own: Ino) -> Option<Ino> {
        self.entries.host_numbers.get(&own).copied()
    }

    /// Likewise, or the same number if the table has no other use for it.
    pub fn unambiguous_number(&self, own: Ino) -> Option<Ino> {
        self.host_number(own).or(self.entries.inodes.get(own).is_none().then_some(own))
    }

    pub fn child(&self, dir: Ino, name: &[u8]) -> Option<Ino> {
        self.entries.inodes.child(dir, name)
    }

    /// The number that an inode had, if it has not been found since the restart.
    pub fn old_number(&self, ino: Ino) -> Option<Ino> {
        self.entries.inodes.get(ino).filter(|inode| !inode.is_found).map(|inode| inode.own)
    }

    pub fn is_nameless(&self, ino: Ino) -> bool {
        self.entries.inodes.name(ino).is_none()
    }

    pub fn next_step(&self, mut ino: Ino) -> Result<Step> {
        let inodes = &self.entries.inodes;
        let mut inode = inodes.get(ino).ok_or(Errno::ESTALE)?;
        if inode.is_found {
            return Ok(Step::Found(inode.own));
        }
        for _ in 0..NameTree::<Inode>::MAX_DEPTH {
            let Some((dir, name)) = inodes.name(ino) else {
                return Ok(Step::Ask { ino, old: inode.own });
            };
            inode = inodes.get(dir).ok_or(Errno::ESTALE)?;
            if inode.is_found {
                return Ok(Step::LookUp { ino, dir, own_dir: inode.own, name: name.into() });
            }
            ino = dir;
        }
        Err(Errno::ESTALE)
    }

    /// Takes `attr` for that of an inode from before the restart, if it can be. Returns whether the
    /// inode is now known under that number.
    pub fn recognize(&mut self, ino: Ino, attr: &Attr) -> Result<bool> {
        let Some(&inode) = self.entries.inodes.get(ino) else { return Ok(false) };
        if !inode.is_found && inode.may_be(attr) && self.host_number(attr.ino).is_none() {
            self.set(ino, attr)?;
        }
        Ok(self.host_number(attr.ino) == Some(ino))
    }

    /// Enters an inode that the file system has returned, and returns the host's number for it.
    pub fn enter(&mut self, attr: &Attr) -> Result<Ino> {
        // With 61 random bits, a spare number meets no other.
        let spare = || Ino(sys::random() >> 3 | 1 << 61);
        let ino = self.unambiguous_number(attr.ino).unwrap_or_else(spare);
        self.set(ino, attr).map(|()| ino)
    }

    fn set(&mut self, ino: Ino, attr: &Attr) -> Result<()> {
        let (old, new) = (self.entries.inodes.get(ino).copied(), Inode::found(attr));
        if old.is_none_or(|old| Inode { is_found: true, ..old } != new) {
            let identity = u64::from(new.generation) << 8 | new.file_type as u64;
            self.put(INODE, [ino.0, new.own.0, identity], b"")?;
        }
        *self.entries.inodes.enter(ino, || new) = new;
        self.entries.host_numbers.insert(new.own, ino);
        Ok(())
    }

    /// Without room for its record, the inode is stale after a crash. That is better than failing
    /// a call whose work is done.
    pub fn link(&mut self, dir: Ino, name: &[u8], ino: Ino) {
        if self.entries.inodes.link(dir, name, ino) {
            let _ = self.put(LINK, [dir.0, ino.0, 0], name);
        }
    }

    pub fn unlink(&mut self, dir: Ino, name: &[u8]) {
        if self.entries.inodes.unlink(dir, name).is_some() {
            self.remove(key(LINK, dir.0, name));
        }
    }

    /// Notes a rename before it is made, so that a successor can find out how it ended.
    pub fn begin_rename(&mut self, rename: &PendingRename) -> Result<()> {
        let Some(records) = &self.records else { return Ok(()) };
        let Record { kind, numbers, bytes } = rename.encode();
        records.put(rename.key(), Record { kind, numbers, bytes: &bytes })
    }

    /// A successor may repeat this from any point.
    pub fn end_rename(&mut self, rename: &PendingRename, is_done: bool) {
        if is_done {
            for ((dir, name), ino) in [(&rename.to, rename.moved), (&rename.from, rename.swapped)] {
                match ino {
                    Some(ino) => self.link(*dir, name, ino),
                    None => self.unlink(*dir, name),
                }
            }
        }
        self.remove(rename.key());
    }

    /// Returns the own numbers of the inodes that the file system is to forget.
    pub fn forget(&mut self, ino: Ino) -> Vec<Ino> {
        let mut found = Vec::new();
        for (ino, inode, links) in self.entries.inodes.forget(ino) {
            links.iter().for_each(|(dir, name)| self.remove(key(LINK, dir.0, name)));
            self.remove(key(INODE, ino.0, b""));
            if inode.is_found {
                self.entries.host_numbers.remove(&inode.own);
                found.push(inode.own);
            }
        }
        found
    }

    pub fn open(&mut self, file: OpenFile) -> Result<Handle> {
        self.next_handle += 1;
        let mode = file.flags.map_or(1, |flags| u64::from(flags.bits()) << 1);
        self.put(OPEN_FILE, [self.next_handle, file.ino.0, mode], b"")?;
        self.entries.files.insert(self.next_handle, file);
        Ok(Handle(self.next_handle))
    }

    pub fn file(&mut self, handle: Handle) -> Result<&mut OpenFile> {
        self.entries.files.get_mut(&handle.0).ok_or(Errno::EBADF)
    }

    pub fn has_unopened(&self) -> bool {
        self.has_unopened
    }

    /// An inode's files that have not been opened since the restart.
    pub fn unopened(&mut self, ino: Ino) -> Vec<Handle> {
        if !self.has_unopened {
            return Vec::new();
        }
        let unopened = self.entries.files.iter().filter(|(_, file)| file.own.is_none());
        self.has_unopened = unopened.clone().next().is_some();
        unopened.filter(|(_, file)| file.ino == ino).map(|(&handle, _)| Handle(handle)).collect()
    }

    pub fn close(&mut self, handle: Handle) -> Option<OpenFile> {
        self.remove(key(OPEN_FILE, handle.0, b""));
        self.entries.files.remove(&handle.0)
    }

    fn put(&self, kind: u8, numbers: [u64; 3], bytes: &[u8]) -> Result<()> {
        let Some(records) = &self.records else { return Ok(()) };
        records.put(key(kind, numbers[0], bytes), Record { kind, numbers, bytes })
    }

    fn remove(&self, key: u64) {
        self.records.iter().for_each(|records| records.remove(key));
    }
}
