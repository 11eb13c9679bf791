//! The steps on a file's contents. On a mapped volume they go through `page_cache`.

use std::sync::Arc;

use wappa::op::Op;
use wappa::{Attr, Errno, Fallocate, Ino, Seek, SetAttr, Span, StatFs};

use super::Host;
use crate::model::bytes::{Bytes, EVERYTHING, between};
use crate::model::history::{Durability, expect_mixture};
use crate::model::{Verdict, Writing, volume::failed};

impl Host<'_> {
    pub(super) fn size(&self, ino: Ino) -> u64 {
        self.model.tree.data(ino).size()
    }

    /// The part of `span` that a file may have.
    fn permitted(&self, span: Span) -> Span {
        between(span.offset, span.end().min(self.volume.config.max_file_bytes))
    }

    pub(super) fn read(&mut self, ino: Ino, span: Span) -> Verdict {
        let inside = between(span.offset, span.end().min(self.size(ino)));
        if self.volume.is_mapped() {
            return self.read_uncached(ino, inside);
        }
        let found: Vec<u8> =
            self.must(&Op::Read { ino, offset: span.offset, len: span.len as u32 })?;
        ensure!(found.len() as u64 == inside.len, "read {} bytes, not {}", found.len(), inside.len);
        self.expect_bytes(ino, span.offset, &found)
    }

    pub(super) fn expect_bytes(&self, ino: Ino, offset: u64, found: &[u8]) -> Verdict {
        let expected = self.model.tree.data(ino).read(Span::new(offset, found.len() as u64));
        match (offset..).zip(expected.iter().zip(found)).find(|(_, (a, b))| a != b) {
            Some((at, (a, b))) => bail!("{ino:?}: byte {at} is {b:#04x}, and not {a:#04x}"),
            None => Ok(()),
        }
    }

    pub(super) fn seek(&mut self, ino: Ino, offset: u64, target: Seek) -> Verdict {
        let (op, data) = (Op::Seek { ino, offset, target }, self.model.tree.data(ino));
        if self.volume.is_mapped() {
            return Ok(());
        }
        let (found, size) = (self.call::<u64>(&op), data.size());
        // Zeros may count as data, but data never as a hole.
        let correct = match (found, target) {
            _ if offset >= size => found == Err(Errno::ENXIO),
            (Ok(at), Seek::Data) => {
                (offset..size).contains(&at) && data.is_zero(between(offset, at))
            }
            (Ok(at), Seek::Hole) => (offset..=size).contains(&at) && data.is_zero(Span::new(at, 1)),
            (Err(Errno::ENXIO), Seek::Data) => data.is_zero(between(offset, size)),
            (Err(_), _) => false,
        };
        ensure!(correct, "{op:?} gave {found:?}");
        Ok(())
    }

    pub(super) fn write(&mut self, ino: Ino, span: Span, how: Writing) -> Verdict {
        let span = self.permitted(span);
        match how {
            _ if span.len == 0 => Ok(()),
            Writing::Direct if self.volume.is_mapped() => self.write_direct(ino, span),
            _ if self.volume.is_mapped() => self.write_cached(ino, span, how == Writing::Short),
            _ => {
                let (offset, data) = (span.offset, &self.fresh_bytes(span.len));
                let done = self.attempt::<()>(&Op::Write { ino, offset, data })?.is_some();
                self.conclude(ino, done, span.end(), |bytes| bytes.write(offset, data))
            }
        }
    }

    pub(super) fn truncate(&mut self, ino: Ino, size: u64) -> Verdict {
        let size = size.min(self.volume.config.max_file_bytes);
        if self.volume.is_mapped() && !self.prepare_truncate(ino, size)? {
            return Ok(());
        }
        let (mut changes, now) = (SetAttr::default(), Some(self.model.now));
        (changes.size, changes.mtime, changes.ctime) = (Some(size), now, now);
        let op = Op::Setattr { ino, changes };
        // Giving space back must work when there is none.
        let made = if size > self.size(ino) { self.attempt(&op)? } else { self.request(&op)? };
        if let Some(attr) = made {
            self.model.tree.data_mut(ino).resize(size);
            changes.apply(&mut self.model.tree.meta_mut(ino).attr);
            self.model.tree.meta(ino).expect_attr(attr)?;
        }
        self.settle(&[ino])
    }

    pub(super) fn fallocate(&mut self, ino: Ino, span: Span, how: Fallocate) -> Verdict {
        let span = self.permitted(span);
        let (zeroes, size) = match how {
            Fallocate::Allocate { keep_size } => (false, if keep_size { 0 } else { span.end() }),
            Fallocate::Zero { keep_size } => (true, if keep_size { 0 } else { span.end() }),
            _ => (true, 0),
        };
        let is_mapped = self.volume.is_mapped();
        if span.len == 0 || is_mapped && !self.prepare_fallocate(ino, span, zeroes, size)? {
            return Ok(());
        }
        let op = Op::Fallocate { ino, span, how };
        let done = match self.call_once::<()>(&op) {
            Err(Errno::EOPNOTSUPP) => return Ok(()),
            Err(Errno::ENOSPC) if self.volume.rig.fills => false,
            result => result.map(|done| done.is_some()).map_err(|errno| failed(&op, errno))?,
        };
        self.conclude(ino, done, size, |bytes| {
            bytes.zero(Span::new(span.offset, if zeroes { span.len } else { 0 }));
            bytes.resize(bytes.size().max(size));
        })?;
        if done && how != Fallocate::Punch {
            let allocated = self.must::<Attr>(&Op::Getattr { ino })?.allocated;
            ensure!(allocated >= span.len, "after {op:?} only {allocated} bytes are allocated");
        }
        Ok(())
    }

    pub(super) fn share(&mut self, from: Ino, span: Span, to: Ino, offset: u64) -> Verdict {
        let floor = |bytes: u64| bytes - bytes % u64::from(self.volume.config.block_bytes);
        let (start, offset) = (floor(span.offset), floor(offset));
        let rest = self.size(from).saturating_sub(start);
        let reaches_both_ends = span.len >= rest && offset.saturating_add(rest) >= self.size(to);
        let span =
            Span::new(start, if reaches_both_ends { rest } else { floor(span.len.min(rest)) });
        let target = Span::new(offset, span.len);
        let overlaps = from == to && start < target.end() && offset < span.end();
        if span.len == 0 || overlaps || self.permitted(target) != target {
            return Ok(());
        }
        let outcome = if self.volume.is_mapped() {
            self.clean(from, EVERYTHING).and(self.clean(to, EVERYTHING))?;
            if !self.clear_tail(to, offset)? {
                return Ok(());
            }
            self.call_once::<()>(&Op::ShareRange { from, span, to, offset })
                .map(|it| it.map(|()| span.len))
        } else {
            self.call_once::<u64>(&Op::CopyFileRange { from, span, to, offset })
        };
        let copied = match outcome {
            Err(Errno::EOPNOTSUPP | Errno::ENOSYS) => return Ok(()),
            Err(Errno::ENOSPC) if self.volume.rig.fills => None,
            outcome => outcome.map_err(|errno| format!("sharing {span:?} has failed: {errno}"))?,
        };
        let data = self.model.tree.data(from).read(Span::new(start, copied.unwrap_or(span.len)));
        self.conclude(to, copied.is_some(), offset + data.len() as u64, |it| {
            it.write(offset, &data)
        })
    }

    /// All that one step writes has the same bytes. So whichever blocks a power cut leaves, they read alike.
    pub(super) fn dedupe(&mut self, from: Ino, span: Span, to: Ino) -> Verdict {
        for ino in [from, to] {
            self.write(ino, span, Writing::Cached)?;
            self.fsync(ino, true)?;
        }
        let start = span.offset.next_multiple_of(self.volume.config.block_bytes.into());
        self.share(from, between(start, span.end()), to, start)
    }

    pub(super) fn fill(&mut self, ino: Ino, spare_blocks: u64) -> Verdict {
        let block_bytes = u64::from(self.volume.config.block_bytes);
        let mut offset = self.size(ino).saturating_add((self.model.now.0 as u64 % 64) << 26);
        // A file system may call less available than it would give.
        for least in [0, 0, 8, 4, 2, 1] {
            let available = self.must::<StatFs>(&Op::Statfs)?.blocks_available;
            let blocks = available.max(least).saturating_sub(spare_blocks);
            let span = Span::new(offset, blocks * block_bytes);
            self.fallocate(ino, span, Fallocate::Allocate { keep_size: true })?;
            offset = span.end();
        }
        Ok(())
    }

    /// Brings the model up to date after a call that makes `change` and grows the file to `size`.
    /// One that is not `done` may have made any part of it, which the model then takes over.
    fn conclude(
        &mut self,
        ino: Ino,
        done: bool,
        size: u64,
        change: impl FnOnce(&mut Bytes),
    ) -> Verdict {
        let (before, stored) =
            (self.model.tree.data(ino).clone(), self.model.tree.meta(ino).attr.size);
        change(self.model.tree.data_mut(ino));
        self.model.tree.meta_mut(ino).attr.size = stored.max(size);
        if !done {
            self.note(Durability::Nothing);
            let after: Arc<Bytes> = self.model.tree.data(ino).clone();
            let reached = self.must::<Attr>(&Op::Getattr { ino })?.size;
            ensure!(
                (stored..=stored.max(size)).contains(&reached),
                "a failure left {reached} bytes"
            );
            self.model.tree.meta_mut(ino).attr.size = reached;
            self.model.tree.data_mut(ino).resize(before.size().max(reached));
            self.clean(ino, EVERYTHING)?;
            let found = self.volume.contents(ino, before.pages().chain(after.pages()).collect())?;
            expect_mixture(&[&before, &after], &found, false)
                .map_err(|why| format!("after a failure: {why}"))?;
            *self.model.tree.data_mut(ino) = found;
        }
        self.settle(&[ino])
    }
}
