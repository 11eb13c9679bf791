//! Changing an open file.

use std::sync::Arc;

use wappa::{Attr, Errno, Fallocate, Features, OpenFlags, SetAttr, Span, SyncLevel};
use wappa_ring::{Answer, Error, Result};

use super::{Call, Served, require};
use crate::handles::Opened;
use crate::options::Leases;
use crate::write_caches::Terms;

const SETUID_SETGID: u16 = 0o6000;

/// The kernel may be about to let go of a file that has been deleted, and its requests come after that.
fn unless_space_may_come(errno: Errno) -> Error {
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
        cache: Option<u8>,
        may_wait: bool,
    ) -> Result<Served<Answer>> {
        self.client.ring.data(self.ticket.slot).copy_to(buffer);
        let attr = self.begin_change(file)?;
        let offset = offset.or(self.visit.earlier()).unwrap_or(attr.size);
        let span = Span::new(offset, buffer.len() as u64);
        require(span.end() <= self.visit.config().max_file_bytes.min(i64::MAX as u64))?;
        if !may_wait && self.has_to_fetch_edges(file, span, attr.size) {
            return Ok(Served::WouldWait);
        }
        self.write_at(file, &attr, offset, buffer, cache).map(Served::Answered)
    }

    fn write_at(
        &self,
        file: &Arc<Opened>,
        attr: &Attr,
        offset: u64,
        buffer: &[u8],
        cache: Option<u8>,
    ) -> Result<Answer> {
        let end = offset + buffer.len() as u64;
        self.visit.note(offset);
        if !buffer.is_empty() {
            self.touch(attr)?;
            let cx = self.cx.direct(file.flags.contains(OpenFlags::DIRECT));
            if let Err(errno) = self.fs.write(&cx, file.ino, offset, buffer) {
                // What has extended the file counts, and must not be appended again.
                let size = self.fs.getattr(self.cx, file.ino)?.size;
                return match size.checked_sub(offset).filter(|_| offset >= attr.size) {
                    Some(len @ 1..) => {
                        Ok(Answer::Written { len: len as u32, end: size, has_cache: false })
                    }
                    _ => Err(unless_space_may_come(errno)),
                };
            }
        }
        let may_cache = || {
            let is_alone = end >= attr.size && self.visit.holders(file.ino).1 == 1;
            self.door.setup.options.leases == Leases::On && self.is_steady() && is_alone
        };
        let terms = |cache: u8| Terms { cache: cache.into(), offset: end, time: self.cx.now() };
        let grant = |cache| self.door.grant_cache(&self.visit, self.client, file, terms(cache));
        let has_cache = cache.filter(|_| !buffer.is_empty() && may_cache()).is_some_and(grant);
        Ok(Answer::Written { len: buffer.len() as u32, end, has_cache })
    }

    pub(super) fn set_len(&mut self, file: &Opened, len: u64) -> Result<()> {
        let old = self.begin_change(file)?;
        self.resize(&old, len).map(drop)
    }

    /// The caller has the file's turn, and has read and checked `old` in it.
    pub(super) fn resize(&self, old: &Attr, size: u64) -> Result<Attr> {
        // The kernel can be told that a file has grown, but would append past the end of a shorter one.
        require(
            size <= self.visit.config().max_file_bytes
                && (size >= old.size || !self.visit.holders(old.ino).0),
        )?;
        let mut changes = SetAttr::default();
        (changes.size, changes.mtime, changes.ctime) =
            (Some(size), Some(self.cx.now()), Some(self.cx.now()));
        Ok(self.fs.setattr(self.cx, old.ino, &changes)?)
    }

    pub(super) fn allocate(
        &mut self,
        file: &Opened,
        offset: u64,
        len: u64,
        keep_size: bool,
    ) -> Result<()> {
        let (attr, span) = (self.begin_change(file)?, Span::new(offset, len));
        require(len > 0 && span.end() <= self.visit.config().max_file_bytes.min(i64::MAX as u64))?;
        self.touch(&attr)?;
        self.fs
            .fallocate(self.cx, file.ino, span, Fallocate::Allocate { keep_size })
            .map_err(unless_space_may_come)
    }

    pub(super) fn sync(&self, file: &Opened, data_only: bool) -> Result<()> {
        // It may have dirty pages.
        require(!file.is_directory() && !self.visit.kernel_writes(file.ino))?;
        match self.visit.is_inherited() {
            // In case `fsync` is what has killed the last server.
            true => self.fs.sync(self.cx, SyncLevel::Durable)?,
            false => self.fs.fsync(self.cx, file.ino, data_only)?,
        }
        Ok(file.check()?)
    }

    /// Takes the file's turn.
    fn begin_change(&mut self, file: &Opened) -> Result<Attr> {
        require(file.flags.contains(OpenFlags::WRITE))?;
        self.held.change = Some(self.door.turns.change(&[file.ino]));
        let attr = self.fs.getattr(self.cx, file.ino)?;
        file.check().map_err(Error::Os).and(self.check_data_change(&attr)).map(|()| attr)
    }

    /// The kernel sees to a file that it has open, and to one that a write would rob of privileges.
    pub(super) fn check_data_change(&self, file: &Attr) -> Result<()> {
        self.check_change(file)?;
        self.check_unwatched(file.ino)?;
        // Only one of its directories is known.
        require(file.nlink <= 1 || !self.door.watches.has_any())?;
        let permissions = file.mode.permissions();
        let has_capabilities = self.has(Features::XATTRS)
            && self.fs.getxattr(self.cx, file.ino, b"security.capability") != Err(Errno::ENODATA);
        require(
            permissions & SETUID_SETGID == 0
                && !has_capabilities
                && !self.visit.kernel_has_open(file.ino),
        )
    }

    fn touch(&self, file: &Attr) -> Result<()> {
        let (mut changes, now) = (SetAttr::default(), Some(self.cx.now()));
        (changes.mtime, changes.ctime) = (now, now);
        if [file.mtime, file.ctime] != [self.cx.now(); 2] {
            self.fs.setattr(self.cx, file.ino, &changes)?;
        }
        Ok(())
    }
}
