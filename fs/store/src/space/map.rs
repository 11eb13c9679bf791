//! The space map on disk: which blocks the last checkpoint had in use.
//!
//! It is a tree of fixed shape. The superblock refers to the root table, that to a table for each
//! 64 GiB, and those to the bitmaps. Each of these blocks has two fixed places, and a checkpoint
//! writes the one that is not in use. So recording an allocation never needs an allocation. What
//! was never written counts as zeros, which is why formatting takes no time.

use alloc::vec::Vec;
use core::{iter, ops::Range};

use wappa::crc32c;
use wappa::pages::Page;
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, transmute_mut, transmute_ref};

use super::bitmap;
use crate::disk::Disk;
use crate::error::{Error, Result};
use crate::layout::{Layout, TABLE_ENTRIES};
use crate::memory::{Buffer, CheckedPage, List};
use crate::numbers::BlockNumber;
use crate::transaction::SpaceChange;

const COPY_SHIFT: u32 = 30;

/// A reference to a table or a bitmap.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct MapEntry {
    checksum: U32,
    /// The top two bits name the copy: 0 for neither, 1 or 2. The rest count the used blocks below,
    /// except in the superblock, where they would not fit.
    copy_and_used: U32,
}

impl MapEntry {
    fn copy(self) -> u32 {
        self.copy_and_used.get() >> COPY_SHIFT
    }

    /// Whether the block was never written.
    pub fn is_blank(self) -> bool {
        self.copy_and_used == 0
    }

    pub fn used(self) -> u64 {
        (self.copy_and_used.get() & ((1 << COPY_SHIFT) - 1)).into()
    }
}

pub(crate) fn entries(table: &Page) -> &[MapEntry; TABLE_ENTRIES as usize] {
    transmute_ref!(table)
}

fn entries_mut(table: &mut Page) -> &mut [MapEntry; TABLE_ENTRIES as usize] {
    transmute_mut!(table)
}

/// What a checkpoint applies its space changes to.
#[derive(Clone, Copy, PartialEq, Hash)]
pub(crate) enum Basis {
    OldMap,
    /// For a new volume or a salvaged one, whose space changes claim all that is in use.
    Nothing,
}

/// A block of the map.
#[derive(Clone, Copy)]
pub(crate) enum Part {
    Bitmap(u64),
    Table(u64),
    Root,
}

impl Part {
    fn block(self, copy: u32) -> BlockNumber {
        let first = match self {
            Part::Bitmap(group) => BlockNumber::in_group(group, 2),
            Part::Table(table) => BlockNumber::in_group(table * TABLE_ENTRIES, 4),
            Part::Root => BlockNumber::in_group(0, 6),
        };
        first + u64::from(copy == 2)
    }

    fn used(self, contents: &Page) -> u64 {
        match self {
            Part::Bitmap(_) => bitmap::count(contents),
            Part::Table(_) => entries(contents).iter().map(|entry| entry.used()).sum(),
            Part::Root => 0,
        }
    }

    /// Whether `contents` speak only of blocks that can be allocated.
    fn is_possible(self, contents: &Page, layout: Layout) -> bool {
        let (first, step) = match self {
            Part::Bitmap(group) => {
                let is_clear =
                    |bits: Range<_>| bitmap::find(contents, bits.clone(), true) == bits.end;
                return layout.fixed(group).into_iter().all(is_clear);
            }
            Part::Table(table) => (table * TABLE_ENTRIES, 1),
            Part::Root => (0, TABLE_ENTRIES),
        };
        entries(contents).iter().zip(0..).all(|(entry, index)| {
            let group = first + index * step;
            entry.used() == 0 || entry.used() <= layout.capacity(group..group + step)
        })
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Map<'a> {
    pub disk: &'a Disk,
    pub layout: Layout,
}

impl Map<'_> {
    pub fn read(self, part: Part, entry: MapEntry) -> Result<Buffer> {
        let block = part.block(entry.copy());
        let contents =
            if entry.copy() == 0 { Buffer::small(1) } else { self.disk.read_block(block)? };
        if entry.copy() != 0 && entry.checksum != crc32c(0, &contents) {
            return Err(Error::damage(block, "the space map's checksum is wrong"));
        }
        let page = contents.page();
        if entry.used() != part.used(page) || !part.is_possible(page, self.layout) {
            return Err(Error::damage(block, "the space map's counts are wrong"));
        }
        Ok(contents)
    }

    /// Reads a group's bitmap, and the tables on the way to it.
    pub fn read_bitmap(self, root: MapEntry, group: u64) -> Result<Buffer> {
        let (table, slot) = (group / TABLE_ENTRIES, group % TABLE_ENTRIES);
        let entry = entries(self.read(Part::Root, root)?.page())[table as usize];
        let entry = entries(self.read(Part::Table(table), entry)?.page())[slot as usize];
        self.read(Part::Bitmap(group), entry)
    }

    /// Shows `visit` each group's entry, and adds to `damages` what cannot be read or it returns.
    pub fn for_each_group(
        self,
        root: MapEntry,
        visit: &mut dyn FnMut(u64, MapEntry) -> Result<()>,
        damages: &mut Vec<Error>,
    ) {
        let Ok(root) = self.read(Part::Root, root).map_err(|damage| damages.push(damage)) else {
            return;
        };
        for (index, &entry) in
            (0..self.layout.groups().div_ceil(TABLE_ENTRIES)).zip(entries(root.page()))
        {
            match self.read(Part::Table(index), entry) {
                Ok(table) => {
                    let groups =
                        (index * TABLE_ENTRIES..self.layout.groups()).zip(entries(table.page()));
                    damages.extend(groups.filter_map(|(group, &entry)| visit(group, entry).err()));
                }
                Err(damage) => damages.push(damage),
            }
        }
    }

    /// Writes the map that `changes` make, and leaves the one at `entry` intact. They are sorted by
    /// group, and claims come first in each. Returns the new entry and root table.
    pub fn write_changed(
        self,
        entry: MapEntry,
        changes: &List<SpaceChange>,
        basis: Basis,
    ) -> Result<(MapEntry, CheckedPage)> {
        let group_of = |change: &SpaceChange| change.run().group();
        let table_of = |change: &SpaceChange| group_of(change) / TABLE_ENTRIES;
        let [old_root, mut root] = self.start(Part::Root, entry, basis)?;
        let mut changes = changes.iter().peekable();
        while let Some(index) = changes.peek().map(table_of) {
            let entry = entries(&old_root)[index as usize];
            let [old_table, mut table] = self.start(Part::Table(index), entry, basis)?;
            while let Some(group) = changes.peek().filter(|it| table_of(it) == index).map(group_of)
            {
                let (part, slot) = (Part::Bitmap(group), (group % TABLE_ENTRIES) as usize);
                let entry = entries(&old_table)[slot];
                let old = if basis == Basis::OldMap { entry } else { MapEntry::default() };
                let mut bitmap = CheckedPage::from(self.read(part, old)?);
                let mut own = iter::from_fn(|| changes.next_if(|it| group_of(it) == group));
                bitmap.change(|new| own.try_for_each(|change| apply(new, change)))?;
                let entry = self.write(part, entry, &bitmap)?;
                table.change(|table| entries_mut(table)[slot] = entry);
            }
            let entry = self.write(Part::Table(index), entry, &table)?;
            root.change(|root| entries_mut(root)[index as usize] = entry);
        }
        Ok((self.write(Part::Root, entry, &root)?, root))
    }

    /// A table as it is on disk, and what its successor starts as.
    fn start(self, part: Part, entry: MapEntry, basis: Basis) -> Result<[CheckedPage; 2]> {
        let old = self.read(part, entry).map(CheckedPage::from);
        if basis == Basis::Nothing {
            return Ok([old.unwrap_or_default(), CheckedPage::default()]);
        }
        let old = old?;
        Ok([old.clone(), old])
    }

    fn write(self, part: Part, old: MapEntry, contents: &CheckedPage) -> Result<MapEntry> {
        let copy = if part.block(old.copy()) == part.block(1) { 2 } else { 1 };
        self.disk.overwrite(part.block(copy), &contents[..])?;
        let copy_and_used = U32::new(copy << COPY_SHIFT | part.used(contents) as u32);
        Ok(MapEntry { checksum: crc32c(0, &contents[..]).into(), copy_and_used })
    }
}

pub(crate) fn apply(bitmap: &mut Page, change: SpaceChange) -> Result<()> {
    let (value, flaw) = match change {
        SpaceChange::Claim(_) => (true, "it was allocated while in use"),
        SpaceChange::Release(_) => (false, "it was freed while free"),
    };
    let changed = bitmap::set(bitmap, change.run().bits(), value);
    if changed { Ok(()) } else { Err(Error::damage(change.run().first(), flaw)) }
}

/// Sorts `changes` as `write_changed` wants them.
pub(crate) fn sort(changes: &mut List<SpaceChange>) {
    changes.sort_by_key(|&change| (change.run().group(), change));
}
