//! The trait's calls, each handed to the module that does the work.

use alloc::{sync::Arc, vec::Vec};
use core::ops::{ControlFlow, RangeInclusive};
use core::sync::atomic::Ordering::Relaxed;

use wappa::{
    Attr, Check, Checksum, Completion, Config, Context, DirEntry, Errno, Fact, Failure, Fallocate,
    FileSystem, Format, Grow, Grown, Handle, Handover, Ino, Mapping, Mount, Name, NewInode,
    Options, Rename, Report, Result, Scrubbed, SetAttr, Span, StatFs, SyncLevel, Takeover, Tune,
    XattrMode, worker::Worker,
};
use wappa_store::{Need, Store, Transaction};

use crate::format::SCHEMA;
use crate::volume::Volume;

const FS_IOC_GETFSLABEL: u32 = 0x8100_9431;

/// A mounted wappafs.
pub struct WappaFs {
    _sweeper: Option<Worker>,
    volume: Arc<Volume>,
}

impl WappaFs {
    fn serve(volume: Volume, mount: &Mount) -> Result<WappaFs, Failure> {
        let volume = Arc::new(volume);
        let swept = volume.clone();
        let spawn =
            || Worker::spawn("wappa-sweeper", &volume.sweeper.bell, move || swept.sweep_step());
        Ok(WappaFs { _sweeper: mount.background.then(spawn).transpose()?, volume })
    }
}

impl FileSystem for WappaFs {
    fn init(cx: &Context, mount: &Mount) -> Result<WappaFs, Failure> {
        WappaFs::serve(Volume::mount(cx, mount)?, mount)
    }

    fn take_over(_: &Context, mount: &Mount, takeover: &Takeover) -> Result<WappaFs, Failure> {
        WappaFs::serve(Volume::restore(mount, takeover)?, mount)
    }

    fn format(cx: &Context, mount: &Mount, how: &Format) -> Result<(), Failure> {
        Volume::make_volume(cx, mount, how)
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
        self.volume.describe()
    }

    fn destroy(&self, cx: &Context) -> Result<()> {
        self.volume.unmount(cx)
    }

    fn remount(&self, cx: &Context, read_only: bool, options: &Options) -> Result<(), Failure> {
        self.volume.configure(cx, read_only, options)
    }

    fn prepare_handover(&self, _: &Context) -> Result<(), Failure> {
        Ok(self.volume.store.prepare_handover()?)
    }

    fn hand_over(&self, _: &Context, handover: &mut Handover) -> Result<(), Failure> {
        self.volume.save(handover)
    }

    fn lookup(&self, _: &Context, dir: Ino, name: Name) -> Result<Attr> {
        self.volume.look_up(dir, name)
    }

    fn parent(&self, _: &Context, ino: Ino) -> Result<Ino> {
        Some(self.volume.inode(ino)?.parent).filter(|parent| parent.0 != 0).ok_or(Errno::ENOTDIR)
    }

    fn forget(&self, cx: &Context, ino: Ino) {
        self.volume.release_inode(cx, ino);
    }

    fn getattr(&self, _: &Context, ino: Ino) -> Result<Attr> {
        let _lock = self.volume.locks.read(ino);
        self.volume.attributes(&self.volume.inode(ino)?)
    }

    fn setattr(&self, cx: &Context, ino: Ino, changes: &SetAttr) -> Result<Attr> {
        self.volume.change_attributes(cx, ino, changes)
    }

    fn readlink(&self, _: &Context, ino: Ino) -> Result<Vec<u8>> {
        self.volume.link_target(ino)
    }

    fn mknod(&self, cx: &Context, dir: Ino, name: Name, new: &NewInode) -> Result<Attr> {
        self.volume.make(cx, dir, name, new, &[])
    }

    fn mkdir(&self, cx: &Context, dir: Ino, name: Name, new: &NewInode) -> Result<Attr> {
        self.volume.make(cx, dir, name, new, &[])
    }

    fn symlink(
        &self,
        cx: &Context,
        dir: Ino,
        name: Name,
        new: &NewInode,
        target: &[u8],
    ) -> Result<Attr> {
        self.volume.make(cx, dir, name, new, target)
    }

    fn tmpfile(&self, cx: &Context, dir: Ino, new: &NewInode) -> Result<Attr> {
        self.volume.make_nameless(cx, dir, new)
    }

    fn link(&self, cx: &Context, ino: Ino, dir: Ino, name: Name) -> Result<Attr> {
        self.volume.add_name(cx, ino, dir, name)
    }

    fn unlink(&self, cx: &Context, dir: Ino, name: Name) -> Result<()> {
        self.volume.remove_name(cx, dir, name, false)
    }

    fn rmdir(&self, cx: &Context, dir: Ino, name: Name) -> Result<()> {
        self.volume.remove_name(cx, dir, name, true)
    }

    fn rename(&self, cx: &Context, rename: &Rename) -> Result<()> {
        self.volume.move_name(cx, rename)
    }

    fn readdir(
        &self,
        _: &Context,
        dir: Ino,
        _: Handle,
        position: u64,
        emit: &mut dyn FnMut(DirEntry) -> ControlFlow<()>,
    ) -> Result<()> {
        self.volume.list(dir, position, emit)
    }

    fn sync(&self, cx: &Context, level: SyncLevel) -> Result<()> {
        if level == SyncLevel::Durable { self.volume.store.sync() } else { self.volume.settle(cx) }
    }

    fn thaw(&self, _: &Context) {
        self.volume.sweeper.resume();
    }

    fn tune(&self, _: &Context, how: &Tune) -> Result<bool> {
        self.volume.change_superblock(how)
    }

    fn shutdown(&self, _: &Context) {
        self.volume.store.shut_down();
    }

    fn statfs(&self, _: &Context) -> Result<StatFs> {
        Ok(self.volume.usage())
    }

    fn trim(&self, _: &Context, span: Span, min_bytes: u64) -> Result<u64> {
        self.volume.discard_unused(span, min_bytes)
    }

    fn getxattr(&self, _: &Context, ino: Ino, name: &[u8]) -> Result<Vec<u8>> {
        self.volume.read_xattr(ino, name)
    }

    fn setxattr(
        &self,
        cx: &Context,
        ino: Ino,
        name: &[u8],
        value: &[u8],
        mode: XattrMode,
    ) -> Result<()> {
        self.volume.change_xattr(cx, ino, name, Some(value), mode)
    }

    fn listxattr(&self, _: &Context, ino: Ino) -> Result<Vec<u8>> {
        self.volume.xattr_names(ino)
    }

    fn removexattr(&self, cx: &Context, ino: Ino, name: &[u8]) -> Result<()> {
        self.volume.change_xattr(cx, ino, name, None, XattrMode::Replace)
    }

    fn ioctl(&self, _: &Context, _: Ino, command: u32, data: &mut [u8]) -> Result<u32> {
        match command {
            FS_IOC_GETFSLABEL => self.volume.copy_label(data),
            _ => return Err(Errno::ENOTTY),
        }
        Ok(0)
    }

    fn fallocate(&self, cx: &Context, ino: Ino, span: Span, how: Fallocate) -> Result<()> {
        self.volume.change_space(cx, ino, span, how)
    }

    fn map(&self, _: &Context, ino: Ino, span: Span) -> Result<Mapping> {
        self.volume.map_span(ino, span).map(|it| self.volume.with_flags(it))
    }

    fn reserve(&self, cx: &Context, ino: Ino, span: Span) -> Result<Mapping> {
        self.volume.reserve_span(cx, ino, span).map(|it| self.volume.with_flags(it))
    }

    fn unreserve(&self, cx: &Context, ino: Ino, span: Span) -> Result<()> {
        self.volume.unreserve_span(cx, ino, span)
    }

    fn allocate(&self, cx: &Context, ino: Ino, span: Span) -> Result<Mapping> {
        self.volume.allocate_span(cx, ino, span).map(|it| self.volume.with_flags(it))
    }

    fn written(&self, cx: &Context, ino: Ino, completion: &Completion) -> Result<()> {
        self.volume.complete(cx, ino, completion)
    }

    fn read(&self, _: &Context, ino: Ino, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        self.volume.read_inline(ino, offset, buffer)
    }

    fn write_inline(&self, cx: &Context, ino: Ino, data: &[u8]) -> Result<bool> {
        self.volume.store_inline(cx, ino, data)
    }

    fn checksums(&self, _: &Context, ino: Ino, offset: u64, out: &mut [Checksum]) -> Result<()> {
        self.volume.read_checksums(ino, offset, out)
    }

    fn mismatch(&self, _: &Context, ino: Ino, offset: u64, found: Checksum) -> Result<()> {
        self.volume.judge_mismatch(ino, offset, found)
    }

    fn overwrite(&self, cx: &Context, ino: Ino, span: Span) -> Result<()> {
        self.volume.begin_overwrite(cx, ino, span)
    }

    fn scrub(&self, cx: &Context, position: u128) -> Result<Scrubbed> {
        self.volume.scrub_step(cx, position)
    }

    fn private_commit(&self, cx: &Context) -> Result<()> {
        let adds = cx.private().iter().any(|change| change.value.is_some());
        self.volume
            .apply(cx, &mut Transaction::new(if adds { Need::Growth } else { Need::Removal }))
    }

    fn private_scan(
        &self,
        _: &Context,
        keys: RangeInclusive<u128>,
        visit: &mut dyn FnMut(u128, &[u8]) -> ControlFlow<()>,
    ) -> Result<()> {
        self.volume.scan_private(keys, visit)
    }

    fn shrink(&self, pages: u64) -> u64 {
        self.volume.store.shrink(pages)
    }

    fn counters(&self, report: &mut dyn FnMut(&str, u64)) {
        self.volume.store.counters(report);
        report("checksum_errors", self.volume.checksum_errors.load(Relaxed));
    }
}
