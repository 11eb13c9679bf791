//! The contents of regular files.

use rustix::fs::{FallocateFlags, OFlags};
use wappa::{Attr, Errno, Fallocate, Features, Ino, Result, Seek, Span};
use wappa_core::{WriteOptions, open_flags};

use super::Call;
use crate::abi::{self, ReadIn, structures};
use crate::notifier::Notice;
use crate::reply::Answer;
use crate::request::Body;
use crate::system_call;

structures! {
    WriteIn = fuse_write_in {
        fh: u64, offset: u64, size: u32, write_flags: u32, _lock_owner: u64, flags: u32, _pad: u32
    }
    WriteOut = fuse_write_out { size: u32, _pad: u32 }
    FallocateIn = fuse_fallocate_in { _fh: u64, offset: u64, length: u64, mode: u32, _pad: u32 }
    CopyIn = fuse_copy_file_range_in {
        fh_in: u64, off_in: u64, nodeid_out: u64, fh_out: u64, off_out: u64, len: u64, _flags: u64
    }
    LseekIn = fuse_lseek_in { _fh: u64, offset: u64, whence: u32, _pad: u32 }
    LseekOut = fuse_lseek_out { offset: u64 }
}

const SEEK_DATA: u32 = 3;
const SEEK_HOLE: u32 = 4;

/// The error for writeback, which `fsync` passes on. A volume that has failed meanwhile says `EROFS`.
pub(super) fn as_lost_write(errno: Errno) -> Errno {
    if errno == Errno::EROFS { Errno::EIO } else { errno }
}

impl Call<'_> {
    pub(super) fn read(&self, read: ReadIn, out: &mut Answer) -> Result<()> {
        let flags = OFlags::from_bits_retain(read.flags);
        // Only a read past the cache names its owner.
        let fills_cache = read.read_flags & abi::FUSE_READ_LOCKOWNER == 0;
        if flags.contains(OFlags::RDWR) && fills_cache {
            self.admit_fault(Span::new(read.offset, read.size.into()))?;
        }
        out.fill(read.size as usize, |space| {
            match flags.contains(OFlags::DIRECT) && !fills_cache {
                true => self.request.read_direct(self.ino, read.offset, space),
                false => self.request.read(self.ino, read.offset, space),
            }
        })?;
        // The kernel keeps no access times for FUSE, so only the reads that get here count.
        // A file that is open only for writing is read to complete a page.
        if !flags.intersects(OFlags::NOATIME | OFlags::WRONLY) {
            self.request.note_access(self.ino, false);
        }
        Ok(())
    }

    pub(super) fn write(&self, mut body: Body) -> Result<WriteOut> {
        let write: WriteIn = body.take()?;
        let outcome = self.store(&write, body.bytes(write.size as usize)?);
        if write.write_flags & abi::FUSE_WRITE_CACHE != 0 {
            return outcome.map_err(as_lost_write).inspect_err(|&errno| self.stop_writers(errno));
        }
        // The kernel has put the bytes of a write-through into its cache already. It keeps the page
        // locked meanwhile only if that was not valid, and then nothing has to be dropped.
        if outcome.is_err() {
            self.session.notifier.try_deliver(Notice::Inode(self.ino));
        }
        outcome
    }

    fn store(&self, write: &WriteIn, data: &[u8]) -> Result<WriteOut> {
        if self.caches_writes() {
            // A write can take a block at each end.
            self.is_low_after(data.len() as u64 + 2 * self.block_bytes());
        }
        let is_writeback = write.write_flags & abi::FUSE_WRITE_CACHE != 0;
        let how = WriteOptions {
            flags: open_flags(write.flags),
            is_writeback,
            drops_privileges: write.write_flags & abi::FUSE_WRITE_KILL_SUIDGID != 0,
            // The kernel syncs after a write by itself, unless the file bypasses its cache.
            is_synchronous: !is_writeback
                && OFlags::from_bits_retain(write.flags).intersects(OFlags::SYNC)
                && self.open_files().get(write.fh).is_ok_and(|it| self.bypasses_cache(it.flags)),
        };
        let _lock = self.request.lock_shared(self.ino);
        let file = self.attr()?;
        let is_backed = self.request.has(Features::BACKING_FILES);
        if is_backed && self.goes_to_true_end(write, &file) {
            let handle = self.open_files().get(write.fh)?.handle;
            let backing = self.fs.backing_file(self.cx, self.ino, handle)?;
            let len = self.request.append(&file, backing.as_ref(), data, how)?;
            if write.offset != file.size {
                self.session.notifier.post(Notice::Inode(self.ino));
            }
            return Ok(WriteOut { size: len as u32, _pad: 0 });
        }
        let offset = if is_backed { write.offset } else { self.true_offset(write, &file) };
        let written = self.request.write(&file, offset, data, how)?;
        Ok(WriteOut { size: written.len as u32, _pad: 0 })
    }

    /// Whether the write is an append whose offset is only the kernel's belief about the size.
    fn is_append(&self, write: &WriteIn) -> bool {
        OFlags::from_bits_retain(write.flags).contains(OFlags::APPEND)
            && write.write_flags & abi::FUSE_WRITE_CACHE == 0
            && !self.caches_writes()
    }

    /// Whether a write is to go to the end of a backing file, which others may have moved.
    fn goes_to_true_end(&self, write: &WriteIn, file: &Attr) -> bool {
        // The request has only the flags of the open file.
        let declines = || system_call::declines_to_append(self.cx.caller().pid);
        self.is_append(write) && (write.offset == file.size || !declines())
    }

    /// An append must not overwrite another because the kernel has been misled about the size.
    fn true_offset(&self, write: &WriteIn, file: &Attr) -> u64 {
        let offset = match self.request.note_from_last_attempt() {
            _ if !self.is_append(write) => return write.offset,
            Some(noted @ 1..) => noted,
            None if write.offset < file.size && self.open_files().is_size_doubtful(self.ino) => {
                file.size
            }
            _ => write.offset,
        };
        self.request.leave_note(offset);
        if offset != write.offset {
            self.session.notifier.post(Notice::Inode(self.ino));
        }
        offset
    }

    pub(super) fn fallocate(&self, request: FallocateIn) -> Result<()> {
        let flags = FallocateFlags::from_bits_retain(request.mode);
        let keep_size = flags.contains(FallocateFlags::KEEP_SIZE);
        let how = match flags - FallocateFlags::KEEP_SIZE {
            FallocateFlags::PUNCH_HOLE if keep_size => Fallocate::Punch,
            FallocateFlags::ZERO_RANGE => Fallocate::Zero { keep_size },
            rest if rest.is_empty() => Fallocate::Allocate { keep_size },
            _ => return Err(Errno::EOPNOTSUPP),
        };
        let span = Span::new(request.offset, request.length);
        if how != Fallocate::Punch && self.caches_writes() {
            self.write_back_if_low_after(span.len);
        }
        let outcome = self.request.fallocate(self.ino, span, how);
        // The kernel keeps its cache after a failure, though a part of the range may be zeros.
        if outcome.is_err() && !matches!(how, Fallocate::Allocate { .. }) {
            self.session.notifier.post(Notice::Inode(self.ino));
        }
        outcome
    }

    /// The kernel has written both ranges back, and drops its pages of the second afterwards. After
    /// `EOPNOTSUPP` it copies by itself.
    pub(super) fn copy_file_range(&self, copy: CopyIn) -> Result<WriteOut> {
        let (span, to) =
            (Span::new(copy.off_in, copy.len.min(u32::MAX.into())), Ino(copy.nodeid_out));
        let (source, target) =
            (self.open_files().get(copy.fh_in)?, self.open_files().get(copy.fh_out)?);
        // The kernel drops whole pages, and with them any store that a mapping has made meanwhile.
        let is_aligned =
            (copy.off_out | span.len).is_multiple_of(rustix::param::page_size() as u64);
        if !is_aligned && self.open_files().may_be_mapped(to) {
            return Err(Errno::EOPNOTSUPP);
        }
        if self.caches_writes() {
            self.write_back_if_low_after(span.len);
        }
        let copied = match self.request.copy_file_range(self.ino, span, to, copy.off_out) {
            // This need not be the end of the file, which a cached write may have moved.
            Ok(0) => return Err(Errno::EOPNOTSUPP),
            Ok(copied) => copied,
            Err(errno @ (Errno::ENOSYS | Errno::EOPNOTSUPP)) => return Err(errno),
            // The kernel keeps its cache after a failure, though a part may have been copied.
            Err(errno) => {
                self.session.notifier.post(Notice::Inode(to));
                return Err(errno);
            }
        };
        if !source.status.contains(OFlags::NOATIME) {
            self.request.note_access(self.ino, false);
        }
        if target.status.intersects(OFlags::SYNC) {
            self.fs.fsync(self.cx, to, false)?;
        }
        Ok(WriteOut { size: copied as u32, _pad: 0 })
    }

    pub(super) fn seek(&self, seek: LseekIn) -> Result<LseekOut> {
        let target = match seek.whence {
            SEEK_DATA => Seek::Data,
            SEEK_HOLE => Seek::Hole,
            _ => return Err(Errno::EINVAL),
        };
        // Otherwise cached data would pass for a hole, and `cp` would leave it out.
        self.session.collect_cached_writes_of(self.ino);
        Ok(LseekOut { offset: self.request.seek(self.ino, seek.offset, target)? })
    }
}
