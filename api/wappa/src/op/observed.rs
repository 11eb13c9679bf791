//! Turns calls into [`Op`]s, for hosts that log or trace them.

use alloc::{boxed::Box, vec::Vec};
use core::ops::ControlFlow;

use super::{Entry, Op, Reply};
use crate::fs::observed_calls;
use crate::{
    Access, Attr, BackingFile, Caching, Completion, Context, CopyOptions, DirEntry, Errno, Failure,
    Fallocate, FileSystem, Handle, Ino, Layer, Layered, Lock, Mapping, Mount, Moves, Name,
    NewInode, OpenFlags, Options, Ready, Rename, Result, Seek, SetAttr, Span, StatFs, SyncLevel,
    Tune, XattrMode,
};

/// How many entries of a listing are asked for at a time.
const LISTING_BATCH: u32 = 64;

/// Stands between a host and a file system.
pub trait Observer: Send + Sync + 'static {
    /// Whether it wants the calls that change nothing, too.
    fn wants_reads(&self) -> bool;

    /// Whether the host must leave backing files alone, so that their data goes by here.
    fn wants_backed_data(&self) -> bool {
        self.wants_reads()
    }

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

impl<O: Observer> Layer for Observed<O> {
    type Base = Box<dyn FileSystem>;

    fn wrap(_: &Context, _: &Mount, _: Self::Base) -> Result<Self, Failure> {
        Err(Failure::new(Errno::EINVAL, "only a host can observe a file system"))
    }

    fn base(&self) -> &Self::Base {
        &self.base
    }

    observed_calls!();

    fn backing_file(&self, cx: &Context, ino: Ino, handle: Handle) -> Result<Option<BackingFile>> {
        if self.observer.wants_backed_data() {
            return Ok(None);
        }
        self.base.backing_file(cx, ino, handle)
    }

    // The rest take a buffer or a callback, so the table of calls cannot derive them.

    /// A [`Reply`] cannot carry a refusal's message. So the real call goes past the observer, and if
    /// it succeeds, the observer sees a second call that changes nothing.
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
