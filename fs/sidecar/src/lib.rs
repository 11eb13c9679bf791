//! A layer that offers private storage to the layers above it, on a base that has none, such as a
//! [`Directory`](wappa::Directory). It keeps that in the file `.wappa` in the root, and hides it.
//!
//! What a call carries is stored after the call, and not with it. So a crash between the two leaves
//! the change without it.

#![cfg_attr(not(test), no_std)]
#![forbid(unsafe_code)]

extern crate alloc;

mod log;

use alloc::vec::Vec;
use core::ops::{ControlFlow, RangeInclusive};

use wappa::sync::Mutex;
use wappa::{
    Attr, BackingFile, Config, Context, DirEntry, Errno, Failure, Features, FileSystem, Handle,
    Ino, Layer, Mount, Name, NewInode, PrivateChange, Rename, Result, SetAttr, SyncLevel,
    XattrMode,
};

use crate::log::Log;

/// The layer.
pub struct Sidecar<F> {
    base: F,
    log: Mutex<Log>,
}

fn is_hidden(dir: Ino, name: Name) -> bool {
    dir == Ino::ROOT && [log::NAME, log::NEXT_NAME].contains(&name.as_bytes())
}

impl<F: FileSystem> Sidecar<F> {
    /// Makes a change of `names`, and then stores what the call carries. `made` finds the new inode.
    fn change<T>(
        &self,
        cx: &Context,
        names: &[(Ino, Name)],
        call: impl FnOnce(&Context) -> Result<T>,
        made: fn(&T) -> Option<&Attr>,
    ) -> Result<T> {
        if names.iter().any(|&(dir, name)| is_hidden(dir, name)) {
            return Err(Errno::EPERM);
        }
        let result = call(&cx.carrying(&[]))?;
        // The change is made, so its call must not fail.
        if let Err(errno) = self.store(cx, made(&result)) {
            wappa::log::error!("cannot add to .wappa ({errno})");
        }
        Ok(result)
    }

    #[inline(never)]
    fn store(&self, cx: &Context, made: Option<&Attr>) -> Result<()> {
        let item = |change: &PrivateChange| {
            let inode = made.filter(|_| change.ends_with_new_inode).map(PrivateChange::inode_bytes);
            let end = inode.as_ref().map_or(&[][..], |it| it);
            (change.key, change.value.map(|value| [value, end].concat()))
        };
        let changes: Vec<_> = cx.private().iter().map(item).collect();
        if changes.is_empty() {
            return Ok(());
        }
        self.log.lock().commit(&self.base, &cx.carrying(&[]).with_handle(None), changes)
    }

    fn sync_log(&self, cx: &Context) -> Result<()> {
        self.log.lock().sync(&self.base, &cx.with_handle(None))
    }
}

impl<F: FileSystem> Layer for Sidecar<F> {
    type Base = F;

    fn wrap(cx: &Context, _: &Mount, base: F) -> Result<Self, Failure> {
        Ok(Sidecar { log: Log::load(&base, cx)?.into(), base })
    }

    fn base(&self) -> &F {
        &self.base
    }

    fn config(&self) -> Config {
        let mut config = self.base.config();
        config.features |= Features::PRIVATE_STORAGE;
        config
    }

    fn private_commit(&self, cx: &Context) -> Result<()> {
        self.store(cx, None)
    }

    fn private_scan(
        &self,
        _: &Context,
        keys: RangeInclusive<u128>,
        visit: &mut dyn FnMut(u128, &[u8]) -> ControlFlow<()>,
    ) -> Result<()> {
        if !keys.is_empty() {
            let _ =
                self.log.lock().items().range(keys).try_for_each(|(&key, value)| visit(key, value));
        }
        Ok(())
    }

    fn lookup(&self, cx: &Context, dir: Ino, name: Name) -> Result<Attr> {
        if is_hidden(dir, name) { Err(Errno::ENOENT) } else { self.base.lookup(cx, dir, name) }
    }

    fn readdir(
        &self,
        cx: &Context,
        dir: Ino,
        handle: Handle,
        position: u64,
        emit: &mut dyn FnMut(DirEntry) -> ControlFlow<()>,
    ) -> Result<()> {
        self.base.readdir(
            cx,
            dir,
            handle,
            position,
            &mut |entry| match is_hidden(dir, entry.name) {
                true => ControlFlow::Continue(()),
                false => emit(entry),
            },
        )
    }

    fn backing_file(&self, cx: &Context, ino: Ino, handle: Handle) -> Result<Option<BackingFile>> {
        self.base.backing_file(cx, ino, handle)
    }

    fn mknod(&self, cx: &Context, dir: Ino, name: Name, new: &NewInode) -> Result<Attr> {
        self.change(cx, &[(dir, name)], |cx| self.base.mknod(cx, dir, name, new), |it| Some(it))
    }

    fn mkdir(&self, cx: &Context, dir: Ino, name: Name, new: &NewInode) -> Result<Attr> {
        self.change(cx, &[(dir, name)], |cx| self.base.mkdir(cx, dir, name, new), |it| Some(it))
    }

    fn symlink(
        &self,
        cx: &Context,
        dir: Ino,
        name: Name,
        new: &NewInode,
        target: &[u8],
    ) -> Result<Attr> {
        let call = |cx: &Context| self.base.symlink(cx, dir, name, new, target);
        self.change(cx, &[(dir, name)], call, |it| Some(it))
    }

    fn tmpfile(&self, cx: &Context, dir: Ino, new: &NewInode) -> Result<Attr> {
        self.change(cx, &[], |cx| self.base.tmpfile(cx, dir, new), |it| Some(it))
    }

    fn link(&self, cx: &Context, ino: Ino, dir: Ino, name: Name) -> Result<Attr> {
        self.change(cx, &[(dir, name)], |cx| self.base.link(cx, ino, dir, name), |_| None)
    }

    fn unlink(&self, cx: &Context, dir: Ino, name: Name) -> Result<()> {
        self.change(cx, &[(dir, name)], |cx| self.base.unlink(cx, dir, name), |_| None)
    }

    fn rmdir(&self, cx: &Context, dir: Ino, name: Name) -> Result<()> {
        self.change(cx, &[(dir, name)], |cx| self.base.rmdir(cx, dir, name), |_| None)
    }

    fn rename(&self, cx: &Context, rename: &Rename) -> Result<()> {
        let names = [(rename.from_dir, rename.from), (rename.to_dir, rename.to)];
        self.change(cx, &names, |cx| self.base.rename(cx, rename), |_| None)
    }

    fn setattr(&self, cx: &Context, ino: Ino, changes: &SetAttr) -> Result<Attr> {
        self.change(cx, &[], |cx| self.base.setattr(cx, ino, changes), |_| None)
    }

    fn setxattr(
        &self,
        cx: &Context,
        ino: Ino,
        name: &[u8],
        value: &[u8],
        mode: XattrMode,
    ) -> Result<()> {
        self.change(cx, &[], |cx| self.base.setxattr(cx, ino, name, value, mode), |_| None)
    }

    fn removexattr(&self, cx: &Context, ino: Ino, name: &[u8]) -> Result<()> {
        self.change(cx, &[], |cx| self.base.removexattr(cx, ino, name), |_| None)
    }

    fn fsync(&self, cx: &Context, ino: Ino, data_only: bool) -> Result<()> {
        self.sync_log(cx).and(self.base.fsync(cx, ino, data_only))
    }

    fn fsyncdir(&self, cx: &Context, dir: Ino, data_only: bool) -> Result<()> {
        self.sync_log(cx).and(self.base.fsyncdir(cx, dir, data_only))
    }

    fn sync(&self, cx: &Context, level: SyncLevel) -> Result<()> {
        self.sync_log(cx).and(self.base.sync(cx, level))
    }

    fn destroy(&self, cx: &Context) -> Result<()> {
        self.sync_log(cx).and(self.base.destroy(cx))
    }
}
