//! A growable array that is made of small allocations, and whose items are verified when read.

use alloc::vec::Vec;
use core::hash::Hash;
use core::ops::{Index, IndexMut};

use wappa::guard::Guarded;

const MAX_ALLOCATION_BYTES: usize = 128 << 10;
const SEGMENT_ITEMS: usize = 2048;

pub(crate) struct List<T> {
    segments: Segments<Guarded<T>>,
    /// The segments' own lengths have no checksum, so a stray write there could hide items.
    len: Guarded<usize>,
}

/// Every segment but the last is full.
struct Segments<T>(Vec<Vec<T>>);

impl<T> Default for List<T> {
    fn default() -> List<T> {
        const { assert!(SEGMENT_ITEMS * size_of::<Guarded<T>>() <= MAX_ALLOCATION_BYTES) };
        List { segments: Segments(Vec::new()), len: Guarded::new(0) }
    }
}

impl<T: Copy + Hash> List<T> {
    pub fn len(&self) -> usize {
        *self.len
    }

    pub fn get(&self, index: usize) -> T {
        *self.segments[index]
    }

    pub fn change(&mut self, index: usize, change: impl FnOnce(&mut T)) {
        self.segments[index].change(change);
    }

    pub fn push(&mut self, item: T) {
        match self.segments.0.last_mut().filter(|last| last.len() < SEGMENT_ITEMS) {
            Some(last) => last.push(Guarded::new(item)),
            None => self.segments.0.push([Guarded::new(item)].into()),
        }
        self.len.change(|len| *len += 1);
    }

    pub fn iter(&self) -> impl Iterator<Item = T> {
        (0..self.len()).map(|index| self.get(index))
    }

    pub fn reverse(&mut self) {
        let (len, items) = (self.len(), &mut self.segments);
        for (front, back) in (0..len / 2).zip((0..len).rev()) {
            (items[front], items[back]) = (items[back], items[front]);
        }
    }

    /// A heapsort, which takes no memory and next to no stack.
    pub fn sort_by_key<K: Ord>(&mut self, key: impl Fn(&T) -> K) {
        // An item moves together with its checksum, so its next reader still finds any damage.
        let (len, key) = (self.len(), |item: &Guarded<T>| key(item.unverified()));
        match &mut self.segments.0[..] {
            // Most lists are short, and a slice is quicker to index.
            [only] => heapsort(&mut only[..], len, &key),
            _ => heapsort(&mut self.segments, len, &key),
        }
    }

    /// The index of the item with the `wanted` key, in a list that is sorted by that key.
    pub fn position<K: Ord>(&self, wanted: K, key: impl Fn(&T) -> K) -> Option<usize> {
        let segments = &self.segments.0;
        let segment = segments.partition_point(|items| key(&items[0]) <= wanted).checked_sub(1)?;
        let index = segments[segment].binary_search_by_key(&wanted, |item| key(item)).ok()?;
        Some(segment * SEGMENT_ITEMS + index)
    }
}

fn heapsort<T: Copy, K: Ord>(
    items: &mut (impl IndexMut<usize, Output = T> + ?Sized),
    len: usize,
    key: &impl Fn(&T) -> K,
) {
    (0..len / 2).rev().for_each(|root| sift_down(items, root, len, key));
    for last in (1..len).rev() {
        (items[0], items[last]) = (items[last], items[0]);
        sift_down(items, 0, last, key);
    }
}

fn sift_down<T: Copy, K: Ord>(
    items: &mut (impl IndexMut<usize, Output = T> + ?Sized),
    mut parent: usize,
    len: usize,
    key: &impl Fn(&T) -> K,
) {
    let sinking = items[parent];
    while let left = 2 * parent + 1
        && left < len
    {
        let child = left + usize::from(left + 1 < len && key(&items[left]) < key(&items[left + 1]));
        if key(&sinking) >= key(&items[child]) {
            break;
        }
        items[parent] = items[child];
        parent = child;
    }
    items[parent] = sinking;
}

impl<T: Copy + Hash> Extend<T> for List<T> {
    fn extend<I: IntoIterator<Item = T>>(&mut self, items: I) {
        items.into_iter().for_each(|item| self.push(item));
    }
}

impl<T> Index<usize> for Segments<T> {
    type Output = T;

    fn index(&self, index: usize) -> &T {
        &self.0[index / SEGMENT_ITEMS][index % SEGMENT_ITEMS]
    }
}

impl<T> IndexMut<usize> for Segments<T> {
    fn index_mut(&mut self, index: usize) -> &mut T {
        &mut self.0[index / SEGMENT_ITEMS][index % SEGMENT_ITEMS]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_sorts_and_finds_across_its_segments() {
        for len in [0, 1, 2, SEGMENT_ITEMS, 3 * SEGMENT_ITEMS + 5] {
            let mut evens: Vec<_> = (0..len).map(|number| 2 * number + 2).collect();
            fastrand::Rng::with_seed(1).shuffle(&mut evens);
            let mut list = List::default();
            list.extend(evens.iter().copied());
            list.reverse();
            assert!(list.iter().eq(evens.iter().rev().copied()));
            list.sort_by_key(|&number| number);
            assert!(list.len() == len && list.iter().is_sorted());
            for number in 0..2 * len + 4 {
                let is_there = number % 2 == 0 && (2..=2 * len).contains(&number);
                let found = list.position(number, |&it| it).map(|index| list.get(index));
                assert_eq!(found, is_there.then_some(number));
            }
        }
    }
}
