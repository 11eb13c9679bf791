//! Buffers the events that are not yet known to be stored.
//!
//! The record is a sequence of items, and each item holds whole events. An item's position is the
//! total size of the items before it. The difference of two positions is thus the space used
//! between them, so no separate count of the record's size is needed.

use alloc::{boxed::Box, collections::VecDeque, sync::Arc, vec, vec::Vec};

use serde::{Deserialize, Serialize};
use wappa::PrivateChange;

use crate::event::{Action, Event, FileId};

/// What a base spends on an item besides its bytes.
const ITEM_OVERHEAD_BYTES: u64 = 24;
/// About a mebibyte. While this many items wait to be stored, further events are lost.
const MAX_WAITING_ITEMS: usize = 1024;

#[derive(Clone, Serialize, Deserialize)]
pub struct Item {
    pub position: u64,
    pub bytes: Arc<[u8]>,
}

pub fn position_after(position: u64, len: usize) -> u64 {
    position + len as u64 + ITEM_OVERHEAD_BYTES
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Journal {
    /// The position of the next item.
    next: u64,
    /// The next item, of which the first `filled` bytes are in use.
    batch: Box<[u8]>,
    filled: usize,
    /// Sealed items that are not yet stored, oldest first. Several threads may store the same item
    /// at once, which does no harm.
    waiting: VecDeque<Item>,
    /// The positions of the events whose calls are running, and may yet fail.
    undecided: Vec<u64>,
    is_losing: bool,
    /// The file and the thread of the batch's last event, if that event is a `Touch`.
    pub last_touch: Option<(FileId, u32)>,
}

impl Journal {
    pub fn starting_at(next: u64) -> Journal {
        let batch = vec![0; PrivateChange::MAX_VALUE_BYTES].into();
        let (waiting, undecided) = Default::default();
        Journal { next, batch, filled: 0, waiting, undecided, is_losing: false, last_touch: None }
    }

    pub fn end(&self) -> u64 {
        self.next
    }

    /// The position before which the record is final: no running call can add an item there.
    pub fn final_until(&self) -> u64 {
        self.undecided.first().copied().unwrap_or(self.next)
    }

    pub fn is_empty(&self) -> bool {
        self.filled == 0 && self.waiting.is_empty()
    }

    /// Adds an event that has happened.
    pub fn note(&mut self, event: &Event) {
        let is_full = self.waiting.len() >= MAX_WAITING_ITEMS;
        // Mark both the start and the end of a loss. The start needs its own mark because the loss
        // may never end.
        if core::mem::replace(&mut self.is_losing, is_full) != is_full {
            self.append(&Event { action: Action::Loss, ..event.anonymous() });
        }
        if !is_full {
            self.append(event);
        }
    }

    /// Every event fits into an empty item: the layer's own are small, and the control ioctl
    /// refuses larger ones.
    fn append(&mut self, event: &Event) {
        if !self.try_append(event) {
            self.seal();
            self.try_append(event);
        }
    }

    fn try_append(&mut self, event: &Event) -> bool {
        self.last_touch = None;
        let len = self.batch.get_mut(self.filled..).and_then(|rest| event.encode(rest));
        self.filled += len.unwrap_or(0);
        len.is_some()
    }

    fn take_batch(&mut self) -> Item {
        self.last_touch = None;
        let bytes = self.batch.get(..core::mem::take(&mut self.filled)).unwrap_or_default();
        let item = Item { position: self.next, bytes: bytes.into() };
        self.next = position_after(self.next, bytes.len());
        item
    }

    /// Closes the current batch as an item, and returns all the waiting items.
    pub fn seal(&mut self) -> &VecDeque<Item> {
        if self.filled > 0 {
            let item = self.take_batch();
            self.waiting.push_back(item);
        }
        &self.waiting
    }

    /// Makes a separate item of the event for a call that may yet fail. The caller must call
    /// [`decided`](Self::decided) when the call has returned.
    pub fn propose(&mut self, event: &Event) -> Item {
        self.seal();
        self.append(event);
        self.undecided.push(self.next);
        self.take_batch()
    }

    pub fn decided(&mut self, proposed: &Item) {
        self.undecided.retain(|&position| position != proposed.position);
    }

    /// Removes `items`, which are now stored, from the front of the waiting list.
    pub fn stored(&mut self, items: &[Item]) {
        let is_stored =
            |item: &mut Item| items.last().is_some_and(|it| item.position <= it.position);
        while self.waiting.pop_front_if(is_stored).is_some() {}
    }
}
