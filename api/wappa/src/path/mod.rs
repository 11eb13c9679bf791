//! File systems that work with paths, as libfuse's `fuse_operations` do.
//!
//! Implement [`PathFileSystem`], and declare it as [`ByPath`]:
//!
//! ```
//! use wappa::path::{self, ByPath, Page, PathFileSystem};
//! use wappa::{Attr, Context, Declaration, Errno, Failure, FileType, Mount, OpenFlags, Result};
//!
//! struct Greeting;
//!
//! impl PathFileSystem for Greeting {
//!     type File = ();
//!
//!     fn init(_: &Context, _: &Mount) -> Result<Self, Failure> {
//!         Ok(Greeting)
//!     }
//!
//!     fn getattr(&self, _: &Context, path: &str) -> Result<Attr> {
//!         match path {
//!             "/" => Ok(path::attr(FileType::Directory, 0o555, 0)),
//!             "/hello" => Ok(path::attr(FileType::Regular, 0o444, 3)),
//!             _ => Err(Errno::ENOENT),
//!         }
//!     }
//!
//!     fn readdir(&self, cx: &Context, _: &str, _: Option<&str>) -> Result<Page> {
//!         Ok(Page::last(vec![("hello".into(), self.getattr(cx, "/hello")?)]))
//!     }
//!
//!     fn open(&self, _: &Context, _: &str, _: OpenFlags) -> Result<()> {
//!         Ok(())
//!     }
//!
//!     fn read(&self, _: &Context, _: &str, _: &(), at: u64, buffer: &mut [u8]) -> Result<usize> {
//!         Ok(path::read_from(b"hi\n", at, buffer))
//!     }
//! }
//!
//! pub static FILE_SYSTEM: Declaration = Declaration::new::<ByPath<Greeting>>("greeting", "1");
//! ```

mod adapter;
mod inodes;

use alloc::{string::String, vec::Vec};
use core::time::Duration;

pub use self::adapter::ByPath;
use crate::abilities::Abilities;
use crate::{
    Attr, Caching, Config, Context, Errno, Failure, FileType, Ino, Mode, Mount, NewInode,
    OpenFlags, RenameMode, Result, SetAttr, StatFs, XattrMode,
};

/// The attributes of a file that root owns, dated 1970. The adapter fills in the inode number.
pub const fn attr(file_type: FileType, permissions: u16, size: u64) -> Attr {
    Attr { size, allocated: size, ..Attr::new(Ino::ROOT, Mode::new(file_type, permissions)) }
}

/// Answers a `read` from a file's whole contents.
pub fn read_from(contents: &[u8], offset: u64, buffer: &mut [u8]) -> usize {
    let rest = usize::try_from(offset).ok().and_then(|at| contents.get(at..)).unwrap_or_default();
    let len = rest.len().min(buffer.len());
    buffer[..len].copy_from_slice(&rest[..len]);
    len
}

/// A part of a directory's listing.
#[derive(Clone, Debug)]
pub struct Page {
    /// Names with their attributes, which spare a `getattr` for each. The adapter leaves out a name
    /// that no file can have.
    pub entries: Vec<(String, Attr)>,
    /// What to pass to `readdir` for the next page, if there is one.
    pub next: Option<String>,
}

impl Page {
    /// A page that ends its listing.
    pub fn last(entries: Vec<(String, Attr)>) -> Page {
        Page { entries, next: None }
    }
}

/// A file system, at the level of paths. Each call is the one of
/// [`FileSystem`](crate::FileSystem) with the same name, and the host does as much for it.
///
/// A path starts with `/`, and does not change during its call. It is text: making a name that is
/// not UTF-8 fails with `EILSEQ`. The path of an open file that has lost its name is empty. There are
/// no hard links. The file system keeps the times of writes itself.
#[expect(unused_variables, reason = "the defaults name their arguments for the documentation")]
pub trait PathFileSystem: Sized + Send + Sync + 'static {
    /// The state of one open file.
    type File: Send + Sync + 'static;

    /// Starts serving a mount.
    fn init(cx: &Context, mount: &Mount) -> Result<Self, Failure>;

    /// By default, names and attributes are cached for a second. The adapter and the host each do
    /// that, so a change that others make may take twice as long to show.
    fn config(&self) -> Config {
        let lifetime = Some(Duration::from_secs(1));
        Config { entry_lifetime: lifetime, attr_lifetime: lifetime, ..Config::default() }
    }

    /// A file's attributes, or `ENOENT`. Their inode number is ignored.
    fn getattr(&self, cx: &Context, path: &str) -> Result<Attr>;

    /// The first page of a listing, or the one that an earlier page has named.
    fn readdir(&self, cx: &Context, path: &str, page: Option<&str>) -> Result<Page>;

    /// A symbolic link's target.
    fn readlink(&self, cx: &Context, path: &str) -> Result<Vec<u8>> {
        Err(Errno::EINVAL)
    }

    /// How full the volume is.
    fn statfs(&self, cx: &Context) -> Result<StatFs> {
        Ok(StatFs::default())
    }

    /// Opens a regular file.
    fn open(&self, cx: &Context, path: &str, flags: OpenFlags) -> Result<Self::File>;

    /// How the host is to cache a file that has just been opened.
    fn caching(&self, file: &Self::File) -> Caching {
        Caching::AsConfigured
    }

    /// Fills `buffer`, unless the file ends first, and returns how many bytes it read.
    fn read(
        &self,
        cx: &Context,
        path: &str,
        file: &Self::File,
        offset: u64,
        buffer: &mut [u8],
    ) -> Result<usize>;

    /// Writes all of `data`, growing the file if need be.
    #[unsafe(link_section = "wappa_defaults")]
    fn write(
        &self,
        cx: &Context,
        path: &str,
        file: &Self::File,
        offset: u64,
        data: &[u8],
    ) -> Result<()> {
        Err(Errno::EROFS)
    }

    /// Hears of each `close`, and can fail it.
    fn flush(&self, cx: &Context, path: &str, file: &Self::File) -> Result<()> {
        Ok(())
    }

    /// Makes a file durable.
    fn fsync(&self, cx: &Context, path: &str, file: &Self::File) -> Result<()> {
        self.flush(cx, path, file)
    }

    /// Ends what `open` began.
    fn release(&self, cx: &Context, path: &str, file: &Self::File) {}

    /// Changes attributes. A truncation comes with one of the file's open files, if it has any.
    #[unsafe(link_section = "wappa_defaults")]
    fn setattr(
        &self,
        cx: &Context,
        path: &str,
        file: Option<&Self::File>,
        changes: &SetAttr,
    ) -> Result<()> {
        Err(Errno::EROFS)
    }

    /// Makes a regular or special file, or fails with `EEXIST`.
    #[unsafe(link_section = "wappa_defaults")]
    fn mknod(&self, cx: &Context, path: &str, new: &NewInode) -> Result<()> {
        Err(Errno::EROFS)
    }

    /// Makes a directory.
    #[unsafe(link_section = "wappa_defaults")]
    fn mkdir(&self, cx: &Context, path: &str, new: &NewInode) -> Result<()> {
        Err(Errno::EROFS)
    }

    /// Makes a symbolic link.
    #[unsafe(link_section = "wappa_defaults")]
    fn symlink(&self, cx: &Context, path: &str, new: &NewInode, target: &[u8]) -> Result<()> {
        Err(Errno::EPERM)
    }

    /// Removes a file that is not a directory.
    #[unsafe(link_section = "wappa_defaults")]
    fn unlink(&self, cx: &Context, path: &str) -> Result<()> {
        Err(Errno::EROFS)
    }

    /// Removes a directory, or fails with `ENOTEMPTY`.
    #[unsafe(link_section = "wappa_defaults")]
    fn rmdir(&self, cx: &Context, path: &str) -> Result<()> {
        Err(Errno::EROFS)
    }

    /// Moves a file or a directory. The default has programs copy and delete.
    #[unsafe(link_section = "wappa_defaults")]
    fn rename(&self, cx: &Context, from: &str, to: &str, mode: RenameMode) -> Result<()> {
        Err(Errno::EXDEV)
    }

    /// An extended attribute's value, or `ENODATA`. These four need `Features::XATTRS`.
    fn getxattr(&self, cx: &Context, path: &str, name: &[u8]) -> Result<Vec<u8>> {
        Err(Errno::ENODATA)
    }

    /// The names of the extended attributes, each followed by a NUL.
    fn listxattr(&self, cx: &Context, path: &str) -> Result<Vec<u8>> {
        Ok(Vec::new())
    }

    /// Sets an extended attribute.
    #[unsafe(link_section = "wappa_defaults")]
    fn setxattr(
        &self,
        cx: &Context,
        path: &str,
        name: &[u8],
        value: &[u8],
        mode: XattrMode,
    ) -> Result<()> {
        Err(Errno::EOPNOTSUPP)
    }

    /// Removes an extended attribute, or fails with `ENODATA`.
    #[unsafe(link_section = "wappa_defaults")]
    fn removexattr(&self, cx: &Context, path: &str, name: &[u8]) -> Result<()> {
        Err(Errno::EOPNOTSUPP)
    }

    /// Ends the mount.
    fn destroy(&self, cx: &Context) -> Result<()> {
        Ok(())
    }
}

fn abilities_of<F: PathFileSystem>() -> Abilities {
    let changes = [
        F::setattr as *const (),
        F::mknod as _,
        F::mkdir as _,
        F::symlink as _,
        F::unlink as _,
        F::rmdir as _,
        F::rename as _,
        F::setxattr as _,
        F::removexattr as _,
    ];
    Abilities::from_addresses(&[F::write as _], &changes, &[])
}
