//! Copies one file or symbolic link. An existing copy is replaced atomically.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown, lchown, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Mode, OFlags, Timespec, Timestamps, XattrFlags};
use rustix::io::Errno;

/// Linux's limit, for a value and for a list of names.
const XATTR_BYTES: usize = 64 << 10;

fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

fn times(metadata: &Metadata) -> Timestamps {
    Timestamps {
        last_access: Timespec { tv_sec: metadata.atime(), tv_nsec: metadata.atime_nsec() },
        last_modification: Timespec { tv_sec: metadata.mtime(), tv_nsec: metadata.mtime_nsec() },
    }
}

/// Opens without following a symbolic link, and without blocking on a FIFO that has replaced the
/// file.
fn open(path: &Path, flags: OFlags) -> io::Result<File> {
    let flags = flags | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    match rustix::fs::open(path, flags, Mode::empty()) {
        // The file has been replaced by a symbolic link.
        Err(Errno::LOOP) => Err(ErrorKind::NotFound.into()),
        opened => Ok(opened?.into()),
    }
}

pub fn open_file(path: &Path) -> io::Result<File> {
    open(path, OFlags::empty())
}

/// Opens `path`, and fails if it is no longer the file that `metadata` describes.
fn open_same(path: &Path, flags: OFlags, metadata: &Metadata) -> io::Result<File> {
    let file = open(path, flags)?;
    if file.metadata()?.ino() == metadata.ino() {
        Ok(file)
    } else {
        Err(ErrorKind::NotFound.into())
    }
}

/// Copies the owner, extended attributes, mode and times. Only root copies the owner, and the
/// setuid and setgid bits of files.
pub fn copy_attributes(source: &File, metadata: &Metadata, copy: &File) -> io::Result<()> {
    if is_root() {
        fchown(copy, Some(metadata.uid()), Some(metadata.gid()))?;
    }
    // This must come after the change of owner, which clears a file's capabilities.
    let xattrs = copy_xattrs(source, copy);
    let kept = if is_root() || metadata.is_dir() { 0o7777 } else { 0o1777 };
    rustix::fs::fchmod(copy, (metadata.mode() & kept).into())?;
    rustix::fs::futimens(copy, &times(metadata))?;
    xattrs
}

/// Whether to copy an extended attribute. The SELinux label is left to the destination's policy.
fn is_copied(name: &[u8]) -> bool {
    let is_security = name.starts_with(b"security.");
    wappa::posix::check_xattr_name(name).is_ok()
        && (!is_security || is_root() && name != b"security.selinux")
}

fn xattrs(file: &File) -> io::Result<BTreeMap<Vec<u8>, Vec<u8>>> {
    // Most files have none, and need no buffers.
    if matches!(rustix::fs::flistxattr(file, &mut [0u8; 1]), Ok(0) | Err(Errno::OPNOTSUPP)) {
        return Ok(BTreeMap::new());
    }
    let (mut names, mut value) = (vec![0; XATTR_BYTES], vec![0; XATTR_BYTES]);
    let len = rustix::fs::flistxattr(file, &mut names[..])?;
    let read = |name: &[u8]| match rustix::fs::fgetxattr(file, name, &mut value[..]) {
        Ok(len) => Some(Ok((name.to_vec(), value[..len].to_vec()))),
        Err(Errno::NODATA) => None,
        Err(errno) => Some(Err(errno.into())),
    };
    names[..len].split(|&byte| byte == 0).filter(|it| is_copied(it)).filter_map(read).collect()
}

/// Copies the extended attributes, which include ACLs. Those that the destination does not support
/// are skipped.
fn copy_xattrs(source: &File, copy: &File) -> io::Result<()> {
    let (wanted, present) = (xattrs(source)?, xattrs(copy)?);
    if wanted == present {
        return Ok(());
    }
    // Setting `user.` attributes takes write permission.
    rustix::fs::fchmod(copy, (copy.metadata()?.mode() & 0o7777 | 0o200).into())?;
    for name in present.keys().filter(|name| !wanted.contains_key(*name)) {
        rustix::fs::fremovexattr(copy, &name[..])?;
    }
    // In reverse order, so that `user.` comes before an ACL that may remove write permission.
    wanted.iter().rev().try_for_each(|(name, value)| {
        match rustix::fs::fsetxattr(copy, &name[..], value, XattrFlags::empty()) {
            Ok(()) | Err(Errno::OPNOTSUPP) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    })
}

/// Updates the attributes of a copy whose contents are up to date.
pub fn copy_file_attributes(source: &Path, copy: &Path, metadata: &Metadata) -> io::Result<()> {
    copy_attributes(&open_same(source, OFlags::empty(), metadata)?, metadata, &open_file(copy)?)
}

pub fn copy_link_attributes(metadata: &Metadata, copy: &Path) -> io::Result<()> {
    if is_root() {
        lchown(copy, Some(metadata.uid()), Some(metadata.gid()))?;
    }
    Ok(rustix::fs::utimensat(CWD, copy, &times(metadata), AtFlags::SYMLINK_NOFOLLOW)?)
}

pub fn copy_file(source: &Path, copy: &Path, metadata: &Metadata) -> io::Result<()> {
    let source = open_same(source, OFlags::empty(), metadata)?;
    // The contents are worth having even if an attribute does not fit.
    let mut attributes = Ok(());
    replace(copy, |temporary| {
        let temporary = File::options().write(true).create_new(true).mode(0o600).open(temporary)?;
        copy_around_holes(&source, &temporary)?;
        attributes = copy_attributes(&source, metadata, &temporary);
        Ok(())
    })?;
    attributes
}

pub fn copy_link(source: &Path, copy: &Path, metadata: &Metadata) -> io::Result<()> {
    let source = open_same(source, OFlags::PATH, metadata)?;
    let target = OsString::from_vec(rustix::fs::readlinkat(source, "", [])?.into_bytes());
    replace(copy, |temporary| {
        symlink(target, temporary).and_then(|()| copy_link_attributes(metadata, temporary))
    })
}

fn copy_around_holes(mut source: &File, mut copy: &File) -> io::Result<()> {
    let mut end = 0;
    loop {
        let start = match rustix::fs::seek(source, rustix::fs::SeekFrom::Data(end)) {
            Err(Errno::NXIO) => return copy.set_len(source.metadata()?.len()),
            found => found?,
        };
        end = rustix::fs::seek(source, rustix::fs::SeekFrom::Hole(start))?;
        source.seek(SeekFrom::Start(start))?;
        copy.seek(SeekFrom::Start(start))?;
        io::copy(&mut source.take(end - start), &mut copy)?;
    }
}

/// Has `make` create a temporary file, and renames that over `copy`. If the run is killed in
/// between, the next one compares everything, and so removes the temporary file.
fn replace(copy: &Path, make: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
    let temporary: PathBuf = copy.with_file_name(format!(".wappa-sync.{}", std::process::id()));
    make(&temporary)
        .and_then(|()| fs::rename(&temporary, copy))
        .inspect_err(|_| _ = fs::remove_file(&temporary))
}
