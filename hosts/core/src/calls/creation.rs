//! Making inodes. [`Rules::new_inode`](wappa::posix::Rules::new_inode) settles what each is to be.

use wappa::{Attr, FileType, Handle, Ino, Name, NewInode, OpenFlags, Result};

use crate::attempt::Mark;
use crate::{Reference, Request};

impl<'a> Request<'a> {
    /// Makes an inode of any type. Only a symbolic link has a `target`.
    #[inline]
    pub fn make(
        &self,
        dir: &Attr,
        name: Name,
        new: &NewInode,
        target: &[u8],
    ) -> Result<Reference<'a>> {
        self.lock(&[dir.ino]);
        let (fs, cx) = (self.fs, self.cx);
        let made = self.refer_to(match (self.made_earlier(dir.ino, name), new.mode.file_type()) {
            (Some(attr), _) => attr,
            (None, FileType::Directory) => fs.mkdir(cx, dir.ino, name, new)?,
            (None, FileType::Symlink) => fs.symlink(cx, dir.ino, name, new, target)?,
            (None, _) => fs.mknod(cx, dir.ino, name, new)?,
        });
        self.finish_change(dir).map(|()| made)
    }

    /// Makes a regular file and opens it. If a resumed request finds the name taken, `is_ours`
    /// tells whether the earlier attempt made that file.
    #[inline]
    pub fn create(
        &self,
        dir: &Attr,
        name: Name,
        new: &NewInode,
        flags: OpenFlags,
        is_ours: impl FnOnce(&Attr) -> bool,
    ) -> Result<(Reference<'a>, Handle)> {
        self.lock(&[dir.ino]);
        let (attr, handle) = match self.made_earlier(dir.ino, name).filter(is_ours) {
            Some(attr) => (attr, self.open_once(attr.ino, flags)?),
            None => self.fs.create(self.cx, dir.ino, name, new, flags)?,
        };
        let made = self.refer_to(attr);
        let close = |_: &_| self.open_file(attr.ino, handle, flags).release(self.fs, self.cx);
        self.finish_change(dir).inspect_err(close)?;
        Ok((made, handle))
    }

    /// Makes a regular file with no name.
    pub fn tmpfile(&self, dir: &Attr, new: &NewInode) -> Result<Reference<'a>> {
        self.lock(&[dir.ino]);
        let made = self.refer_to(match self.made_nameless_earlier() {
            Some(attr) => attr,
            None => self.fs.tmpfile(self.cx, dir.ino, new)?,
        });
        self.finish_change(dir)?;
        self.leave_note(made.attr.ino.0);
        Ok(made)
    }

    /// What an earlier attempt has given this name to.
    #[inline]
    pub(super) fn made_earlier(&self, dir: Ino, name: Name) -> Option<Attr> {
        self.is_resumed().then(|| self.fs.lookup(self.cx, dir, name).ok())?
    }

    /// The file with no name that an earlier attempt has made. Its number was noted or drawn.
    fn made_nameless_earlier(&self) -> Option<Attr> {
        let Mark { note, chosen } = self.attempt.earlier?;
        let is_unclaimed =
            |&ino: &Ino| !self.core.references.is_held_by_others(ino, self.attempt.id());
        [note].into_iter().chain(chosen).map(Ino).filter(is_unclaimed).find_map(|ino| {
            let attr = self.getattr(ino).ok()?;
            (attr.mode.file_type() == FileType::Regular && attr.nlink == 0).then_some(attr)
        })
    }
}
