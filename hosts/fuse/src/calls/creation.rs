//! Making inodes. Each of these requests ends with the new inode's security labels.

use rustix::fs::OFlags;
use wappa::{Attr, DeviceNumber, Errno, FileType, Handle, Mode, NewInode, Result};
use wappa_core::{Reference, open_flags};

use super::Call;
use crate::abi::{CreateIn, EntryOut, structures};
use crate::reply::Answer;
use crate::request::Body;

structures! {
    MknodIn = fuse_mknod_in { mode: u32, rdev: u32, umask: u32, _pad: u32 }
    MkdirIn = fuse_mkdir_in { mode: u32, umask: u32 }
}

impl Call<'_> {
    pub(super) fn mknod(&self, mut body: Body) -> Result<EntryOut> {
        let (MknodIn { mode, rdev, umask, .. }, name) = (body.take()?, body.name()?);
        let (dir, mut new) =
            self.prepare(Mode::from_bits(mode).ok_or(Errno::EINVAL)?, umask, body)?;
        new.rdev = DeviceNumber(rdev);
        Ok(self.entry_out(&self.request.make(&dir, name, &new, b"")?.keep()))
    }

    pub(super) fn mkdir(&self, mut body: Body) -> Result<EntryOut> {
        let (MkdirIn { mode, umask }, name) = (body.take()?, body.name()?);
        let (dir, new) = self.prepare(Mode::new(FileType::Directory, mode as u16), umask, body)?;
        Ok(self.entry_out(&self.request.make(&dir, name, &new, b"")?.keep()))
    }

    pub(super) fn symlink(&self, mut body: Body) -> Result<EntryOut> {
        let (name, target) = (body.name()?, body.string()?);
        let (dir, new) = self.prepare(Mode::new(FileType::Symlink, 0o777), 0, body)?;
        Ok(self.entry_out(&self.request.make(&dir, name, &new, target)?.keep()))
    }

    pub(super) fn create(&self, mut body: Body, out: &mut Answer) -> Result<()> {
        let (CreateIn { flags, mode, umask, .. }, name) = (body.take()?, body.name()?);
        let is_exclusive = OFlags::from_bits_retain(flags).contains(OFlags::EXCL);
        let (dir, new) = self.prepare(Mode::new(FileType::Regular, mode as u16), umask, body)?;
        let may_have_appeared = self.is_shared() || self.core().config.entry_lifetime.is_some();
        match self.request.create(&dir, name, &new, open_flags(flags), |_| true) {
            Ok((file, handle)) => self.created(file, handle, flags, out),
            Err(Errno::EEXIST) if !is_exclusive && may_have_appeared => self.try_again(self.ino),
            Err(errno) => Err(errno),
        }
    }

    pub(super) fn tmpfile(&self, mut body: Body, out: &mut Answer) -> Result<()> {
        let (CreateIn { flags, mode, umask, .. }, _no_name) = (body.take()?, body.string()?);
        let (dir, new) = self.prepare(Mode::new(FileType::Regular, mode as u16), umask, body)?;
        let mut file = self.request.tmpfile(&dir, &new)?;
        let handle = self.request.open_once(file.attr.ino, open_flags(flags))?;
        // The kernel takes one link away from what it is told.
        file.attr.nlink = 1;
        self.created(file, handle, flags, out)
    }

    fn created(&self, file: Reference, handle: Handle, flags: u32, out: &mut Answer) -> Result<()> {
        let opened = self.opened(file.attr.ino, handle, flags)?;
        out.put(&self.entry_out(&file.keep()))?;
        out.put(&opened)
    }

    /// Returns the directory, and what the inode is to be.
    fn prepare(&self, mode: Mode, umask: u32, mut extensions: Body) -> Result<(Attr, NewInode)> {
        let dir = self.attr()?;
        let mut new = self.request.rules().new_inode(&dir, mode, umask as u16)?;
        new.xattrs.extend(extensions.labels()?);
        if self.caches_writes() {
            self.is_low_after(self.block_bytes());
        }
        Ok((dir, new))
    }
}
