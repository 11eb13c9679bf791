//! The events that are not yet known to be stored.
//!
//! The record is a row of items, each of whole events. An item's position is the size of all before
//! it, so positions tell how much is stored, and nothing has to be counted.

use alloc::{boxed::Box, collections::VecDeque, sync::Arc, vec, vec::Vec};

use serde::{Deserialize, Serialize};
use wappa::PrivateChange;

use crate::event::{Action, Event, FileId};

/// What a base spends on an item besides its bytes.
const ITEM_OVERHEAD_BYTES: u64 = 24;
/// About a mebibyte. Events beyond that are lost.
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
    /// That item so far is the first `filled` bytes of this.
    batch: Box<[u8]>,
    filled: usize,
    /// In order. Several threads may be storing one at once, which does no harm.
    waiting: VecDeque<Item>,
    /// The positions of the events whose calls are running, and may yet fail.
    undecided: Vec<u64>,
    is_losing: bool,
    /// The file and the thread of the batch's last event, if that is a touch.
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

    /// Nothing more can appear before this position.
    pub fn horizon(&self) -> u64 {
        self.undecided.first().copied().unwrap_or(self.next)
    }

    pub fn is_empty(&self) -> bool {
        self.filled == 0 && self.waiting.is_empty()
    }

    /// Adds an event that has happened.
    pub fn note(&mut self, event: &Event) {
        let is_full = self.waiting.len() >= MAX_WAITING_ITEMS;
        // A loss is marked where it begins, since it may never end, and where it ends.
        if core::mem::replace(&mut self.is_losing, is_full) != is_full {
            self.append(&Event { action: Action::Loss, ..event.anonymous() });
        }
        if !is_full {
            self.append(event);
        }
    }

    /// Every event of the layer's fits an item, and the door admits no other that does not.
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

    /// Makes an item of the batch, and returns all that wait.
    pub fn seal(&mut self) -> &VecDeque<Item> {
        if self.filled > 0 {
            let item = self.take_batch();
            self.waiting.push_back(item);
        }
        &self.waiting
    }

    /// Makes an item of an event that is about to be tried. [`decided`](Self::decided) must follow.
    pub fn propose(&mut self, event: &Event) -> Item {
        self.seal();
        self.append(event);
        self.undecided.push(self.next);
        self.take_batch()
    }

    pub fn decided(&mut self, proposed: &Item) {
        self.undecided.retain(|&position| position != proposed.position);
    }

    /// Forgets `items`, which were the first to wait.
    pub fn stored(&mut self, items: &[Item]) {
        let is_stored =
            |item: &mut Item| items.last().is_some_and(|it| item.position <= it.position);
        while self.waiting.pop_front_if(is_stored).is_some() {}
    }
}
