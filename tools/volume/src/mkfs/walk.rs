//! Walking a tree of any depth, with one open directory and no recursion.

use std::ffi::{CStr, CString, OsStr};
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{io, ops::Range};

use anyhow::{Context, Result, ensure};
use rustix::fs::{self, AtFlags, CWD, Dir, FileType, Mode, OFlags, SeekFrom, Stat};
use rustix::io::Errno;
use wappa::{InodeFlags, Xattr};

/// What tells inodes apart: the device and the number.
pub type Identity = (u64, u64);

/// A name in the tree. That of the top is `.`.
pub struct Entry<'a> {
    pub name: &'a CStr,
    pub stat: Stat,
    /// It is open if it is a directory or a regular file.
    pub file: Option<&'a File>,
    parent: BorrowedFd<'a>,
    path: &'a Path,
}

/// What is done along a walk.
pub trait Visitor {
    /// Sees an entry. A directory's own entries follow, by name, and then `leave`.
    fn visit(&mut self, entry: &Entry) -> Result<()>;

    fn leave(&mut self) -> Result<()> {
        Ok(())
    }
}

/// A directory on the way down.
struct Level {
    identity: Identity,
    /// The names still to visit, the next one last.
    names: Vec<CString>,
}

pub fn identity(stat: &Stat) -> Identity {
    (stat.st_dev, stat.st_ino)
}

/// Follows no symbolic link but `top`. An error says where it arose.
pub fn walk(top: &Path, visitor: &mut dyn Visitor) -> Result<()> {
    let mut path = top.to_owned();
    descend(&mut path, visitor).with_context(|| format!("cannot copy {}", path.display()))
}

/// `path` follows the walk.
fn descend(path: &mut PathBuf, visitor: &mut dyn Visitor) -> Result<()> {
    let mut dir = open(CWD, &CString::new(path.as_os_str().as_bytes())?, OFlags::DIRECTORY)?;
    let stat = fs::fstat(&dir)?;
    visitor.visit(&Entry { name: c".", stat, file: Some(&dir), parent: dir.as_fd(), path })?;
    let mut levels = vec![Level { identity: identity(&stat), names: list(&dir)? }];
    while let Some(level) = levels.last_mut() {
        let Some(name) = level.names.pop() else {
            visitor.leave()?;
            levels.pop();
            if let Some(above) = levels.last() {
                dir = open(dir.as_fd(), c"..", OFlags::DIRECTORY)?;
                ensure!(identity(&fs::fstat(&dir)?) == above.identity, "it was moved meanwhile");
                path.pop();
            }
            continue;
        };
        path.push(OsStr::from_bytes(name.to_bytes()));
        let stat = fs::statat(&dir, &name, AtFlags::SYMLINK_NOFOLLOW)?;
        let kind = FileType::from_raw_mode(stat.st_mode);
        let file = matches!(kind, FileType::Directory | FileType::RegularFile)
            .then(|| open(dir.as_fd(), &name, OFlags::NOFOLLOW))
            .transpose()?;
        if let Some(file) = &file {
            ensure!(identity(&fs::fstat(file)?) == identity(&stat), "it was replaced meanwhile");
        }
        visitor.visit(&Entry {
            name: &name,
            stat,
            file: file.as_ref(),
            parent: dir.as_fd(),
            path,
        })?;
        if let Some(below) = file.filter(|_| kind == FileType::Directory) {
            let names = list(&below)?;
            // An empty one may not be searchable, and then has no way back.
            if !names.is_empty() {
                levels.push(Level { identity: identity(&stat), names });
                dir = below;
                continue;
            }
            visitor.leave()?;
        }
        path.pop();
    }
    Ok(())
}

/// It leaves the access time alone where it may, and does not wait for a pipe that was swapped in.
fn open(dir: BorrowedFd, name: &CStr, flags: OFlags) -> io::Result<File> {
    let flags = flags | OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK;
    let opened = match fs::openat(dir, name, flags | OFlags::NOATIME, Mode::empty()) {
        Err(Errno::PERM) => fs::openat(dir, name, flags, Mode::empty()),
        opened => opened,
    };
    Ok(opened?.into())
}

fn list(dir: &File) -> io::Result<Vec<CString>> {
    let names = Dir::new(dir.try_clone()?)?.map(|entry| Ok(entry?.file_name().to_owned()));
    let mut names = names.collect::<io::Result<Vec<_>>>()?;
    names.retain(|name| !matches!(name.to_bytes(), b"." | b".."));
    names.sort_unstable_by(|a, b| b.cmp(a));
    Ok(names)
}

impl Entry<'_> {
    pub fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.stat.st_mode)
    }

    pub fn target(&self) -> io::Result<CString> {
        Ok(fs::readlinkat(self.parent, self.name, Vec::new())?)
    }

    /// The first run of a regular file from `offset` on that is no hole.
    pub fn data_from(&self, offset: u64) -> io::Result<Option<Range<u64>>> {
        let size = self.stat.st_size as u64;
        let Some(file) = self.file.filter(|_| offset < size) else { return Ok(None) };
        let run = match fs::seek(file, SeekFrom::Data(offset)) {
            Ok(start) => start..fs::seek(file, SeekFrom::Hole(start))?.min(size),
            Err(Errno::NXIO) => return Ok(None),
            // Its file system does not know its holes.
            Err(Errno::INVAL) => offset..size,
            Err(errno) => return Err(errno.into()),
        };
        Ok((!run.is_empty()).then_some(run))
    }

    /// The flags of `chattr` that a Wappa mount can have.
    pub fn flags(&self) -> io::Result<InodeFlags> {
        let mut flags = match self.file.map(fs::ioctl_getflags) {
            Some(Ok(flags)) => InodeFlags::from_bits_truncate(flags.bits()),
            // Only files and directories have them, and not on every file system.
            None | Some(Err(Errno::NOTTY | Errno::OPNOTSUPP | Errno::NOSYS | Errno::INVAL)) => {
                InodeFlags::empty()
            }
            Some(Err(errno)) => return Err(errno.into()),
        };
        if self.kind() != FileType::Directory {
            flags.remove(InodeFlags::DIRSYNC);
        }
        Ok(flags)
    }

    /// Those that a Wappa mount can have. The others are views into the source's own file system.
    pub fn xattrs(&self, buffer: &mut [u8]) -> io::Result<Vec<Xattr>> {
        let len = match self.file {
            Some(file) => fs::flistxattr(file, &mut *buffer),
            None => fs::llistxattr(self.short_path(), &mut *buffer),
        };
        let names = buffer[..if len == Err(Errno::OPNOTSUPP) { 0 } else { len? }].to_vec();
        let names = names.split(|&byte| byte == 0);
        let read = |name: &[u8]| {
            let len = match self.file {
                Some(file) => fs::fgetxattr(file, name, &mut *buffer),
                None => fs::lgetxattr(self.short_path(), name, &mut *buffer),
            };
            Ok(Xattr { name: name.to_vec(), value: buffer[..len?].to_vec() })
        };
        names.filter(|name| wappa::posix::check_xattr_name(name).is_ok()).map(read).collect()
    }

    /// A path that the kernel takes. Only a very deep one needs `/proc`.
    fn short_path(&self) -> PathBuf {
        if self.path.as_os_str().len() < libc::PATH_MAX as usize {
            return self.path.to_owned();
        }
        wappa_os::process::fd_path(self.parent).join(OsStr::from_bytes(self.name.to_bytes()))
    }
}
