//! The contents of files. Each change is a walk over a range of blocks that says, part by part,
//! what is to back them.

use core::ops::Range;

use wappa::{Completion, Errno, Extent, Fallocate, FileType, Ino, Mapping, Result, Span};

use crate::change::{Items, Key, Run, field, key, keys_from, split};
use crate::inode::{Inode, orphan_key};
use crate::{disk::BLOCK_BYTES, draft::Draft};

pub const EXTENT: u8 = 80;
pub const MAX_FILE_BYTES: u64 = 1 << 60;
const MAX_FILE_BLOCKS: u64 = MAX_FILE_BYTES / BLOCK_BYTES;

/// The blocks of a file from `start` to `end`: an extent or a hole, or a part of one.
#[derive(Clone, Copy, PartialEq)]
pub struct FileExtent {
    start: u64,
    end: u64,
    /// The first block on the device. A hole has none.
    device_block: Option<u64>,
    has_data: bool,
}

impl FileExtent {
    fn hole(Range { start, end }: Range<u64>) -> FileExtent {
        FileExtent { start, end, device_block: None, has_data: false }
    }

    fn len(self) -> u64 {
        self.end - self.start
    }

    /// Its blocks on the device.
    pub fn run(self) -> Run {
        self.device_block
            .map_or(0..0, |device_block| device_block..device_block.saturating_add(self.len()))
    }

    /// Its part from `start` to `end`.
    fn part(self, start: u64, end: u64) -> FileExtent {
        FileExtent {
            start,
            end,
            device_block: self.device_block.map(|device_block| device_block + start - self.start),
            ..self
        }
    }

    /// As much of it as fits into `run`, placed there.
    fn at(self, run: Run) -> FileExtent {
        FileExtent {
            end: self.start + (run.end - run.start),
            device_block: Some(run.start),
            ..self
        }
    }

    fn is_continued_by(self, next: FileExtent) -> bool {
        next == self.part(self.end, next.end)
    }

    fn mapping(self) -> Mapping {
        let extent = match self.device_block {
            None => Extent::Hole,
            Some(device_block) if self.has_data => Extent::Written(device_block * BLOCK_BYTES),
            Some(device_block) => Extent::Unwritten(device_block * BLOCK_BYTES),
        };
        Mapping::new(Span::new(self.start * BLOCK_BYTES, self.len() * BLOCK_BYTES), extent)
    }
}

/// The blocks that `span` touches.
fn touched(span: Span) -> Result<Range<u64>> {
    match span.end() {
        _ if span.len == 0 => Err(Errno::EINVAL),
        end @ ..=MAX_FILE_BYTES => Ok(span.offset / BLOCK_BYTES..end.div_ceil(BLOCK_BYTES)),
        _ => Err(Errno::EFBIG),
    }
}

impl Draft<'_> {
    pub fn file(&self, ino: Ino) -> Result<Inode> {
        self.inode_of_type(ino, FileType::Regular)
    }

    pub fn decode_extent(&self, key: Key, value: &[u8]) -> Result<FileExtent> {
        let (end, len, kind) = (split(key).2 + 1, field(value, 8, 4), field(value, 12, 4));
        let is_valid = value.len() == 16 && len <= end && end <= MAX_FILE_BLOCKS && kind <= 1;
        require!(is_valid, "the extent {key:#x} is malformed");
        let device_block = Some(field(value, 0, 8));
        let extent = FileExtent { start: end - len, end, device_block, has_data: kind == 0 };
        self.require_allocatable(&extent.run()).map(|()| extent)
    }

    /// Whether a file's first block lies on the device.
    pub fn has_first_block(&self, ino: Ino) -> Result<bool> {
        Ok(self.extent_at(ino, 0)?.device_block.is_some()
            || self.placer.placed.contains_key(&(ino, 0)))
    }

    /// The whole extent that holds `block`, or else the hole from there on.
    fn extent_at(&self, ino: Ino, block: u64) -> Result<FileExtent> {
        let Some((key, value)) = self.first(keys_from(ino, EXTENT, block))? else {
            return Ok(FileExtent::hole(block..MAX_FILE_BLOCKS));
        };
        let extent = self.decode_extent(key, &value)?;
        Ok(if extent.start <= block { extent } else { FileExtent::hole(block..extent.start) })
    }

    fn put_extent(&mut self, ino: Ino, extent: FileExtent) {
        if let Some(device_block) = extent.device_block.filter(|_| extent.len() > 0) {
            let len_and_kind = extent.len() | u64::from(!extent.has_data) << 32;
            let value = [device_block, len_and_kind].map(u64::to_le_bytes);
            self.put(key(ino, EXTENT, extent.end - 1), value.as_flattened());
        }
    }

    /// Saves the inode, with each extent or hole in `blocks` replaced by what `change` returns for
    /// it, which may be shorter.
    fn remap(
        &mut self,
        inode: &mut Inode,
        mut blocks: Range<u64>,
        change: impl Fn(&mut Self, FileExtent) -> Result<FileExtent>,
    ) -> Result<()> {
        self.save(inode);
        while !blocks.is_empty() {
            let whole = self.extent_at(inode.attr.ino, blocks.start)?;
            let new = change(self, whole.part(blocks.start, blocks.end.min(whole.end)))?;
            if new != whole.part(new.start, new.end) {
                self.replace(inode, whole, new)?;
                self.save(inode);
                self.pause()?;
            }
            blocks.start = new.end;
        }
        Ok(())
    }

    /// Puts `new` in the place of a part of `whole`, and joins it to the extents beside it.
    fn replace(&mut self, inode: &mut Inode, whole: FileExtent, mut new: FileExtent) -> Result<()> {
        let (ino, old) = (inode.attr.ino, whole.part(new.start, new.end));
        if old.has_data {
            self.set_checksums(ino, old.start..old.end, &[])?;
        }
        if old.device_block != new.device_block {
            self.step.claims.extend(new.device_block.map(|_| new.run()));
            self.step.releases.extend(old.device_block.map(|_| old.run()));
            let [gained, lost] =
                [new, old].map(|it| it.device_block.map_or(0, |_| it.len() * BLOCK_BYTES));
            let allocated = (inode.attr.allocated + gained).checked_sub(lost);
            inode.attr.allocated =
                allocated.ok_or_else(|| violated!("{ino:?} miscounts blocks"))?;
        }
        if whole.device_block.is_some() {
            self.delete(key(ino, EXTENT, whole.end - 1))?;
            self.put_extent(ino, whole.part(whole.start, new.start));
            self.put_extent(ino, whole.part(new.end, whole.end));
        }
        if new.device_block.is_some() {
            let before = self.extent_at(ino, new.start.saturating_sub(1))?;
            if before.is_continued_by(new) {
                self.delete(key(ino, EXTENT, before.end - 1))?;
                new = before.part(before.start, new.end);
            }
            let after = self.extent_at(ino, new.end)?;
            if new.is_continued_by(after) {
                new.end = after.end;
            }
            self.put_extent(ino, new);
        }
        Ok(())
    }

    fn punch(&mut self, inode: &mut Inode, blocks: Range<u64>) -> Result<()> {
        if blocks.contains(&0) {
            self.cut_inline(inode.attr.ino, 0)?;
        }
        self.remap(inode, blocks, |_, old| Ok(FileExtent::hole(old.start..old.end)))
    }

    /// Frees what lies past the size. Between the steps of that, the inode is an orphan.
    pub fn truncate(&mut self, inode: &mut Inode) -> Result<()> {
        let orphan = orphan_key(inode.attr.ino);
        self.put(orphan, &[]);
        self.cut_inline(inode.attr.ino, inode.attr.size)?;
        self.punch(inode, inode.attr.size.div_ceil(BLOCK_BYTES)..MAX_FILE_BLOCKS)?;
        if inode.attr.nlink > 0 { self.delete(orphan) } else { Ok(()) }
    }

    /// Finishes a truncation that was interrupted, if a call reaches past the size, up to `end`.
    pub fn finish_truncation(&mut self, ino: Ino, end: u64) -> Result<()> {
        let mut inode = self.inode(ino)?;
        let mut block = inode.attr.size.div_ceil(BLOCK_BYTES);
        if end.div_ceil(BLOCK_BYTES) <= block || self.get(orphan_key(ino))?.is_none() {
            return Ok(());
        }
        // A file with no name is an orphan anyway, so there only data is a sign of one.
        let mut was_interrupted = inode.attr.nlink > 0;
        while !was_interrupted && block < MAX_FILE_BLOCKS {
            FileExtent { has_data: was_interrupted, end: block, .. } =
                self.extent_at(ino, block)?;
        }
        if was_interrupted { self.truncate(&mut inode) } else { Ok(()) }
    }

    /// In a replay of `written`: follows wappafs where it has turned unwritten blocks around `span`
    /// into data. On a full volume it zeroes those, so as not to split their extent.
    pub fn follow_zeroing(&mut self, ino: Ino, span: Span, recorded: &Items) -> Result<()> {
        let (inode, written) = (&mut self.file(ino)?, touched(span)?);
        for (&key, value) in recorded.range(keys_from(ino, EXTENT, written.start)) {
            let Some(value) = value else { continue };
            let extent = self.decode_extent(key, value)?;
            if extent.has_data && extent.start < written.end && !self.volume.copy_on_write {
                let end = extent.end.min(inode.attr.size.div_ceil(BLOCK_BYTES));
                self.remap(inode, extent.start..end, |_, old| {
                    Ok(FileExtent { has_data: old.device_block.is_some(), ..old })
                })?;
            }
        }
        Ok(())
    }

    pub fn fallocate(&mut self, ino: Ino, span: Span, how: Fallocate) -> Result<()> {
        self.finish_truncation(ino, span.end())?;
        let inode = &mut self.file(ino)?;
        let covered =
            span.offset.div_ceil(BLOCK_BYTES)..span.end().min(MAX_FILE_BYTES) / BLOCK_BYTES;
        let (keep_size, zeroed) = match how {
            Fallocate::Punch => return self.punch(inode, covered),
            Fallocate::Allocate { keep_size } => (keep_size, 0..0),
            Fallocate::Zero { keep_size } => (keep_size, covered),
            _ => return Err(Errno::EOPNOTSUPP),
        };
        let blocks = touched(span)?;
        inode.attr.size = inode.attr.size.max(if keep_size { 0 } else { span.end() });
        if zeroed.contains(&0) {
            self.cut_inline(ino, 0)?;
        }
        self.remap(inode, zeroed, |draft, old| match old.has_data && draft.may_share()? {
            true => Ok(FileExtent::hole(old.start..old.end)),
            false => Ok(FileExtent { has_data: false, ..old }),
        })?;
        self.remap(inode, blocks, |draft, old| match old.device_block {
            Some(_) => Ok(old),
            None => Ok(old.at(draft.take_blocks(old.len(), false)?)),
        })
    }

    pub fn map(&self, ino: Ino, span: Span) -> Result<Mapping> {
        self.file(ino)?;
        let first = touched(Span::new(span.offset, 1))?.start;
        if first == 0 && !self.inline(ino)?.is_empty() {
            return Ok(Mapping::new(Span::new(0, BLOCK_BYTES), Extent::Inline));
        }
        let whole = self.extent_at(ino, first)?;
        Ok(whole.part(first, whole.end).mapping())
    }

    pub fn allocate(&mut self, ino: Ino, span: Span) -> Result<Mapping> {
        self.file(ino)?;
        let blocks = touched(span)?;
        self.finish_truncation(ino, span.end())?;
        let whole = self.extent_at(ino, blocks.start)?;
        let old = whole.part(blocks.start, blocks.end.min(whole.end));
        if old.device_block.is_some() && self.writes_in_place(ino, old)? {
            return Ok(old.mapping());
        }
        if !self.placer.placed.contains_key(&(ino, old.start)) {
            let next = self.placer.placed.range((ino, old.start)..(ino, old.end)).next();
            let len = next.map_or(old.end, |(&(_, block), _)| block) - old.start;
            let run =
                self.take_blocks(len, old.device_block.is_some() && !self.volume.copy_on_write)?;
            self.placer.placed.extend((old.start..).map(|block| (ino, block)).zip(run));
        }
        let mut mapping = FileExtent { has_data: false, ..self.as_placed(ino, old) }.mapping();
        mapping.source = old
            .device_block
            .filter(|_| old.has_data)
            .map(|device_block| device_block * BLOCK_BYTES);
        Ok(mapping)
    }

    /// With checksums, an overwrite in place would need a durable intent, and the shadow cannot
    /// commit. An unwritten block may be data that was zeroed since the last commit.
    fn writes_in_place(&self, ino: Ino, old: FileExtent) -> Result<bool> {
        if self.volume.copy_on_write || self.placer.placed.contains_key(&(ino, old.start)) {
            return Ok(false);
        }
        Ok(match self.placer.recorded {
            _ if !self.volume.disk.has_checksums() => true,
            Some(_) => !self.placer.has_moved_data,
            None if old.has_data || self.may_share()? => false,
            None => !self.has_changed_checksums(ino, old.start..old.end),
        })
    }

    /// The start of `old`, where it is being written.
    fn as_placed(&self, ino: Ino, old: FileExtent) -> FileExtent {
        let placed = |index| self.placer.placed.get(&(ino, old.start + index)).copied();
        let follows = |&index: &u64| placed(index) == placed(0).map(|first| first + index);
        let end = old.start + (0..old.len()).take_while(follows).count() as u64;
        FileExtent { end, device_block: placed(0).or(old.device_block), ..old }
    }

    pub fn written(&mut self, ino: Ino, completion: &Completion) -> Result<()> {
        let (inode, blocks) = (&mut self.file(ino)?, touched(completion.span)?);
        if !completion.failed {
            inode.attr.size = inode.attr.size.max(completion.size);
            let end = blocks.end.min(inode.attr.size.div_ceil(BLOCK_BYTES));
            self.remap(inode, blocks.start..end, |draft, old| {
                let new = FileExtent { has_data: true, ..draft.as_placed(ino, old) };
                require!(
                    new.device_block.is_some(),
                    "block {} of {ino:?} was never placed",
                    new.start
                );
                Ok(new)
            })?;
            if blocks.start == 0 && end > 0 {
                self.cut_inline(ino, 0)?;
            }
            self.set_checksums(ino, blocks.start..end, self.cx.checksums())?;
        }
        self.placer.placed.retain(|(file, block), _| *file != ino || !blocks.contains(block));
        Ok(())
    }
}
