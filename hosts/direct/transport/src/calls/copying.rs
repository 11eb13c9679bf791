//! `copy_file_range` between two open files.

use wappa::{Errno, OpenFlags, Span};
use wappa_core::{WriteOptions, Written};
use wappa_ring::{Answer, DATA_BYTES, Error, Result};

use super::{Call, Scratch, require};
use crate::handles::Opened;

/// The kernel would shorten a call that is much longer.
const MAX_SHARED_BYTES: u64 = 1 << 30;

impl Call<'_> {
    /// A failure is declined. The kernel then copies the same bytes again, and finds the error.
    pub(super) fn copy(
        &mut self,
        (from, span): (&Opened, Span),
        (to, offset): (&Opened, u64),
        scratch: &mut Scratch,
    ) -> Result<Answer> {
        require(from.flags.contains(OpenFlags::READ) && from.ino != to.ino)?;
        self.request.lock(&[from.ino, to.ino]);
        let target = self.begin_change(to)?;
        // Where sizes are only a guess, this would not know where the file ends.
        require(self.is_steady() && !self.request.core.open_files.has_writers(from.ino))?;
        let len = span.len.min(self.request.getattr(from.ino)?.size.saturating_sub(span.offset));
        require(len <= MAX_SHARED_BYTES && self.is_within_limit(Span::new(offset, len)))?;
        let answer = |len| Answer::Written { len: len as u32, end: offset + len, has_cache: false };
        if len == 0 {
            return Ok(answer(0));
        }
        self.begin_read(from)?;
        match self.request.copy_file_range(from.ino, Span::new(span.offset, len), to.ino, offset) {
            Ok(copied @ 1..) => return Ok(answer(copied)),
            Ok(0) | Err(Errno::ENOSYS | Errno::EOPNOTSUPP) => require(len <= DATA_BYTES as u64)?,
            Err(_) => return Err(Error::Declined),
        }
        let buffer = scratch.buffer(len as u32)?;
        require(self.request.read(from.ino, span.offset, buffer) == Ok(buffer.len()))?;
        let how = WriteOptions { flags: to.flags, ..WriteOptions::default() };
        let written = self.request.write(&target, offset, buffer, how);
        require(matches!(written, Ok(Written { cut_by: None, .. }))).map(|()| answer(len))
    }
}
