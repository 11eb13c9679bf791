//! The backing directory: a directory of another file system, on which this one is built.

use alloc::{sync::Arc, vec::Vec};
use core::ops::{ControlFlow, RangeInclusive};
#[cfg(not(target_os = "none"))]
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use crate::fs::forward_calls;
use crate::{
    Access, Attr, Caching, ChangedPaths, Checksum, Completion, Config, Context, CopyOptions,
    Difference, DirEntry, Failure, Fallocate, FileSystem, Handle, Handover, Ino, Lock, Mapping,
    Mount, Moves, Name, NewInode, OpenFlags, Options, Ready, Rename, Result, Scrubbed, Seek,
    SetAttr, Span, StatFs, Subvolume, SyncLevel, Takeover, Tune, XattrMode,
};

/// A backing directory, which the host offers as a [`FileSystem`]. Declare
/// [`on_directory`](crate::Declaration::on_directory), and then put a [`Layer`](crate::Layer) over
/// this type, or take it from [`Mount::directories`].
///
/// - No call leads out of it. Names have no `/` and are never `..`, symbolic links are not
///   followed, and what is mounted below it is not reached.
/// - It acts with the rights of whoever mounted. The host has checked the caller's before.
/// - An inode has the number that it has in the backing file system, except that the directory
///   itself is [`Ino::ROOT`]. A number is valid from the call that returns its attributes until
///   `forget`, so pass that call on. The numbers in a listing need a `lookup` first.
/// - It uses no handles. `open` and `release` only make reads and writes faster, and keep a file
///   that loses its last name through a crash of the server.
#[derive(Clone)]
pub struct Directory(Arc<dyn FileSystem>);

impl Directory {
    /// Wraps a host's implementation.
    #[doc(hidden)]
    pub fn new(service: Arc<dyn FileSystem>) -> Directory {
        Directory(service)
    }

    /// The extended attributes of a new inode that the backing file system does not set by itself.
    #[doc(hidden)]
    pub fn own_xattrs(new: &NewInode) -> impl Iterator<Item = &crate::Xattr> {
        let is_inherited =
            |name: &[u8]| name.starts_with(b"system.") || name.starts_with(b"security.");
        new.xattrs.iter().filter(move |xattr| !is_inherited(&xattr.name))
    }

    /// The configuration that the implementations share. Others may change the directory too, so
    /// what is cached expires.
    #[doc(hidden)]
    pub fn standard_config() -> Config {
        use crate::Features;
        let lifetime = Some(core::time::Duration::from_secs(1));
        Config {
            features: Features::XATTRS | Features::BACKING_FILES | Features::OWN_TIMES,
            entry_lifetime: lifetime,
            attr_lifetime: lifetime,
            ..Config::default()
        }
    }
}

impl FileSystem for Directory {
    fn init(_: &Context, mount: &Mount) -> Result<Directory, Failure> {
        mount.directory().cloned()
    }

    fn take_over(cx: &Context, mount: &Mount, _: &Takeover) -> Result<Directory, Failure> {
        Directory::init(cx, mount)
    }

    forward_calls!(|directory| directory.0);
}

/// A file that holds another's data; see [`FileSystem::backing_file`]. A [`Directory`] gives these
/// out, and in a server any open regular file converts to one.
#[cfg(not(target_os = "none"))]
#[derive(Clone, Debug)]
pub struct BackingFile(Arc<OwnedFd>);

#[cfg(not(target_os = "none"))]
impl From<Arc<OwnedFd>> for BackingFile {
    fn from(file: Arc<OwnedFd>) -> BackingFile {
        BackingFile(file)
    }
}

#[cfg(not(target_os = "none"))]
impl From<std::fs::File> for BackingFile {
    fn from(file: std::fs::File) -> BackingFile {
        BackingFile(Arc::new(file.into()))
    }
}

#[cfg(not(target_os = "none"))]
impl AsFd for BackingFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A file that holds another's data; see [`FileSystem::backing_file`].
#[cfg(target_os = "none")]
#[derive(Clone, Debug)]
pub struct BackingFile {
    #[doc(hidden)]
    pub directory: u32,
    #[doc(hidden)]
    pub ino: Ino,
}
