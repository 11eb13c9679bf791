//! Mounts a zip archive, read-only. Try `wappa mount ARCHIVE.zip DIR --fs examples/zipfs`.
//!
//! It has no code for upgrades or recovery: a file system that changes nothing gets both anyway.
//!
//! ```text
//! format    reads the archive's list of entries
//! tree      makes directories of their paths
//! cursor    inflates an entry
//! contents  checks and caches their data
//! ```

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod contents;
mod cursor;
mod format;
mod tree;

use alloc::{vec, vec::Vec};
use core::ops::ControlFlow;

use wappa::{
    Attr, Caller, Config, Context, Declaration, DirEntry, Errno, Failure, Features, FileSystem,
    Handle, Ino, Mount, Name, OpenFlags, Result, StatFs,
};

use crate::contents::Contents;
use crate::tree::Tree;

/// Describes the file system to hosts and tools.
pub static FILE_SYSTEM: Declaration =
    Declaration::new::<ZipFs>("zipfs", env!("CARGO_PKG_VERSION")).on_device();

const MAX_TARGET_BYTES: u64 = 4095;

struct ZipFs {
    tree: Tree,
    contents: Contents,
    /// Whoever mounted the archive owns its files.
    owner: Caller,
    archive_bytes: u64,
}

impl FileSystem for ZipFs {
    fn init(cx: &Context, mount: &Mount) -> Result<ZipFs, Failure> {
        let archive = mount.device()?;
        Ok(ZipFs {
            tree: Tree::new(&format::Catalog::read(&**archive)?)?,
            contents: Contents::new(archive.clone()),
            owner: cx.caller(),
            archive_bytes: archive.geometry().bytes,
        })
    }

    /// The same archive always gives the same inode numbers.
    fn config(&self) -> Config {
        let mut config = Config::default();
        config.features = Features::EXPORT;
        config
    }

    fn getattr(&self, _: &Context, ino: Ino) -> Result<Attr> {
        let node = self.tree.node(ino)?;
        let mut attr = Attr::new(ino, node.entry.mode);
        (attr.uid, attr.gid) = (self.owner.uid, self.owner.gid);
        (attr.size, attr.allocated) = (node.entry.size, node.entry.size);
        attr.nlink += node.subdirectories;
        [attr.atime, attr.mtime, attr.ctime, attr.btime] = [node.entry.time; 4];
        Ok(attr)
    }

    fn lookup(&self, cx: &Context, dir: Ino, name: Name) -> Result<Attr> {
        self.getattr(cx, self.tree.find(dir, name.as_bytes())?)
    }

    fn parent(&self, _: &Context, ino: Ino) -> Result<Ino> {
        Ok(self.tree.node(ino)?.parent)
    }

    fn readdir(
        &self,
        _: &Context,
        dir: Ino,
        _: Handle,
        position: u64,
        emit: &mut dyn FnMut(DirEntry) -> ControlFlow<()>,
    ) -> Result<()> {
        for (&ino, next) in self.tree.node(dir)?.children.iter().zip(1..).skip(position as usize) {
            let node = self.tree.node(ino)?;
            if emit(DirEntry::new(Name::new(&node.name)?, ino, node.entry.mode.file_type(), next))
                .is_break()
            {
                break;
            }
        }
        Ok(())
    }

    fn readlink(&self, cx: &Context, ino: Ino) -> Result<Vec<u8>> {
        let size @ 1..=MAX_TARGET_BYTES = self.tree.node(ino)?.entry.size else {
            return Err(Errno::EIO);
        };
        let mut target = vec![0; size as usize];
        self.read(cx, ino, 0, &mut target).map(|_| target)
    }

    fn open(&self, _: &Context, ino: Ino, _: OpenFlags) -> Result<Handle> {
        self.tree.node(ino)?.entry.method.ok_or(Errno::EOPNOTSUPP).map(|_| Handle::default())
    }

    fn read(&self, _: &Context, ino: Ino, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        let node = self.tree.node(ino)?;
        self.contents.read(ino, node, offset, buffer).inspect_err(|errno| {
            wappa::log::error!(
                "cannot read \"{}\" from the archive: {errno}",
                node.name.escape_ascii()
            );
        })
    }

    fn statfs(&self, _: &Context) -> Result<StatFs> {
        let mut usage = StatFs::default();
        usage.blocks = self.archive_bytes.div_ceil(self.config().block_bytes.into());
        usage.files = self.tree.count();
        Ok(usage)
    }
}
