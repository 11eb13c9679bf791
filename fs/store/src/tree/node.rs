//! A node: one page of sorted items, the same for leaves and branches, in memory and on disk.
//!
//! ```text
//! header │ slot, slot, … ──►      gap      ◄── … value, value
//! ```
//!
//! A branch's values are [`Child`] references. Its first key is always `Key::MIN`, and each other
//! key is the lower bound of that child. In memory, removed values leave holes until the gap runs
//! out. On disk, values are packed in slot order, so that a node can be checked exactly.

use alloc::vec::Vec;
use core::ops::Range;

use wappa::pages::{PAGE_BYTES, Page, PageId};
use zerocopy::little_endian::{U16, U32, U64, U128};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, transmute_mut, transmute_ref};

use super::Bounds;
use crate::layout::{Layout, Run};
use crate::numbers::{BlockNumber, Generation};
use crate::planted::Bug;
use crate::{Key, Keyspace, Transaction};

/// The bytes that a node has for slots and values.
pub(crate) const CAPACITY: usize = PAGE_BYTES - 16;
pub(crate) const SLOT_BYTES: usize = size_of::<Slot>();
pub(crate) const MAX_CHILDREN: usize = CAPACITY / (SLOT_BYTES + size_of::<Child>());
const MAX_SLOTS: usize = CAPACITY / SLOT_BYTES;

// `split_into` relies on this to leave room for any item on either side.
const _: () = assert!(SLOT_BYTES + Transaction::MAX_VALUE_BYTES <= CAPACITY / 4);

/// The checksum and generation that let a node on disk be recognised without its parent. The
/// checksum starts from a secret of the volume, so a file's contents cannot pass for a node.
#[derive(Clone, Copy)]
pub(crate) struct Seal {
    pub checksum: u32,
    /// The low half of the generation of the checkpoint that wrote it.
    generation: u32,
}

impl Seal {
    /// How many generations before this one the node was written, unless that was later.
    pub fn age(self, generation: Generation) -> Option<u32> {
        Some((generation.get() as u32).wrapping_sub(self.generation)).filter(|&age| age < 1 << 31)
    }
}

/// A reference to a node.
#[derive(Clone, Copy, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Child {
    /// The node's block, or zero if it has changed since. Above that are `MARK` and its keyspace.
    pub(super) place: U64,
    pub checksum: U32,
    /// Where it lies in memory, or zero if it does not. Always zero on disk.
    pub page: U32,
}

impl Child {
    /// Says that other keyspaces may refer to the node too.
    const MARK: u64 = 1 << (Keyspace::OBJECT_BITS - 1);

    pub fn on_disk(block: BlockNumber, checksum: U32) -> Child {
        Child { place: block.get().into(), checksum, page: U32::ZERO }
    }

    #[inline]
    pub fn block(self) -> BlockNumber {
        BlockNumber::new(self.place.get() % Child::MARK)
    }

    pub fn run(self) -> Run {
        Run::at(self.block(), 1)
    }

    pub fn with_page(self, page: Option<PageId>) -> Child {
        Child { page: page.map_or(0, PageId::get).into(), ..self }
    }

    /// The keyspace that the reference is marked with.
    #[inline]
    pub fn keyspace(self) -> Option<Keyspace> {
        (self.place.get() & Child::MARK != 0).then(|| Keyspace::of(self.place.get()))
    }

    pub fn marked(self, keyspace: Keyspace) -> Child {
        Child { place: (keyspace.first_object() | Child::MARK | self.block().get()).into(), ..self }
    }

    pub fn is_same_node(self, other: Child) -> bool {
        (self.block(), self.checksum) == (other.block(), other.checksum)
    }

    pub fn dirty(page: PageId) -> Child {
        Child { page: page.get().into(), ..Child::default() }
    }

    #[inline]
    pub fn resident(self) -> Option<PageId> {
        PageId::new(self.page.get())
    }

    #[inline]
    pub fn is_on_disk(self) -> bool {
        self.place != 0
    }

    /// The node's page, if the reference is not marked.
    pub fn changeable(self) -> Option<PageId> {
        self.resident().filter(|_| self.keyspace().is_none())
    }

    /// The node's page, if the node is not on disk.
    pub fn unwritten(self) -> Option<PageId> {
        self.resident().filter(|_| !self.is_on_disk())
    }
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Slot {
    key: U128,
    /// Counted from the end of the header.
    offset: U16,
    len: U16,
}

impl Slot {
    #[inline]
    fn range(self) -> Range<usize> {
        let offset = usize::from(self.offset.get());
        offset..offset + usize::from(self.len.get())
    }
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Node {
    /// The epoch in which the node last changed. On disk, its [`Seal`] lies here.
    pub epoch: U64,
    /// Zero for a leaf.
    level: U16,
    count: U16,
    /// Where the gap ends.
    values_start: U16,
    /// The sum of the values' lengths.
    value_bytes: U16,

    body: [u8; CAPACITY],
}

impl Node {
    #[inline]
    pub fn of(page: &Page) -> &Node {
        transmute_ref!(page)
    }

    #[inline]
    pub fn of_mut(page: &mut Page) -> &mut Node {
        transmute_mut!(page)
    }

    pub fn reset(&mut self, level: usize, epoch: u64) {
        (self.level, self.epoch) = (U16::new(level as u16), epoch.into());
        (self.count, self.value_bytes) = (U16::ZERO, U16::ZERO);
        self.values_start = U16::new(CAPACITY as u16);
    }

    pub fn level(&self) -> usize {
        self.level.get().into()
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.count.get().into()
    }

    pub fn children(&self) -> usize {
        if self.level == 0 { 0 } else { self.len() }
    }

    #[inline]
    pub fn used(&self) -> usize {
        self.len() * SLOT_BYTES + usize::from(self.value_bytes.get())
    }

    #[inline]
    pub fn room(&self) -> usize {
        CAPACITY - self.used()
    }

    /// Whether the node is worth merging with a neighbour.
    #[inline]
    pub fn is_sparse(&self) -> bool {
        self.used() < CAPACITY / 4
    }

    #[inline]
    pub fn key(&self, index: usize) -> Key {
        Key::from_bits(self.slots()[index].key.get())
    }

    pub fn set_key(&mut self, index: usize, key: Key) {
        self.slots_mut()[index].key = key.bits().into();
    }

    #[inline]
    pub fn value(&self, index: usize) -> &[u8] {
        &self.body[self.slots()[index].range()]
    }

    /// The index of `key`, or where it would go.
    #[inline]
    pub fn search(&self, key: Key) -> Result<usize, usize> {
        let slots = &self.slots()[..self.len()];
        let index = slots.partition_point(|slot| slot.key.get() < key.bits());
        if slots.get(index).is_some_and(|slot| slot.key == key.bits()) {
            Ok(index)
        } else {
            Err(index)
        }
    }

    /// The index of the child that covers `key`.
    #[inline]
    pub fn route(&self, key: Key) -> usize {
        self.slots()[1..self.len()].partition_point(|slot| slot.key.get() <= key.bits())
    }

    #[inline]
    pub fn child(&self, index: usize) -> Child {
        Child::read_from_bytes(self.value(index)).unwrap_or_default()
    }

    pub fn set_child(&mut self, index: usize, child: Child) {
        let range = self.slots()[index].range();
        self.body[range].copy_from_slice(child.as_bytes());
    }

    /// How much more room the node would use with a value of `len` bytes under `key`.
    pub fn growth(&self, key: Key, len: usize) -> usize {
        self.search(key)
            .map_or(SLOT_BYTES + len, |index| len.saturating_sub(self.value(index).len()))
    }

    /// Adds or replaces an item, for which there is room.
    pub fn put(&mut self, key: Key, value: &[u8]) {
        assert!(!Bug::Put.is_triggered_by(value), "a planted bug");
        match self.search(key) {
            Ok(index) if self.value(index).len() == value.len() => {
                let range = self.slots()[index].range();
                self.body[range].copy_from_slice(value);
            }
            Ok(index) => {
                self.remove(index);
                self.insert(index, key, value);
            }
            Err(index) => self.insert(index, key, value),
        }
    }

    pub fn remove(&mut self, index: usize) {
        let (slot, count) = (self.slots()[index], self.len());
        self.slots_mut().copy_within(index + 1..count, index);
        self.count -= 1;
        self.value_bytes -= slot.len;
        if slot.offset == self.values_start {
            self.values_start += slot.len;
        }
    }

    /// Moves the upper items to the empty node `right`, to make room for `key`.
    pub fn split_into(&mut self, right: &mut Node, key: Key) {
        assert!(!Bug::Split.is_planted(), "a planted bug");
        // Keys that arrive in order would otherwise leave every node half empty.
        let appending = key > self.key(self.len() - 1);
        let target = if appending { self.used() * 3 / 4 } else { self.used() / 2 };
        let mut bytes = 0;
        let stays = |&index: &usize| {
            bytes += SLOT_BYTES + self.value(index).len();
            bytes <= target
        };
        self.move_from((0..self.len()).take_while(stays).count(), right);
    }

    /// Keeps so many items, and moves the rest to the empty node `right`.
    pub fn move_from(&mut self, kept: usize, right: &mut Node) {
        for index in kept..self.len() {
            right.insert(index - kept, self.key(index), self.value(index));
        }
        self.count = U16::new(kept as u16);
        self.value_bytes -= right.value_bytes;
    }

    /// Writes the node's disk form to `out`, all but the references to its children.
    pub fn pack_into(&self, out: &mut Node) {
        out.reset(self.level(), 0);
        for index in 0..self.len() {
            out.insert(index, self.key(index), self.value(index));
        }
        let gap = out.len() * SLOT_BYTES..out.values_start.get().into();
        out.body[gap].fill(0);
    }

    /// Finishes the disk form, and returns its checksum.
    pub fn seal(&mut self, seed: u32, generation: Generation) -> u32 {
        self.epoch = (generation.get() << 32).into();
        let checksum = self.checksum(seed);
        self.epoch |= u64::from(checksum);
        checksum
    }

    /// Takes the seal off a node that was read, and returns it if it is right.
    pub fn unseal(&mut self, seed: u32) -> Option<Seal> {
        let seal =
            Seal { checksum: self.epoch.get() as u32, generation: (self.epoch.get() >> 32) as u32 };
        let is_right = seal.checksum == self.checksum(seed);
        self.epoch = U64::ZERO;
        is_right.then_some(seal)
    }

    fn checksum(&self, seed: u32) -> u32 {
        wappa::crc32c(seed, &self.as_bytes()[size_of::<u32>()..])
    }

    /// Moves the keys of a node that was read from disk into `keyspace`. It need not be verified.
    pub fn move_into(&mut self, keyspace: Keyspace) {
        for index in usize::from(self.level() > 0)..self.len().min(MAX_SLOTS) {
            self.set_key(index, keyspace.key(self.key(index)));
        }
    }

    /// Checks a node that was read from disk. No other method can fail on one that passes.
    pub fn verify(&self, level: usize, bounds: Bounds, layout: Layout) -> Result<(), &'static str> {
        if self.level() != level || self.used() > CAPACITY {
            return Err("its header is wrong");
        }
        let mut end = CAPACITY;
        for slot in &self.slots()[..self.len()] {
            let range = slot.range();
            let len_is_right = match level {
                0 => range.len() <= Transaction::MAX_VALUE_BYTES,
                _ => range.len() == size_of::<Child>(),
            };
            if range.end != end || !len_is_right {
                return Err("a value is out of place");
            }
            end = range.start;
        }
        if end != self.values_start.get().into() || CAPACITY - end != self.value_bytes.get().into()
        {
            return Err("its header disagrees with its values");
        }
        let mut keys = (0..self.len()).map(|index| self.key(index));
        if level > 0 && keys.next() != Some(Key::MIN) {
            return Err("it is a branch with no first child");
        }
        let mut previous = (level > 0).then_some(Key::MIN);
        if !keys.all(|key| bounds.contains(key) && previous.replace(key) < Some(key)) {
            return Err("its keys are out of order");
        }
        let is_valid = |child: Child| child.page == 0 && layout.holds(child.run());
        if level > 0 && !(0..self.len()).all(|index| is_valid(self.child(index))) {
            return Err("a child lies outside the volume");
        }
        Ok(())
    }

    #[inline]
    fn slots(&self) -> &[Slot; MAX_SLOTS] {
        transmute_ref!(&self.body)
    }

    #[inline]
    fn slots_mut(&mut self) -> &mut [Slot; MAX_SLOTS] {
        transmute_mut!(&mut self.body)
    }

    #[inline]
    fn insert(&mut self, index: usize, key: Key, value: &[u8]) {
        let count = self.len();
        if usize::from(self.values_start.get()) < (count + 1) * SLOT_BYTES + value.len() {
            self.close_holes();
        }
        let len = U16::new(value.len() as u16);
        self.values_start -= len;
        self.value_bytes += len;
        self.count += 1;
        let slot = Slot { key: key.bits().into(), offset: self.values_start, len };
        if index < count {
            self.slots_mut().copy_within(index..count, index + 1);
        }
        self.slots_mut()[index] = slot;
        self.body[slot.range()].copy_from_slice(value);
    }

    #[cold]
    fn close_holes(&mut self) {
        let mut values = Vec::with_capacity(self.value_bytes.get().into());
        self.values_start = U16::new(CAPACITY as u16) - self.value_bytes;
        for index in 0..self.len() {
            let offset = self.values_start + values.len() as u16;
            values.extend_from_slice(self.value(index));
            self.slots_mut()[index].offset = offset;
        }
        self.body[self.values_start.get().into()..].copy_from_slice(&values);
    }
}
