//! The checks that a file system expects its host to have made: file types, limits and directory
//! loops.
//!
//! A client's own host has made them too, but against its cache, and another client may have
//! changed things since. A client may also be faulty. Permissions are not checked again.

use netfs::wire::{MAX_DATA_BYTES, MAX_ITEMS};
use wappa::op::Op;
use wappa::{
    Access, Errno, Features, FileType, Ino, InodeFlags, Name, NewInode, OpenFlags, Rename,
    RenameMode, Result, SetAttr, SyncLevel, Xattr, posix,
};

use crate::export::Call;

const MAX_TARGET_BYTES: usize = 4095;
/// A new inode comes with two ACLs at most, and a label for each security module.
const MAX_NEW_XATTRS: usize = 16;
/// The most parents to follow when checking that a rename makes no loop.
const MAX_DEPTH: usize = 1 << 16;

fn require(condition: bool, otherwise: Errno) -> Result<()> {
    if condition { Ok(()) } else { Err(otherwise) }
}

impl Call<'_> {
    /// Checks a call. Returns false if it succeeds without reaching the file system, such as a
    /// rename of a file onto itself.
    pub fn check(&mut self, op: &Op) -> Result<bool> {
        use FileType::{Directory, Regular, Symlink};
        match *op {
            Op::Rename(ref rename) => return self.check_rename(rename),
            Op::Lookup { dir, .. } => self.check_linked_dir(dir),
            Op::Mknod { dir, ref new, .. } => {
                self.check_new(dir, new, |it| !matches!(it, Directory | Symlink))
            }
            Op::Mkdir { dir, ref new, .. } => self.check_new(dir, new, |it| it == Directory),
            Op::Tmpfile { dir, ref new } => self.check_new(dir, new, |it| it == Regular),
            Op::Symlink { dir, ref new, target, .. } => {
                require(target.len() <= MAX_TARGET_BYTES, Errno::ENAMETOOLONG)?;
                require(!target.is_empty() && !target.contains(&0), Errno::EINVAL)?;
                self.check_new(dir, new, |it| it == Symlink)
            }
            Op::Link { ino, dir, .. } => {
                require(!self.inode(ino)?.mode.is_dir(), Errno::EPERM)?;
                self.check_linked_dir(dir)
            }
            Op::Unlink { dir, name } => require(!self.names_dir(dir, name)?, Errno::EISDIR),
            Op::Rmdir { dir, name } => require(self.names_dir(dir, name)?, Errno::ENOTDIR),
            Op::Setattr { ino, ref changes } => self.check_changes(ino, changes),
            Op::Readlink { ino } => self.check_type(ino, Symlink),
            Op::Opendir { dir } | Op::Fsyncdir { dir, .. } => self.check_type(dir, Directory),
            Op::Readdir { dir, limit, .. } => {
                require(limit as usize <= MAX_ITEMS, Errno::EINVAL)?;
                self.check_linked_dir(dir)
            }
            Op::Open { ino, flags } => {
                require(OpenFlags::all().contains(flags), Errno::EINVAL)?;
                self.check_type(ino, Regular)
            }
            Op::Fsync { ino, .. } | Op::Seek { ino, .. } => self.check_type(ino, Regular),
            Op::Read { ino, offset, len } => {
                require(len as usize <= MAX_DATA_BYTES, Errno::EINVAL)?;
                require(offset <= i64::MAX as u64, Errno::EINVAL)?;
                self.check_type(ino, Regular)
            }
            Op::Write { ino, offset, data } => {
                self.check_end(ino, offset.saturating_add(data.len() as u64))
            }
            Op::Fallocate { ino, span, .. } => {
                require(span.len > 0, Errno::EINVAL)?;
                self.check_end(ino, span.end())
            }
            Op::Getxattr { ino, name } | Op::Removexattr { ino, name } => {
                self.check_xattr(name, b"").and_then(|()| self.inode(ino).map(drop))
            }
            Op::Setxattr { ino, name, value, .. } => {
                self.check_xattr(name, value).and_then(|()| self.inode(ino).map(drop))
            }
            Op::Access { ino, wanted } => {
                require(Access::all().contains(wanted), Errno::EINVAL)?;
                return self.inode(ino).map(|_| self.offers(Features::ACCESS).is_ok());
            }
            Op::Getlk { ino, lock } | Op::Setlk { ino, lock } => {
                require(lock.first <= lock.last && lock.last <= i64::MAX as u64, Errno::EINVAL)?;
                self.inode(ino).map(drop)
            }
            Op::Parent { ino } | Op::Listxattr { ino } => self.inode(ino).map(drop),
            // These need no check here: `make` validates the handle or the reference.
            Op::Flush { .. } | Op::Release { .. } | Op::Releasedir { .. } | Op::Forget { .. } => {
                Ok(())
            }
            Op::Getattr { .. } | Op::Statfs | Op::Sync(SyncLevel::Durable) => Ok(()),
            // The other calls are for the volume's owner, for layers or for the mapped data path.
            _ => Err(Errno::EOPNOTSUPP),
        }
        .map(|()| true)
    }

    fn offers(&self, feature: Features) -> Result<()> {
        require(self.export.config.features.contains(feature), Errno::EOPNOTSUPP)
    }

    fn check_type(&self, ino: Ino, wanted: FileType) -> Result<()> {
        match (self.inode(ino)?.mode.file_type(), wanted) {
            (found, _) if found == wanted => Ok(()),
            (_, FileType::Directory) => Err(Errno::ENOTDIR),
            (FileType::Directory, FileType::Regular) => Err(Errno::EISDIR),
            _ => Err(Errno::EINVAL),
        }
    }

    fn check_linked_dir(&self, dir: Ino) -> Result<()> {
        let attr = self.inode(dir)?;
        require(attr.mode.is_dir(), Errno::ENOTDIR)?;
        require(attr.nlink > 0, Errno::ENOENT)
    }

    fn check_end(&self, file: Ino, end: u64) -> Result<()> {
        self.check_type(file, FileType::Regular)?;
        require(end <= self.export.config.max_file_bytes.min(i64::MAX as u64), Errno::EFBIG)
    }

    fn check_flags(&self, flags: InodeFlags) -> Result<()> {
        require(InodeFlags::all().contains(flags), Errno::EINVAL)?;
        if flags.is_empty() { Ok(()) } else { self.offers(Features::INODE_FLAGS) }
    }

    fn check_xattr(&self, name: &[u8], value: &[u8]) -> Result<()> {
        self.offers(Features::XATTRS)?;
        require(name.len() <= Xattr::MAX_NAME_BYTES, Errno::ERANGE)?;
        require(value.len() <= Xattr::MAX_VALUE_BYTES, Errno::E2BIG)?;
        require(!name.contains(&0), Errno::EINVAL)?;
        posix::check_xattr_name(name)
    }

    fn check_changes(&self, ino: Ino, changes: &SetAttr) -> Result<()> {
        require(changes.permissions.is_none_or(|it| it <= 0o7777), Errno::EINVAL)?;
        changes.flags.map_or(Ok(()), |flags| self.check_flags(flags))?;
        changes.size.map_or_else(|| self.inode(ino).map(drop), |size| self.check_end(ino, size))
    }

    fn check_new(&self, dir: Ino, new: &NewInode, fits: fn(FileType) -> bool) -> Result<()> {
        require(fits(new.mode.file_type()), Errno::EINVAL)?;
        require(new.xattrs.len() <= MAX_NEW_XATTRS, Errno::E2BIG)?;
        self.check_flags(new.flags)?;
        for (index, Xattr { name, value }) in new.xattrs.iter().enumerate() {
            self.check_xattr(name, value)?;
            require(new.xattrs[..index].iter().all(|it| it.name != *name), Errno::EINVAL)?;
        }
        self.check_linked_dir(dir)
    }

    fn names_dir(&mut self, dir: Ino, name: Name) -> Result<bool> {
        self.check_linked_dir(dir)?;
        Ok(self.victim(dir, name)?.ok_or(Errno::ENOENT)?.mode.is_dir())
    }

    fn check_rename(&mut self, rename: &Rename) -> Result<bool> {
        let Rename { from_dir, from, to_dir, to, mode, .. } = *rename;
        if let Some(whiteout) = &rename.whiteout {
            self.offers(Features::WHITEOUT)?;
            require(mode != RenameMode::Exchange, Errno::EINVAL)?;
            self.check_new(from_dir, whiteout, |it| it == FileType::CharDevice)?;
        }
        self.check_linked_dir(from_dir)?;
        self.check_linked_dir(to_dir)?;
        let moved = self.victim(from_dir, from)?.ok_or(Errno::ENOENT)?;
        let other = self.victim(to_dir, to)?;
        let crosses = from_dir != to_dir;
        match (other, mode) {
            (Some(_), RenameMode::NoReplace) => return Err(Errno::EEXIST),
            (None, RenameMode::Exchange) => return Err(Errno::ENOENT),
            (Some(other), _) if other.ino == moved.ino => return Ok(false),
            _ => {}
        }
        if crosses && moved.mode.is_dir() {
            require(!self.lies_in(to_dir, moved.ino)?, Errno::EINVAL)?;
        }
        let Some(other) = other else { return Ok(true) };
        let replaces = mode == RenameMode::Replace;
        if crosses && other.mode.is_dir() && self.lies_in(from_dir, other.ino)? {
            return Err(if replaces { Errno::ENOTEMPTY } else { Errno::EINVAL });
        }
        match (moved.mode.is_dir(), other.mode.is_dir()) {
            (true, false) if replaces => Err(Errno::ENOTDIR),
            (false, true) if replaces => Err(Errno::EISDIR),
            _ => Ok(true),
        }
    }

    /// Whether `dir` is `top` or below it. If the file system has no `parent`, this fails with
    /// `EXDEV`, which makes `mv` copy instead.
    fn lies_in(&self, mut dir: Ino, top: Ino) -> Result<bool> {
        for _ in 0..MAX_DEPTH {
            if dir == top || dir == Ino::ROOT {
                return Ok(dir == top);
            }
            dir = match self.export.fs.parent(self.cx, dir) {
                Err(Errno::EOPNOTSUPP) => return Err(Errno::EXDEV),
                parent => parent?,
            };
        }
        Err(Errno::ELOOP)
    }
}
