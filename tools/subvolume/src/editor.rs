//! Taking steps in a tree.
//!
//! The steps may come from anyone. So the kernel resolves each path beneath the root and through no
//! symbolic link, and all further calls use the descriptor that it gives.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::fd::IntoRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, chown};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::fs::{
    AtFlags, CWD, FallocateFlags, FileType, Mode, OFlags, RenameFlags, ResolveFlags, Statx,
    StatxFlags, Timespec, Timestamps, XattrFlags,
};
use rustix::io::Errno;
use wappa::Span;
use wappa_os::process::fd_path;

use crate::steps::{Attributes, Sink, Step, read_xattr, xattr_names};

const SETUID: u32 = 0o4000;
const SETGID: u32 = 0o2000;

pub struct Editor {
    root: File,
    /// The directory in the root that holds what is set aside, with its name.
    aside: Option<(File, String)>,
    chosen: Option<Chosen>,
    /// The directory in which the last step has made a regular file, if it has.
    last_dir: Option<LastDir>,
}

/// The file that gets data.
struct Chosen {
    file: File,
    path: Vec<u8>,
    /// Whether it was made just now, and has had nothing but data since.
    is_new: bool,
    /// The size that a new file is to have, and how far its data reaches. Setting that often takes no call.
    size: u64,
    end: u64,
}

struct LastDir {
    file: File,
    path: PathBuf,
    /// Whether a new file there is known to inherit no extended attributes.
    gives_no_xattrs: bool,
}

impl Chosen {
    fn set_size(&mut self) -> Result<()> {
        if self.end < self.size {
            self.file.set_len(self.size)?;
            self.end = self.size;
        }
        Ok(())
    }

    fn close(mut self) -> Result<()> {
        self.set_size().and(close(self.file))
    }
}

impl Editor {
    pub fn new(root: &Path) -> Result<Editor> {
        Ok(Editor { root: File::open(root)?, aside: None, chosen: None, last_dir: None })
    }

    /// Ends the steps on names and data. It fails if something is still set aside.
    pub fn finish(&mut self) -> Result<()> {
        self.chosen.take().map_or(Ok(()), Chosen::close)?;
        if let Some((_, name)) = self.aside.take() {
            rustix::fs::unlinkat(&self.root, name, AtFlags::REMOVEDIR)?;
        }
        Ok(())
    }

    /// Lets the root's owner make names in it. A later step sets its mode again.
    pub fn allow_changes(&self) -> Result<()> {
        self.writable(b"").map(drop)
    }

    /// Moves `path` to the same place in another tree, where it makes the missing directories.
    pub fn move_to(&self, other: &Editor, path: &Path) -> Result<()> {
        let open = |tree: &Editor, dir: &Path| tree.open(dir.as_os_str().as_bytes());
        let (dir, name) = path.parent().zip(path.file_name()).context("the path has no name")?;
        let mut reached = PathBuf::new();
        for name in dir {
            match rustix::fs::mkdirat(open(other, &reached)?, name, Mode::from_raw_mode(0o777)) {
                Ok(()) | Err(Errno::EXIST) => reached.push(name),
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(rename(&open(self, dir)?, name, &open(other, dir)?, name)?)
    }

    /// The steps for a new regular file take a shorter way, through the descriptors that are open.
    fn apply(&mut self, step: &Step) -> Result<()> {
        let is_new_file =
            |path| self.chosen.as_ref().is_some_and(|it| it.is_new && it.path == path);
        let is_empty = self.chosen.as_ref().is_some_and(|it| it.end == 0);
        match *step {
            Step::Make { path, mode, .. } if FileType::from_raw_mode(mode).is_file() => {
                self.make_file(path, mode)
            }
            Step::Resize { path, size } if is_new_file(path) && is_empty => {
                self.chosen().map(|it| it.size = size)
            }
            Step::Write { .. } => self.apply_in_general(step),
            Step::Attributes { path, ref attributes } if is_new_file(path) => {
                self.finish_file(attributes)
            }
            _ => {
                // Any other step may change what these stand for.
                self.last_dir = None;
                self.chosen.iter_mut().try_for_each(|it| {
                    it.is_new = false;
                    it.set_size()
                })?;
                self.apply_in_general(step)
            }
        }
    }

    /// Makes and chooses a regular file. It has the wanted mode from the start if that gives nobody more
    /// rights while its owner and its group are still wrong.
    fn make_file(&mut self, path: &[u8], mode: u32) -> Result<()> {
        let whole = Path::new(OsStr::from_bytes(path));
        let (parent, name) =
            whole.parent().zip(whole.file_name()).context("the path has no name")?;
        let dir = match self.last_dir.take().filter(|it| it.path == parent) {
            Some(dir) => dir,
            None => {
                LastDir { file: self.parent(path)?.0, path: parent.into(), gives_no_xattrs: false }
            }
        };
        let is_harmless = mode >> 3 & 0o7 == mode & 0o7 && mode & 0o2 == 0;
        let mode = Mode::from_raw_mode(0o600 | mode & if is_harmless { 0o777 } else { 0o700 });
        let flags = OFlags::CREATE | OFlags::EXCL | OFlags::WRONLY | OFlags::CLOEXEC;
        let file = rustix::fs::openat(&self.last_dir.insert(dir).file, name, flags, mode)?.into();
        let chosen = Chosen { file, path: path.into(), is_new: true, size: 0, end: 0 };
        self.chosen.replace(chosen).map_or(Ok(()), Chosen::close)
    }

    fn finish_file(&mut self, attributes: &Attributes) -> Result<()> {
        let Some((mut chosen, dir)) = self.chosen.take().zip(self.last_dir.as_mut()) else {
            bail!("no file was chosen");
        };
        chosen.set_size()?;
        let old_names = if dir.gives_no_xattrs { Vec::new() } else { list_xattrs(&chosen.file)? };
        dir.gives_no_xattrs = old_names.is_empty();
        set_attributes(&chosen.file, &old_names, attributes).and(chosen.close())
    }

    fn apply_in_general(&mut self, step: &Step) -> Result<()> {
        match *step {
            Step::Remove { path } => {
                let (dir, name) = self.parent(path)?;
                match rustix::fs::unlinkat(&dir, name, AtFlags::empty()) {
                    Err(Errno::ISDIR) => rustix::fs::unlinkat(&dir, name, AtFlags::REMOVEDIR)?,
                    outcome => outcome?,
                }
            }
            Step::SetAside { path, number } => {
                let (dir, name) = self.parent(path)?;
                self.writable(path)?;
                rename(&dir, name, self.aside()?, number.to_string().as_ref())?;
            }
            Step::PutBack { path, number } => {
                let (dir, name) = self.parent(path)?;
                rename(self.aside()?, number.to_string().as_ref(), &dir, name)?;
            }
            Step::Make { path, mode, device, target } => {
                let (dir, name) = self.parent(path)?;
                match FileType::from_raw_mode(mode) {
                    FileType::Directory => rustix::fs::mkdirat(dir, name, Mode::RWXU)?,
                    FileType::Symlink => rustix::fs::symlinkat(target, dir, name)?,
                    other => {
                        rustix::fs::mknodat(dir, name, other, Mode::RUSR | Mode::WUSR, device)?
                    }
                }
            }
            Step::Link { path, to } => {
                let ((dir, name), to) = (self.parent(path)?, self.open(to)?);
                rustix::fs::linkat(CWD, fd_path(&to), dir, name, AtFlags::SYMLINK_FOLLOW)?;
            }
            Step::Resize { path, size } => {
                let inode = self.writable(path)?;
                ensure!(inode.metadata()?.is_file(), "it is no regular file");
                let file = File::options().write(true).open(fd_path(&inode))?;
                file.set_len(size)?;
                let chosen = Chosen { file, path: path.into(), is_new: false, size, end: size };
                self.chosen.replace(chosen).map_or(Ok(()), Chosen::close)?;
            }
            Step::Write { offset, bytes } => {
                self.chosen_for(Span::new(offset, bytes.len() as u64))?
                    .write_all_at(bytes, offset)?;
            }
            Step::Punch(Span { offset, len }) => {
                let how = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
                rustix::fs::fallocate(&self.chosen()?.file, how, offset, len)?;
            }
            Step::Attributes { path, ref attributes } => {
                self.finish()?;
                let inode = self.open(path)?;
                set_attributes(&inode, &list_xattrs(&inode)?, attributes)?;
            }
        }
        Ok(())
    }

    /// A descriptor that only names the inode, even if that is a symbolic link.
    fn open(&self, path: &[u8]) -> Result<File> {
        let path = Path::new(OsStr::from_bytes(path));
        let is_plain = path.components().all(|it| matches!(it, Component::Normal(_)));
        ensure!(is_plain, "the path leaves the tree");
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let how = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
        let path = if path.as_os_str().is_empty() { Path::new(".") } else { path };
        Ok(rustix::fs::openat2(&self.root, path, flags, Mode::empty(), how)?.into())
    }

    /// The same, for an inode that is about to change. A later step sets its mode again.
    fn writable(&self, path: &[u8]) -> Result<File> {
        let inode = self.open(path)?;
        allow_owner(&inode).map(|()| inode)
    }

    fn parent<'a>(&self, path: &'a [u8]) -> Result<(File, &'a OsStr)> {
        let path = Path::new(OsStr::from_bytes(path));
        let (dir, name) = path.parent().zip(path.file_name()).context("the path has no name")?;
        Ok((self.writable(dir.as_os_str().as_bytes())?, name))
    }

    fn aside(&mut self) -> Result<&File> {
        let aside = match self.aside.take() {
            Some(aside) => aside,
            None => {
                let name = format!(".wappa-moving-{:016x}", fastrand::u64(..));
                rustix::fs::mkdirat(self.writable(b"")?, &name, Mode::RWXU)?;
                (self.open(name.as_bytes())?, name)
            }
        };
        Ok(&self.aside.insert(aside).0)
    }

    fn chosen(&mut self) -> Result<&mut Chosen> {
        self.chosen.as_mut().context("no file was chosen for the data")
    }

    /// The chosen file, which is about to get this data.
    fn chosen_for(&mut self, span: Span) -> Result<&File> {
        let chosen = self.chosen()?;
        chosen.end = if span.len > 0 { chosen.end.max(span.end()) } else { chosen.end };
        Ok(&chosen.file)
    }
}

impl Sink for Editor {
    fn take(&mut self, step: &Step) -> Result<()> {
        self.apply(step).map_err(|error| match *step {
            Step::Write { .. } | Step::Punch(_) => error,
            Step::Remove { path }
            | Step::SetAside { path, .. }
            | Step::PutBack { path, .. }
            | Step::Make { path, .. }
            | Step::Link { path, .. }
            | Step::Resize { path, .. }
            | Step::Attributes { path, .. } => {
                anyhow!("{}: {error:#}", OsStr::from_bytes(path).display())
            }
        })
    }

    /// Between files, `io::copy` shares the blocks.
    fn copy(&mut self, mut source: &File, span: Span) -> Result<()> {
        let mut target = self.chosen_for(span)?;
        source.seek(SeekFrom::Start(span.offset)).and(target.seek(SeekFrom::Start(span.offset)))?;
        ensure!(io::copy(&mut source.take(span.len), &mut target)? == span.len, "it has shrunk");
        Ok(())
    }
}

fn rename(from_dir: &File, from: &OsStr, to_dir: &File, to: &OsStr) -> io::Result<()> {
    Ok(rustix::fs::renameat_with(from_dir, from, to_dir, to, RenameFlags::NOREPLACE)?)
}

/// Under FUSE, a write may fail only when its file is closed.
fn close(file: File) -> Result<()> {
    // SAFETY: The file has given its descriptor up.
    Ok(unsafe { rustix::io::try_close(file.into_raw_fd()) }?)
}

/// Gives an ordinary user the right to change an inode of their own.
fn allow_owner(inode: &File) -> Result<()> {
    let (it, user) = (inode.metadata()?, rustix::process::geteuid());
    let needed = if it.is_dir() { 0o700 } else { 0o600 };
    if it.mode() & needed != needed && it.uid() == user.as_raw() && !user.is_root() {
        fs::set_permissions(fd_path(inode), Permissions::from_mode(it.mode() | needed))?;
    }
    Ok(())
}

/// Asks for no size or time, which FUSE would have to fetch again after a write.
fn access(inode: &File) -> Result<Statx> {
    let wanted = StatxFlags::TYPE | StatxFlags::MODE | StatxFlags::UID | StatxFlags::GID;
    Ok(rustix::fs::statx(inode, "", AtFlags::EMPTY_PATH, wanted)?)
}

fn list_xattrs(inode: &File) -> Result<Vec<u8>> {
    read_xattr(|buffer| rustix::fs::listxattr(fd_path(inode), buffer))
}

/// As with `tar`, an ordinary user does without what only root or another owner could set. `list` has the
/// names of the present extended attributes.
fn set_attributes(inode: &File, list: &[u8], wanted: &Attributes) -> Result<()> {
    let (path, is_root) = (fd_path(inode), rustix::process::geteuid().is_root());
    let if_allowed = |outcome: io::Result<()>| match outcome {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied && !is_root => Ok(()),
        outcome => outcome,
    };
    let old = access(inode)?;
    if (old.stx_uid, old.stx_gid) != (wanted.uid, wanted.gid) {
        if_allowed(chown(&path, Some(wanted.uid), Some(wanted.gid)))?;
    }
    if !list.is_empty() || !wanted.xattrs.is_empty() {
        allow_owner(inode)?;
    }
    for name in xattr_names(list).filter(|name| wanted.xattrs.iter().all(|it| it.0 != *name)) {
        if_allowed(rustix::fs::removexattr(&path, name).map_err(Into::into))?;
    }
    // An access ACL sets the mode, which the others may need, so it goes last.
    let (acls, others) =
        wanted.xattrs.iter().partition::<Vec<_>, _>(|it| it.0.starts_with(b"system."));
    for (name, value) in others.into_iter().chain(acls) {
        let outcome = rustix::fs::setxattr(&path, &name[..], value, XattrFlags::empty());
        if_allowed(outcome.map_err(Into::into))?;
    }
    let now = access(inode)?;
    let lost = |bit, is_same: bool| if is_same { 0 } else { bit };
    let mode = wanted.mode
        & !lost(SETUID, now.stx_uid == wanted.uid)
        & !lost(SETGID, now.stx_gid == wanted.gid);
    if u32::from(now.stx_mode) != mode && !FileType::from_raw_mode(now.stx_mode.into()).is_symlink()
    {
        if_allowed(fs::set_permissions(&path, Permissions::from_mode(mode)))?;
    }
    let [last_access, last_modification] =
        [wanted.atime, wanted.mtime].map(|(tv_sec, tv_nsec)| Timespec { tv_sec, tv_nsec });
    let times = Timestamps { last_access, last_modification };
    Ok(if_allowed(rustix::fs::utimensat(CWD, &path, &times, AtFlags::empty()).map_err(Into::into))?)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SYMLINK: u32 = 0o120_777;
    const REGULAR: u32 = 0o100_644;

    #[test]
    fn no_step_reaches_outside_the_tree() {
        let scratch = tempfile::tempdir().unwrap();
        let [tree, outside] = ["tree", "outside"].map(|it| scratch.path().join(it));
        fs::create_dir(&tree).and(fs::create_dir(&outside)).unwrap();
        let file = outside.join("file");
        fs::write(&file, "safe").unwrap();
        let state = || {
            let it = fs::metadata(&file).unwrap();
            let names = fs::read_dir(&outside).unwrap().count();
            (fs::read(&file).unwrap(), it.mode(), it.mtime(), it.nlink(), names)
        };
        let (before, mut editor) = (state(), Editor::new(&tree).unwrap());
        for (path, target) in
            [(&b"to-dir"[..], &b"../outside"[..]), (b"to-file", b"../outside/file")]
        {
            editor.take(&Step::Make { path, mode: SYMLINK, device: 0, target }).unwrap();
        }
        let attributes = || {
            let (uid, gid) =
                (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
            Attributes {
                mode: 0o100_777,
                uid,
                gid,
                atime: (1, 0),
                mtime: (1, 0),
                xattrs: Vec::new(),
            }
        };
        for path in [&b"../outside/file"[..], b"to-dir/file", file.as_os_str().as_bytes()] {
            let new = [path, b"2"].concat();
            for step in [
                Step::Remove { path },
                Step::SetAside { path, number: 0 },
                Step::Make { path: &new, mode: REGULAR, device: 0, target: b"" },
                Step::Link { path: b"link", to: path },
                Step::Link { path: &new, to: b"to-file" },
                Step::Resize { path, size: 0 },
                Step::Attributes { path, attributes: attributes() },
            ] {
                assert!(editor.take(&step).is_err(), "{step:?}");
            }
        }
        assert!(editor.take(&Step::Resize { path: b"to-file", size: 0 }).is_err());
        editor.take(&Step::Attributes { path: b"to-file", attributes: attributes() }).unwrap();
        editor.take(&Step::Link { path: b"link", to: b"to-file" }).unwrap();
        assert_eq!(state(), before);
    }
}
