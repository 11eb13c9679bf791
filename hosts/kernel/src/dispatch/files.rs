//! The calls on a file's contents and locks.

use core::{cell::Cell, slice};

use wappa::{
    Caching, Checksum, Completion, Errno, Extent, Fallocate, Handle, Lock, LockKind, OpenFlags,
    Result, Span, host,
};

use super::Call;
use crate::abi;

pub fn span(range: &abi::Range) -> Span {
    Span::new(range.offset, range.len)
}

pub fn release(call: &Call, closing: &abi::Closing) {
    let flags = OpenFlags::from_bits_truncate(closing.flags as u32);
    call.fs.release(call.cx, call.ino, Handle(closing.handle), flags);
}

#[inline(never)]
pub fn caching(call: &Call, handle: Handle) -> Result<u64> {
    Ok(u64::from(match call.fs.caching(call.cx, call.ino, handle)? {
        Caching::Keep => abi::CACHE_KEEP,
        Caching::Refresh => abi::CACHE_REFRESH,
        Caching::Uncached => abi::CACHE_NONE,
        Caching::Nonseekable => abi::CACHE_NONSEEKABLE,
        _ => abi::CACHE_AS_CONFIGURED,
    }))
}

#[inline(never)]
pub fn backing_file(call: &Call, result: &mut abi::BackingFile) -> Result<u64> {
    let file = call.fs.backing_file(call.cx, call.ino, Handle(result.handle))?;
    file.iter().for_each(|file| (result.directory, result.ino) = (file.directory, file.ino.0));
    Ok(file.is_some().into())
}

fn import_lock(lock: &abi::Lock) -> Lock {
    let kind = match lock.kind {
        abi::LOCK_READ => LockKind::Read,
        abi::LOCK_WRITE => LockKind::Write,
        _ => LockKind::Unlock,
    };
    Lock::new(kind, lock.first, lock.last, lock.owner, lock.pid)
}

#[inline(never)]
pub fn getlk(call: &Call, lock: &mut abi::Lock) -> Result<()> {
    let conflict = call.fs.getlk(call.cx, call.ino, &import_lock(lock))?;
    lock.kind = match conflict.map(|conflict| conflict.kind) {
        Some(LockKind::Read) => abi::LOCK_READ,
        Some(LockKind::Write) => abi::LOCK_WRITE,
        Some(LockKind::Unlock) | None => abi::LOCK_NONE,
    };
    if let Some(conflict) = conflict {
        (lock.first, lock.last, lock.pid) = (conflict.first, conflict.last, conflict.pid);
    }
    Ok(())
}

#[inline(never)]
pub fn setlk(call: &Call, lock: &abi::Lock) -> Result<()> {
    call.fs.setlk(call.cx, call.ino, &import_lock(lock))
}

struct CallersFile {
    flags: OpenFlags,
    may_change: bool,
    wants_change: Cell<bool>,
}

impl host::Descriptor for CallersFile {
    fn flags(&self) -> OpenFlags {
        self.flags
    }

    fn check_writable(&self) -> Result<()> {
        self.wants_change.set(true);
        if self.may_change { Ok(()) } else { Err(Errno::EROFS) }
    }
}

#[inline(never)]
pub fn ioctl(&Call { fs, cx, ino }: &Call, ioctl: &mut abi::Ioctl) -> Result<u64> {
    // An older `wappa.ko` passes this command on for anyone.
    if ioctl.command == host::MAINTAIN && u32::from(ioctl.open_flags) & abi::OPEN_ADMINISTERS == 0 {
        return Err(Errno::EPERM);
    }
    let flags = OpenFlags::from_bits_truncate(ioctl.open_flags.into());
    let file = CallersFile { flags, may_change: ioctl.may_change != 0, wants_change: false.into() };
    // After a panic, the next attempt needs the data as it came.
    let mut data = ioctl.data.get().to_vec();
    let result = host::ioctl(fs, cx, &file, ino, ioctl.command, &mut data);
    ioctl.data.get().copy_from_slice(&data);
    ioctl.wants_change = file.wants_change.get().into();
    let result = result?;
    // The system call returns an int, and a negative one would pass for an error.
    if i32::try_from(result).is_ok() { Ok(result.into()) } else { Err(Errno::EOVERFLOW) }
}

pub fn read(call: &Call, transfer: &abi::Transfer) -> Result<u64> {
    let mut buffer = abi::Buffer { data: transfer.data, len: transfer.len };
    let len = call.fs.read(call.cx, call.ino, transfer.offset, buffer.get())?;
    if len <= transfer.len { Ok(len as u64) } else { Err(Errno::EIO) }
}

pub fn write(call: &Call, transfer: &abi::Transfer) -> Result<()> {
    let data = abi::Bytes { data: transfer.data, len: transfer.len };
    call.fs.write(call.cx, call.ino, transfer.offset, data.get())
}

pub fn fallocate(call: &Call, range: &abi::Range) -> Result<()> {
    let keep_size = range.detail as u32 & abi::FALLOC_KEEP_SIZE != 0;
    let how = match range.detail as u32 & !abi::FALLOC_KEEP_SIZE {
        abi::FALLOC_PUNCH => Fallocate::Punch,
        abi::FALLOC_ZERO => Fallocate::Zero { keep_size },
        _ => Fallocate::Allocate { keep_size },
    };
    call.fs.fallocate(call.cx, call.ino, span(range), how)
}

#[inline(never)]
pub fn map(&Call { fs, cx, ino }: &Call, op: u32, extent: &mut abi::Extent) -> Result<()> {
    let asked = Span::new(extent.offset, extent.len);
    let mapping = match op {
        abi::MAP => fs.map(cx, ino, asked),
        abi::RESERVE => fs.reserve(cx, ino, asked),
        _ => fs.allocate(cx, ino, asked),
    }?;
    let (kind, address) = match mapping.extent {
        Extent::Hole => (abi::HOLE, 0),
        Extent::Delayed => (abi::DELAYED, 0),
        Extent::Unwritten(address) => (abi::UNWRITTEN, address),
        Extent::Written(address) => (abi::DATA, address),
        Extent::Inline => (abi::INLINE, 0),
    };
    let flag = |is_set, bit| if is_set { bit } else { 0 };
    *extent = abi::Extent {
        offset: mapping.span.offset,
        len: mapping.span.len,
        address,
        kind: kind as u16,
        device: mapping.device,
        flags: (flag(mapping.fresh, abi::EXTENT_FRESH)
            | flag(mapping.shared, abi::EXTENT_SHARED)
            | flag(mapping.checksums, abi::EXTENT_CHECKSUMS)) as u8,
    };
    Ok(())
}

/// The range ends where the file did, if the write reached that far.
pub fn written(call: &Call, op: u32, range: &abi::Range) -> Result<()> {
    let (span, failed) = (span(range), op == abi::WRITE_FAILED);
    let mut completion = Completion::new(span, if failed { 0 } else { span.end() });
    completion.failed = failed;
    // SAFETY: the detail is zero, or points to a buffer of so many checksums, which the host lends to
    // this call. `Checksum` has the layout of `wappa_checksum`.
    let checksums = unsafe {
        let buffer = (range.detail as *const abi::Buffer).as_ref();
        buffer.map_or(&[][..], |it| slice::from_raw_parts(it.data.cast(), it.len))
    };
    call.fs.written(&call.cx.with_checksums(checksums), call.ino, &completion)
}

pub fn checksums(call: &Call, transfer: &abi::Transfer) -> Result<()> {
    // SAFETY: the host lends so many zeroed checksums to this call alone, in the same layout.
    let out = unsafe { slice::from_raw_parts_mut(transfer.data.cast(), transfer.len) };
    call.fs.checksums(call.cx, call.ino, transfer.offset, out)
}

pub fn mismatch(call: &Call, range: &abi::Range) -> Result<()> {
    let found = Checksum { crc: range.detail as u32, len: range.len as u32 };
    call.fs.mismatch(call.cx, call.ino, range.offset, found)
}

pub fn write_inline(call: &Call, transfer: &abi::Transfer) -> Result<u64> {
    let data = abi::Bytes { data: transfer.data, len: transfer.len };
    call.fs.write_inline(call.cx, call.ino, data.get()).map(u64::from)
}
