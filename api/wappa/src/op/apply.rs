//! Turns an [`Op`] into its call.
//!
//! That is derived from the table of calls, except for the calls that take a buffer or a callback.
//! Each of those has a function here.

use alloc::{string::String, vec::Vec};
use core::ops::ControlFlow;

use super::{Entry, Op, PrivateItem, Reply};
use crate::fs::apply_op;
use crate::{Context, Errno, FileSystem, Handle, Ino, Options, Result};

impl Op<'_> {
    /// Makes the call. Whoever does so is the host, and keeps the host's side of the contract.
    pub fn apply(&self, fs: &dyn FileSystem, cx: &Context) -> Result<Reply> {
        apply_op!(*self, fs, cx)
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

fn remount(fs: &dyn FileSystem, cx: &Context, read_only: bool, options: &str) -> Result<()> {
    fs.remount(cx, read_only, &Options::new(options)).map_err(|failure| failure.errno())
}

fn readdir(
    fs: &dyn FileSystem,
    cx: &Context,
    dir: Ino,
    handle: Handle,
    position: u64,
    limit: u32,
) -> Result<Vec<Entry>> {
    let mut entries = Vec::new();
    fs.readdir(cx, dir, handle, position, &mut |entry| gather(&mut entries, entry.into(), limit))?;
    Ok(entries)
}

fn ioctl(
    fs: &dyn FileSystem,
    cx: &Context,
    ino: Ino,
    command: u32,
    data: &[u8],
) -> Result<(u32, Vec<u8>)> {
    let mut buffer = zeros(data.len())?;
    buffer.copy_from_slice(data);
    Ok((fs.ioctl(cx, ino, command, &mut buffer)?, buffer))
}

fn read(fs: &dyn FileSystem, cx: &Context, ino: Ino, offset: u64, len: u32) -> Result<Vec<u8>> {
    if len > Op::MAX_READ_BYTES {
        return Err(Errno::EINVAL);
    }
    let mut buffer = zeros(len as usize)?;
    let len = fs.read(cx, ino, offset, &mut buffer)?;
    buffer.truncate(len);
    Ok(buffer)
}

fn private_scan(
    fs: &dyn FileSystem,
    cx: &Context,
    first: u128,
    last: u128,
    limit: u32,
) -> Result<Vec<PrivateItem>> {
    let mut items = Vec::new();
    fs.private_scan(cx, first..=last, &mut |key, value| {
        gather(&mut items, PrivateItem { key, value: value.to_vec() }, limit)
    })?;
    Ok(items)
}

fn shrink(fs: &dyn FileSystem, _: &Context, pages: u64) -> Result<u64> {
    Ok(fs.shrink(pages))
}

fn counters(fs: &dyn FileSystem, _: &Context) -> Result<Vec<(String, u64)>> {
    let mut counters = Vec::new();
    fs.counters(&mut |name, value| counters.push((String::from(name), value)));
    Ok(counters)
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
