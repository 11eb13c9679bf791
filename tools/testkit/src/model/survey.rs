//! Reading back what a file system holds, without knowing what it should.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use wappa::block::BlockDevice;
use wappa::op::{Entry, Op, PrivateItem};
use wappa::{
    Attr, Checksum, Errno, Extent, Features, FileType, Handle, Ino, Mapping, Name, OpenFlags, Seek,
    Span, Subvolume,
};

use super::bytes::{Bytes, PAGE, between, blocks};
use super::tree::{Meta, Record, comparable};
use super::{Verdict, volume::Volume, volume::failed};

/// How much is read of a run of data that nobody expects. Some file systems report no holes.
const MAX_UNEXPECTED_BYTES: u64 = 256 << 10;
const MAX_ENTRIES: usize = 1 << 20;

/// Everything that has a name below a directory, but for the contents of files.
pub struct Survey {
    pub inodes: BTreeMap<Ino, Meta>,
    pub private: BTreeMap<u128, Arc<[u8]>>,
}

pub fn name(bytes: &[u8]) -> Verdict<Name<'_>> {
    Name::new(bytes).map_err(|_| format!("\"{}\" is not a name", bytes.escape_ascii()))
}

/// The private keys that belong to the test which works in `root`.
pub fn private_key(root: Ino, key: u32) -> u128 {
    u128::from(root.0) << 60 | u128::from(key)
}

impl Volume {
    /// Walks a tree in which the host holds no reference but that to `root`.
    pub fn survey(&self, root: Ino) -> Verdict<Survey> {
        let mut inodes = BTreeMap::from([(root, self.meta(root)?)]);
        let mut unvisited = vec![root];
        while let Some(dir) = unvisited.pop() {
            for (bytes, ino) in inodes[&dir].entries.clone() {
                let attr: Attr = self.must(&Op::Lookup { dir, name: name(&bytes)? })?;
                ensure!(attr.ino == ino, "{dir:?} lists {ino:?}, but lookup finds {:?}", attr.ino);
                let meta = self.meta(ino)?;
                meta.expect_attr(attr)?;
                if inodes.insert(ino, meta).is_none() && attr.mode.is_dir() {
                    self.expect_parent(ino, dir)?;
                    unvisited.push(ino);
                }
            }
        }
        Ok(Survey { inodes, private: self.private(root)? })
    }

    /// Gives up the references that a survey took.
    pub fn forget_survey(&self, survey: &Survey, root: Ino) -> Verdict {
        let mut inodes = survey.inodes.keys().filter(|&&ino| ino != root);
        inodes.try_for_each(|&ino| self.must(&Op::Forget { ino }))
    }

    pub fn expect_parent(&self, dir: Ino, parent: Ino) -> Verdict {
        if self.offers(Features::EXPORT) {
            let found: Ino = self.must(&Op::Parent { ino: dir })?;
            ensure!(found == parent, "the parent of {dir:?} is {parent:?}, not {found:?}");
        }
        Ok(())
    }

    pub fn meta(&self, ino: Ino) -> Verdict<Meta> {
        let attr = comparable(self.must(&Op::Getattr { ino })?);
        let (xattrs, entries, target, subvolume) = Default::default();
        let mut meta = Meta { attr, xattrs, entries, target, subvolume };
        let names: Vec<u8> = self.must(&Op::Listxattr { ino })?;
        for name in names.split_inclusive(|&byte| byte == 0) {
            let name = name.strip_suffix(&[0]).ok_or("a listed attribute lacks its NUL")?;
            let value: Vec<u8> = self.must(&Op::Getxattr { ino, name })?;
            let twice = meta.xattrs.insert(name.into(), value.into()).is_some();
            ensure!(!twice, "{ino:?} lists the attribute {} twice", name.escape_ascii());
        }
        match meta.file_type() {
            FileType::Symlink => meta.target = self.must(&Op::Readlink { ino })?,
            FileType::Directory if attr.nlink > 0 => meta.entries = self.entries(ino)?,
            _ => {}
        }
        if attr.mode.is_dir() && Subvolume::number_of(ino) != 0 {
            meta.subvolume = self.record(ino)?;
        }
        Ok(meta)
    }

    /// What is known of the subvolume whose root this is, if it is one's.
    fn record(&self, dir: Ino) -> Verdict<Option<Record>> {
        match self.with_fs(|fs, cx| fs.next_subvolume(cx, dir, Subvolume::number_of(dir))) {
            Ok(Some(Subvolume { path, read_only, limit_bytes, .. })) if path.is_empty() => {
                Ok(Some(Record { read_only, limit_bytes }))
            }
            Ok(_) | Err(Errno::EOPNOTSUPP) => Ok(None),
            Err(errno) => bail!("cannot list the subvolumes in {dir:?}: {errno}"),
        }
    }

    fn entries(&self, dir: Ino) -> Verdict<BTreeMap<Vec<u8>, Ino>> {
        let handle: Handle = self.must(&Op::Opendir { dir })?;
        let (mut entries, mut position) = (BTreeMap::new(), 0);
        while let batch =
            self.must::<Vec<Entry>>(&Op::Readdir { dir, handle, position, limit: 50 })?
            && !batch.is_empty()
        {
            for entry in &batch {
                let entry = entry.get().map_err(|_| "a listed name is not legal")?;
                let twice = entries.insert(entry.name.as_bytes().into(), entry.ino).is_some();
                ensure!(!twice, "{dir:?} lists {:?} twice", entry.name);
                position = entry.next;
            }
            ensure!(entries.len() < MAX_ENTRIES, "the listing of {dir:?} does not end");
        }
        self.must::<()>(&Op::Releasedir { dir, handle })?;
        Ok(entries)
    }

    pub fn private(&self, root: Ino) -> Verdict<BTreeMap<u128, Arc<[u8]>>> {
        if !self.offers(Features::PRIVATE_STORAGE) {
            return Ok(BTreeMap::new());
        }
        let (first, last) = (private_key(root, 0), private_key(root, u32::MAX));
        let items: Vec<PrivateItem> =
            self.must(&Op::PrivateScan { first, last, limit: u32::MAX })?;
        ensure!(items.is_sorted_by(|a, b| a.key < b.key), "private keys are out of order");
        Ok(items.into_iter().map(|item| (item.key, item.value.into())).collect())
    }

    /// At most how many blocks the private storage takes, where a layer may keep what it likes.
    pub fn private_blocks(&self) -> Verdict<u64> {
        /// An item has some overhead, and a node may be mostly empty.
        const ROOM: fn(&PrivateItem) -> u64 = |item| 4 * (item.value.len() as u64 + 32);
        let (mut first, mut bytes) = (0, 0);
        while self.offers(Features::PRIVATE_STORAGE)
            && let items = self.must::<Vec<PrivateItem>>(&Op::PrivateScan {
                first,
                last: u128::MAX,
                limit: u32::MAX,
            })?
            && let Some(last) = items.last()
        {
            (first, bytes) = (last.key + 1, bytes + items.iter().map(ROOM).sum::<u64>());
        }
        Ok(bytes.div_ceil(self.config.block_bytes.into()))
    }

    /// A file as it is stored: the `expected` pages, the last one, and those said to hold data.
    pub fn contents(&self, ino: Ino, mut expected: BTreeSet<u64>) -> Verdict<Bytes> {
        let size = self.must::<Attr>(&Op::Getattr { ino })?.size;
        let handle: Handle = self.must(&Op::Open { ino, flags: OpenFlags::READ })?;
        expected.insert(size.saturating_sub(1) / PAGE);
        let mut offset = 0;
        while let Some(run) = self.next_data(ino, between(offset, size))? {
            expected.extend(blocks(Span::new(run.offset, run.len.min(MAX_UNEXPECTED_BYTES)), PAGE));
            offset = run.end();
        }
        let mut bytes = Bytes::default();
        let pages: Vec<u64> = expected.range(..size.div_ceil(PAGE)).copied().collect();
        for run in pages.chunk_by(|a, b| a + 1 == *b).flat_map(|run| run.chunks(64)) {
            let span = between(run[0] * PAGE, size.min((run[0] + run.len() as u64) * PAGE));
            bytes.write(span.offset, &self.read(ino, span)?);
        }
        bytes.resize(size);
        self.must::<()>(&Op::Release { ino, handle, flags: OpenFlags::READ })?;
        Ok(bytes)
    }

    fn next_data(&self, ino: Ino, mut rest: Span) -> Verdict<Option<Span>> {
        while rest.len > 0 && self.is_mapped() {
            let mapping = self.mapping(&Op::Map { ino, span: rest }, rest)?;
            if let Extent::Written(_) | Extent::Inline = mapping.extent {
                return Ok(Some(mapping.span));
            }
            rest = between(mapping.span.end(), rest.end());
        }
        if rest.len == 0 {
            return Ok(None);
        }
        let op = Op::Seek { ino, offset: rest.offset, target: Seek::Data };
        let start: u64 = match self.ask(&op) {
            Err(Errno::ENXIO) => return Ok(None),
            found => found.map_err(|errno| failed(&op, errno))?,
        };
        let end: u64 = self.must(&Op::Seek { ino, offset: start, target: Seek::Hole })?;
        ensure!(rest.offset <= start && start < end, "{op:?} found data at {start}..{end}");
        Ok(Some(between(start, end)))
    }

    /// The bytes of `span`, which lies inside the file. The host's cache plays no part.
    pub fn read(&self, ino: Ino, span: Span) -> Verdict<Vec<u8>> {
        let stream = |Span { offset, len }| self.must(&Op::Read { ino, offset, len: len as u32 });
        if !self.is_mapped() {
            let bytes: Vec<u8> = stream(span)?;
            ensure!(bytes.len() as u64 == span.len, "read {} of {ino:?} {span:?}", bytes.len());
            return Ok(bytes);
        }
        let mut bytes = Vec::new();
        while let rest @ Span { len: 1.., .. } =
            between(span.offset + bytes.len() as u64, span.end())
        {
            bytes.extend(self.read_mapped(
                ino,
                &self.mapping(&Op::Map { ino, span: rest }, rest)?,
                rest,
            )?);
        }
        Ok(bytes)
    }

    /// The start of `span`, from a [checked](Self::mapping) mapping of it.
    pub fn read_mapped(&self, ino: Ino, mapping: &Mapping, span: Span) -> Verdict<Vec<u8>> {
        let mut bytes = vec![0; mapping.span.len as usize];
        match mapping.extent {
            Extent::Written(address) => {
                let read = self.device(mapping.device)?.read(address, &mut bytes);
                read.map_err(|errno| format!("cannot read {mapping:?}: {errno}"))?;
                if mapping.checksums {
                    self.verify(ino, mapping.span.offset, &mut bytes)?;
                }
            }
            Extent::Inline => {
                let inline: Vec<u8> = self.must(&Op::Read { ino, offset: 0, len: 4096 })?;
                bytes.iter_mut().zip(inline).for_each(|(byte, inline)| *byte = inline);
            }
            _ => {}
        }
        bytes.truncate((span.end() - mapping.span.offset) as usize);
        Ok(bytes.split_off((span.offset - mapping.span.offset) as usize))
    }

    /// The stored checksum of the block at `offset`.
    pub fn checksum(&self, ino: Ino, offset: u64) -> Verdict<Checksum> {
        let mut stored = [Checksum::default()];
        let outcome = self.with_fs(|fs, cx| fs.checksums(cx, ino, offset, &mut stored));
        outcome.map(|()| stored[0]).map_err(|errno| format!("no checksums of {ino:?}: {errno}"))
    }

    fn verify(&self, ino: Ino, offset: u64, blocks: &mut [u8]) -> Verdict {
        let block_bytes = self.config.block_bytes as usize;
        for (block, offset) in blocks.chunks_mut(block_bytes).zip((offset..).step_by(block_bytes)) {
            let stored = self.checksum(ino, offset)?;
            if !stored.matches(block) {
                let found = Checksum::of(&block[..block_bytes.min(stored.len as usize)]);
                let verdict = self.with_fs(|fs, cx| fs.mismatch(cx, ino, offset, found));
                ensure!(verdict.is_ok(), "{ino:?} fails its checksum at byte {offset}");
            }
            stored.zero_rest(block);
        }
        Ok(())
    }

    /// Asks for a mapping of `span`, which must be given.
    pub fn mapping(&self, op: &Op, span: Span) -> Verdict<Mapping> {
        self.trimmed(self.must(op)?, span)
    }

    /// Checks a mapping of `span`, and cuts it down to the blocks of that.
    pub fn trimmed(&self, mut mapping: Mapping, span: Span) -> Verdict<Mapping> {
        let block = u64::from(self.config.block_bytes);
        if let Extent::Written(address) = &mut mapping.extent {
            let early = (span.offset / block * block).saturating_sub(mapping.span.offset);
            *address += early;
            mapping.span = between(mapping.span.offset + early, mapping.span.end());
        }
        let Span { offset, len } = mapping.span;
        let fits = offset == span.offset / block * block && len > 0;
        let whole = len.is_multiple_of(block) || mapping.span.end() >= self.config.max_file_bytes;
        ensure!(fits && whole, "{mapping:?} does not answer for {span:?}");
        ensure!(mapping.extent != Extent::Inline || (offset, len) == (0, block), "bad {mapping:?}");
        mapping.span.len = len.min(span.end() - offset).next_multiple_of(block);
        Ok(mapping)
    }
}
