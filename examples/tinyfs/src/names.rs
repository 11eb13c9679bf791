//! Adding, removing and moving names. Each operation is one transaction, so a crash cannot leave it
//! half done.

use wappa::{Attr, Context, Errno, FileType, Ino, Name, NewInode, Rename, RenameMode, Result};
use wappa_store::{Key, Need, Transaction, Tree::Durable};

use crate::TinyFs;
use crate::items::{ENTRY, Entry, keys, put_inode};

fn dirs(entry: Option<Entry>) -> i32 {
    entry.is_some_and(|it| it.file_type == FileType::Directory).into()
}

impl TinyFs {
    pub(crate) fn make(
        &self,
        cx: &Context,
        dir: Ino,
        name: Name,
        new: &NewInode,
        data: &[u8],
    ) -> Result<Attr> {
        let _alone = self.lock.write();
        let mut attr = new.attr(self.unused_number(cx)?, cx.now());
        let mut change = Transaction::new(Need::Growth);
        self.put_data(&mut change, &mut attr, 0, data)?;
        self.add_name(cx, change, &attr, dir, name)
    }

    /// Adds a name for `attr` to `change`, and commits it. `attr.nlink` must already count the new
    /// name.
    pub(crate) fn add_name(
        &self,
        cx: &Context,
        mut change: Transaction,
        attr: &Attr,
        dir: Ino,
        name: Name,
    ) -> Result<Attr> {
        let key = self.find(dir, name)?.err().ok_or(Errno::EEXIST)?;
        let entry = Entry { key, ino: attr.ino, file_type: attr.mode.file_type() };
        entry.put(&mut change, key, name);
        put_inode(&mut change, attr)?;
        self.touch(cx, &mut change, dir, dirs(Some(entry)))?;
        self.store.apply(cx, &change).map(|()| *attr)
    }

    pub(crate) fn remove_name(&self, cx: &Context, dir: Ino, name: Name) -> Result<()> {
        let _alone = self.lock.write();
        let entry = self.find(dir, name)?.map_err(|_| Errno::ENOENT)?;
        let mut change = Transaction::new(Need::Removal);
        change.delete(Durable, entry.key);
        self.relink(cx, &mut change, entry, true)?;
        self.touch(cx, &mut change, dir, -dirs(Some(entry)))?;
        self.store.apply(cx, &change)
    }

    pub(crate) fn move_name(&self, cx: &Context, rename: &Rename) -> Result<()> {
        let _alone = self.lock.write();
        let moved = self.find(rename.from_dir, rename.from)?.map_err(|_| Errno::ENOENT)?;
        let target = self.find(rename.to_dir, rename.to)?;
        let mut change = Transaction::new(Need::Upkeep);
        let left_behind = match (rename.mode, target) {
            (RenameMode::NoReplace, Ok(_)) => return Err(Errno::EEXIST),
            (RenameMode::Exchange, _) => Some(target.map_err(|_| Errno::ENOENT)?),
            _ => None,
        };
        match left_behind {
            Some(other) => other.put(&mut change, moved.key, rename.from),
            None => change.delete(Durable, moved.key),
        }
        moved.put(&mut change, target.map_or_else(|key| key, |other| other.key), rename.to);
        self.relink(cx, &mut change, moved, false)?;
        if let Ok(other) = target {
            self.relink(cx, &mut change, other, left_behind.is_none())?;
        }
        let from_gains = dirs(left_behind) - dirs(Some(moved));
        let to_gains = dirs(Some(moved)) - dirs(target.ok());
        if rename.from_dir == rename.to_dir {
            self.touch(cx, &mut change, rename.to_dir, from_gains + to_gains)?;
        } else {
            self.touch(cx, &mut change, rename.from_dir, from_gains)?;
            self.touch(cx, &mut change, rename.to_dir, to_gains)?;
        }
        self.store.apply(cx, &change)
    }

    fn unused_number(&self, cx: &Context) -> Result<Ino> {
        loop {
            let number = cx.random() % u64::from(u32::MAX) + 1;
            if self.first_in(Key::new(number, 0, 0)..=Key::new(number, u8::MAX, 0))?.is_none() {
                return Ok(Ino(number));
            }
        }
    }

    /// Updates the inode of an entry that was moved, or, if `is_lost`, removed. Refuses to remove a
    /// directory that is not empty.
    fn relink(
        &self,
        cx: &Context,
        change: &mut Transaction,
        entry: Entry,
        is_lost: bool,
    ) -> Result<()> {
        let mut attr = self.inode(entry.ino)?;
        if is_lost && self.first_in(keys(entry.ino, ENTRY, 0))?.is_some() {
            return Err(Errno::ENOTEMPTY);
        } else if is_lost {
            attr.nlink = if attr.mode.is_dir() { 0 } else { attr.nlink.saturating_sub(1) };
        }
        attr.ctime = cx.now();
        put_inode(change, &attr)
    }

    /// Updates the times of a directory whose entries changed, and adds `gains`, the change in its
    /// number of subdirectories, to its link count.
    fn touch(&self, cx: &Context, change: &mut Transaction, dir: Ino, gains: i32) -> Result<()> {
        let mut attr = self.inode(dir)?;
        attr.nlink = attr.nlink.checked_add_signed(gains).ok_or(Errno::EMLINK)?;
        (attr.mtime, attr.ctime) = (cx.now(), cx.now());
        put_inode(change, &attr)
    }
}
