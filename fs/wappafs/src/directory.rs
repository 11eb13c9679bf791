//! Reading directories.

use alloc::vec::Vec;
use core::ops::ControlFlow::{self, Break, Continue};

use wappa::{Attr, DirEntry, Errno, Ino, Name, Result};
use wappa_store::{Key, Tree};

use crate::format::{Entry, Inode, damaged, keys_from, kind, malformed};
use crate::subvolumes::Salt;
use crate::volume::Volume;

/// With one more name, a path still fits into an ioctl.
const MAX_PATH_BYTES: usize = 3584;

/// Where a name is in a directory, or would go.
#[derive(Clone, Copy)]
pub(crate) enum EntrySlot {
    Taken(Key, Entry),
    Vacant(Key),
    /// The name is absent, and its bucket is full.
    BucketFull,
}

impl EntrySlot {
    pub fn taken(self) -> Result<(Key, Entry)> {
        if let EntrySlot::Taken(key, entry) = self { Ok((key, entry)) } else { Err(Errno::ENOENT) }
    }

    pub fn vacant(self) -> Result<Key> {
        match self {
            EntrySlot::Taken(..) => Err(Errno::EEXIST),
            EntrySlot::Vacant(key) => Ok(key),
            EntrySlot::BucketFull => Err(Errno::ENOSPC),
        }
    }
}

impl Volume {
    /// The inode of a directory that can still be given entries.
    pub(crate) fn directory(&self, dir: Ino) -> Result<Inode> {
        let inode = self.inode(dir)?;
        match (inode.attr.mode.is_dir(), inode.attr.nlink) {
            (false, _) => Err(Errno::ENOTDIR),
            (true, 0) => Err(Errno::ENOENT),
            (true, _) => Ok(inode),
        }
    }

    pub(crate) fn find(&self, dir: Ino, name: Name) -> Result<EntrySlot> {
        let bucket = Entry::bucket(&self.hasher, dir, name);
        let (mut vacant, last) = (*bucket.start(), *bucket.end());
        let taken = self.store.scan(Tree::Durable, bucket, |key, value| {
            match Entry::decode(key, value) {
                None => Break(Err(key)),
                Some((entry, found)) if found == name.as_bytes() => {
                    Break(Ok(EntrySlot::Taken(key, entry)))
                }
                Some(_) => {
                    if key == vacant {
                        vacant = Key::from_bits(key.bits() + 1);
                    }
                    Continue(())
                }
            }
        })?;
        let absent = if vacant <= last { EntrySlot::Vacant(vacant) } else { EntrySlot::BucketFull };
        taken.unwrap_or(Ok(absent)).map_err(malformed)
    }

    /// The inode that the entry under `key` names, which must agree with it.
    pub(crate) fn named(&self, key: Key, entry: Entry) -> Result<Inode> {
        match self.inode(entry.ino) {
            Ok(inode)
                if inode.file_type() == entry.file_type
                    && inode.attr.nlink > 0
                    && (!entry.is_dir() || inode.parent.0 == key.object()) =>
            {
                Ok(inode)
            }
            Ok(_) => Err(damaged(key, "disagrees with the inode that it names")),
            Err(Errno::ESTALE) => Err(damaged(key, "names an inode that is missing")),
            Err(errno) => Err(errno),
        }
    }

    /// `moves` is from `await_moves`.
    pub(crate) fn look_up(&self, dir: Ino, name: Name, salt: Salt, moves: u64) -> Result<Attr> {
        let (key, entry) = self.find(dir, name)?.taken()?;
        let _lock = self.locks.read(entry.ino);
        // The entry may then disagree with its inode, which is no damage.
        if self.has_moved_since(moves) {
            return Err(Errno::EAGAIN);
        }
        self.attributes(&self.named(key, entry)?, salt)
    }

    /// The way from `top` down to an inode, with a slash before each name, unless finding it takes
    /// more than `most_entries`. Nothing is locked, so a rename may hide it.
    #[cold]
    pub(crate) fn path_of(&self, mut ino: Ino, top: Ino, most_entries: usize) -> Option<Vec<u8>> {
        let (mut path, mut entries) = (Vec::new(), 0);
        while ino != top {
            let parent = self.inode(ino).ok()?.parent;
            let name = self.store.scan(
                Tree::Durable,
                keys_from(parent.0, kind::ENTRY, 0),
                |key, value| {
                    entries += 1;
                    match Entry::decode(key, value) {
                        _ if entries > most_entries || path.len() > MAX_PATH_BYTES => Break(None),
                        Some((entry, name)) if entry.ino == ino => Break(Some(name.to_vec())),
                        _ => Continue(()),
                    }
                },
            );
            (path, ino) = ([b"/", &*name.ok()???, &path].concat(), parent);
        }
        Some(path)
    }

    pub(crate) fn check_empty(&self, dir: Ino) -> Result<()> {
        let any =
            self.store.scan(Tree::Durable, keys_from(dir.0, kind::ENTRY, 0), |_, _| Break(()))?;
        any.map_or(Ok(()), |()| Err(Errno::ENOTEMPTY))
    }

    pub(crate) fn list(
        &self,
        dir: Ino,
        position: u64,
        emit: &mut dyn FnMut(DirEntry) -> ControlFlow<()>,
    ) -> Result<()> {
        let keys = keys_from(dir.0, kind::ENTRY, position);
        let bad_key = self.store.scan(Tree::Durable, keys, |key, value| {
            let entry = Entry::decode(key, value).and_then(|(entry, name)| {
                Some(DirEntry::new(
                    Name::new(name).ok()?,
                    entry.ino,
                    entry.file_type,
                    key.index() + 1,
                ))
            });
            entry.map_or(Break(Some(key)), |entry| emit(entry).map_break(|()| None))
        })?;
        bad_key.flatten().map_or(Ok(()), |key| Err(malformed(key)))
    }
}
