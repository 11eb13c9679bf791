//! Transactions, which are built in the same form that the log stores.

use alloc::{boxed::Box, vec::Vec};

use wappa::Checksum;

use crate::log::Expectation;
use crate::tree::Relink;
use crate::{Key, Need, Run};

const PUT: u8 = 1;
const DELETE: u8 = 2;
const CLAIM: u8 = 3;
const RELEASE: u8 = 4;
const SHARE: u8 = 5;

/// Bounds what recovery has to read for one transaction.
const MAX_EXPECTED_BLOCKS: usize = 32;

/// The encoded size of a [`SpaceChange`].
pub(crate) const SPACE_CHANGE_BYTES: usize = 13;

/// Which of the store's two trees an item is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tree {
    /// The one on the device.
    Durable = 0,
    /// One that is never written, and is empty at each mount. It is for state, such as
    /// reservations, that must outlive the code but not a crash.
    Scratch = 1,
}

/// Changes that are applied in order, and survive a crash all together or not at all.
pub struct Transaction {
    pub(crate) need: Need,
    /// The changes to each tree. The space changes go with the durable ones.
    encoded: [Vec<u8>; 2],
    pub(crate) space_changes: usize,
    pub(crate) after_data: bool,
    pub(crate) expected: Vec<Expectation>,
    pub(crate) has_shares: bool,
    pub(crate) has_releases: bool,
    oversized: bool,
    derived: Option<Box<Derived>>,
}

/// Belongs to a transaction that the store has made, and that does more than the log is told.
struct Derived {
    /// What the log stores. Replaying it derives the rest again.
    record: Vec<u8>,
    relink: Option<Relink>,
}

impl Transaction {
    /// The longest value.
    pub const MAX_VALUE_BYTES: usize = 960;
    /// The most that one tree's changes may take. Each takes 19 bytes or fewer, plus its value.
    pub const MAX_BYTES: usize = 192 << 10;

    /// Starts a transaction, which is refused on a full volume according to `need`.
    pub fn new(need: Need) -> Transaction {
        let (encoded, expected) = ([Vec::new(), Vec::new()], Vec::new());
        Transaction {
            need,
            encoded,
            space_changes: 0,
            after_data: false,
            expected,
            has_shares: false,
            has_releases: false,
            oversized: false,
            derived: None,
        }
    }

    /// Starts one that only a checkpoint makes durable. The log must mean the same without it.
    pub(crate) fn unlogged(need: Need, relink: Option<Relink>) -> Transaction {
        let derived = Some(Box::new(Derived { record: Vec::new(), relink }));
        Transaction { derived, ..Transaction::new(need) }
    }

    pub(crate) fn leave_unlogged(&mut self) {
        self.derived = Some(Box::new(Derived { record: Vec::new(), relink: None }));
    }

    /// Changes what the transaction needs space for.
    pub fn set_need(&mut self, need: Need) {
        self.need = need;
    }

    /// Makes room for changes that take about this much, which saves growing to it in steps.
    pub fn reserve(&mut self, tree: Tree, bytes: usize) {
        self.encoded[tree as usize].reserve(bytes.min(Self::MAX_BYTES));
    }

    /// How much its changes to the durable tree take so far.
    pub fn bytes(&self) -> usize {
        self.durable().len()
    }

    /// The keys that it changes in the durable tree.
    pub fn keys(&self) -> impl Iterator<Item = Key> {
        self.edits().take_while(|edit| edit.tree == Tree::Durable).map(|edit| edit.key)
    }

    /// Adds or replaces an item.
    #[inline]
    pub fn put(&mut self, tree: Tree, key: Key, value: &[u8]) {
        self.put_joined(tree, key, value, &[]);
    }

    /// Adds or replaces an item whose value is `head` followed by `tail`.
    pub fn put_joined(&mut self, tree: Tree, key: Key, head: &[u8], tail: &[u8]) {
        let len = head.len() + tail.len();
        self.oversized |= len > Self::MAX_VALUE_BYTES;
        let bytes = self.begin(tree, PUT, key);
        bytes.extend_from_slice(&(len as u16).to_le_bytes());
        bytes.extend_from_slice(head);
        if !tail.is_empty() {
            bytes.extend_from_slice(tail);
        }
    }

    /// Removes an item, if it is there.
    pub fn delete(&mut self, tree: Tree, key: Key) {
        self.begin(tree, DELETE, key);
    }

    /// Keeps for good the blocks that [`Store::place`](crate::Store::place) gave.
    pub fn claim(&mut self, run: Run) {
        self.space_change(SpaceChange::Claim(run));
    }

    /// Gives claimed blocks one more owner, who has to release them too. It needs a
    /// [`Schema::shares_object`](crate::Schema::shares_object). The caller keeps their present owner
    /// from releasing or overwriting them meanwhile.
    pub fn share(&mut self, run: Run) {
        self.has_shares = true;
        self.buffer(Tree::Durable).extend_from_slice(&encode_run(SHARE, run));
    }

    /// Gives up claimed blocks. Once no owner is left, they are reused after a checkpoint has made
    /// that durable.
    pub fn release(&mut self, run: Run) {
        self.has_releases = true;
        self.space_change(SpaceChange::Release(run));
    }

    /// Says that the transaction exposes data written to the device, which must become durable
    /// before the transaction does.
    pub fn after_data(&mut self) {
        self.after_data = true;
    }

    /// Like [`after_data`](Self::after_data) for one block, whose checksum may save the commit a
    /// flush. The bytes that it covers must not change on the device before
    /// [`Store::prepare_overwrite`](crate::Store::prepare_overwrite) has been given `name`, which is
    /// any key by which the file system knows the block.
    pub fn after_block(&mut self, name: Key, block: u64, checksum: Checksum) {
        self.after_data |= !checksum.is_known() || self.expected.len() == MAX_EXPECTED_BLOCKS;
        if !self.after_data {
            self.expected.push(Expectation::new(name, block, checksum));
        }
    }

    /// The transaction that the log recorded as `record`, unless that is malformed.
    pub(crate) fn recorded(record: &[u8]) -> Option<Transaction> {
        let (mut changes, mut it) = (Changes(record), Transaction::new(Need::Recovery));
        for change in changes.by_ref() {
            it.space_changes += usize::from(matches!(change, Change::Space(_)));
            it.has_releases |= matches!(change, Change::Space(SpaceChange::Release(_)));
            it.has_shares |= matches!(change, Change::Share(_));
        }
        it.encoded[Tree::Durable as usize] = record.to_vec();
        changes.0.is_empty().then_some(it)
    }

    pub(crate) fn claims_and_releases(&self) -> impl Iterator<Item = SpaceChange> {
        SpaceChange::all_in(self.durable()).take(self.space_changes)
    }

    pub(crate) fn releases(&self) -> impl Iterator<Item = Run> {
        self.claims_and_releases().filter_map(|change| match change {
            SpaceChange::Release(run) => Some(run),
            SpaceChange::Claim(_) => None,
        })
    }

    pub(crate) fn shares(&self) -> impl Iterator<Item = Run> {
        let changes = Changes(if self.has_shares { self.durable() } else { &[] });
        changes.filter_map(|change| if let Change::Share(run) = change { Some(run) } else { None })
    }

    pub(crate) fn relink(&self) -> Option<&Relink> {
        self.derived.as_ref()?.relink.as_ref()
    }

    /// A copy that neither shares nor releases anything, but has the same record.
    pub(crate) fn without_owner_changes(&self) -> Transaction {
        let mut rest = Transaction::new(self.need);
        let (record, relink) = (self.record().to_vec(), self.relink().cloned());
        rest.derived = Some(Box::new(Derived { record, relink }));
        (rest.after_data, rest.expected) = (self.after_data, self.expected.clone());
        rest.encoded[Tree::Scratch as usize] = self.encoded[Tree::Scratch as usize].clone();
        rest.reserve(Tree::Durable, self.durable().len());
        for change in Changes(self.durable()) {
            match change {
                Change::Item(key, Some(value)) => rest.put(Tree::Durable, key, value),
                Change::Item(key, None) => rest.delete(Tree::Durable, key),
                Change::Space(SpaceChange::Claim(run)) => rest.claim(run),
                Change::Space(SpaceChange::Release(_)) | Change::Share(_) => {}
            }
        }
        rest
    }

    pub(crate) fn is_derived(&self) -> bool {
        self.derived.is_some()
    }

    pub(crate) fn exposes_data(&self) -> bool {
        self.after_data || !self.expected.is_empty()
    }

    pub(crate) fn changes_only_items(&self) -> bool {
        self.space_changes == 0 && !self.exposes_data() && !self.is_derived()
    }

    #[inline]
    pub(crate) fn is_durable(&self) -> bool {
        !self.durable().is_empty() || self.derived.is_some()
    }

    pub(crate) fn changes_scratch(&self) -> bool {
        !self.encoded[Tree::Scratch as usize].is_empty()
    }

    pub(crate) fn is_oversized(&self) -> bool {
        self.oversized || self.encoded.iter().any(|bytes| bytes.len() > Self::MAX_BYTES)
    }

    /// What the log must store, which may be nothing.
    #[inline]
    pub(crate) fn record(&self) -> &[u8] {
        self.derived.as_ref().map_or(self.durable(), |derived| &derived.record)
    }

    #[inline]
    fn durable(&self) -> &[u8] {
        &self.encoded[Tree::Durable as usize]
    }

    pub(crate) fn edits(&self) -> Edits<'_> {
        let [durable, scratch] = &self.encoded;
        Edits { tree: Tree::Durable, changes: Changes(durable), scratch }
    }

    #[inline]
    fn buffer(&mut self, tree: Tree) -> &mut Vec<u8> {
        // Enough for a typical transaction, so that the buffer seldom moves.
        const TYPICAL_BYTES: [usize; 2] = [448, 128];
        let bytes = &mut self.encoded[tree as usize];
        if bytes.capacity() == 0 {
            *bytes = Vec::with_capacity(TYPICAL_BYTES[tree as usize]);
        }
        bytes
    }

    #[inline]
    fn begin(&mut self, tree: Tree, tag: u8, key: Key) -> &mut Vec<u8> {
        let bytes = self.buffer(tree);
        bytes.push(tag);
        bytes.extend_from_slice(&key.bits().to_le_bytes());
        bytes
    }

    fn space_change(&mut self, space_change: SpaceChange) {
        self.space_changes += 1;
        self.buffer(Tree::Durable).extend_from_slice(&space_change.encode());
    }
}

/// A change to one item: its new value, or `None` to remove it.
#[derive(Clone, Copy)]
pub(crate) struct Edit<'a> {
    pub tree: Tree,
    pub key: Key,
    pub value: Option<&'a [u8]>,
}

/// A change to who owns blocks. Claims are ordered first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum SpaceChange {
    Claim(Run),
    Release(Run),
}

impl SpaceChange {
    pub fn run(self) -> Run {
        let (SpaceChange::Claim(run) | SpaceChange::Release(run)) = self;
        run
    }

    pub fn encode(self) -> [u8; SPACE_CHANGE_BYTES] {
        encode_run(if matches!(self, SpaceChange::Claim(_)) { CLAIM } else { RELEASE }, self.run())
    }

    /// The space changes among encoded changes.
    pub fn all_in(encoded: &[u8]) -> impl Iterator<Item = SpaceChange> {
        Changes(encoded).filter_map(|change| match change {
            Change::Space(space_change) => Some(space_change),
            Change::Item(..) | Change::Share(_) => None,
        })
    }
}

fn encode_run(tag: u8, run: Run) -> [u8; SPACE_CHANGE_BYTES] {
    let mut bytes = [tag; SPACE_CHANGE_BYTES];
    bytes[1..9].copy_from_slice(&run.start.to_le_bytes());
    bytes[9..].copy_from_slice(&run.len.to_le_bytes());
    bytes
}

enum Change<'a> {
    Item(Key, Option<&'a [u8]>),
    Space(SpaceChange),
    Share(Run),
}

/// Decodes changes. It stops before a malformed one, which then remains in the slice.
struct Changes<'a>(&'a [u8]);

impl<'a> Iterator for Changes<'a> {
    type Item = Change<'a>;

    #[inline]
    fn next(&mut self) -> Option<Change<'a>> {
        let (&tag, mut rest) = self.0.split_first()?;
        let change = match tag {
            PUT | DELETE => {
                let key = Key::from_bits(u128::from_le_bytes(take(&mut rest)?));
                let mut value = None;
                if tag == PUT {
                    let len = usize::from(u16::from_le_bytes(take(&mut rest)?));
                    value = Some(
                        rest.split_off(..len).filter(|_| len <= Transaction::MAX_VALUE_BYTES)?,
                    );
                }
                Change::Item(key, value)
            }
            CLAIM | RELEASE | SHARE => {
                let start = u64::from_le_bytes(take(&mut rest)?);
                let run = Run::new(start, u32::from_le_bytes(take(&mut rest)?));
                match tag {
                    CLAIM => Change::Space(SpaceChange::Claim(run)),
                    RELEASE => Change::Space(SpaceChange::Release(run)),
                    _ => Change::Share(run),
                }
            }
            _ => return None,
        };
        self.0 = rest;
        Some(change)
    }
}

#[inline]
fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    let (taken, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    Some(*taken)
}

/// A transaction's edits: the durable ones, and then the others.
pub(crate) struct Edits<'a> {
    tree: Tree,
    changes: Changes<'a>,
    scratch: &'a [u8],
}

impl<'a> Iterator for Edits<'a> {
    type Item = Edit<'a>;

    #[inline]
    fn next(&mut self) -> Option<Edit<'a>> {
        loop {
            match self.changes.next() {
                Some(Change::Item(key, value)) => {
                    return Some(Edit { tree: self.tree, key, value });
                }
                Some(Change::Space(_) | Change::Share(_)) => {}
                None if self.scratch.is_empty() => return None,
                None => {
                    self.changes = Changes(core::mem::take(&mut self.scratch));
                    self.tree = Tree::Scratch;
                }
            }
        }
    }
}
