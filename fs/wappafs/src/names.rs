//! Adding, removing and moving names. Each is one transaction.
//!
//! The host keeps others out of the directories, so entries can be read before any inode is locked.

use wappa::{Attr, Context, Errno, FileType, Ino, Name, NewInode, Rename, RenameMode, Result};
use wappa_store::{Key, Need, Transaction, Tree};

use crate::directory::EntrySlot;
use crate::format::{
    Entry, Inode, MAX_LINKS, MAX_TARGET_BYTES, SubvolumeId, damaged, kind, orphan_key,
};
use crate::inodes::put_chunks;
use crate::subvolumes::Salt;
use crate::volume::Volume;

/// What an inode and a name take at most, towards a subvolume's limit.
pub(crate) const NEW_FILE_BYTES: u64 = 384;

impl Inode {
    pub fn entry(&self) -> Entry {
        Entry { ino: self.attr.ino, file_type: self.file_type() }
    }

    pub fn add_links(&mut self, count: i32) -> Result<()> {
        let least = if self.attr.mode.is_dir() { 2 } else { 0 };
        self.attr.nlink = match self.attr.nlink.checked_add_signed(count) {
            Some(links) if links > MAX_LINKS => return Err(Errno::EMLINK),
            Some(links) if links >= least => links,
            _ => return Err(damaged(Inode::key(self.attr.ino), "miscounts its links")),
        };
        Ok(())
    }
}

/// An inode's number ties it to its subvolume, so only the root of one can move between others.
#[inline]
fn check_move(entry: Entry, from: Ino, to: Ino) -> Result<()> {
    let [own, from, to] = [entry.ino, from, to].map(SubvolumeId::of);
    if from == to || own != from { Ok(()) } else { Err(Errno::EXDEV) }
}

impl Volume {
    /// Makes an inode under `name`. `target` is empty unless it is a symbolic link.
    pub(crate) fn make(
        &self,
        cx: &Context,
        dir: Ino,
        name: Name,
        new: &NewInode,
        target: &[u8],
    ) -> Result<Attr> {
        let key = self.find(dir, name)?.vacant()?;
        let mut transaction = Transaction::new(Need::Growth);
        let mut inode = self.new_inode(cx, &mut transaction, dir, new)?;
        if inode.file_type() == FileType::Symlink {
            inode.attr.size = match target.len() as u64 {
                0 => return Err(Errno::EINVAL),
                len @ 1..=MAX_TARGET_BYTES => len,
                _ => return Err(Errno::ENAMETOOLONG),
            };
            put_chunks(&mut transaction, Key::new(inode.attr.ino.0, kind::TARGET, 0), target);
        }
        inode.put(&mut transaction);
        inode.entry().put(&mut transaction, key, name);

        let _lock = self.locks.write(dir);
        self.change_dir(cx, &mut transaction, dir, new.mode.is_dir().into())?;
        let made = self.salted(inode.attr, Salt::TOP)?;
        self.apply_making(cx, &mut transaction, Some(&made)).map(|()| made)
    }

    pub(crate) fn make_nameless(&self, cx: &Context, dir: Ino, new: &NewInode) -> Result<Attr> {
        if new.mode.file_type() != FileType::Regular {
            return Err(Errno::EINVAL);
        }
        let mut transaction = Transaction::new(Need::Growth);
        let mut inode = self.new_inode(cx, &mut transaction, dir, new)?;
        inode.attr.nlink = 0;
        inode.put(&mut transaction);
        transaction.put(Tree::Durable, orphan_key(inode.attr.ino), &[]);
        let made = self.salted(inode.attr, Salt::TOP)?;
        self.apply_making(cx, &mut transaction, Some(&made)).map(|()| made)
    }

    pub(crate) fn add_name(&self, cx: &Context, ino: Ino, dir: Ino, name: Name) -> Result<Attr> {
        let key = self.find(dir, name)?.vacant()?;
        if SubvolumeId::of(ino) != SubvolumeId::of(dir) {
            return Err(Errno::EXDEV);
        }
        let _locks = self.locks.write_all([dir, ino]);
        // A first name takes the inode off the orphan list, so its truncation must be finished
        // first.
        self.clear_excess(cx, ino, u64::MAX)?;
        let mut inode = self.inode(ino)?;
        if inode.attr.mode.is_dir() {
            return Err(Errno::EPERM);
        }
        let mut transaction = Transaction::new(Need::Growth);
        if inode.attr.nlink == 0 {
            transaction.delete(Tree::Durable, orphan_key(ino));
            inode.parent = dir;
        }
        inode.add_links(1)?;
        inode.attr.ctime = cx.now();
        inode.put(&mut transaction);
        inode.entry().put(&mut transaction, key, name);
        self.change_dir(cx, &mut transaction, dir, 0)?;
        self.apply(cx, &mut transaction)?;
        self.attributes(&inode, Salt::TOP)
    }

    pub(crate) fn remove_name(
        &self,
        cx: &Context,
        dir: Ino,
        name: Name,
        of_dir: bool,
    ) -> Result<()> {
        let (key, entry) = self.find(dir, name)?.taken()?;
        let _locks = self.locks.write_all([dir, entry.ino]);
        let mut transaction = Transaction::new(Need::Removal);
        self.drop_link(cx, &mut transaction, key, entry, of_dir)?;
        transaction.delete(Tree::Durable, key);
        self.change_dir(cx, &mut transaction, dir, -i32::from(of_dir))?;
        self.apply(cx, &mut transaction)
    }

    #[inline]
    pub(crate) fn move_name(
        &self,
        cx: &Context,
        rename: &Rename,
        apply: impl FnOnce(&mut Transaction) -> Result<()>,
    ) -> Result<()> {
        let (from_key, moved) = self.find(rename.from_dir, rename.from)?.taken()?;
        let (to_key, other) = match (self.find(rename.to_dir, rename.to)?, rename.mode) {
            (EntrySlot::Taken(key, entry), RenameMode::Replace | RenameMode::Exchange) => {
                (key, Some(entry))
            }
            (_, RenameMode::Exchange) => return Err(Errno::ENOENT),
            (place, _) => (place.vacant()?, None),
        };
        if other == Some(moved) {
            return Ok(());
        }
        check_move(moved, rename.from_dir, rename.to_dir)?;
        if let Some(other) = other.filter(|_| rename.mode == RenameMode::Exchange) {
            check_move(other, rename.to_dir, rename.from_dir)?;
        }
        let is_longer =
            other.is_none() && rename.to.as_bytes().len() > rename.from.as_bytes().len();
        let need = match rename.whiteout {
            Some(_) => Need::Growth,
            None if is_longer => Need::Rearrangement,
            None => Need::Upkeep,
        };
        let mut transaction = Transaction::new(need);
        let mut left_behind = match &rename.whiteout {
            Some(new) => Some(self.new_whiteout(cx, &mut transaction, rename.from_dir, new)?),
            None => None,
        };

        let other_ino = other.unwrap_or(moved).ino;
        let _locks = self.locks.write_all([rename.from_dir, rename.to_dir, moved.ino, other_ino]);
        self.reparent(cx, &mut transaction, from_key, moved, rename.to_dir)?;
        match other {
            Some(other) if rename.mode == RenameMode::Exchange => {
                self.reparent(cx, &mut transaction, to_key, other, rename.from_dir)?;
                left_behind = Some(other);
            }
            Some(other) => self.drop_link(cx, &mut transaction, to_key, other, moved.is_dir())?,
            None => {}
        }
        match left_behind {
            Some(entry) => entry.put(&mut transaction, from_key, rename.from),
            None => transaction.delete(Tree::Durable, from_key),
        }
        moved.put(&mut transaction, to_key, rename.to);

        let dirs = |entry: Option<Entry>| i32::from(entry.is_some_and(Entry::is_dir));
        let mut gained_by_from = dirs(left_behind) - dirs(Some(moved));
        let gained_by_to = dirs(Some(moved)) - dirs(other);
        if rename.from_dir == rename.to_dir {
            gained_by_from += gained_by_to;
        } else {
            self.change_dir(cx, &mut transaction, rename.to_dir, gained_by_to)?;
        }
        self.change_dir(cx, &mut transaction, rename.from_dir, gained_by_from)?;
        apply(&mut transaction)
    }

    /// A host checks for loops too, but in names that it has cached, which a list of moves may have
    /// changed just now.
    #[inline(never)]
    fn check_outside(&self, mut dir: Ino, moved: Ino) -> Result<()> {
        // On a damaged volume the parents may form a loop. It then passes one of these twice.
        let (mut milestone, mut steps) = (Ino(0), 0_u64);
        while dir != Ino::ROOT {
            if dir == moved {
                return Err(Errno::EINVAL);
            }
            if dir == milestone {
                return Err(damaged(Inode::key(dir), "lies in a loop of directories"));
            }
            steps += 1;
            milestone = if steps.is_power_of_two() { dir } else { milestone };
            dir = self.directory(dir)?.parent;
        }
        Ok(())
    }

    /// A new inode, still to be put, whose extended attributes are in the transaction.
    pub(crate) fn new_inode(
        &self,
        cx: &Context,
        transaction: &mut Transaction,
        dir: Ino,
        new: &NewInode,
    ) -> Result<Inode> {
        self.charge(dir, NEW_FILE_BYTES, 1)?;
        self.new_inode_in(cx, transaction, SubvolumeId::of(dir), dir, new)
    }

    #[inline]
    pub(crate) fn new_inode_in(
        &self,
        cx: &Context,
        transaction: &mut Transaction,
        subvolume: SubvolumeId,
        dir: Ino,
        new: &NewInode,
    ) -> Result<Inode> {
        let (ino, generation) = self.new_number(cx, subvolume)?;
        let mut inode = Inode::new(new.attr(ino, cx.now()), dir);
        inode.attr.generation = generation;
        if !new.xattrs.is_empty() {
            self.put_first_xattrs(transaction, &mut inode, &new.xattrs)?;
        }
        Ok(inode)
    }

    #[inline(never)]
    fn new_whiteout(
        &self,
        cx: &Context,
        transaction: &mut Transaction,
        dir: Ino,
        new: &NewInode,
    ) -> Result<Entry> {
        if matches!(new.mode.file_type(), FileType::Directory | FileType::Symlink) {
            return Err(Errno::EINVAL);
        }
        let inode = self.new_inode(cx, transaction, dir, new)?;
        inode.put(transaction);
        Ok(inode.entry())
    }

    /// Records that a directory's entries changed, and gave it `subdirectories` more.
    #[inline(never)]
    pub(crate) fn change_dir(
        &self,
        cx: &Context,
        transaction: &mut Transaction,
        dir: Ino,
        subdirectories: i32,
    ) -> Result<()> {
        let mut inode = self.directory(dir)?;
        // The clock is coarse, so a busy directory mostly has these times already.
        if (subdirectories, inode.attr.mtime, inode.attr.ctime) == (0, cx.now(), cx.now()) {
            return Ok(());
        }
        inode.add_links(subdirectories)?;
        (inode.attr.mtime, inode.attr.ctime) = (cx.now(), cx.now());
        inode.put(transaction);
        Ok(())
    }

    #[inline(never)]
    fn reparent(
        &self,
        cx: &Context,
        transaction: &mut Transaction,
        key: Key,
        entry: Entry,
        to: Ino,
    ) -> Result<()> {
        let mut inode = self.named(key, entry)?;
        if entry.is_dir() && inode.parent != to {
            self.check_outside(to, entry.ino)?;
        }
        (inode.parent, inode.attr.ctime) = (to, cx.now());
        inode.put(transaction);
        Ok(())
    }

    /// Takes a link from the inode that `entry` names. After its last it is an orphan.
    #[inline(never)]
    fn drop_link(
        &self,
        cx: &Context,
        transaction: &mut Transaction,
        key: Key,
        entry: Entry,
        of_dir: bool,
    ) -> Result<()> {
        let mut inode = self.named(key, entry)?;
        match (entry.is_dir(), of_dir) {
            (true, false) => return Err(Errno::EISDIR),
            (false, true) => return Err(Errno::ENOTDIR),
            (false, false) => inode.add_links(-1)?,
            (true, true) => {
                self.check_empty(entry.ino)?;
                inode.attr.nlink = 0;
            }
        }
        inode.attr.ctime = cx.now();
        inode.put(transaction);
        if inode.attr.nlink == 0 {
            transaction.put(Tree::Durable, orphan_key(entry.ino), &[]);
        }
        Ok(())
    }
}
