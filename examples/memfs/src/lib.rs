//! A complete file system in memory, on the streamed data path.
//!
//! The host enforces the POSIX rules, so memfs only has to store things: `tree` has the names,
//! `inode` one file, and `space` the memory budget. The mount option `size` (as in `size=512M`)
//! sets that budget. The default is four times [`Mount::cache_bytes`], which comes to 256 MiB in a
//! server.
//!
//! A call that changes names takes the tree's lock exclusively. Every other call takes it shared
//! and locks one inode at a time, so different files are read and written in parallel.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod contents;
mod directory;
mod handover;
mod inode;
mod space;
mod tree;

use alloc::{sync::Arc, vec, vec::Vec};
use core::ops::ControlFlow;

use wappa::{
    Attr, Config, Context, Declaration, DirEntry, Errno, Failure, Fallocate, Features, FileSystem,
    Handle, Handover, Ino, Mount, Name, NewInode, Options, Rename, Result, Seek, SetAttr, Span,
    StatFs, Takeover, XattrMode, sync::RwLock,
};

use crate::{handover::SavedTree, space::Space, tree::Tree};

/// Describes the file system to hosts and tools.
pub static FILE_SYSTEM: Declaration =
    Declaration::new::<MemFs>("memfs", env!("CARGO_PKG_VERSION")).with_options(&["size"]);

/// One mount. Its files are lost when it is unmounted.
pub struct MemFs {
    tree: RwLock<Tree>,
    space: Arc<Space>,
}

/// A call ends soon after this much, so that other threads get the processor in the kernel.
const MAX_COPY_BYTES: u64 = 64 << 20;
const COPY_BUFFER_BYTES: u64 = 64 << 10;

impl MemFs {
    /// Copies the hole or some of the data at the start of `span`, and returns its length.
    fn copy_run(&self, from: Ino, span: Span, to: Ino, at: u64) -> Result<u64> {
        let tree = self.tree.read();
        let source = tree.read(from)?;
        let Ok(hole) = source.seek(span.offset, Seek::Hole) else { return Ok(0) };
        if hole > span.offset {
            let len = span.len.min(hole - span.offset).min(COPY_BUFFER_BYTES);
            let mut buffer = vec![0; len as usize];
            source.read(span.offset, &mut buffer)?;
            drop(source);
            return tree.write(to)?.write(at, &buffer).map(|()| len);
        }
        let data = source.seek(span.offset, Seek::Data).unwrap_or(source.attr.size);
        let len = span.len.min(data - span.offset);
        drop(source);
        let (mut target, mut growth) = (tree.write(to)?, SetAttr::default());
        growth.size = Some(at + len).filter(|&end| end > target.attr.size);
        target.fallocate(Span::new(at, len), Fallocate::Punch)?;
        target.setattr(&growth).map(|_| len)
    }
}

impl FileSystem for MemFs {
    fn init(cx: &Context, mount: &Mount) -> Result<MemFs, Failure> {
        let space = Space::new(mount.cache_bytes.saturating_mul(4));
        space.configure(&mount.options)?;
        Ok(MemFs { tree: RwLock::new(Tree::new(cx, space.clone())?), space })
    }

    fn take_over(_: &Context, _: &Mount, takeover: &Takeover) -> Result<MemFs, Failure> {
        let saved: SavedTree = takeover.get()?;
        let space = Space::new(saved.limit_bytes);
        Ok(MemFs { tree: RwLock::new(Tree::restore(saved, space.clone())?), space })
    }

    fn hand_over(&self, _: &Context, handover: &mut Handover) -> Result<(), Failure> {
        handover.put(&self.tree.read().save())
    }

    fn config(&self) -> Config {
        let mut config = Config::default();
        config.features =
            Features::XATTRS | Features::INODE_FLAGS | Features::WHITEOUT | Features::EXPORT;
        config
    }

    fn remount(&self, _: &Context, _read_only: bool, options: &Options) -> Result<(), Failure> {
        self.space.configure(options)
    }

    fn statfs(&self, _: &Context) -> Result<StatFs> {
        Ok(self.space.statfs())
    }

    fn lookup(&self, _: &Context, dir: Ino, name: Name) -> Result<Attr> {
        let tree = self.tree.read();
        let child = tree.find(dir, name)?.ok_or(Errno::ENOENT)?;
        Ok(tree.read(child.ino)?.attr)
    }

    fn parent(&self, _: &Context, ino: Ino) -> Result<Ino> {
        Ok(self.tree.read().read(ino)?.directory()?.parent)
    }

    fn forget(&self, cx: &Context, ino: Ino) {
        if self.getattr(cx, ino).is_ok_and(|attr| attr.nlink == 0) {
            let evicted = self.tree.write().evict(ino);
            drop(evicted);
        }
    }

    fn getattr(&self, _: &Context, ino: Ino) -> Result<Attr> {
        Ok(self.tree.read().read(ino)?.attr)
    }

    fn setattr(&self, _: &Context, ino: Ino, changes: &SetAttr) -> Result<Attr> {
        self.tree.read().write(ino)?.setattr(changes)
    }

    fn readlink(&self, _: &Context, ino: Ino) -> Result<Vec<u8>> {
        Ok(self.tree.read().read(ino)?.target()?.to_vec())
    }

    fn mknod(&self, cx: &Context, dir: Ino, name: Name, new: &NewInode) -> Result<Attr> {
        self.tree.write().make(cx, dir, name, new, &[])
    }

    fn mkdir(&self, cx: &Context, dir: Ino, name: Name, new: &NewInode) -> Result<Attr> {
        self.tree.write().make(cx, dir, name, new, &[])
    }

    fn symlink(
        &self,
        cx: &Context,
        dir: Ino,
        name: Name,
        new: &NewInode,
        target: &[u8],
    ) -> Result<Attr> {
        self.tree.write().make(cx, dir, name, new, target)
    }

    fn tmpfile(&self, cx: &Context, dir: Ino, new: &NewInode) -> Result<Attr> {
        self.tree.write().make_unnamed(cx, dir, new)
    }

    fn link(&self, cx: &Context, ino: Ino, dir: Ino, name: Name) -> Result<Attr> {
        self.tree.write().link(cx, ino, dir, name)
    }

    fn unlink(&self, cx: &Context, dir: Ino, name: Name) -> Result<()> {
        self.tree.write().remove(cx, dir, name)
    }

    fn rmdir(&self, cx: &Context, dir: Ino, name: Name) -> Result<()> {
        self.tree.write().remove(cx, dir, name)
    }

    fn rename(&self, cx: &Context, rename: &Rename) -> Result<()> {
        self.tree.write().rename(cx, rename)
    }

    fn readdir(
        &self,
        _: &Context,
        dir: Ino,
        _: Handle,
        position: u64,
        emit: &mut dyn FnMut(DirEntry) -> ControlFlow<()>,
    ) -> Result<()> {
        for entry in self.tree.read().read(dir)?.directory()?.list(position) {
            if emit(entry?).is_break() {
                break;
            }
        }
        Ok(())
    }

    fn read(&self, _: &Context, ino: Ino, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        self.tree.read().read(ino)?.read(offset, buffer)
    }

    fn write(&self, _: &Context, ino: Ino, offset: u64, data: &[u8]) -> Result<()> {
        self.tree.read().write(ino)?.write(offset, data)
    }

    fn seek(&self, _: &Context, ino: Ino, offset: u64, target: Seek) -> Result<u64> {
        self.tree.read().read(ino)?.seek(offset, target)
    }

    fn fallocate(&self, _: &Context, ino: Ino, span: Span, how: Fallocate) -> Result<()> {
        self.tree.read().write(ino)?.fallocate(span, how)
    }

    /// Unlike the host's way of copying, this keeps holes.
    fn copy_file_range(&self, _: &Context, from: Ino, span: Span, to: Ino, at: u64) -> Result<u64> {
        let mut copied = 0;
        while copied < span.len.min(MAX_COPY_BYTES) {
            let rest = Span::new(span.offset + copied, span.len - copied);
            match self.copy_run(from, rest, to, at + copied) {
                Ok(len @ 1..) => copied += len,
                Err(errno) if copied == 0 => return Err(errno),
                _ => break,
            }
        }
        Ok(copied)
    }

    fn getxattr(&self, _: &Context, ino: Ino, name: &[u8]) -> Result<Vec<u8>> {
        self.tree.read().read(ino)?.getxattr(name)
    }

    fn listxattr(&self, _: &Context, ino: Ino) -> Result<Vec<u8>> {
        Ok(self.tree.read().read(ino)?.listxattr())
    }

    fn setxattr(
        &self,
        cx: &Context,
        ino: Ino,
        name: &[u8],
        value: &[u8],
        mode: XattrMode,
    ) -> Result<()> {
        let tree = self.tree.read();
        let mut inode = tree.write(ino)?;
        inode.setxattr(name, value, mode)?;
        inode.attr.ctime = cx.now();
        Ok(())
    }

    fn removexattr(&self, cx: &Context, ino: Ino, name: &[u8]) -> Result<()> {
        let tree = self.tree.read();
        let mut inode = tree.write(ino)?;
        inode.removexattr(name)?;
        inode.attr.ctime = cx.now();
        Ok(())
    }
}
