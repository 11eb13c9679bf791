//! Turns an [`Op`] into its call.

use alloc::{string::String, vec::Vec};
use core::ops::ControlFlow;

use super::{Entry, Op, PrivateItem, Reply};
use crate::{Context, Errno, FileSystem, Options, Result};

impl Op<'_> {
    /// Makes the call. Whoever does so is the host, and keeps the host's side of the contract.
    pub fn apply(&self, fs: &dyn FileSystem, cx: &Context) -> Result<Reply> {
        match *self {
            Op::Destroy => reply(|| fs.destroy(cx)),
            Op::Remount { read_only, options } => reply(|| {
                fs.remount(cx, read_only, &Options::new(options)).map_err(|failure| failure.errno())
            }),
            Op::Lookup { dir, name } => reply(|| fs.lookup(cx, dir, name)),
            Op::Parent { ino } => reply(|| fs.parent(cx, ino)),
            Op::Forget { ino } => done(|| fs.forget(cx, ino)),
            Op::Getattr { ino } => reply(|| fs.getattr(cx, ino)),
            Op::Setattr { ino, ref changes } => reply(|| fs.setattr(cx, ino, changes)),
            Op::Readlink { ino } => reply(|| fs.readlink(cx, ino)),
            Op::Mknod { dir, name, ref new } => reply(|| fs.mknod(cx, dir, name, new)),
            Op::Mkdir { dir, name, ref new } => reply(|| fs.mkdir(cx, dir, name, new)),
            Op::Symlink { dir, name, ref new, target } => {
                reply(|| fs.symlink(cx, dir, name, new, target))
            }
            Op::Create { dir, name, ref new, flags } => {
                reply(|| fs.create(cx, dir, name, new, flags))
            }
            Op::Tmpfile { dir, ref new } => reply(|| fs.tmpfile(cx, dir, new)),
            Op::Link { ino, dir, name } => reply(|| fs.link(cx, ino, dir, name)),
            Op::Unlink { dir, name } => reply(|| fs.unlink(cx, dir, name)),
            Op::Rmdir { dir, name } => reply(|| fs.rmdir(cx, dir, name)),
            Op::Rename(ref rename) => reply(|| fs.rename(cx, rename)),
            Op::Open { ino, flags } => reply(|| fs.open(cx, ino, flags)),
            Op::Flush { ino, handle } => reply(|| fs.flush(cx, ino, handle)),
            Op::Release { ino, handle, flags } => done(|| fs.release(cx, ino, handle, flags)),
            Op::Fsync { ino, data_only } => reply(|| fs.fsync(cx, ino, data_only)),
            Op::Opendir { dir } => reply(|| fs.opendir(cx, dir)),
            Op::Readdir { dir, handle, position, limit } => reply(|| {
                let mut entries = Vec::new();
                fs.readdir(cx, dir, handle, position, &mut |entry| {
                    gather(&mut entries, Entry::from(entry), limit)
                })?;
                Ok(entries)
            }),
            Op::Releasedir { dir, handle } => done(|| fs.releasedir(cx, dir, handle)),
            Op::Fsyncdir { dir, data_only } => reply(|| fs.fsyncdir(cx, dir, data_only)),
            Op::Sync(level) => reply(|| fs.sync(cx, level)),
            Op::Thaw => done(|| fs.thaw(cx)),
            Op::Shutdown => done(|| fs.shutdown(cx)),
            Op::Statfs => reply(|| fs.statfs(cx)),
            Op::Trim { span, min_bytes } => reply(|| fs.trim(cx, span, min_bytes)),
            Op::Getxattr { ino, name } => reply(|| fs.getxattr(cx, ino, name)),
            Op::Setxattr { ino, name, value, mode } => {
                reply(|| fs.setxattr(cx, ino, name, value, mode))
            }
            Op::Listxattr { ino } => reply(|| fs.listxattr(cx, ino)),
            Op::Removexattr { ino, name } => reply(|| fs.removexattr(cx, ino, name)),
            Op::Access { ino, wanted } => reply(|| fs.access(cx, ino, wanted)),
            Op::Getlk { ino, ref lock } => reply(|| fs.getlk(cx, ino, lock)),
            Op::Setlk { ino, ref lock } => reply(|| fs.setlk(cx, ino, lock)),
            Op::Ioctl { ino, command, data } => reply(|| {
                let mut buffer = zeros(data.len())?;
                buffer.copy_from_slice(data);
                Ok((fs.ioctl(cx, ino, command, &mut buffer)?, buffer))
            }),
            Op::Fallocate { ino, span, how } => reply(|| fs.fallocate(cx, ino, span, how)),
            Op::Read { len, .. } if len > Op::MAX_READ_BYTES => Err(Errno::EINVAL),
            Op::Read { ino, offset, len } => reply(|| {
                let mut buffer = zeros(len as usize)?;
                let len = fs.read(cx, ino, offset, &mut buffer)?;
                buffer.truncate(len);
                Ok(buffer)
            }),
            Op::Write { ino, offset, data } => reply(|| fs.write(cx, ino, offset, data)),
            Op::Seek { ino, offset, target } => reply(|| fs.seek(cx, ino, offset, target)),
            Op::Map { ino, span } => reply(|| fs.map(cx, ino, span)),
            Op::Reserve { ino, span } => reply(|| fs.reserve(cx, ino, span)),
            Op::Unreserve { ino, span } => reply(|| fs.unreserve(cx, ino, span)),
            Op::Allocate { ino, span } => reply(|| fs.allocate(cx, ino, span)),
            Op::Written { ino, ref completion } => reply(|| fs.written(cx, ino, completion)),
            Op::PrivateCommit => reply(|| fs.private_commit(cx)),
            Op::PrivateScan { first, last, limit } => reply(|| {
                let mut items = Vec::new();
                fs.private_scan(cx, first..=last, &mut |key, value| {
                    gather(&mut items, PrivateItem { key, value: value.to_vec() }, limit)
                })?;
                Ok(items)
            }),
            Op::Shrink { pages } => reply(|| Ok(fs.shrink(pages))),
            Op::Counters => reply(|| {
                let mut counters = Vec::new();
                fs.counters(&mut |name, value| counters.push((String::from(name), value)));
                Ok(counters)
            }),
        }
    }
}

/// Out of line, so that each call's temporaries lie in a small frame of their own.
#[inline(never)]
fn reply<T: Into<Reply>>(call: impl FnOnce() -> Result<T>) -> Result<Reply> {
    call().map(Into::into)
}

fn done(call: impl FnOnce()) -> Result<Reply> {
    call();
    Ok(Reply::Done(()))
}

fn gather<T>(items: &mut Vec<T>, item: T, limit: u32) -> ControlFlow<()> {
    let limit = limit.min(Op::MAX_ITEMS) as usize;
    if items.len() < limit {
        items.push(item);
    }
    if items.len() < limit { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
}

fn zeros(len: usize) -> Result<Vec<u8>> {
    let mut buffer = Vec::new();
    buffer.try_reserve_exact(len)?;
    buffer.resize(len, 0);
    Ok(buffer)
}
