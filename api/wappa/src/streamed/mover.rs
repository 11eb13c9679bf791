//! The mover: carries bytes between a caller and the devices, where a file system's mappings say.
//!
//! A read or write locks the blocks that it touches, and a change of size or a `fallocate` the
//! whole file. So a mapping stays true while it is used, and no two calls patch one block.
//!
//! The *tail* is the part of the last block past the end of the file. A shrinking truncate leaves
//! it alone, and whatever grows the file zeroes it first. If the tail still holds data, a crash
//! might bring back the size that covers it, so the present size is made durable before that.

use alloc::{boxed::Box, format, sync::Arc, vec, vec::Vec};
use core::ops::Range;

use super::Transform;
use super::blocks::Sizes;
use super::range_locks::{Purpose, RangeGuard, RangeLocks, WHOLE_FILE};
use crate::block::BlockDevice;
use crate::guard::Guarded;
use crate::sync::Mutex;
use crate::{
    Attr, Checksum, Completion, Config, Context, DataPath, Errno, Extent, Failure, Fallocate,
    FileSystem, Ino, Mapping, Mount, Result, Seek, SetAttr, Span,
};

pub(super) struct Mover {
    devices: Vec<Arc<dyn BlockDevice>>,
    pub block_bytes: Guarded<u64>,
    /// The largest among the devices. It divides `block_bytes`.
    pub sector_bytes: Guarded<u64>,
    max_file_bytes: Guarded<u64>,
    pub range_locks: RangeLocks,
    /// Keeps a scrub from starting in the middle of a conversion.
    pub maintenance: Mutex<()>,
    pub transform: Option<Box<dyn Transform>>,
}

impl Mover {
    /// A mover, if the file system needs one.
    pub fn new(config: &Config, mount: &Mount) -> Result<Option<Mover>, Failure> {
        if config.data_path == DataPath::Streamed {
            return Ok(None);
        }
        let sectors = mount.devices.iter().map(|device| device.geometry().sector_bytes);
        let (block, sector) = (config.block_bytes, sectors.fold(1, u32::max));
        if !block.is_power_of_two() || block < sector {
            let message = format!(
                "blocks of {block} bytes do not fit sectors of {sector}; use a device with smaller \
                 sectors"
            );
            return Err(Failure::new(Errno::EINVAL, message));
        }
        Ok(Some(Mover {
            devices: mount.devices.clone(),
            block_bytes: Guarded::new(block.into()),
            sector_bytes: Guarded::new(sector.into()),
            max_file_bytes: Guarded::new(config.max_file_bytes.min(i64::MAX as u64)),
            range_locks: RangeLocks::new(),
            maintenance: Mutex::new(()),
            transform: None,
        }))
    }

    pub fn file<'a>(&'a self, fs: &'a dyn FileSystem, cx: &Context<'a>, ino: Ino) -> File<'a> {
        let cx = cx.transformed_by(self.transform.as_deref());
        File { mover: self, fs, cx: cx.carrying(&[]), last_cx: cx, ino }
    }
}

/// One call on one file.
pub(super) struct File<'a> {
    pub mover: &'a Mover,
    pub fs: &'a dyn FileSystem,
    pub cx: Context<'a>,
    /// For the step that makes the change, which alone carries a layer's private changes.
    last_cx: Context<'a>,
    pub ino: Ino,
}

/// A mapping, cut down to what was asked about.
pub(super) struct Run<'a> {
    pub len: u64,
    pub extent: Extent,
    pub checksums: bool,
    /// How far into the extent the run starts.
    skip: u64,
    device: Option<&'a dyn BlockDevice>,
}

impl Run<'_> {
    pub fn address(&self) -> Result<(&dyn BlockDevice, u64)> {
        let (Extent::Written(address) | Extent::Unwritten(address)) = self.extent else {
            return Err(Errno::EIO);
        };
        self.device.zip(address.checked_add(self.skip)).ok_or(Errno::EIO)
    }

    fn has_data(&self) -> bool {
        matches!(self.extent, Extent::Written(_) | Extent::Inline)
    }
}

impl<'a> File<'a> {
    pub fn read(&self, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        let wanted = Span::new(offset, buffer.len() as u64);
        let _guard = self.lock(offset..wanted.end(), Purpose::Read);
        let len = self.size()?.saturating_sub(offset).min(wanted.len) as usize;
        self.fetch(offset, &mut buffer[..len])?;
        Ok(len)
    }

    pub fn seek(&self, mut offset: u64, target: Seek) -> Result<u64> {
        let _guard = self.lock(WHOLE_FILE, Purpose::Read);
        let size = self.size()?;
        if offset >= size {
            return Err(Errno::ENXIO);
        }
        while offset < size {
            let run = self.map(Span::new(offset, size - offset))?;
            if run.has_data() == (target == Seek::Data) {
                return Ok(offset);
            }
            offset += run.len;
        }
        if target == Seek::Hole { Ok(size) } else { Err(Errno::ENXIO) }
    }

    pub fn write(&self, offset: u64, data: &[u8]) -> Result<()> {
        if data.is_empty() {
            return Ok(());
        }
        let end = self.within_limit(Span::new(offset, data.len() as u64).end())?;
        let mut first = self.floor(offset);
        let (_guard, size) = loop {
            let guard = self.lock(first..end, Purpose::Change);
            let size = self.size()?;
            // Growing touches the last block if that has a tail, or may be inline.
            let last = self.floor(size.saturating_sub(1));
            if last >= first || size == 0 || (last > 0 && self.floor(size) == size) {
                break (guard, size);
            }
            first = last;
        };
        if size < self.floor(offset) {
            self.clear_tail(size)?;
        }
        self.patch(&self.last_cx, offset, data, size)
    }

    pub fn setattr(&self, changes: &SetAttr) -> Result<Attr> {
        let Some(new_size) = changes.size else {
            return self.fs.setattr(&self.last_cx, self.ino, changes);
        };
        self.within_limit(new_size)?;
        let _guard = self.lock(WHOLE_FILE, Purpose::Change);
        let size = self.size()?;
        if new_size > size {
            self.clear_tail(size)?;
        }
        self.fs.setattr(&self.last_cx, self.ino, changes)
    }

    pub fn fallocate(&self, span: Span, how: Fallocate) -> Result<()> {
        let _guard = self.lock(WHOLE_FILE, Purpose::Change);
        let size = self.size()?;
        let grows = matches!(
            how,
            Fallocate::Allocate { keep_size: false } | Fallocate::Zero { keep_size: false }
        ) && self.within_limit(span.end())? > size;
        if grows {
            self.clear_tail(size)?;
        }
        // A call that fails must not have grown the file, so growing comes after any zeroing here.
        if grows && matches!(how, Fallocate::Zero { .. }) && span.offset < size {
            self.fs.fallocate(&self.cx, self.ino, span, Fallocate::Zero { keep_size: true })?;
            self.zero_ends(span, size)?;
            let grow = Fallocate::Allocate { keep_size: false };
            return self.fs.fallocate(&self.last_cx, self.ino, span, grow);
        }
        self.fs.fallocate(&self.last_cx, self.ino, span, how)?;
        if let Fallocate::Punch | Fallocate::Zero { .. } = how {
            self.zero_ends(span, size)?;
        }
        Ok(())
    }

    /// Serves `copy_file_range` with as many of the blocks as can be shared.
    pub fn share_from(&self, from: Ino, span: Span, offset: u64) -> Result<u64> {
        if self.mover.transform.is_some() {
            return Err(Errno::ENOSYS);
        }
        if span.len == 0 {
            return self.fs.share_range(&self.cx, from, span, self.ino, offset).map(|()| 0);
        }
        if self.floor(span.offset | offset) != span.offset | offset {
            return Err(Errno::EOPNOTSUPP);
        }
        let _guards = self.mover.range_locks.take_both(from, self.ino);
        let rest = self.fs.getattr(&self.cx, from)?.size.saturating_sub(span.offset);
        let size = self.size()?;
        let reaches_both_ends = span.len >= rest && offset.saturating_add(rest) >= size;
        let len = if reaches_both_ends { rest } else { self.floor(span.len.min(rest)) };
        if len == 0 {
            return Err(Errno::EOPNOTSUPP);
        }
        self.within_limit(offset.saturating_add(len))?;
        if size < offset {
            self.clear_tail(size)?;
        }
        let span = Span::new(span.offset, len);
        self.fs.share_range(&self.last_cx, from, span, self.ino, offset).map(|()| len)
    }

    /// Zeroes the partial blocks at the ends of `span`.
    fn zero_ends(&self, span: Span, size: u64) -> Result<()> {
        let head_end = self.ceil(span.offset).min(span.end());
        self.zero(span.offset..head_end, size)?;
        self.zero(self.floor(span.end()).max(head_end)..span.end(), size)
    }

    /// Zeroes a part of one block.
    fn zero(&self, bytes: Range<u64>, size: u64) -> Result<()> {
        let span = Span::new(bytes.start, bytes.end.min(size).saturating_sub(bytes.start));
        if span.len == 0 || !self.map(span)?.has_data() {
            return Ok(());
        }
        self.patch(&self.cx, span.offset, &vec![0; span.len as usize], size)
    }

    fn clear_tail(&self, size: u64) -> Result<()> {
        let span = Span::new(self.floor(size), size - self.floor(size));
        if span.len == 0 || !matches!(self.map(span)?.extent, Extent::Written(_)) {
            return Ok(());
        }
        match self.load(span.offset, size)? {
            (block, true) => self.store(&self.cx, span, [&block, &[], &[]], size),
            (_, false) => Ok(()),
        }
    }

    /// Writes `data`, filling up the partial blocks at its ends with what they hold.
    fn patch(&self, cx: &Context, offset: u64, data: &[u8], size: u64) -> Result<()> {
        let span = Span::new(offset, data.len() as u64);
        if size.max(span.end()) <= Mapping::MAX_INLINE_BYTES as u64
            && self.patch_inline(cx, offset as usize, data, size as usize)?
        {
            return Ok(());
        }
        let (head, rest) = data.split_at((self.ceil(offset) - offset).min(span.len) as usize);
        let (whole, foot) = rest.split_at(self.floor(rest.len() as u64) as usize);
        let fill_up = |offset: u64, part: &[u8]| -> Result<Vec<u8>> {
            if part.is_empty() {
                return Ok(Vec::new());
            }
            let (mut block, _) = self.load(self.floor(offset), size)?;
            block[(offset - self.floor(offset)) as usize..][..part.len()].copy_from_slice(part);
            Ok(block)
        };
        let (head, foot) = (fill_up(offset, head)?, fill_up(self.floor(span.end()), foot)?);
        self.store(cx, span, [&head, whole, &foot], size)
    }

    /// Offers a small file, with `data` in it, to be kept inline. Returns whether it is.
    fn patch_inline(&self, cx: &Context, offset: usize, data: &[u8], size: usize) -> Result<bool> {
        let run = self.map(Span::new(0, 1))?;
        let has_block = matches!(run.extent, Extent::Written(_) | Extent::Unwritten(_));
        if has_block || !run.checksums || self.mover.transform.is_some() {
            return Ok(false);
        }
        if offset == 0 && data.len() >= size {
            return self.fs.write_inline(cx, self.ino, data);
        }
        let mut contents = vec![0; size.max(offset + data.len())];
        self.fetch(0, &mut contents[..size])?;
        contents[offset..][..data.len()].copy_from_slice(data);
        self.fs.write_inline(cx, self.ino, &contents)
    }

    /// The block at `offset` with its tail zeroed, and whether the device's copy needs that too.
    fn load(&self, offset: u64, size: u64) -> Result<(Vec<u8>, bool)> {
        let mut block = vec![0; *self.mover.block_bytes as usize];
        if offset >= size {
            return Ok((block, false));
        }
        self.fetch(offset, &mut block)?;
        let tail = &mut block[(size - offset).min(*self.mover.block_bytes) as usize..];
        let stale = tail.iter().fold(0, |bits, byte| bits | byte) != 0;
        if stale {
            self.fs.fsync(&self.cx, self.ino, true)?;
            tail.fill(0);
        }
        Ok((block, stale))
    }

    /// Writes the blocks that `span` touches, which `parts` hold in order, and reports the end.
    fn store(&self, cx: &Context, span: Span, parts: [&[u8]; 3], size: u64) -> Result<()> {
        let (start, end) = (self.floor(span.offset), self.ceil(span.end()));
        let (mut reached, mut must_report, mut outcome) = (start, false, Ok(()));
        let (sizes, mut checksums) = (Sizes { old: size, new: size.max(span.end()) }, Vec::new());
        while reached < end && outcome.is_ok() {
            let rest = Span::new(reached, end - reached);
            outcome = self.store_run(rest, start, parts, sizes, &mut checksums).map(|run| {
                must_report |= run.checksums || matches!(run.extent, Extent::Unwritten(_));
                reached += run.len;
            });
        }
        let done = Span::new(span.offset, reached.min(span.end()).saturating_sub(span.offset));
        if done.len > 0 && (must_report || done.end() > size) {
            let cx = cx.with_checksums(&checksums);
            outcome.and(self.fs.written(&cx, self.ino, &Completion::new(done, done.end())))
        } else if outcome.is_ok() && !cx.private().is_empty() {
            self.fs.private_commit(cx)
        } else {
            outcome
        }
    }

    /// Places and writes the start of `span`. The bytes of `parts` begin at `origin` in the file.
    fn store_run(
        &self,
        span: Span,
        mut origin: u64,
        parts: [&[u8]; 3],
        sizes: Sizes,
        checksums: &mut Vec<Checksum>,
    ) -> Result<Run<'a>> {
        let run = self.cut(self.fs.allocate(&self.cx, self.ino, span)?, span)?;
        let (_, address) = run.address()?;
        if run.checksums {
            // The volume may have gained checksums since the last run.
            checksums.resize(
                ((span.offset - origin) / *self.mover.block_bytes) as usize,
                Checksum::default(),
            );
        }
        let (mut writes, mut count) = ([(0, &[][..]); 3], 0);
        for part in parts {
            let from = span.offset.max(origin);
            let to = (span.offset + run.len).min(origin + part.len() as u64);
            if from < to {
                let bytes = &part[(from - origin) as usize..(to - origin) as usize];
                writes[count] = (address.saturating_add(from - span.offset), bytes);
                count += 1;
            }
            origin += part.len() as u64;
        }
        if let Err(errno) = self.write_run(&run, span.offset, &writes[..count], sizes, checksums) {
            let failure =
                Completion { span: Span::new(span.offset, run.len), size: 0, failed: true };
            // The device's error is the cause, whatever the file system makes of it.
            let _ = self.fs.written(&self.cx, self.ino, &failure);
            return Err(errno);
        }
        Ok(run)
    }

    /// Fills `buffer` with what the mappings show, whatever the size is.
    fn fetch(&self, mut offset: u64, mut buffer: &mut [u8]) -> Result<()> {
        while !buffer.is_empty() {
            let run = self.map(Span::new(offset, buffer.len() as u64))?;
            let (part, rest) = buffer.split_at_mut(run.len as usize);
            match run.extent {
                Extent::Hole | Extent::Delayed | Extent::Unwritten(_) => part.fill(0),
                Extent::Written(_) => self.read_run(&run, offset, part)?,
                Extent::Inline if self.mover.transform.is_some() => return Err(Errno::EIO),
                Extent::Inline => {
                    let len = self.fs.read(&self.cx, self.ino, offset, part)?;
                    part.get_mut(len..).ok_or(Errno::EIO)?.fill(0);
                }
            }
            (offset, buffer) = (offset + run.len, rest);
        }
        Ok(())
    }

    fn map(&self, span: Span) -> Result<Run<'a>> {
        self.cut(self.fs.map(&self.cx, self.ino, span)?, span)
    }

    fn cut(&self, mapping: Mapping, asked: Span) -> Result<Run<'a>> {
        let given = mapping.span;
        if !(given.offset..given.end()).contains(&asked.offset) {
            log::error!("inode {}: asked about {asked:?}, but got {given:?}", self.ino.0);
            return Err(Errno::EIO);
        }
        Ok(Run {
            len: asked.len.min(given.end() - asked.offset),
            extent: mapping.extent,
            checksums: mapping.checksums,
            skip: asked.offset - given.offset,
            device: self.mover.devices.get(usize::from(mapping.device)).map(|device| &**device),
        })
    }

    fn lock(&self, bytes: Range<u64>, purpose: Purpose) -> RangeGuard<'a> {
        self.mover.range_locks.take(
            self.ino,
            self.floor(bytes.start)..self.ceil(bytes.end),
            purpose,
        )
    }

    fn size(&self) -> Result<u64> {
        Ok(self.fs.getattr(&self.cx, self.ino)?.size)
    }

    fn within_limit(&self, size: u64) -> Result<u64> {
        if size <= *self.mover.max_file_bytes { Ok(size) } else { Err(Errno::EFBIG) }
    }

    fn floor(&self, offset: u64) -> u64 {
        offset & !(*self.mover.block_bytes - 1)
    }

    fn ceil(&self, offset: u64) -> u64 {
        self.floor(offset.saturating_add(*self.mover.block_bytes - 1))
    }
}
