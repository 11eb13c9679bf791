//! Where the record is stored: in the base's private storage, or in memory if it has none.
//!
//! ```text
//! key 0x70726f76 << 80                         the header
//! key 0x70726f76 << 80 | 1                     an empty value, while recording is switched off
//! key 0x70726f76 << 80 | 1 << 64 | position    an item
//! ```

use alloc::{collections::BTreeMap, vec::Vec};
use core::ops::ControlFlow::{self, Break, Continue};
use core::ops::RangeInclusive;

use arrayvec::ArrayVec;
use serde::{Deserialize, Serialize};
use wappa::host::{RECORD_FORMAT as FORMAT, RECORD_KEYS, RECORD_OFF_KEY};
use wappa::{Context, Errno, Features, FileSystem, PrivateChange, Result, sync::Mutex};

use crate::journal::{Item, position_after};

const HEADER_KEY: u128 = *RECORD_KEYS.start();
const FIRST_ITEM_KEY: u128 = HEADER_KEY | 1 << 64;
/// Positions are clamped to this, so that one from a damaged volume cannot overflow.
const MAX_POSITION: u64 = 1 << 60;

/// It is stored after [`FORMAT`], in postcard's wire format.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Header {
    pub limit: u64,
    /// A lower bound of the record's end, from which `Storage::end` searches.
    pub reached: u64,
    /// Lets the successor of a crashed server continue the same session.
    pub session: u64,
}

pub type Changes<'a> = ArrayVec<PrivateChange<'a>, { PrivateChange::MAX_PER_CALL }>;
pub type Memory = BTreeMap<u128, Vec<u8>>;

pub fn put(item: &Item) -> PrivateChange<'_> {
    PrivateChange::new(key(item.position), Some(&item.bytes))
}

fn key(position: u64) -> u128 {
    FIRST_ITEM_KEY | u128::from(position)
}

pub struct Storage<F> {
    pub base: F,
    pub memory: Option<Mutex<Memory>>,
}

impl<F: FileSystem> Storage<F> {
    pub fn new(base: F, memory: Memory) -> Storage<F> {
        let has_storage = base.config().features.contains(Features::PRIVATE_STORAGE);
        Storage { base, memory: (!has_storage).then(|| memory.into()) }
    }

    /// Reads the header, if there is one. Fails with `EPROTO` for a record of a later format.
    pub fn header(&self, cx: &Context) -> Result<Option<Header>> {
        let mut header = Ok(None);
        self.scan_keys(cx, HEADER_KEY..=HEADER_KEY, &mut |_, bytes| {
            let known =
                bytes.strip_prefix(&[FORMAT]).and_then(|rest| postcard::from_bytes(rest).ok());
            header = known.map(Some).ok_or(Errno::EPROTO);
            Break(())
        })?;
        header
    }

    pub fn set_header(&self, cx: &Context, header: Header) -> Result<()> {
        let mut bytes = [0; 32];
        let bytes = postcard::to_slice(&(FORMAT, header), &mut bytes).map_err(|_| Errno::E2BIG)?;
        self.commit(cx, &[PrivateChange::new(HEADER_KEY, Some(bytes))])
    }

    /// Notes on the volume whether later mounts must record, unless it says so already.
    pub fn remember(&self, cx: &Context, is_on: bool) -> Result<()> {
        let mut was_on = true;
        self.scan_keys(cx, RECORD_OFF_KEY..=RECORD_OFF_KEY, &mut |_, _| {
            was_on = false;
            Break(())
        })?;
        if was_on == is_on {
            return Ok(());
        }
        self.commit(cx, &[PrivateChange::new(RECORD_OFF_KEY, (!is_on).then_some(&[]))])
    }

    /// Stores `items` in one commit. There must be at most `PrivateChange::MAX_PER_CALL`.
    pub fn store(&self, cx: &Context, items: &[Item]) -> Result<()> {
        let mut changes = Changes::new();
        changes.extend(items.iter().map(put));
        self.commit(cx, &changes)
    }

    /// Removes some of the items before `position`, and returns whether more may be left.
    pub fn drop_some_before(&self, cx: &Context, position: u64) -> Result<bool> {
        let mut removals = Changes::new();
        self.scan(cx, 0, &mut |at, _| {
            let removal = PrivateChange::new(key(at), None);
            if at < position && removals.try_push(removal).is_ok() {
                Continue(())
            } else {
                Break(())
            }
        })?;
        if !removals.is_empty() {
            self.commit(cx, &removals)?;
        }
        Ok(removals.is_full())
    }

    /// Where the first item at or after `from` begins and ends.
    pub fn first_from(&self, cx: &Context, from: u64) -> Result<Option<(u64, u64)>> {
        let mut found = None;
        self.scan(cx, from, &mut |position, bytes| {
            found = Some((position, position_after(position, bytes.len())));
            Break(())
        })?;
        Ok(found)
    }

    /// Finds the position after the last item, which is `from` or later. Scans only go forwards, so
    /// this is an exponential search followed by a binary search.
    pub fn end(&self, cx: &Context, from: u64) -> Result<u64> {
        let from = from.min(MAX_POSITION);
        let (mut end, mut empty_from) = (from, MAX_POSITION);
        while end < empty_from {
            let middle = end.midpoint(empty_from).min(2 * end - from);
            match self.first_from(cx, middle)? {
                Some((_, after)) => end = after,
                None => empty_from = middle,
            }
        }
        Ok(end)
    }

    pub fn scan(
        &self,
        cx: &Context,
        from: u64,
        visit: &mut dyn FnMut(u64, &[u8]) -> ControlFlow<()>,
    ) -> Result<()> {
        let keys = key(from.min(MAX_POSITION))..=key(MAX_POSITION);
        self.scan_keys(cx, keys, &mut |key, bytes| visit(key as u64, bytes))
    }

    fn scan_keys(
        &self,
        cx: &Context,
        keys: RangeInclusive<u128>,
        visit: &mut dyn FnMut(u128, &[u8]) -> ControlFlow<()>,
    ) -> Result<()> {
        let Some(memory) = &self.memory else { return self.base.private_scan(cx, keys, visit) };
        let _ = memory.lock().range(keys).try_for_each(|(&key, value)| visit(key, value));
        Ok(())
    }

    fn commit(&self, cx: &Context, changes: &[PrivateChange]) -> Result<()> {
        let Some(memory) = &self.memory else {
            return self.base.private_commit(&cx.carrying(changes));
        };
        let mut memory = memory.lock();
        for change in changes {
            match change.value {
                Some(value) => memory.insert(change.key, value.into()),
                None => memory.remove(&change.key),
            };
        }
        Ok(())
    }
}
