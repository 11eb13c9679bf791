//! Choosing blocks: next fit, from a cursor for data and another for nodes.
//!
//! A group is opened with no lock held. The map that it is read from stays intact through the next
//! checkpoint, and if one ends meanwhile the reader just starts again.

use core::ops::Range;

use serde::{Deserialize, Serialize};
use wappa::pages::{Kind, Page, PageId, View};
use wappa::{Errno, log};

use super::map::{self, Map, Part};
use super::{Group, Space, bitmap};
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::layout::{GROUP_BLOCKS, Run, TABLE_ENTRIES};
use crate::numbers::BlockNumber;

/// A request for data skips free runs that are shorter than this and would not satisfy it.
const MIN_RUN_BLOCKS: usize = 64;
/// After this many groups without such a run, it takes any free block.
const MAX_SKIPPED_GROUPS: u32 = 4;
/// Space can be freed behind a search, so one lap without success proves nothing.
const MAX_LAPS: u32 = 16;

/// Nodes are rewritten often. Given a cursor of their own, they refill each other's holes.
#[derive(Clone, Copy)]
pub(crate) enum Stream {
    Data = 0,
    Nodes = 1,
}

#[derive(Clone, Copy, Default, Hash, Serialize, Deserialize)]
pub(super) struct Cursor {
    block: BlockNumber,
    /// How many groups in a row had no free run that was long enough.
    misses: u32,
}

impl Cursor {
    pub fn rewind(&mut self, block: BlockNumber) {
        if block < self.block {
            *self = Cursor { block, misses: 0 };
        }
    }
}

impl Space {
    /// A group's bitmap, if it is open.
    pub fn bitmap_of(&self, index: u64) -> Option<PageId> {
        let position = self.open.binary_search_by_key(&index, |group| group.index);
        position.ok().map(|position| self.open[position].bitmap)
    }

    /// Takes the bits that `choose` picks from a group's bitmap. `None` says that it is not open.
    fn take(
        &mut self,
        view: &View,
        index: u64,
        choose: impl FnOnce(&Page) -> Option<Range<usize>>,
    ) -> Option<Option<Run>> {
        let group = self.group(index)?;
        let mut page = view.write(group.bitmap);
        let Some(bits) = choose(&page).filter(|bits| !bits.is_empty()) else { return Some(None) };
        let run = Run::at(BlockNumber::in_group(index, bits.start), bits.len());
        assert!(bitmap::set(&mut page, bits, true), "blocks that are in use have been chosen");
        group.not_in_map += u64::from(run.len);
        self.free -= u64::from(run.len);
        Some(Some(run))
    }
}

impl Engine {
    /// Turns up to `wanted` reserved blocks into a run, at `goal` if that is free.
    pub fn place(&self, stream: Stream, wanted: u64, mut goal: Option<BlockNumber>) -> Result<Run> {
        let most = wanted.clamp(1, GROUP_BLOCKS) as usize;
        let mut own_cursor = None;
        let (mut laps, mut no_discards) = (0, None);
        while laps < MAX_LAPS {
            // The only free blocks may be those that are being discarded.
            if laps > 1 && no_discards.is_none() {
                no_discards = Some(self.discards.turn.lock());
            }
            let view = self.pages.shared();
            let mut space = self.space.lock();
            if let Some(goal) = goal.take() {
                let bit = goal.bit();
                let within = bit..bitmap::BITS.min(bit + most);
                let at_goal = |page: &Page| Some(bit..bitmap::find(page, within, true));
                if let Some(Some(run)) = space.take(&view, goal.group(), at_goal) {
                    space.unreserve(run.len.into());
                    return Ok(run);
                }
            }
            let cursor = own_cursor.get_or_insert(space.cursors[stream as usize]);
            let (mut index, bit) = (cursor.block.group(), cursor.block.bit());
            let skips_short = cursor.misses < MAX_SKIPPED_GROUPS && matches!(stream, Stream::Data);
            let enough = if skips_short { most.min(MIN_RUN_BLOCKS) } else { 1 };
            let next_fit = |page: &Page| bitmap::find_clear(page, bit, enough, most);
            match space.take(&view, index, next_fit) {
                Some(Some(run)) => {
                    let is_long = run.len as usize >= MIN_RUN_BLOCKS;
                    let misses = if skips_short || is_long { 0 } else { cursor.misses };
                    space.cursors[stream as usize] =
                        Cursor { block: BlockNumber::new(run.end() - 1), misses };
                    space.unreserve(run.len.into());
                    return Ok(run);
                }
                Some(None) => {
                    cursor.misses = cursor.misses.saturating_add(1);
                    index += 1;
                }
                None => {
                    drop((space, view));
                    match self.open_group(index, true)? {
                        found if found == index => continue,
                        found => index = found,
                    }
                }
            }
            if index >= self.layout().groups() {
                (index, laps) = (0, laps + 1);
            }
            cursor.block = BlockNumber::in_group(index, 0);
        }
        log::error!("the space map has no free block, though its counts do; unmount and run fsck");
        Err(Errno::EUCLEAN.into())
    }

    /// Opens the group in which a new mount places first.
    pub fn open_first_group(&self) -> Result<()> {
        let mut index = 0;
        while index < self.layout().groups() {
            match self.open_group(index, true)? {
                found if found == index => break,
                found => index = found,
            }
        }
        Ok(())
    }

    /// Takes exactly `run`, which a transaction in the log claims.
    pub fn place_exactly(&self, run: Run) -> Result<()> {
        let is_free = |page: &Page| bitmap::find(page, run.bits(), true) == run.bits().end;
        match self.take_from(run.group(), |page| is_free(page).then(|| run.bits()), |_, _| ())? {
            Some(_) => Ok(()),
            None => Err(Error::damage(run.first(), "the log allocates it while it is in use")),
        }
    }

    pub fn unplace(&self, run: Run) {
        let view = self.pages.shared();
        self.space.lock().unplace(&view, run);
    }

    /// Opens a group, and takes the bits that `choose` picks. `taken` runs under the same lock.
    pub(super) fn take_from(
        &self,
        index: u64,
        choose: impl Fn(&Page) -> Option<Range<usize>>,
        taken: impl FnOnce(&mut Space, Run),
    ) -> Result<Option<Run>> {
        loop {
            {
                let view = self.pages.shared();
                let mut space = self.space.lock();
                if let Some(found) = space.take(&view, index, &choose) {
                    return Ok(found.inspect(|&run| taken(&mut space, run)));
                }
            }
            self.open_group(index, false)?;
        }
    }

    /// Tries to open a group, and returns its index. With `unless_full`, a full one stays closed,
    /// and the result is the next that may have room.
    fn open_group(&self, index: u64, unless_full: bool) -> Result<u64> {
        let table_index = index / TABLE_ENTRIES;
        let in_table = table_index * TABLE_ENTRIES..(table_index + 1) * TABLE_ENTRIES;
        let (entry, version) = {
            let space = self.space.lock();
            (map::entries(&space.root)[table_index as usize], space.version)
        };
        if unless_full && entry.used() == self.layout().capacity(in_table.clone()) {
            return Ok(in_table.end);
        }
        let read = self.map().read(Part::Table(table_index), entry).and_then(|table| {
            let entry = |group: u64| map::entries(table.page())[(group % TABLE_ENTRIES) as usize];
            let has_room =
                |&group: &u64| entry(group).used() < self.layout().capacity(group..group + 1);
            if unless_full && !has_room(&index) {
                return Ok(Err((index..in_table.end).find(has_room).unwrap_or(in_table.end)));
            }
            self.map().read(Part::Bitmap(index), entry(index)).map(Ok)
        });
        let mut view = self.pages.exclusive();
        self.ledger.forget_bitmaps();
        let mut space = self.space.lock();
        let position = space.open.binary_search_by_key(&index, |group| group.index);
        if space.version != version || position.is_ok() {
            return Ok(index);
        }
        let contents = match read? {
            Ok(contents) => contents,
            Err(next) => return Ok(next),
        };
        space.close_idle(&mut view);
        // A checkpoint that could not open a group would fail the store.
        self.reserve_page(&mut view)?;
        let page = view.alloc(Kind::Latched);
        view.page_mut(page).copy_from_slice(&contents);
        let withheld = space.withheld.runs.iter().filter(|run| run.group() == index);
        for bits in space.layout.fixed(index).into_iter().chain(withheld.map(Run::bits)) {
            bitmap::set(view.page_mut(page), bits, true);
        }
        let position = space.open.partition_point(|group| group.index < index);
        space.open.insert(position, Group { index, bitmap: page, not_in_map: 0 });
        Ok(index)
    }

    pub fn map(&self) -> Map<'_> {
        Map { disk: &self.disk, layout: self.layout() }
    }
}
