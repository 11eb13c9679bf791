//! The items that tinyfs keeps in the store. A key is an inode number, a kind of item and an index.

use core::ops::ControlFlow::{Break, Continue};
use core::ops::RangeInclusive;

use wappa::{Attr, Context, Errno, FileType, Ino, Name, Result};
use wappa_store::{Key, Need, Transaction, Tree::Durable};

use crate::TinyFs;

/// The kinds of item. `INODE` sorts after an inode's entries and chunks, so that it is the last to
/// be erased.
pub const ENTRY: u8 = 0;
pub const CHUNK: u8 = 1;
const INODE: u8 = 2;
/// Marks an inode that has no name, so that the next mount can erase it after a crash. These items
/// are under inode number zero, and their index is the orphan's number.
pub const ORPHAN: u8 = 3;

/// How many items one transaction removes.
const STEP_ITEMS: usize = 1000;
/// An entry's index comes from the checksum of its name. Each checksum has this many consecutive
/// indices, for names that collide.
const BUCKET: u64 = 16;

#[derive(Clone, Copy)]
pub struct Entry {
    pub key: Key,
    pub ino: Ino,
    pub file_type: FileType,
}

pub fn keys(ino: Ino, kind: u8, first: u64) -> RangeInclusive<Key> {
    Key::new(ino.0, kind, first)..=Key::new(ino.0, kind, Key::MAX_INDEX)
}

/// Adds the inode's attributes to `change`, and an orphan item if it has no name.
pub fn put_inode(change: &mut Transaction, attr: &Attr) -> Result<()> {
    let mut bytes = [0; 128];
    let bytes = postcard::to_slice(attr, &mut bytes).map_err(|_| Errno::EIO)?;
    change.put(Durable, Key::new(attr.ino.0, INODE, 0), bytes);
    if attr.nlink == 0 {
        change.put(Durable, Key::new(0, ORPHAN, attr.ino.0), &[]);
    }
    Ok(())
}

impl Entry {
    pub fn decode(key: Key, value: &[u8]) -> Option<(Entry, &[u8])> {
        let (ino, [file_type, name @ ..]) = value.split_first_chunk()? else { return None };
        let file_type = FileType::from_d_type(*file_type)?;
        Some((Entry { key, ino: Ino(u64::from_le_bytes(*ino)), file_type }, name))
    }

    pub fn put(self, change: &mut Transaction, key: Key, name: Name) {
        let mut head = [self.file_type as u8; 9];
        head[..8].copy_from_slice(&self.ino.0.to_le_bytes());
        change.put_joined(Durable, key, &head, name.as_bytes());
    }
}

impl TinyFs {
    pub(crate) fn inode(&self, ino: Ino) -> Result<Attr> {
        let decode = |bytes: &[u8]| postcard::from_bytes(bytes).map_err(|_| Errno::EUCLEAN);
        self.store.get(Durable, Key::new(ino.0, INODE, 0), decode)?.ok_or(Errno::ESTALE)?
    }

    /// Looks up a name. The inner result is `Ok` with its entry, or `Err` with the free key at
    /// which it can be added.
    pub(crate) fn find(&self, dir: Ino, name: Name) -> Result<Result<Entry, Key>> {
        let first = u64::from(wappa::crc32c(0, name.as_bytes()) >> 6) * BUCKET;
        let (mut vacant, key) = (first, |index| Key::new(dir.0, ENTRY, index));
        let found =
            self.store.scan(Durable, key(first)..=key(first + BUCKET - 1), |key, value| {
                vacant += u64::from(key.index() == vacant);
                let entry =
                    Entry::decode(key, value).filter(|(_, found)| *found == name.as_bytes());
                entry.map_or(Continue(()), |(entry, _)| Break(entry))
            })?;
        match found {
            None if vacant == first + BUCKET => Err(Errno::ENOSPC),
            found => Ok(found.ok_or(key(vacant))),
        }
    }

    pub(crate) fn first_in(&self, keys: RangeInclusive<Key>) -> Result<Option<Key>> {
        self.store.scan(Durable, keys, |key, _| Break(key))
    }

    /// Removes items, in as many transactions as it takes.
    pub(crate) fn remove_all(&self, cx: &Context, keys: RangeInclusive<Key>) -> Result<()> {
        while self.first_in(keys.clone())?.is_some() {
            let (mut change, mut count) = (Transaction::new(Need::Removal), 0);
            self.store.scan(Durable, keys.clone(), |key, _| {
                change.delete(Durable, key);
                count += 1;
                if count < STEP_ITEMS { Continue(()) } else { Break(()) }
            })?;
            self.store.apply(cx, &change)?;
        }
        Ok(())
    }

    /// Removes all the items of an inode that has no name and is no longer in use.
    pub(crate) fn erase(&self, cx: &Context, ino: Ino) -> Result<()> {
        self.remove_all(cx, Key::new(ino.0, 0, 0)..=Key::new(ino.0, INODE, 0))?;
        let orphan = Key::new(0, ORPHAN, ino.0);
        self.remove_all(cx, orphan..=orphan)
    }
}
