//! Sets space aside for writes that the kernel is about to cache.

use std::sync::atomic::Ordering::SeqCst;

use wappa::{Errno, Extent, Features, Result, Seek, Span};

use super::Call;
use crate::notifier::Notice;
use crate::system_call::{Place, Write};

/// The pages around a fault get at most the free space divided by this.
const READAHEAD_SHARE: u64 = 256;

impl Call<'_> {
    /// Counts `bytes` as used, and returns whether space is low then.
    pub(super) fn is_low_after(&self, bytes: u64) -> bool {
        let space = &self.session.free_space;
        // The direct transport uses space without telling.
        if space.has_credit_for(bytes.max(1)) && !self.is_shared() {
            return false;
        }
        let Ok(usage) = self.fs.statfs(self.cx) else { return space.is_low() };
        let has_run_low = space.update(&usage, self.block_bytes(), bytes);
        if has_run_low && self.caches_writes() {
            for ino in self.open_files().being_written() {
                self.session.expire_attributes(ino);
                // A mapped page then has to be read again before the next store.
                self.session.notifier.post(Notice::Inode(ino));
            }
        }
        space.is_low()
    }

    /// Likewise. If space is low, it also waits for the writes that the kernel has cached with no
    /// reservation, which must come first. So the caller may hold no inode lock.
    pub(super) fn write_back_if_low_after(&self, bytes: u64) -> bool {
        let (is_low, space) = (self.is_low_after(bytes), &self.session.free_space);
        if is_low && space.has_unreserved_writes.load(SeqCst) {
            self.session.collect_cached_writes();
            space.has_unreserved_writes.store(false, SeqCst);
        }
        is_low
    }

    pub(super) fn reserve_for(&self, write: Write) -> Result<()> {
        let mut outcome = self.reserve(write);
        if outcome == Err(Errno::ENOSPC) {
            // Reservations allow for the worst case, and a deleted file's space may be on its way.
            self.session.collect_cached_writes_of(self.ino);
            self.request.await_forgets();
            outcome = self.reserve(write);
        }
        if outcome == Err(Errno::EOPNOTSUPP) { self.admit_by_count(write) } else { outcome }
    }

    /// It cannot wait for cached writes, since the kernel holds a page's lock.
    pub(super) fn reserve_for_fault(&self, span: Span) -> Result<()> {
        // Scattered stores would use the space up with what is read around them. After this error
        // the kernel asks for the one page.
        let is_readahead = span.len > rustix::param::page_size() as u64;
        if is_readahead && span.len > self.free_bytes()? / READAHEAD_SHARE {
            return Err(Errno::ENOSPC);
        }
        let write = Write { place: Place::At(span.offset), len: span.len };
        match self.request.using_space(0, || self.reserve(write)) {
            Err(Errno::EOPNOTSUPP) if self.free_bytes()? >= span.len => Ok(()),
            Err(Errno::EOPNOTSUPP) => Err(Errno::ENOSPC),
            outcome => outcome,
        }
    }

    /// Reserves all or nothing. It gives `EOPNOTSUPP` if the place is unknown or the file system is
    /// streamed.
    fn reserve(&self, write: Write) -> Result<()> {
        self.request.lock(&[self.ino]);
        let outcome = self.reserve_locked(write);
        self.request.attempt.unlock();
        outcome
    }

    fn reserve_locked(&self, Write { place, len }: Write) -> Result<()> {
        let span = match place {
            Place::At(offset) => Span::new(offset, len),
            // It lands after the appends that were admitted before, in whatever order those come.
            Place::End => {
                let size = self.attr()?.size;
                let end = self.open_files().with_writes(self.ino, |it| it.end).unwrap_or(0);
                Span::new(size, end.saturating_sub(size) + len)
            }
            Place::Unknown => return Err(Errno::EOPNOTSUPP),
        };
        if span.end() > self.core().config.max_file_bytes {
            return Err(Errno::EFBIG);
        }
        let mut fresh = Vec::new();
        let outcome = self.reserve_pages(span, &mut fresh);
        self.open_files().with_writes(self.ino, |writes| {
            writes.has_reservations |= outcome != Err(Errno::EOPNOTSUPP);
            writes.end = writes.end.max(outcome.map_or(0, |()| span.end()));
        });
        if outcome.is_err() {
            fresh.into_iter().try_for_each(|span| self.fs.unreserve(self.cx, self.ino, span))?;
        }
        outcome
    }

    /// Lists in `fresh` what had not been reserved before.
    fn reserve_pages(&self, span: Span, fresh: &mut Vec<Span>) -> Result<()> {
        let page_bytes = rustix::param::page_size() as u64;
        let mut offset = span.offset - span.offset % page_bytes;
        let end = span.end().next_multiple_of(page_bytes).min(self.core().config.max_file_bytes);
        while offset < end && span.len > 0 {
            let mapping = match self.fs.reserve(self.cx, self.ino, Span::new(offset, end - offset))
            {
                Err(Errno::EROFS) => return Err(Errno::EOPNOTSUPP),
                mapping => mapping?,
            };
            fresh.extend(mapping.fresh.then_some(mapping.span));
            offset = mapping.span.end().max(offset + 1);
        }
        Ok(())
    }

    /// Stands in for a reservation, by adding up what has been admitted.
    fn admit_by_count(&self, write: Write) -> Result<()> {
        // The kernel writes back whole pages.
        let page_bytes = self.block_bytes().max(rustix::param::page_size() as u64);
        let (admitted, most) = (&self.session.free_space.admitted, write.len + 2 * page_bytes);
        if admitted.fetch_add(most, SeqCst) + most <= self.free_bytes()? {
            return Ok(());
        }
        let settled = admitted.load(SeqCst);
        self.session.collect_cached_writes();
        let _ = admitted.fetch_update(SeqCst, SeqCst, |it| Some(it.saturating_sub(settled)));
        let file = self.attr()?;
        let start = match write.place {
            Place::At(offset) if file.allocated >= file.size => Some(offset),
            Place::End => Some(file.size),
            Place::At(_) | Place::Unknown => None,
        };
        let blocks = |bytes: u64| bytes.next_multiple_of(self.block_bytes());
        let needed = start.map_or(write.len.next_multiple_of(page_bytes), |start| {
            blocks(start + write.len)
                .saturating_sub(blocks(file.size).max(start - start % page_bytes))
        });
        if needed > 0 && admitted.fetch_add(needed, SeqCst) + needed > self.free_bytes()? {
            return Err(Errno::ENOSPC);
        }
        Ok(())
    }

    /// Whether a write to `span` might have to allocate.
    pub(super) fn needs_space(&self, span: Span) -> bool {
        let _lock = self.request.lock_shared(self.ino);
        let mut offset = span.offset;
        while offset < span.end() && !self.request.has(Features::COPY_ON_WRITE) {
            let Ok(mapping) = self.fs.map(self.cx, self.ino, Span::new(offset, 1)) else {
                let hole = self.fs.seek(self.cx, self.ino, offset, Seek::Hole);
                return hole.is_ok_and(|hole| hole < span.end());
            };
            if mapping.shared || matches!(mapping.extent, Extent::Hole | Extent::Inline) {
                return true;
            }
            offset = mapping.span.end().max(offset + 1);
        }
        offset < span.end()
    }

    /// Gives back what was reserved and not written, unless the file has a new writer already.
    pub(super) fn unreserve_all(&self) {
        self.request.lock(&[self.ino]);
        if !self.open_files().has_writers(self.ino) {
            let all = Span::new(0, self.core().config.max_file_bytes);
            if let Err(errno) = self.fs.unreserve(self.cx, self.ino, all) {
                log::warn!("cannot give back the reservations of inode {}: {errno}", self.ino.0);
            }
        }
    }

    fn free_bytes(&self) -> Result<u64> {
        Ok(self.statfs()?.bavail.saturating_mul(self.block_bytes()))
    }

    pub(super) fn block_bytes(&self) -> u64 {
        self.core().config.block_bytes.into()
    }
}
