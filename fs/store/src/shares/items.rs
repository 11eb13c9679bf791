//! The items in which the store counts the owners of shared blocks.

use alloc::collections::BTreeMap;
use core::iter;
use core::ops::RangeInclusive;

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::layout::Layout;
use crate::{Key, Keyspace, Run, Transaction, Tree};

/// In the scratch tree, says that this mount has had shared blocks. In the durable tree it is the
/// *anchor*, whose leaf keeps the counts' keys from falling to a shared node. The indices after zero
/// are the keyspaces' allowances.
const MARKER: u8 = 0;
/// The index is the run's last block.
const COUNT: u8 = 1;
/// The index is any number.
const DEFERRED: u8 = 2;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct CountValue {
    len: U32,
    owners: U32,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct DeferredValue {
    start: U64,
    len: U32,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct AllowanceValue {
    family: U64,
    nodes: U64,
}

/// How many nodes a keyspace may yet have to unshare.
#[derive(Clone, Copy, Default)]
pub(crate) struct Allowance {
    /// Is the same for all keyspaces that may share nodes, or zero for one that shares none.
    pub family: u64,
    pub nodes: u64,
}

impl Allowance {
    pub fn decode(value: &[u8]) -> Option<Allowance> {
        let AllowanceValue { family, nodes } = AllowanceValue::ref_from_bytes(value).ok()?;
        let (family, nodes) = (family.get(), nodes.get());
        (nodes < 1 << 35).then_some(Allowance { family, nodes })
    }
}

/// Blocks that have the same number of owners, which is two or more.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Count {
    pub run: Run,
    pub owners: u32,
}

impl Count {
    pub fn last(self) -> u64 {
        self.run.end() - 1
    }

    /// Cuts `run` into parts that each lie in one of `counts`, which go by their last blocks, or in
    /// none.
    pub fn split(
        counts: &BTreeMap<u64, Count>,
        run: Run,
    ) -> impl Iterator<Item = (Run, Option<Count>)> {
        let mut start = run.start;
        iter::from_fn(move || {
            let next = counts.range(start..).next().map(|(_, count)| *count);
            let holder = next.filter(|count| count.run.start <= start);
            let end = holder.map(|it| it.run.end()).or(next.map(|it| it.run.start));
            let part = between(start, end.unwrap_or(u64::MAX).min(run.end()))?;
            start = part.end();
            Some((part, holder))
        })
    }
}

/// The blocks from `start` to `end`, if there are any.
pub(crate) fn between(start: u64, end: u64) -> Option<Run> {
    (start < end).then(|| Run::new(start, (end - start) as u32))
}

pub(crate) enum Item {
    Anchor,
    Allowance(Keyspace, Allowance),
    Count(Count),
    /// A release that has not been counted yet. Until then it stands for an owner.
    Deferred(Run),
}

impl Item {
    pub fn decode(layout: Layout, key: Key, value: &[u8]) -> Option<Item> {
        match key.kind() {
            MARKER if key.index() == 0 => value.is_empty().then_some(Item::Anchor),
            MARKER => {
                let first_object = (key.index() - 1).checked_mul(1 << Keyspace::OBJECT_BITS)?;
                Some(Item::Allowance(Keyspace::of(first_object), Allowance::decode(value)?))
            }
            COUNT => {
                let value = CountValue::ref_from_bytes(value).ok()?;
                let (len, owners) = (value.len.get(), value.owners.get());
                let run = Run::new((key.index() + 1).checked_sub(len.into())?, len);
                (layout.holds(run) && owners > 1).then_some(Item::Count(Count { run, owners }))
            }
            DEFERRED => {
                let value = DeferredValue::ref_from_bytes(value).ok()?;
                let run = Run::new(value.start.get(), value.len.get());
                layout.holds(run).then_some(Item::Deferred(run))
            }
            _ => None,
        }
    }
}

/// The object that has these items.
#[derive(Clone, Copy, Hash)]
pub(crate) struct SharesObject(pub u64);

impl SharesObject {
    pub fn keys(self) -> RangeInclusive<Key> {
        self.marker()..=Key::new(self.0, u8::MAX, Key::MAX_INDEX)
    }

    pub fn marker(self) -> Key {
        Key::new(self.0, MARKER, 0)
    }

    pub fn allowances(self) -> RangeInclusive<Key> {
        Key::new(self.0, MARKER, 1)..=Key::new(self.0, MARKER, Key::MAX_INDEX)
    }

    pub fn allowance_key(self, keyspace: Keyspace) -> Key {
        Key::new(self.0, MARKER, (keyspace.first_object() >> Keyspace::OBJECT_BITS) + 1)
    }

    pub fn put_allowance(self, transaction: &mut Transaction, keyspace: Keyspace, it: Allowance) {
        let value = AllowanceValue { family: it.family.into(), nodes: it.nodes.into() };
        transaction.put(Tree::Durable, self.allowance_key(keyspace), value.as_bytes());
    }

    /// The keys of the counts and of the deferred releases.
    pub fn owners(self) -> RangeInclusive<Key> {
        Key::new(self.0, COUNT, 0)..=*self.keys().end()
    }

    /// The keys of the counts that end after `block`.
    pub fn counts_from(self, block: u64) -> RangeInclusive<Key> {
        Key::new(self.0, COUNT, block)..=Key::new(self.0, COUNT, Key::MAX_INDEX)
    }

    pub fn deferred(self) -> RangeInclusive<Key> {
        Key::new(self.0, DEFERRED, 0)..=Key::new(self.0, DEFERRED, Key::MAX_INDEX)
    }

    pub fn put_count(self, transaction: &mut Transaction, count: Count) {
        let value = CountValue { len: count.run.len.into(), owners: count.owners.into() };
        transaction.put(Tree::Durable, Key::new(self.0, COUNT, count.last()), value.as_bytes());
    }

    pub fn delete_count(self, transaction: &mut Transaction, count: Count) {
        transaction.delete(Tree::Durable, Key::new(self.0, COUNT, count.last()));
    }

    pub fn deferred_key(self, index: u64) -> Key {
        Key::new(self.0, DEFERRED, index)
    }

    pub fn put_deferred(self, transaction: &mut Transaction, index: u64, run: Run) {
        let value = DeferredValue { start: run.start.into(), len: run.len.into() };
        transaction.put(Tree::Durable, self.deferred_key(index), value.as_bytes());
    }
}

/// A number for each block, which starts as zero. It is kept as the steps between blocks.
#[derive(Default)]
pub(crate) struct Tally(BTreeMap<u64, i64>);

impl Tally {
    pub fn add(&mut self, run: Run, amount: i64) {
        for (block, change) in [(run.start, amount), (run.end(), -amount)] {
            let step = self.0.entry(block).or_default();
            *step += change;
            if *step == 0 {
                self.0.remove(&block);
            }
        }
    }

    /// The runs whose number is not zero, in order.
    pub fn runs(&self) -> impl Iterator<Item = (Run, i64)> {
        let mut sum = 0;
        self.0.iter().zip(self.0.keys().skip(1)).filter_map(move |((&start, step), &end)| {
            sum += step;
            between(start, end).filter(|_| sum != 0).map(|run| (run, sum))
        })
    }
}
