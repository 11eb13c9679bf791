//! Turns calls into [`Op`]s, for hosts that log or trace them.

use alloc::{boxed::Box, vec::Vec};
use core::ops::ControlFlow;

use super::{Entry, Op, Reply};
use crate::{
    Access, Attr, Completion, Context, DirEntry, Errno, Failure, Fallocate, FileSystem, Handle,
    Ino, Layer, Layered, Lock, Mapping, Mount, Name, NewInode, OpenFlags, Options, Rename, Result,
    Seek, SetAttr, Span, StatFs, SyncLevel, XattrMode,
};

/// How many entries of a listing are asked for at a time.
const LISTING_BATCH: u32 = 64;

/// Stands between a host and a file system.
pub trait Observer: Send + Sync + 'static {
    /// Whether it wants the calls that change nothing, too.
    fn wants_reads(&self) -> bool;

    /// Makes the call on `fs`.
    fn observe(&self, fs: &dyn FileSystem, cx: &Context, op: &Op) -> Result<Reply>;
}

/// Passes the calls on `base` through `observer`. Those that an application cannot cause, such as
/// the steps of an upgrade, go past it.
pub fn observed(base: Box<dyn FileSystem>, observer: impl Observer) -> Box<dyn FileSystem> {
    Box::new(Layered(Observed { base, observer }))
}

struct Observed<O> {
    base: Box<dyn FileSystem>,
    observer: O,
}

impl<O: Observer> Observed<O> {
    fn call<T: TryFrom<Reply, Error = Errno>>(&self, cx: &Context, op: Op) -> Result<T> {
        self.observer.observe(&*self.base, cx, &op)?.try_into()
    }
}

macro_rules! changes {
    ($(fn $call:ident($($arg:ident: $type:ty),*) -> $result:ty = $op:expr;)*) => {$(
        fn $call(&self, cx: &Context, $($arg: $type),*) -> Result<$result> {
            self.call(cx, $op)
        }
    )*};
}

macro_rules! reads {
    ($(fn $call:ident($($arg:ident: $type:ty),*) -> $result:ty = $op:expr;)*) => {$(
        fn $call(&self, cx: &Context, $($arg: $type),*) -> Result<$result> {
            if self.observer.wants_reads() { self.call(cx, $op) } else { self.base.$call(cx, $($arg),*) }
        }
    )*};
}

macro_rules! notices {
    ($(fn $call:ident($($arg:ident: $type:ty),*) = $op:expr;)*) => {$(
        fn $call(&self, cx: &Context, $($arg: $type),*) {
            // These cannot fail.
            let _ = self.call::<()>(cx, $op);
        }
    )*};
}

impl<O: Observer> Layer for Observed<O> {
    type Base = Box<dyn FileSystem>;

    fn wrap(_: &Context, _: &Mount, _: Self::Base) -> Result<Self, Failure> {
        Err(Failure::new(Errno::EINVAL, "only a host can observe a file system"))
    }

    fn base(&self) -> &Self::Base {
        &self.base
    }

    changes! {
        fn destroy() -> () = Op::Destroy;
        fn setattr(ino: Ino, changes: &SetAttr) -> Attr = Op::Setattr { ino, changes: *changes };
        fn mknod(dir: Ino, name: Name, new: &NewInode) -> Attr =
            Op::Mknod { dir, name, new: new.clone() };
        fn mkdir(dir: Ino, name: Name, new: &NewInode) -> Attr =
            Op::Mkdir { dir, name, new: new.clone() };
        fn symlink(dir: Ino, name: Name, new: &NewInode, target: &[u8]) -> Attr =
            Op::Symlink { dir, name, new: new.clone(), target };
        fn create(dir: Ino, name: Name, new: &NewInode, flags: OpenFlags) -> (Attr, Handle) =
            Op::Create { dir, name, new: new.clone(), flags };
        fn tmpfile(dir: Ino, new: &NewInode) -> Attr = Op::Tmpfile { dir, new: new.clone() };
        fn link(ino: Ino, dir: Ino, name: Name) -> Attr = Op::Link { ino, dir, name };
        fn unlink(dir: Ino, name: Name) -> () = Op::Unlink { dir, name };
        fn rmdir(dir: Ino, name: Name) -> () = Op::Rmdir { dir, name };
        fn rename(rename: &Rename) -> () = Op::Rename(rename.clone());
        fn open(ino: Ino, flags: OpenFlags) -> Handle = Op::Open { ino, flags };
        fn flush(ino: Ino, handle: Handle) -> () = Op::Flush { ino, handle };
        fn fsync(ino: Ino, data_only: bool) -> () = Op::Fsync { ino, data_only };
        fn fsyncdir(dir: Ino, data_only: bool) -> () = Op::Fsyncdir { dir, data_only };
        fn sync(level: SyncLevel) -> () = Op::Sync(level);
        fn trim(span: Span, min_bytes: u64) -> u64 = Op::Trim { span, min_bytes };
        fn setxattr(ino: Ino, name: &[u8], value: &[u8], mode: XattrMode) -> () =
            Op::Setxattr { ino, name, value, mode };
        fn removexattr(ino: Ino, name: &[u8]) -> () = Op::Removexattr { ino, name };
        fn setlk(ino: Ino, lock: &Lock) -> () = Op::Setlk { ino, lock: *lock };
        fn fallocate(ino: Ino, span: Span, how: Fallocate) -> () = Op::Fallocate { ino, span, how };
        fn write(ino: Ino, offset: u64, data: &[u8]) -> () = Op::Write { ino, offset, data };
        fn reserve(ino: Ino, span: Span) -> Mapping = Op::Reserve { ino, span };
        fn unreserve(ino: Ino, span: Span) -> () = Op::Unreserve { ino, span };
        fn allocate(ino: Ino, span: Span) -> Mapping = Op::Allocate { ino, span };
        fn written(ino: Ino, completion: &Completion) -> () =
            Op::Written { ino, completion: *completion };
    }

    notices! {
        fn forget(ino: Ino) = Op::Forget { ino };
        fn release(ino: Ino, handle: Handle, flags: OpenFlags) = Op::Release { ino, handle, flags };
        fn releasedir(dir: Ino, handle: Handle) = Op::Releasedir { dir, handle };
        fn thaw() = Op::Thaw;
        fn shutdown() = Op::Shutdown;
    }

    reads! {
        fn lookup(dir: Ino, name: Name) -> Attr = Op::Lookup { dir, name };
        fn parent(ino: Ino) -> Ino = Op::Parent { ino };
        fn getattr(ino: Ino) -> Attr = Op::Getattr { ino };
        fn readlink(ino: Ino) -> Vec<u8> = Op::Readlink { ino };
        fn opendir(dir: Ino) -> Handle = Op::Opendir { dir };
        fn statfs() -> StatFs = Op::Statfs;
        fn getxattr(ino: Ino, name: &[u8]) -> Vec<u8> = Op::Getxattr { ino, name };
        fn listxattr(ino: Ino) -> Vec<u8> = Op::Listxattr { ino };
        fn access(ino: Ino, wanted: Access) -> () = Op::Access { ino, wanted };
        fn getlk(ino: Ino, lock: &Lock) -> Option<Lock> = Op::Getlk { ino, lock: *lock };
        fn seek(ino: Ino, offset: u64, target: Seek) -> u64 = Op::Seek { ino, offset, target };
        fn map(ino: Ino, span: Span) -> Mapping = Op::Map { ino, span };
    }

    /// A refusal has a message, for which a result has no place. So the observer hears of a success,
    /// by a second call that changes nothing.
    fn remount(&self, cx: &Context, read_only: bool, options: &Options) -> Result<(), Failure> {
        self.base.remount(cx, read_only, options)?;
        Ok(self.call(cx, Op::Remount { read_only, options: "" })?)
    }

    fn read(&self, cx: &Context, ino: Ino, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        if !self.observer.wants_reads() {
            return self.base.read(cx, ino, offset, buffer);
        }
        let len = buffer.len().try_into().map_err(|_| Errno::EINVAL)?;
        let bytes: Vec<u8> = self.call(cx, Op::Read { ino, offset, len })?;
        buffer.get_mut(..bytes.len()).ok_or(Errno::EIO)?.copy_from_slice(&bytes);
        Ok(bytes.len())
    }

    fn readdir(
        &self,
        cx: &Context,
        dir: Ino,
        handle: Handle,
        mut position: u64,
        emit: &mut dyn FnMut(DirEntry) -> ControlFlow<()>,
    ) -> Result<()> {
        if !self.observer.wants_reads() {
            return self.base.readdir(cx, dir, handle, position, emit);
        }
        loop {
            let op = Op::Readdir { dir, handle, position, limit: LISTING_BATCH };
            let entries: Vec<Entry> = self.call(cx, op)?;
            for entry in &entries {
                position = entry.get()?.next;
                if emit(entry.get()?).is_break() {
                    return Ok(());
                }
            }
            if entries.len() < LISTING_BATCH as usize {
                return Ok(());
            }
        }
    }

    fn ioctl(&self, cx: &Context, ino: Ino, command: u32, data: &mut [u8]) -> Result<u32> {
        let (result, left): (u32, Vec<u8>) = self.call(cx, Op::Ioctl { ino, command, data })?;
        data.iter_mut().zip(left).for_each(|(to, from)| *to = from);
        Ok(result)
    }
}
