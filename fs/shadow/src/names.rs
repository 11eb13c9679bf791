//! Directories. A name's hash picks a bucket of sixteen slots, and it takes the first vacant one.

use alloc::collections::BTreeSet;
use alloc::vec::Vec;
use core::ops::ControlFlow;

use siphasher::sip::SipHasher13;
use wappa::{Attr, DirEntry, Errno, FileType, Ino, Name, NewInode, Rename, RenameMode, Result};

use crate::change::{Key, MAX_INDEX, field, key, keys_from, split};
use crate::draft::Draft;
use crate::subvolumes::{MAX_LOCAL, subvolume};

pub const ENTRY: u8 = 64;
pub const SLOTS: Key = 16;
const BUCKETS: u64 = (1 << 27) - 1;

pub fn decode_entry(key: Key, value: &[u8]) -> Result<DirEntry<'_>> {
    let name = value.get(8..).and_then(|name| Name::new(name).ok());
    let parts = name.zip(FileType::from_d_type(field(value, 7, 1) as u8));
    let (name, file_type) = parts.ok_or_else(|| violated!("the entry {key:#x} is malformed"))?;
    let (number, (dir, _, index)) = (field(value, 0, 7), split(key));
    let ino = if number > MAX_LOCAL { number } else { dir.0 & !MAX_LOCAL | number };
    Ok(DirEntry::new(name, Ino(ino), file_type, index + 1))
}

/// Where a name is or would be, and what it names.
struct Slot<'a> {
    dir: Ino,
    name: Name<'a>,
    /// There is none if the name is absent and its bucket is full.
    key: Option<Key>,
    named: Option<Attr>,
}

impl Draft<'_> {
    pub fn hash(&self, name: &[u8]) -> u64 {
        SipHasher13::new_with_key(&self.volume.disk.secret()).hash(name)
    }

    /// The inode that an entry names.
    pub fn follow(&self, entry: DirEntry) -> Result<Attr> {
        match self.inode_of_type(entry.ino, entry.file_type) {
            Ok(inode) if inode.attr.nlink > 0 => Ok(inode.attr),
            Ok(_) | Err(Errno::ESTALE) => Err(violated!("{entry:?} names a deleted inode")),
            Err(errno) => Err(errno),
        }
    }

    fn find<'a>(&self, dir: Ino, name: Name<'a>) -> Result<Slot<'a>> {
        if self.inode_of_type(dir, FileType::Directory)?.attr.nlink == 0 {
            return Err(Errno::ENOENT);
        }
        let first = key(dir, ENTRY, self.hash(name.as_bytes()) % BUCKETS * SLOTS as u64);
        let mut vacant: Vec<Key> = (first..first + SLOTS).collect();
        for item in self.scan(first..=first + SLOTS - 1) {
            let (key, value) = item?;
            let entry = decode_entry(key, &value)?;
            if entry.name == name {
                return Ok(Slot { dir, name, key: Some(key), named: Some(self.follow(entry)?) });
            }
            vacant.retain(|&other| other != key);
        }
        Ok(Slot { dir, name, key: vacant.first().copied(), named: None })
    }

    fn find_vacant<'a>(&self, dir: Ino, name: Name<'a>) -> Result<Slot<'a>> {
        Some(self.find(dir, name)?).filter(|slot| slot.named.is_none()).ok_or(Errno::EEXIST)
    }

    /// Makes a slot name another inode or none, and brings its directory up to date.
    fn point(&mut self, slot: &Slot, new: Option<Attr>) -> Result<()> {
        let key = slot.key.ok_or(Errno::ENOSPC)?;
        if slot.named.is_none() {
            self.room()?;
        }
        match new {
            Some(Attr { ino, mode, .. }) => {
                let is_local = subvolume(ino) == subvolume(slot.dir);
                let number = if is_local { ino.0 & MAX_LOCAL } else { ino.0 };
                let head = number | (mode.file_type() as u64) << 56;
                self.put(key, &[&head.to_le_bytes(), slot.name.as_bytes()].concat());
            }
            None => self.delete(key)?,
        }
        let subdirs = |named: Option<Attr>| i32::from(named.is_some_and(|it| it.mode.is_dir()));
        let now = self.cx.now();
        self.touch(slot.dir, |dir| {
            dir.attr.mtime = now;
            dir.add_links(subdirs(new) - subdirs(slot.named))
        })?;
        Ok(())
    }

    /// Accounts for the loss of one of an inode's names.
    fn drop_link(&mut self, Attr { ino, mode, nlink, .. }: Attr) -> Result<()> {
        if mode.is_dir() && self.first(keys_from(ino, ENTRY, 0))?.is_some() {
            return Err(Errno::ENOTEMPTY);
        }
        require!(!mode.is_dir() || nlink == 2, "{ino:?} is empty, but has {nlink} links");
        self.touch(ino, |inode| inode.add_links(if mode.is_dir() { -2 } else { -1 })).map(drop)
    }

    pub fn lookup(&self, dir: Ino, name: Name) -> Result<Attr> {
        self.find(dir, name)?.named.ok_or(Errno::ENOENT)
    }

    pub fn readdir(
        &self,
        dir: Ino,
        position: u64,
        emit: &mut dyn FnMut(DirEntry) -> ControlFlow<()>,
    ) -> Result<()> {
        self.inode_of_type(dir, FileType::Directory)?;
        for item in self.scan(keys_from(dir, ENTRY, position.min(MAX_INDEX))) {
            let (key, value) = item?;
            if emit(decode_entry(key, &value)?).is_break() {
                break;
            }
        }
        Ok(())
    }

    pub fn make(&mut self, dir: Ino, name: Name, new: &NewInode, target: &[u8]) -> Result<Attr> {
        let slot = self.find_vacant(dir, name)?;
        let attr = self.make_inode(dir, new, target)?;
        self.point(&slot, Some(attr)).map(|()| attr)
    }

    pub fn tmpfile(&mut self, dir: Ino, new: &NewInode) -> Result<Attr> {
        let ino = self.make_inode(dir, new, &[])?.ino;
        self.touch(ino, |inode| inode.add_links(-1))
    }

    pub fn link(&mut self, ino: Ino, dir: Ino, name: Name) -> Result<Attr> {
        let slot = self.find_vacant(dir, name)?;
        if subvolume(ino) != subvolume(dir) {
            return Err(Errno::EXDEV);
        }
        self.finish_truncation(ino, u64::MAX)?;
        let attr = self.touch(ino, |inode| inode.add_links(1))?;
        if attr.nlink == 1 {
            self.move_to(ino, dir)?;
        }
        require!(!attr.mode.is_dir(), "{ino:?} is a directory, and cannot get another name");
        self.point(&slot, Some(attr)).map(|()| attr)
    }

    pub fn remove(&mut self, dir: Ino, name: Name, is_dir: bool) -> Result<()> {
        let slot = self.find(dir, name)?;
        let attr = slot.named.ok_or(Errno::ENOENT)?;
        require!(attr.mode.is_dir() == is_dir, "{name:?} in {dir:?} is of the wrong type");
        self.drop_link(attr)?;
        self.point(&slot, None)
    }

    pub fn rename(&mut self, rename: &Rename) -> Result<()> {
        let from = self.find(rename.from_dir, rename.from)?;
        let to = self.find(rename.to_dir, rename.to)?;
        let moved = from.named.ok_or(Errno::ENOENT)?;
        require!(to.named != from.named, "a rename joins two names of {:?}", moved.ino);
        self.require_changeable(to.dir)?;
        let exchanged = to.named.filter(|_| rename.mode == RenameMode::Exchange);
        let stays = |named: Attr, dir| subvolume(named.ino) == subvolume(dir);
        if subvolume(from.dir) != subvolume(to.dir)
            && (stays(moved, from.dir) || exchanged.is_some_and(|other| stays(other, to.dir)))
        {
            return Err(Errno::EXDEV);
        }
        let mut left = match (rename.mode, to.named) {
            (RenameMode::NoReplace, Some(_)) => return Err(Errno::EEXIST),
            (RenameMode::Exchange, None) => return Err(Errno::ENOENT),
            (RenameMode::Exchange, Some(other)) => Some(self.move_to(other.ino, from.dir)?),
            (_, Some(victim)) => self.drop_link(victim).map(|()| None)?,
            (_, None) => None,
        };
        if let Some(whiteout) = &rename.whiteout {
            left = Some(self.make_inode(from.dir, whiteout, &[])?);
        }
        self.move_to(moved.ino, to.dir)?;
        self.point(&from, left)?;
        self.point(&to, Some(moved))
    }

    fn move_to(&mut self, ino: Ino, dir: Ino) -> Result<Attr> {
        // A list of moves may have outdated the host's check for a loop.
        let moved = self.inode(ino)?;
        let (mut above, mut seen) = (dir, BTreeSet::new());
        while moved.attr.mode.is_dir() && moved.parent != dir && above != Ino::ROOT {
            if above == ino {
                return Err(Errno::EINVAL);
            }
            require!(seen.insert(above), "{above:?} lies in a loop of directories");
            above = self.inode(above)?.parent;
        }
        self.touch(ino, |inode| {
            inode.parent = dir;
            Ok(())
        })
    }
}
