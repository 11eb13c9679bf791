//! Changing an open file.

use std::sync::Arc;

use wappa::{Attr, Errno, Fallocate, Features, OpenFlags, SetAttr, Span, SyncLevel};
use wappa_core::{SetAttrOptions, WriteOptions, Written};
use wappa_ring::{Answer, BLOCK_BYTES, Cache, Error, Result};

use super::{Call, Served, require};
use crate::handles::Opened;
use crate::options::Leases;
use crate::write_caches::Terms;

pub(super) const SETUID_SETGID: u16 = 0o6000;

/// The kernel may be about to let go of a deleted file. A request through the kernel comes after
/// that, and so may find space.
fn decline_if_out_of_space(errno: Errno) -> Error {
    if errno == Errno::ENOSPC { Error::Declined } else { Error::Os(errno) }
}

impl Call<'_> {
    #[inline]
    pub(super) fn with_file<T>(
        &mut self,
        number: u32,
        then: impl FnOnce(&mut Self, &Arc<Opened>) -> Result<T>,
    ) -> Result<T> {
        let file = self.client.handle(number).ok_or(Errno::EBADF)?;
        let is_open = file.is_open.read();
        if *is_open { then(self, &file) } else { Err(Errno::EBADF.into()) }
    }

    pub(super) fn stat_file(&self, file: &Opened) -> Result<Answer> {
        Ok(Answer::Found(self.fs.getattr(self.cx, file.ino)?, self.lease(file.ino)))
    }

    pub(super) fn write(
        &mut self,
        file: &Arc<Opened>,
        offset: Option<u64>,
        buffer: &mut [u8],
        cache: Option<Cache>,
        may_wait: bool,
    ) -> Result<Served<Answer>> {
        self.client.ring.data(self.ticket.slot).copy_to(buffer);
        let attr = self.begin_change(file)?;
        if offset.is_none() && self.request.has(Features::BACKING_FILES) {
            return self.append_to_backing(file, &attr, buffer).map(Served::Answered);
        }
        let offset = offset.or(self.request.note_from_last_attempt()).unwrap_or(attr.size);
        let span = Span::new(offset, buffer.len() as u64);
        require(self.is_within_limit(span))?;
        if !may_wait && self.has_to_fetch_edges(file, span, attr.size) {
            return Ok(Served::WouldWait);
        }
        self.write_at(file, &attr, offset, buffer, cache).map(Served::Answered)
    }

    /// Others may be appending to a backing file, so its size is no place to write at.
    fn append_to_backing(&self, file: &Opened, attr: &Attr, data: &[u8]) -> Result<Answer> {
        let backing = self.fs.backing_file(self.cx, file.ino, file.handle)?;
        let how = WriteOptions { flags: file.flags, ..WriteOptions::default() };
        let appended = self.request.append(attr, backing.as_ref(), data, how);
        let len = appended.map_err(decline_if_out_of_space)?;
        Ok(Answer::Written { len: len as u32, end: attr.size + len as u64, has_cache: false })
    }

    fn write_at(
        &self,
        file: &Arc<Opened>,
        attr: &Attr,
        offset: u64,
        buffer: &[u8],
        cache: Option<Cache>,
    ) -> Result<Answer> {
        let end = offset + buffer.len() as u64;
        self.request.leave_note(offset);
        if !buffer.is_empty() {
            let how = WriteOptions { flags: file.flags, ..WriteOptions::default() };
            let written = self.request.write(attr, offset, buffer, how);
            if let Written { len, cut_by: Some(_) } = written.map_err(decline_if_out_of_space)? {
                return Ok(Answer::Written {
                    len: len as u32,
                    end: offset + len,
                    has_cache: false,
                });
            }
        }
        let (size, overwrites) = (attr.size.max(end), end < attr.size);
        let grant = |wanted: Cache| {
            let cache = Cache::new(wanted.index(), overwrites);
            let terms = Terms { cache, size, time: self.cx.now() };
            // With larger blocks an overwrite would have to read, which can fail.
            let is_block_whole = self.request.core.config.block_bytes as usize <= BLOCK_BYTES;
            (!overwrites || wanted.overwrites() && is_block_whole)
                && self.may_cache_writes(file)
                && self.transport.grant_cache(&self.request, self.client, file, terms)
        };
        let has_cache = !buffer.is_empty() && cache.is_some_and(grant);
        let end = if has_cache { size } else { end };
        Ok(Answer::Written { len: buffer.len() as u32, end, has_cache })
    }

    fn may_cache_writes(&self, file: &Opened) -> bool {
        self.transport.setup.options.leases == Leases::On
            && self.is_steady()
            && self.request.holders(file.ino).1 == 1
    }

    pub(super) fn set_len(&mut self, file: &Opened, len: u64) -> Result<()> {
        let old = self.begin_change(file)?;
        self.resize(&old, len).map(drop)
    }

    /// The request holds the file's lock, and has read and checked `old` under it.
    pub(super) fn resize(&self, old: &Attr, size: u64) -> Result<Attr> {
        // The kernel can be told that a file has grown, but would append past the end of a shorter one.
        require(
            size <= self.request.core.config.max_file_bytes
                && (size >= old.size || !self.request.holders(old.ino).0),
        )?;
        let mut changes = SetAttr::default();
        changes.size = Some(size);
        Ok(self.request.setattr(old.ino, changes, SetAttrOptions::default())?)
    }

    pub(super) fn allocate(
        &mut self,
        file: &Opened,
        offset: u64,
        len: u64,
        keep_size: bool,
    ) -> Result<()> {
        self.begin_change(file)?;
        let span = Span::new(offset, len);
        require(len > 0 && self.is_within_limit(span))?;
        let how = Fallocate::Allocate { keep_size };
        self.request.fallocate(file.ino, span, how).map_err(decline_if_out_of_space)
    }

    pub(super) fn sync(&self, file: &Opened, data_only: bool) -> Result<()> {
        // It may have dirty pages.
        require(!self.request.core.open_files.has_writers(file.ino))?;
        match self.request.attempt.is_resent() {
            // In case `fsync` is what has killed the last server.
            true => self.fs.sync(self.cx, SyncLevel::Durable)?,
            false if file.is_directory() => self.request.fsyncdir(file.ino, data_only)?,
            false => self.fs.fsync(self.cx, file.ino, data_only)?,
        }
        Ok(file.check()?)
    }

    #[inline]
    pub(super) fn is_within_limit(&self, span: Span) -> bool {
        span.end() <= self.request.core.config.max_file_bytes.min(i64::MAX as u64)
    }

    /// Locks the file, and checks that this transport may change it.
    pub(super) fn begin_change(&mut self, file: &Opened) -> Result<Attr> {
        require(file.flags.contains(OpenFlags::WRITE))?;
        self.request.lock(&[file.ino]);
        let attr = self.fs.getattr(self.cx, file.ino)?;
        file.check().map_err(Error::Os).and(self.begin_data_change(&attr)).map(|()| attr)
    }

    /// Comes before each change of a file's data or size. The kernel sees to a file that it has
    /// open, and to one that a write would rob of privileges.
    pub(super) fn begin_data_change(&self, file: &Attr) -> Result<()> {
        self.check_change(file)?;
        self.check_unwatched(file.ino)?;
        // Only one of its directories is known.
        require(file.nlink <= 1 || !self.transport.watches.has_any())?;
        let permissions = file.mode.permissions();
        let has_capabilities = self.request.has(Features::XATTRS)
            && self.fs.getxattr(self.cx, file.ino, b"security.capability") != Err(Errno::ENODATA);
        require(
            permissions & SETUID_SETGID == 0
                && !has_capabilities
                && !self.request.core.open_files.is_open(file.ino),
        )?;
        self.transport.unchanged.remove(file.ino);
        Ok(())
    }
}
