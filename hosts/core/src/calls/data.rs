//! The contents of regular files.

use rustix::mount::MountFlags;
use wappa::{
    Attr, Errno, Fallocate, Features, Ino, InodeFlags, OpenFlags, Result, Seek, SetAttr, Span,
    posix,
};

use crate::Request;

/// Where a write comes from, and what goes with it.
#[derive(Clone, Copy, Default)]
pub struct WriteOptions {
    /// Those of the open file. `APPEND` and `DIRECT` count.
    pub flags: OpenFlags,
    /// It is the kernel's writeback, which was admitted earlier and cannot succeed in part.
    pub is_writeback: bool,
    /// The setuid and setgid bits go.
    pub drops_privileges: bool,
    /// It must be durable when the call returns.
    pub is_synchronous: bool,
}

/// What a write has stored.
pub struct Written {
    /// How many bytes.
    pub len: u64,
    /// The failure that has cut it short, if one has.
    pub cut_by: Option<Errno>,
}

impl Request<'_> {
    /// Fills `buffer`, unless the file ends first.
    #[inline]
    pub fn read(&self, ino: Ino, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        let _lock = self.lock_shared(ino);
        self.fs.read(self.cx, ino, offset, buffer)
    }

    /// Likewise, for `O_DIRECT`: from the device, and not from a cache of it.
    pub fn read_direct(&self, ino: Ino, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        Request { cx: &self.cx.direct(true), ..*self }.read(ino, offset, buffer)
    }

    /// Writes to a file. The request has read `file` under the inode's lock, and still holds that.
    #[inline]
    pub fn write(
        &self,
        file: &Attr,
        offset: u64,
        data: &[u8],
        how: WriteOptions,
    ) -> Result<Written> {
        let room = self.core.config.max_file_bytes.saturating_sub(offset);
        if room < data.len() as u64 && (how.is_writeback || room == 0) {
            return Err(Errno::EFBIG);
        }
        let len = room.min(data.len() as u64);
        match how {
            WriteOptions { is_writeback: true, .. } => {}
            _ if how.flags.contains(OpenFlags::APPEND) => posix::may_extend(file)?,
            _ => posix::may_alter(file)?,
        }
        self.note_change(file, how.drops_privileges)?;
        let cx = &self.cx.direct(!how.is_writeback && how.flags.contains(OpenFlags::DIRECT));
        let write = || self.fs.write(cx, file.ino, offset, &data[..len as usize]);
        let written = match self.using_space(len, write) {
            Ok(()) => Written { len, cut_by: None },
            // What has extended the file counts, so that it is not appended again.
            Err(errno) if !how.is_writeback => {
                let end = self.getattr(file.ino).map_or(0, |now| now.size);
                if end <= file.size.max(offset) {
                    return Err(errno);
                }
                Written { len: len.min(end - offset), cut_by: Some(errno) }
            }
            Err(errno) => return Err(errno),
        };
        self.finish_write(file, how).map(|()| written)
    }

    /// Makes a write durable, if it or its file asks for that.
    #[inline]
    pub(super) fn finish_write(&self, file: &Attr, how: WriteOptions) -> Result<()> {
        if how.is_synchronous || file.flags.contains(InodeFlags::SYNC) {
            self.fs.fsync(self.cx, file.ino, false)?;
        }
        Ok(())
    }

    /// Gives space to a span of a file, or takes it away.
    pub fn fallocate(&self, ino: Ino, span: Span, how: Fallocate) -> Result<()> {
        if span.end() > self.core.config.max_file_bytes {
            return Err(Errno::EFBIG);
        }
        self.lock(&[ino]);
        let file = self.getattr(ino)?;
        match how {
            Fallocate::Allocate { .. } => posix::may_extend(&file)?,
            _ => posix::may_alter(&file)?,
        }
        self.note_change(&file, false)?;
        self.using_space(span.len, || self.fs.fallocate(self.cx, ino, span, how))
    }

    /// Has the file system copy the start of `span` in `from` to `offset` in `to`.
    pub fn copy_file_range(&self, from: Ino, span: Span, to: Ino, offset: u64) -> Result<u64> {
        let room = self.core.config.max_file_bytes.saturating_sub(offset);
        if room == 0 {
            return Err(Errno::EFBIG);
        }
        let span = Span::new(span.offset, span.len.min(room));
        self.lock(&[from, to]);
        let file = self.getattr(to)?;
        posix::may_alter(&file)?;
        self.note_change(&file, false)?;
        let copy = || self.fs.copy_file_range(self.cx, from, span, to, offset);
        let copied = self.using_space(span.len, copy)?.min(span.len);
        let syncs_all = self.core.policy.flags.contains(MountFlags::SYNCHRONOUS);
        if syncs_all || file.flags.contains(InodeFlags::SYNC) {
            self.fs.fsync(self.cx, to, false)?;
        }
        Ok(copied)
    }

    /// The first data or hole at or after `offset`.
    pub fn seek(&self, ino: Ino, offset: u64, target: Seek) -> Result<u64> {
        let _lock = self.lock_shared(ino);
        self.fs.seek(self.cx, ino, offset, target)
    }

    /// Makes a call that needs up to `bytes` of space. An `unlink` returns before its `forget` has
    /// freed the file's space, so a call that finds none waits for that and tries once more.
    #[inline]
    pub fn using_space<T>(&self, bytes: u64, call: impl Fn() -> Result<T>) -> Result<T> {
        self.core.direct().iter().for_each(|direct| direct.make_room(self, bytes));
        match call() {
            Err(Errno::ENOSPC) => {
                self.await_forgets();
                call()
            }
            outcome => outcome,
        }
    }

    /// Changes the attributes that go with a change of data, where the kernel leaves that to us.
    #[inline]
    pub(super) fn note_change(&self, file: &Attr, drops_privileges: bool) -> Result<()> {
        let mut changes = SetAttr::default();
        if drops_privileges {
            changes.permissions = self.without_privileges(file);
        }
        if !self.core.policy.kernel_caches_writes && !self.has(Features::OWN_TIMES) {
            let now = Some(self.cx.now());
            changes.mtime = now.filter(|&now| now != file.mtime);
            changes.ctime = now.filter(|&now| now != file.ctime);
        }
        if changes != SetAttr::default() {
            self.fs.setattr(self.cx, file.ino, &changes)?;
        }
        Ok(())
    }
}
