//! The trait's calls, each handed to the module that does the work.

use alloc::vec::Vec;
use core::ops::{ControlFlow, RangeInclusive};

use wappa::{
    Attr, Check, Completion, Config, Context, DirEntry, Errno, Fact, Failure, Fallocate,
    FileSystem, Format, Grow, Grown, Handle, Handover, Ino, Mapping, Mount, Name, NewInode,
    Options, Rename, Report, Result, SetAttr, Span, StatFs, SyncLevel, Takeover, XattrMode,
};
use wappa_store::{Need, Store, Transaction};

use crate::WappaFs;
use crate::format::SCHEMA;

const FS_IOC_GETFSLABEL: u32 = 0x8100_9431;

impl FileSystem for WappaFs {
    fn init(cx: &Context, mount: &Mount) -> Result<WappaFs, Failure> {
        WappaFs::mount(cx, mount)
    }

    fn take_over(_: &Context, mount: &Mount, takeover: &Takeover) -> Result<WappaFs, Failure> {
        WappaFs::restore(mount, takeover)
    }

    fn format(cx: &Context, mount: &Mount, how: &Format) -> Result<(), Failure> {
        WappaFs::make_volume(cx, mount, &how.label)
    }

    fn check(cx: &Context, mount: &Mount, how: &Check) -> Result<Report, Failure> {
        crate::check::check(cx, mount, how)
    }

    fn grow(_: &Context, mount: &Mount, how: &Grow) -> Result<Grown, Failure> {
        Store::grow(mount, &SCHEMA, how)
    }

    fn inspect(cx: &Context, mount: &Mount, ino: Option<Ino>) -> Result<Fact, Failure> {
        crate::inspect::inspect(cx, mount, ino)
    }

    fn config(&self) -> Config {
        self.describe()
    }

    fn destroy(&self, cx: &Context) -> Result<()> {
        self.unmount(cx)
    }

    fn remount(&self, cx: &Context, read_only: bool, options: &Options) -> Result<(), Failure> {
        self.configure(cx, read_only, options)
    }

    fn prepare_handover(&self, _: &Context) -> Result<(), Failure> {
        Ok(self.store.prepare_handover()?)
    }

    fn hand_over(&self, _: &Context, handover: &mut Handover) -> Result<(), Failure> {
        self.save(handover)
    }

    fn lookup(&self, _: &Context, dir: Ino, name: Name) -> Result<Attr> {
        self.look_up(dir, name)
    }

    fn parent(&self, _: &Context, ino: Ino) -> Result<Ino> {
        Some(self.inode(ino)?.parent).filter(|parent| parent.0 != 0).ok_or(Errno::ENOTDIR)
    }

    fn forget(&self, cx: &Context, ino: Ino) {
        self.release_inode(cx, ino);
    }

    fn getattr(&self, _: &Context, ino: Ino) -> Result<Attr> {
        let _lock = self.locks.read(ino);
        self.attributes(&self.inode(ino)?)
    }

    fn setattr(&self, cx: &Context, ino: Ino, changes: &SetAttr) -> Result<Attr> {
        self.change_attributes(cx, ino, changes)
    }

    fn readlink(&self, _: &Context, ino: Ino) -> Result<Vec<u8>> {
        self.link_target(ino)
    }

    fn mknod(&self, cx: &Context, dir: Ino, name: Name, new: &NewInode) -> Result<Attr> {
        self.make(cx, dir, name, new, &[])
    }

    fn mkdir(&self, cx: &Context, dir: Ino, name: Name, new: &NewInode) -> Result<Attr> {
        self.make(cx, dir, name, new, &[])
    }

    fn symlink(
        &self,
        cx: &Context,
        dir: Ino,
        name: Name,
        new: &NewInode,
        target: &[u8],
    ) -> Result<Attr> {
        self.make(cx, dir, name, new, target)
    }

    fn tmpfile(&self, cx: &Context, dir: Ino, new: &NewInode) -> Result<Attr> {
        self.make_nameless(cx, dir, new)
    }

    fn link(&self, cx: &Context, ino: Ino, dir: Ino, name: Name) -> Result<Attr> {
        self.add_name(cx, ino, dir, name)
    }

    fn unlink(&self, cx: &Context, dir: Ino, name: Name) -> Result<()> {
        self.remove_name(cx, dir, name, false)
    }

    fn rmdir(&self, cx: &Context, dir: Ino, name: Name) -> Result<()> {
        self.remove_name(cx, dir, name, true)
    }

    fn rename(&self, cx: &Context, rename: &Rename) -> Result<()> {
        self.move_name(cx, rename)
    }

    fn readdir(
        &self,
        _: &Context,
        dir: Ino,
        _: Handle,
        position: u64,
        emit: &mut dyn FnMut(DirEntry) -> ControlFlow<()>,
    ) -> Result<()> {
        self.list(dir, position, emit)
    }

    fn sync(&self, _: &Context, level: SyncLevel) -> Result<()> {
        if level == SyncLevel::Durable { self.store.sync() } else { self.store.settle() }
    }

    fn shutdown(&self, _: &Context) {
        self.store.shut_down();
    }

    fn statfs(&self, _: &Context) -> Result<StatFs> {
        Ok(self.usage())
    }

    fn trim(&self, _: &Context, span: Span, min_bytes: u64) -> Result<u64> {
        self.discard_unused(span, min_bytes)
    }

    fn getxattr(&self, _: &Context, ino: Ino, name: &[u8]) -> Result<Vec<u8>> {
        self.read_xattr(ino, name)
    }

    fn setxattr(
        &self,
        cx: &Context,
        ino: Ino,
        name: &[u8],
        value: &[u8],
        mode: XattrMode,
    ) -> Result<()> {
        self.change_xattr(cx, ino, name, Some(value), mode)
    }

    fn listxattr(&self, _: &Context, ino: Ino) -> Result<Vec<u8>> {
        self.xattr_names(ino)
    }

    fn removexattr(&self, cx: &Context, ino: Ino, name: &[u8]) -> Result<()> {
        self.change_xattr(cx, ino, name, None, XattrMode::Replace)
    }

    fn ioctl(&self, _: &Context, _: Ino, command: u32, data: &mut [u8]) -> Result<u32> {
        match command {
            FS_IOC_GETFSLABEL => self.copy_label(data),
            _ => return Err(Errno::ENOTTY),
        }
        Ok(0)
    }

    fn fallocate(&self, cx: &Context, ino: Ino, span: Span, how: Fallocate) -> Result<()> {
        self.change_space(cx, ino, span, how)
    }

    fn map(&self, _: &Context, ino: Ino, span: Span) -> Result<Mapping> {
        self.map_span(ino, span)
    }

    fn reserve(&self, cx: &Context, ino: Ino, span: Span) -> Result<Mapping> {
        self.reserve_span(cx, ino, span)
    }

    fn unreserve(&self, cx: &Context, ino: Ino, span: Span) -> Result<()> {
        self.unreserve_span(cx, ino, span)
    }

    fn allocate(&self, cx: &Context, ino: Ino, span: Span) -> Result<Mapping> {
        self.allocate_span(cx, ino, span)
    }

    fn written(&self, cx: &Context, ino: Ino, completion: &Completion) -> Result<()> {
        self.complete(cx, ino, completion)
    }

    fn private_commit(&self, cx: &Context) -> Result<()> {
        let adds = cx.private().iter().any(|change| change.value.is_some());
        self.apply(cx, &mut Transaction::new(if adds { Need::Growth } else { Need::Removal }))
    }

    fn private_scan(
        &self,
        _: &Context,
        keys: RangeInclusive<u128>,
        visit: &mut dyn FnMut(u128, &[u8]) -> ControlFlow<()>,
    ) -> Result<()> {
        self.scan_private(keys, visit)
    }

    fn shrink(&self, pages: u64) -> u64 {
        self.store.shrink(pages)
    }

    fn counters(&self, report: &mut dyn FnMut(&str, u64)) {
        self.store.counters(report);
    }
}
