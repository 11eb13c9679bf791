//! Checks each inode against its own items, which arrive together and in order.

use alloc::vec::Vec;
use core::ops::{Range, RangeInclusive};

use wappa::{FileType, Ino, Name};
use wappa_store::{Audit, Key, Tree};

use super::{Finding, Remedy, links::Links, subvolumes::Subvolumes};
use crate::format::{
    BLOCK_BYTES, Backing, CHUNK_BYTES, Checksums, Entry, FIRST_PRIVATE_KEY, FileExtent, Inode,
    MAX_FILE_BLOCKS, MAX_INO, NEXT_INO_KEY, NEXT_SUBVOLUME_KEY, NameHasher, Region, SubvolumeId,
    XattrHead, inline_key, kind, orphan_key,
};
use crate::inodes::chunk_key;

/// An item's flaw, if it is one for which the item must go.
type Verdict = Result<(), &'static str>;

fn require(condition: bool, flaw: &'static str) -> Verdict {
    if condition { Ok(()) } else { Err(flaw) }
}

/// A chunked value that is going by.
#[derive(Clone, Copy)]
struct Chunks {
    first: Key,
    next: Key,
    bytes_left: usize,
}

/// The inode whose items are going by, and what they have added up to.
struct Current {
    inode: Inode,
    is_orphan: bool,
    blocks: u64,
    extents_end: u64,
    /// The blocks that hold data, in order.
    data: Vec<Range<u64>>,
    has_inline: bool,
    xattr_list_bytes: usize,
    chunks: Option<Chunks>,
    has_target: bool,
}

pub(super) struct Items<'a> {
    hasher: &'a NameHasher,
    has_checksums: bool,
    /// In order, each with whether its inode has been seen.
    orphans: Vec<(Ino, bool)>,
    current: Option<Current>,
    /// The last object that was found to lack its inode.
    missing_inode: u64,
    /// The first key of the last bucket, and the names in it.
    bucket: (Option<Key>, Vec<Vec<u8>>),
    links: Links,
    subvolumes: Subvolumes,
    findings: Vec<Finding>,
}

impl<'a> Items<'a> {
    pub fn new(hasher: &'a NameHasher, has_checksums: bool) -> Items<'a> {
        let (orphans, bucket, links, subvolumes, findings) = Default::default();
        Items {
            hasher,
            has_checksums,
            orphans,
            current: None,
            missing_inode: 0,
            bucket,
            links,
            subvolumes,
            findings,
        }
    }

    pub fn visit(&mut self, audit: &mut Audit, key: Key, value: &[u8]) {
        if self.current.as_ref().is_some_and(|current| current.inode.attr.ino.0 != key.object()) {
            self.end_inode();
        }
        if key >= FIRST_PRIVATE_KEY {
            return;
        }
        let extent =
            FileExtent::decode(Tree::Durable, key, value).filter(|_| key.kind() == kind::EXTENT);
        if let Some(extent) = extent {
            audit.uses(key, extent.run);
        }
        let verdict = match (key.object(), key.kind()) {
            _ if key == NEXT_INO_KEY || key == NEXT_SUBVOLUME_KEY => {
                require(value.len() == size_of::<u64>(), "is malformed")
            }
            (0, kind::SUBVOLUME | kind::DEAD_SUBVOLUME) if self.has_checksums => {
                require(self.subvolumes.note_item(key, value), "is malformed")
            }
            // What is left of these is only waiting to be erased.
            (object @ 1..=MAX_INO, _) if self.subvolumes.is_dead(Ino(object)) => {
                require(key.kind() != kind::EXTENT || extent.is_some(), "is malformed")
            }
            (0, kind::ORPHAN) => {
                self.orphans.push((Ino(key.index()), false));
                require(value.is_empty(), "is malformed")
            }
            (_, 0) if self.has_checksums && Region::KEYS.contains(&key) => {
                require(value.is_empty(), "is malformed")
            }
            (1..=MAX_INO, kind::INODE) if key.index() == 0 => {
                self.begin_inode(Ino(key.object()), value)
            }
            (1..=MAX_INO, _) if self.current.is_none() => self.without_inode(key, extent.is_some()),
            (1..=MAX_INO, _) => self.part_of_inode(key, value, extent),
            _ => Err("belongs to nothing"),
        };
        if let Err(flaw) = verdict {
            self.find(key, flaw, Remedy::Drop);
        }
    }

    pub fn finish(mut self) -> (Vec<Finding>, Links) {
        self.end_inode();
        for (ino, is_seen) in core::mem::take(&mut self.orphans) {
            if !is_seen && !self.subvolumes.is_dead(ino) {
                self.find(orphan_key(ino), "lists an orphan that is missing", Remedy::Drop);
            }
        }
        // Another remedy may bring a root back.
        if self.findings.is_empty() {
            self.findings = self.subvolumes.check();
        }
        (self.findings, self.links)
    }

    fn find(&mut self, key: Key, flaw: &'static str, remedy: Remedy) {
        self.findings.push(Finding { key, flaw, remedy });
    }

    fn begin_inode(&mut self, ino: Ino, value: &[u8]) -> Verdict {
        let inode = Inode::decode(ino, value).ok_or("is malformed")?;
        require(
            ino != Ino::ROOT || inode.attr.mode.is_dir() && inode.attr.nlink > 0,
            "is no root",
        )?;
        let listed = self.orphans.binary_search_by_key(&ino, |&(ino, _)| ino);
        let is_orphan = listed.map(|index| self.orphans[index].1 = true).is_ok();
        if inode.attr.nlink == 0 && !is_orphan {
            self.find(Inode::key(ino), "has no links but is not an orphan", Remedy::Orphan);
        }
        require(self.has_checksums || SubvolumeId::of(ino).is_top(), "has too high a number")?;
        self.links.note_inode(&inode);
        self.subvolumes.note_inode(&inode);
        self.current = Some(Current {
            inode,
            is_orphan,
            blocks: 0,
            extents_end: 0,
            data: Vec::new(),
            has_inline: false,
            xattr_list_bytes: 0,
            chunks: None,
            has_target: false,
        });
        Ok(())
    }

    fn end_inode(&mut self) {
        self.end_chunks();
        // An inode that is being erased has lost some of its items.
        let Some(current) = self.current.take().filter(|it| it.inode.attr.nlink > 0) else {
            return;
        };
        let (inode, key) = (&current.inode, Inode::key(current.inode.attr.ino));
        let (blocks, xattr_list_bytes) = (current.blocks, current.xattr_list_bytes as u16);
        if inode.file_type() == FileType::Symlink && !current.has_target {
            self.find(key, "is a symbolic link with no target", Remedy::Drop);
        } else if (blocks, xattr_list_bytes)
            != (inode.attr.allocated / BLOCK_BYTES, inode.xattr_list_bytes)
        {
            self.find(key, "miscounts its items", Remedy::Recount { blocks, xattr_list_bytes });
        }
        let data_end = current.data.last().map_or(0, |blocks| blocks.end);
        if data_end > inode.attr.size.div_ceil(BLOCK_BYTES) && !current.is_orphan {
            self.find(key, "has data past its end", Remedy::Grow(data_end * BLOCK_BYTES));
        }
        if current.has_inline && current.data.first().is_some_and(|blocks| blocks.start == 0) {
            self.find(inline_key(inode.attr.ino), "lies over a block of data", Remedy::Drop);
        }
    }

    /// Handles an item whose inode is missing. The inode is recreated if it had data or entries.
    fn without_inode(&mut self, key: Key, is_extent: bool) -> Verdict {
        let ino = Ino(key.object());
        let file_type = match key.kind() {
            kind::ENTRY => FileType::Directory,
            _ if (is_extent || key == inline_key(ino) && self.has_checksums)
                && ino != Ino::ROOT =>
            {
                FileType::Regular
            }
            // The inode is about to be made anew, if it had data.
            kind::CHECKSUMS if self.missing_inode == ino.0 => return Ok(()),
            _ => return Err("belongs to no inode"),
        };
        if core::mem::replace(&mut self.missing_inode, ino.0) != ino.0 {
            self.find(
                Inode::key(ino),
                "is missing, but its contents are not",
                Remedy::Recreate(file_type),
            );
        }
        Ok(())
    }

    fn part_of_inode(&mut self, key: Key, value: &[u8], extent: Option<FileExtent>) -> Verdict {
        let Some(current) = &mut self.current else { return Ok(()) };
        let attr = current.inode.attr;
        match (key.kind(), attr.mode.file_type()) {
            (kind::EXTENT, FileType::Regular) => {
                let extent = extent.ok_or("is malformed")?;
                require(extent.first >= current.extents_end, "overlaps the one before it")?;
                current.blocks += extent.blocks();
                current.extents_end = extent.end();
                if extent.backing == Backing::Written {
                    current.data.push(extent.first..extent.end());
                }
                Ok(())
            }
            (kind::INLINE, FileType::Regular) if key.index() == 0 && self.has_checksums => {
                require(!value.is_empty(), "is malformed")?;
                current.has_inline = true;
                if value.len() as u64 > attr.size && attr.nlink > 0 {
                    let remedy = Remedy::Grow(value.len() as u64);
                    self.find(Inode::key(attr.ino), "has data past its end", remedy);
                }
                Ok(())
            }
            (kind::CHECKSUMS, FileType::Regular) if self.has_checksums => {
                require(key <= Checksums::key(attr.ino, MAX_FILE_BLOCKS - 1), "is malformed")?;
                let stored = Checksums::stored(value).ok_or("is malformed")?;
                for (block, checksum) in Checksums::blocks(key).zip(stored) {
                    require(u64::from(checksum.len) <= BLOCK_BYTES, "is malformed")?;
                    let next = current.data.partition_point(|blocks| blocks.end <= block);
                    let has_data = current.data.get(next).is_some_and(|it| it.contains(&block));
                    // An inode that is being erased loses its extents first.
                    let is_right = has_data || !checksum.is_known() || attr.nlink == 0;
                    require(is_right, "is for a block that holds no data")?;
                }
                Ok(())
            }
            (kind::TARGET, FileType::Symlink) if key.index() == 0 => {
                current.has_target = true;
                self.begin_chunks(key, value, attr.size as usize)
            }
            (kind::XATTR, _) if XattrHead::is_at(key) => {
                let head = XattrHead::decode(value).ok_or("is malformed")?;
                let list_bytes = current.xattr_list_bytes + head.name.len() + 1;
                require(list_bytes <= u16::MAX.into(), "is one too many")?;
                current.xattr_list_bytes = list_bytes;
                self.hashed_name(
                    key,
                    XattrHead::bucket(self.hasher, attr.ino, head.name),
                    head.name,
                )?;
                self.begin_chunks(key, value, head.record_bytes())
            }
            (kind::TARGET, FileType::Symlink) | (kind::XATTR, _) => self.chunk(key, value),
            (kind::ENTRY, FileType::Directory) => {
                require(attr.nlink > 0, "is in a removed directory")?;
                let (entry, name) = Entry::decode(key, value).ok_or("is malformed")?;
                let name = Name::new(name).map_err(|_| "has an impossible name")?;
                require(self.subvolumes.may_name(attr.ino, entry), "leads into another subvolume")?;
                self.hashed_name(key, Entry::bucket(self.hasher, attr.ino, name), name.as_bytes())?;
                self.links.note_entry(key, entry);
                Ok(())
            }
            _ => Err("is of a kind that its inode cannot have"),
        }
    }

    fn begin_chunks(&mut self, key: Key, value: &[u8], bytes: usize) -> Verdict {
        self.end_chunks();
        if let Some(current) = &mut self.current {
            current.chunks = Some(Chunks { first: key, next: key, bytes_left: bytes });
        }
        self.chunk(key, value)
    }

    fn chunk(&mut self, key: Key, value: &[u8]) -> Verdict {
        let Some(current) = self.current.as_mut().filter(|it| it.inode.attr.nlink > 0) else {
            return Ok(());
        };
        let fits = |chunks: &Chunks| {
            key == chunks.next && value.len() == chunks.bytes_left.min(CHUNK_BYTES)
        };
        let chunks = current.chunks.filter(fits).ok_or("has a chunk out of place")?;
        let rest = Chunks {
            next: chunk_key(key, 1),
            bytes_left: chunks.bytes_left - value.len(),
            ..chunks
        };
        current.chunks = Some(rest).filter(|rest| rest.bytes_left > 0);
        Ok(())
    }

    fn end_chunks(&mut self) {
        let current = self.current.as_mut().filter(|it| it.inode.attr.nlink > 0);
        if let Some(unfinished) = current.and_then(|current| current.chunks.take()) {
            self.find(unfinished.first, "lacks its end", Remedy::Drop);
        }
    }

    /// Checks that a name is in its bucket, and only once.
    fn hashed_name(&mut self, key: Key, bucket: RangeInclusive<Key>, name: &[u8]) -> Verdict {
        require(bucket.contains(&key), "is not where its name hashes to")?;
        let (last, names) = &mut self.bucket;
        if last.replace(*bucket.start()) != Some(*bucket.start()) {
            names.clear();
        }
        require(names.iter().all(|other| other != name), "repeats a name")?;
        names.push(name.to_vec());
        Ok(())
    }
}
