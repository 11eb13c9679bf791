//! Copying one file or symbolic link. The copy is replaced in one step.

use std::ffi::OsString;
use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown, lchown, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Mode, OFlags, Timespec, Timestamps};
use rustix::io::Errno;

fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

fn times(facts: &Metadata) -> Timestamps {
    Timestamps {
        last_access: Timespec { tv_sec: facts.atime(), tv_nsec: facts.atime_nsec() },
        last_modification: Timespec { tv_sec: facts.mtime(), tv_nsec: facts.mtime_nsec() },
    }
}

/// Neither follows a link nor waits for a pipe that has taken the file's place.
fn open(path: &Path, flags: OFlags) -> io::Result<File> {
    let flags = flags | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    match rustix::fs::open(path, flags, Mode::empty()) {
        // The name has come to stand for a link.
        Err(Errno::LOOP) => Err(ErrorKind::NotFound.into()),
        opened => Ok(opened?.into()),
    }
}

pub fn open_file(path: &Path) -> io::Result<File> {
    open(path, OFlags::empty())
}

/// Fails if the name no longer stands for what `facts` describes.
fn open_same(path: &Path, flags: OFlags, facts: &Metadata) -> io::Result<File> {
    let file = open(path, flags)?;
    if file.metadata()?.ino() == facts.ino() { Ok(file) } else { Err(ErrorKind::NotFound.into()) }
}

/// Only root can give a file away, and nobody else's copy gets a setuid or setgid bit.
pub fn copy_attributes(facts: &Metadata, copy: &File) -> io::Result<()> {
    if is_root() {
        fchown(copy, Some(facts.uid()), Some(facts.gid()))?;
    }
    let kept = if is_root() || facts.is_dir() { 0o7777 } else { 0o1777 };
    rustix::fs::fchmod(copy, (facts.mode() & kept).into())?;
    Ok(rustix::fs::futimens(copy, &times(facts))?)
}

pub fn copy_link_attributes(facts: &Metadata, copy: &Path) -> io::Result<()> {
    if is_root() {
        lchown(copy, Some(facts.uid()), Some(facts.gid()))?;
    }
    Ok(rustix::fs::utimensat(CWD, copy, &times(facts), AtFlags::SYMLINK_NOFOLLOW)?)
}

pub fn copy_file(source: &Path, copy: &Path, facts: &Metadata) -> io::Result<()> {
    let source = open_same(source, OFlags::empty(), facts)?;
    replace(copy, |draft| {
        let draft = File::options().write(true).create_new(true).mode(0o600).open(draft)?;
        copy_around_holes(&source, &draft)?;
        copy_attributes(facts, &draft)
    })
}

pub fn copy_link(source: &Path, copy: &Path, facts: &Metadata) -> io::Result<()> {
    let source = open_same(source, OFlags::PATH, facts)?;
    let target = OsString::from_vec(rustix::fs::readlinkat(source, "", [])?.into_bytes());
    replace(copy, |draft| symlink(target, draft).and_then(|()| copy_link_attributes(facts, draft)))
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

/// A draft that a killed run leaves goes with the next, which compares everything.
fn replace(copy: &Path, make: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
    let draft: PathBuf = copy.with_file_name(format!(".wappa-sync.{}", std::process::id()));
    make(&draft)
        .and_then(|()| fs::rename(&draft, copy))
        .inspect_err(|_| _ = fs::remove_file(&draft))
}
