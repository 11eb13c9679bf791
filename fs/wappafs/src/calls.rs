//! The trait's calls, each handed to the module that does the work.

use alloc::{sync::Arc, vec::Vec};
use core::ops::{ControlFlow, RangeInclusive};
use core::sync::atomic::Ordering::Relaxed;

use wappa::{
    Attr, ChangedPaths, Check, Checksum, Completion, Config, Context, CopyOptions, Difference,
    DirEntry, Errno, Fact, Failure, Fallocate, FileSystem, Format, Grow, Grown, Handle, Handover,
    Ino, Mapping, Mount, Moves, Name, NewInode, OpenFlags, Options, Rename, Report, Result,
    Scrubbed, SetAttr, Span, StatFs, Subvolume, SyncLevel, Takeover, Tune, XattrMode,
    worker::Worker,
};
use wappa_store::{Need, Store, Transaction};

use crate::format::{SCHEMA, SubvolumeId};
use crate::subvolumes::Contents;
use crate::volume::Volume;

const FS_IOC_GETFSLABEL: u32 = 0x8100_9431;

/// A mounted wappafs.
pub struct WappaFs {
    _sweeper: Option<Worker>,
    volume: Arc<Volume>,
}

impl WappaFs {
    fn serve(volume: Arc<Volume>, mount: &Mount) -> Result<WappaFs, Failure> {
        let swept = volume.clone();
        let spawn =
            || Worker::spawn("wappa-sweeper", &volume.sweeper.bell, move || swept.sweep_step());
        Ok(WappaFs { _sweeper: mount.background.then(spawn).transpose()?, volume })
    }
}

/// Whether the changes are what a read causes.
fn is_access(changes: &SetAttr) -> bool {
    let mut others = *changes;
    others.atime = None;
    others == SetAttr::default()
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
        loop {
            let moves = self.volume.await_moves();
            let found =
                self.volume.reading_salted(dir, |salt| self.volume.look_up(dir, name, salt, moves));
            if !self.volume.has_moved_since(moves) {
                return found;
            }
        }
    }

    fn parent(&self, _: &Context, ino: Ino) -> Result<Ino> {
        self.volume.reading(ino, || {
            Some(self.volume.inode(ino)?.parent)
                .filter(|parent| parent.0 != 0)
                .ok_or(Errno::ENOTDIR)
        })
    }

    fn forget(&self, cx: &Context, ino: Ino) {
        // A `stat` may end in this call, which changes no durable item but for an orphan.
        let fs = &self.volume;
        let must_wait = !fs.subvolumes.is_building() || fs.is_orphan(ino) != Ok(false);
        let _change = must_wait.then(|| fs.subvolumes.gate.read());
        fs.release_inode(cx, ino);
    }

    /// A host may cache a write, so a snapshot has to refuse it here.
    fn open(&self, _: &Context, ino: Ino, flags: OpenFlags) -> Result<Handle> {
        if SubvolumeId::of(ino).is_read_only() && flags.contains(OpenFlags::WRITE) {
            return Err(Errno::EROFS);
        }
        self.volume.reading(ino, || Ok(Handle::default()))
    }

    fn getattr(&self, _: &Context, ino: Ino) -> Result<Attr> {
        self.volume.reading_salted(ino, |salt| {
            let _lock = self.volume.locks.read(ino);
            self.volume.attributes(&self.volume.inode(ino)?, salt)
        })
    }

    fn setattr(&self, cx: &Context, ino: Ino, changes: &SetAttr) -> Result<Attr> {
        // A read must not fail or wait for the sake of its access time.
        let is_closed = SubvolumeId::of(ino).is_read_only() || self.volume.subvolumes.is_building();
        if is_closed && is_access(changes) {
            return self.getattr(cx, ino);
        }
        let _change = self.volume.changing([ino])?;
        self.volume.change_attributes(cx, ino, changes)
    }

    fn readlink(&self, _: &Context, ino: Ino) -> Result<Vec<u8>> {
        self.volume.reading(ino, || self.volume.link_target(ino))
    }

    fn mknod(&self, cx: &Context, dir: Ino, name: Name, new: &NewInode) -> Result<Attr> {
        let _change = self.volume.changing([dir])?;
        self.volume.make(cx, dir, name, new, &[])
    }

    fn mkdir(&self, cx: &Context, dir: Ino, name: Name, new: &NewInode) -> Result<Attr> {
        let _change = self.volume.changing([dir])?;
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
        let _change = self.volume.changing([dir])?;
        self.volume.make(cx, dir, name, new, target)
    }

    fn tmpfile(&self, cx: &Context, dir: Ino, new: &NewInode) -> Result<Attr> {
        let _change = self.volume.changing([dir])?;
        self.volume.make_nameless(cx, dir, new)
    }

    fn link(&self, cx: &Context, ino: Ino, dir: Ino, name: Name) -> Result<Attr> {
        let _change = self.volume.changing([dir])?;
        self.volume.add_name(cx, ino, dir, name)
    }

    fn unlink(&self, cx: &Context, dir: Ino, name: Name) -> Result<()> {
        let _change = self.volume.changing([dir])?;
        self.volume.remove_name(cx, dir, name, false)
    }

    fn rmdir(&self, cx: &Context, dir: Ino, name: Name) -> Result<()> {
        let _change = self.volume.changing([dir])?;
        self.volume.remove_name(cx, dir, name, true)
    }

    fn rename(&self, cx: &Context, rename: &Rename) -> Result<()> {
        let _change = self.volume.changing([rename.from_dir, rename.to_dir])?;
        self.volume.move_name(cx, rename, |transaction| self.volume.apply(cx, transaction))
    }

    fn readdir(
        &self,
        _: &Context,
        dir: Ino,
        _: Handle,
        position: u64,
        emit: &mut dyn FnMut(DirEntry) -> ControlFlow<()>,
    ) -> Result<()> {
        self.volume.await_moves();
        self.volume.reading(dir, || self.volume.list(dir, position, emit))
    }

    fn sync(&self, cx: &Context, level: SyncLevel) -> Result<()> {
        if level == SyncLevel::Durable { self.volume.store.sync() } else { self.volume.settle(cx) }
    }

    fn thaw(&self, _: &Context) {
        self.volume.sweeper.resume();
        self.volume.store.thaw();
    }

    fn tune(&self, _: &Context, how: &Tune) -> Result<bool> {
        self.volume.change_superblock(how)
    }

    fn enlarge(&self, _: &Context, bytes: u64) -> Result<u64> {
        self.volume.store.enlarge(bytes)
    }

    fn set_uuid(&self, _: &Context, uuid: [u8; 16]) -> Result<()> {
        self.volume.store.set_uuid(uuid)
    }

    fn newest_uuid(&self, _: &Context) -> Result<[u8; 16]> {
        Ok(self.volume.store.newest_uuid())
    }

    fn open_view(&self, _: &Context, view: u64) -> Result<u64> {
        self.volume.store.open_view(view)
    }

    fn read_view(&self, _: &Context, view: u64, offset: u64) -> Result<Vec<u8>> {
        self.volume.store.read_view(view, offset)
    }

    fn close_view(&self, _: &Context, view: u64) -> Result<()> {
        self.volume.store.close_view(view)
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
        self.volume.reading(ino, || self.volume.read_xattr(ino, name))
    }

    fn setxattr(
        &self,
        cx: &Context,
        ino: Ino,
        name: &[u8],
        value: &[u8],
        mode: XattrMode,
    ) -> Result<()> {
        let _change = self.volume.changing([ino])?;
        self.volume.charge(ino, (name.len() + value.len()) as u64, 1)?;
        self.volume.change_xattr(cx, ino, name, Some(value), mode)
    }

    fn listxattr(&self, _: &Context, ino: Ino) -> Result<Vec<u8>> {
        self.volume.reading(ino, || self.volume.xattr_names(ino))
    }

    fn removexattr(&self, cx: &Context, ino: Ino, name: &[u8]) -> Result<()> {
        let _change = self.volume.changing([ino])?;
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
        let _change = self.volume.changing([ino])?;
        self.volume.change_space(cx, ino, span, how)
    }

    fn map(&self, _: &Context, ino: Ino, span: Span) -> Result<Mapping> {
        self.volume
            .reading(ino, || self.volume.map_span(ino, span).map(|it| self.volume.with_flags(it)))
    }

    fn reserve(&self, cx: &Context, ino: Ino, span: Span) -> Result<Mapping> {
        let _change = self.volume.changing([ino])?;
        self.volume.reserve_span(cx, ino, span).map(|it| self.volume.with_flags(it))
    }

    fn unreserve(&self, cx: &Context, ino: Ino, span: Span) -> Result<()> {
        self.volume.unreserve_span(cx, ino, span)
    }

    fn allocate(&self, cx: &Context, ino: Ino, span: Span) -> Result<Mapping> {
        let _change = self.volume.changing([ino])?;
        self.volume.allocate_span(cx, ino, span).map(|it| self.volume.with_flags(it))
    }

    fn written(&self, cx: &Context, ino: Ino, completion: &Completion) -> Result<()> {
        let _change = self.volume.changing([ino])?;
        self.volume.complete(cx, ino, completion)
    }

    fn read(&self, _: &Context, ino: Ino, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        self.volume.reading(ino, || self.volume.read_inline(ino, offset, buffer))
    }

    fn write_inline(&self, cx: &Context, ino: Ino, data: &[u8]) -> Result<bool> {
        let _change = self.volume.changing([ino])?;
        self.volume.store_inline(cx, ino, data)
    }

    fn checksums(&self, _: &Context, ino: Ino, offset: u64, out: &mut [Checksum]) -> Result<()> {
        self.volume.reading(ino, || self.volume.read_checksums(ino, offset, out))
    }

    fn mismatch(&self, _: &Context, ino: Ino, offset: u64, found: Checksum) -> Result<()> {
        self.volume.reading(ino, || self.volume.judge_mismatch(ino, offset, found))
    }

    fn overwrite(&self, cx: &Context, ino: Ino, span: Span) -> Result<()> {
        let _change = self.volume.changing([ino])?;
        self.volume.begin_overwrite(cx, ino, span)
    }

    fn share_range(&self, cx: &Context, from: Ino, span: Span, to: Ino, offset: u64) -> Result<()> {
        if span.len == 0 {
            return self.volume.check_can_share();
        }
        let _change = self.volume.changing([to])?;
        self.volume.reading(from, || self.volume.share_span(cx, from, span, to, offset))
    }

    fn make_subvolume(&self, cx: &Context, dir: Ino, name: Name, new: &NewInode) -> Result<()> {
        self.volume.add_subvolume(cx, dir, name, Contents::Empty(new))
    }

    fn copy_subvolume(
        &self,
        cx: &Context,
        source: Ino,
        dir: Ino,
        name: Name,
        how: &CopyOptions,
    ) -> Result<()> {
        self.volume.add_subvolume(cx, dir, name, Contents::CopyOf(source, how))
    }

    fn delete_subvolume(&self, cx: &Context, dir: Ino, name: Name, root: Ino) -> Result<()> {
        self.volume.remove_subvolume(cx, dir, name, root)
    }

    fn limit_subvolume(&self, cx: &Context, root: Ino, bytes: u64) -> Result<()> {
        self.volume.set_limit(cx, root, bytes)
    }

    fn move_all(&self, cx: &Context, moves: Moves) -> Result<()> {
        self.volume.move_names(cx, moves)
    }

    fn next_subvolume(&self, _: &Context, dir: Ino, first: u64) -> Result<Option<Subvolume>> {
        self.volume.find_subvolume(dir, first)
    }

    fn subvolume_usage(&self, _: &Context, ino: Ino) -> Result<u64> {
        self.volume.reading(ino, || self.volume.used_bytes(SubvolumeId::of(ino)))
    }

    fn has_limit(&self, _: &Context, ino: Ino) -> Result<bool> {
        let id = SubvolumeId::of(ino);
        Ok(!id.is_top() && self.volume.record(id)?.is_some_and(|record| record.limit_bytes > 0))
    }

    fn compare(&self, _: &Context, old: Ino, new: Ino, offset: u64) -> Result<Difference> {
        let fs = &self.volume;
        fs.reading(old, || fs.reading(new, || fs.difference(old, new, offset)))
    }

    fn next_change(
        &self,
        _: &Context,
        old: Ino,
        new: Ino,
        first: u128,
    ) -> Result<Option<ChangedPaths>> {
        let fs = &self.volume;
        fs.reading(old, || fs.reading(new, || fs.find_change([old, new], first)))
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
