//! A hash table in the shared memory, which a successor uses as it finds it.
//!
//! A key lies in one of the slots of its bucket, so nothing moves when another is removed. When a
//! bucket is full the table doubles: entries are copied to the new half, and one record switches
//! over. What is left behind is then in the wrong bucket, and so counts as free.

use std::ops::Range;
use std::sync::atomic::Ordering::Acquire;

use crate::memory::Region;

/// In each copy: 64 MiB of addresses.
pub const WORDS: usize = 8 << 20;
/// Before the slots, which start on a cache line.
const HEADER_WORDS: usize = 8;
const BUCKET_SLOTS: usize = 16;
const FIRST_BUCKETS: usize = 4;
const MAX_SLOT_WORDS: usize = 8;

/// A map from numbers other than zero to `N` words. A death leaves an entry old or new.
pub struct Table<const N: usize>(Region);

/// Fibonacci hashing spreads runs of numbers evenly, by its top bits.
fn bucket_of(key: u64, buckets: usize) -> usize {
    key.wrapping_mul(0x9e37_79b9_7f4a_7c15).reverse_bits() as usize & (buckets - 1)
}

impl<const N: usize> Table<N> {
    /// The key, the value and the checksum.
    const SLOT_WORDS: usize = N + 2;

    pub(crate) fn new(region: Region) -> Self {
        const { assert!(Self::SLOT_WORDS <= MAX_SLOT_WORDS) };
        Table(region)
    }

    /// The key's value.
    pub fn get(&self, key: u64) -> Option<[u64; N]> {
        self.find(key, self.buckets()).map(|(_, value)| value)
    }

    /// Replaces the key's value, or its absence. Returns false if the table has no room for it.
    pub fn update(
        &mut self,
        key: u64,
        change: impl FnOnce(Option<[u64; N]>) -> Option<[u64; N]>,
    ) -> bool {
        let found = self.find(key, self.buckets());
        match (found, change(found.map(|(_, value)| value))) {
            (None, None) => {}
            (Some((slot, _)), None) => self.0.erase(Self::place(slot)),
            (Some((slot, _)), Some(value)) => self.write(slot, key, value),
            (None, Some(value)) => match self.vacancy(key) {
                Some(slot) => self.write(slot, key, value),
                None => return false,
            },
        }
        true
    }

    /// Adds or replaces an entry. Returns false if the table has no room for it.
    pub fn insert(&mut self, key: u64, value: [u64; N]) -> bool {
        self.update(key, |_| Some(value))
    }

    /// Removes an entry, if it is there.
    pub fn remove(&mut self, key: u64) {
        self.update(key, |_| None);
    }

    /// Every entry, in no order.
    pub fn iter(&self) -> impl Iterator<Item = (u64, [u64; N])> {
        let buckets = self.buckets();
        (0..buckets * BUCKET_SLOTS).filter_map(move |slot| self.entry(slot, buckets))
    }

    fn buckets(&self) -> usize {
        let mut buckets = [0];
        if self.0.load(0, &mut buckets) { buckets[0] as usize } else { FIRST_BUCKETS }
    }

    fn place(slot: usize) -> usize {
        HEADER_WORDS + slot * Self::SLOT_WORDS
    }

    fn slots_for(key: u64, buckets: usize) -> Range<usize> {
        let first = bucket_of(key, buckets) * BUCKET_SLOTS;
        first..first + BUCKET_SLOTS
    }

    fn find(&self, key: u64, buckets: usize) -> Option<(usize, [u64; N])> {
        let copies = self.0.copies();
        let may_hold =
            |&slot: &usize| copies.iter().any(|it| it[Self::place(slot)].load(Acquire) == key);
        Self::slots_for(key, buckets).filter(may_hold).find_map(|slot| {
            let (found, value) = self.entry(slot, buckets)?;
            (found == key).then_some((slot, value))
        })
    }

    fn is_vacant(&self, slot: usize, buckets: usize) -> bool {
        let is_void = |key| key == 0 || bucket_of(key, buckets) != slot / BUCKET_SLOTS;
        self.0.peek(Self::place(slot)).into_iter().all(is_void)
    }

    fn entry(&self, slot: usize, buckets: usize) -> Option<(u64, [u64; N])> {
        let mut record = [0; MAX_SLOT_WORDS];
        let is_there =
            !self.is_vacant(slot, buckets) && self.0.load(Self::place(slot), &mut record[..=N]);
        is_there.then(|| (record[0], std::array::from_fn(|index| record[index + 1])))
    }

    fn write(&mut self, slot: usize, key: u64, value: [u64; N]) {
        let mut record = [key; MAX_SLOT_WORDS];
        record[1..=N].copy_from_slice(&value);
        self.0.store(Self::place(slot), &record[..=N]);
    }

    fn vacancy(&mut self, key: u64) -> Option<usize> {
        loop {
            let buckets = self.buckets();
            let slots = buckets * BUCKET_SLOTS;
            match Self::slots_for(key, buckets).find(|&slot| self.is_vacant(slot, buckets)) {
                None if key != 0 && Self::place(2 * slots) <= WORDS => self.double(buckets),
                vacancy => return vacancy.filter(|_| key != 0),
            }
        }
    }

    #[cold]
    fn double(&mut self, buckets: usize) {
        let slots = buckets * BUCKET_SLOTS;
        for slot in 0..slots {
            match self.entry(slot, buckets) {
                Some((key, value)) if bucket_of(key, 2 * buckets) >= buckets => {
                    self.write(slots + slot, key, value);
                }
                // An earlier server may have died in the middle of this.
                _ => self.0.erase(Self::place(slots + slot)),
            }
        }
        self.0.store(0, &[2 * buckets as u64]);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::sync::atomic::Ordering::Relaxed;

    use super::*;
    use crate::OpLog;

    #[test]
    fn it_agrees_with_a_map_while_either_copy_is_overwritten() {
        for copy in 0..2 {
            let (mut table, mut model) = (OpLog::new().unwrap().table::<2>(3), BTreeMap::new());
            let mut rng = fastrand::Rng::with_seed(1);
            for round in 0..200_000 {
                let key = rng.u64(1..5000) << (rng.u8(..2) * 50);
                let new = (rng.u8(..3) > 0).then_some([round, key]);
                let old =
                    if let Some(new) = new { model.insert(key, new) } else { model.remove(&key) };
                assert!(table.update(key, |found| {
                    assert_eq!(found, old);
                    new
                }));
                if round % 50 == 0 {
                    let used = Table::<2>::place(table.buckets() * BUCKET_SLOTS);
                    let junk = rng.u64(..) * rng.u64(..2);
                    table.0.copies()[copy][rng.usize(..used)].store(junk, Relaxed);
                }
            }
            assert_eq!(table.iter().collect::<BTreeMap<_, _>>(), model);
        }
    }

    #[test]
    fn a_full_table_refuses_and_loses_nothing() {
        let mut table = OpLog::new().unwrap().table::<6>(0);
        let refused = (1..).find(|&key| !table.insert(key, [key; 6])).unwrap();
        assert!(refused > 400_000, "only {refused} entries fit");
        assert!((1..refused).all(|key| table.get(key) == Some([key; 6])));
        assert!(!table.insert(0, [0; 6]) && table.get(0).is_none());
    }
}
