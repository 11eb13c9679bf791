//! Inode numbers.
//!
//! They are given out in order, so files that are made together lie together in the tree. Threads
//! are spread over shards, and each shard takes a batch of numbers that it has checked to be
//! unused, so that threads do not contend for one leaf. The search wraps around at 32 bits, and
//! goes beyond that only if it finds no gap for a long stretch.
//!
//! All subvolumes draw their local numbers from that one search, so a file that is new in a fork
//! does not look like a copy of one that is new in its source.

use alloc::boxed::Box;
use core::ops::{ControlFlow, Range};

use wappa::guard::GuardedMutex;
use wappa::{Context, Errno, Ino, Result, Subvolume};
use wappa_store::{Key, Need, Store, Transaction, Tree};

use crate::format::{Inode, NEXT_INO_KEY, SubvolumeId, orphan_key};
use crate::volume::Volume;

const FIRST_INO: u64 = Ino::ROOT.0 + 1;
const SHARDS: usize = 8;
const BATCH: u64 = 512;
const LAP_END: u64 = 1 << 32;
const LOCAL_END: u64 = 1 << Subvolume::LOCAL_BITS;
/// How many used numbers in a row are stepped over before the low ones count as exhausted.
const MAX_PROBES: u32 = 1 << 16;

#[derive(Default)]
#[repr(align(64))]
struct Shard(GuardedMutex<Batch>);

#[derive(Default, Hash)]
struct Batch {
    numbers: Range<u64>,
    generation: u32,
}

#[derive(Hash)]
struct Search {
    next: u64,
    /// Random at each mount, and different in each lap.
    generation: u32,
    /// What each shard was last given.
    given: [Range<u64>; SHARDS],
}

pub(crate) struct Numbers {
    shards: Box<[Shard]>,
    search: GuardedMutex<Search>,
}

impl Numbers {
    pub fn new(cx: &Context, store: &Store) -> Numbers {
        let hint = store.get(Tree::Durable, NEXT_INO_KEY, |value| {
            value.try_into().map_or(0, u64::from_le_bytes)
        });
        let next = hint
            .ok()
            .flatten()
            .filter(|hint| (FIRST_INO..LOCAL_END / 2).contains(hint))
            .unwrap_or(FIRST_INO);
        Numbers::from((next, cx.random() as u32))
    }

    /// Where the search goes on, and its generation. What the shards hold is left unused.
    pub fn next(&self) -> (u64, u32) {
        let search = self.search.lock();
        (search.next, search.generation)
    }
}

impl From<(u64, u32)> for Numbers {
    fn from((next, generation): (u64, u32)) -> Numbers {
        let search = Search { next, generation, given: Default::default() };
        Numbers {
            shards: (0..SHARDS).map(|_| Shard::default()).collect(),
            search: GuardedMutex::new(search),
        }
    }
}

impl Volume {
    /// An unused inode number in a subvolume, and a generation for it.
    pub(crate) fn new_number(&self, cx: &Context, subvolume: SubvolumeId) -> Result<(Ino, u32)> {
        let shard = wappa::sync::lane() % SHARDS;
        let (proposed, generation) = loop {
            let mut batch = self.numbers.shards[shard].0.lock();
            if batch.numbers.is_empty() {
                *batch = self.find_batch(cx, shard)?;
            }
            let ino = subvolume.ino(Ino(batch.numbers.next().ok_or(Errno::ENOSPC)?));
            // A batch is only known to be unused in the top subvolume.
            if subvolume.is_top()
                || self.store.get(Tree::Durable, Inode::key(ino), |_| ())?.is_none()
            {
                break (ino.0, batch.generation);
            }
        };
        let ino = cx.fresh(proposed);
        if ino != proposed {
            // A replay has chosen, and any batch may hold its choice.
            self.numbers.shards.iter().for_each(|shard| *shard.0.lock() = Batch::default());
        }
        Ok((Ino(ino), cx.fresh(generation.into()) as u32))
    }

    #[cold]
    fn find_batch(&self, cx: &Context, shard: usize) -> Result<Batch> {
        let search = &mut *self.numbers.search.lock();
        search.given[shard] = 0..0;
        let mut probes = 0;
        let numbers = loop {
            if probes == MAX_PROBES {
                search.next = search.next.max(LAP_END + 1);
            } else if search.next == LAP_END {
                (search.next, search.generation) = (FIRST_INO, search.generation.wrapping_add(1));
            }
            let first = search.next;
            let mut end = (first + BATCH).min(if first < LAP_END { LAP_END } else { LOCAL_END });
            if first == end {
                return Err(Errno::ENOSPC);
            }
            let keys = Key::new(first, 0, 0)..=Key::new(end - 1, u8::MAX, Key::MAX_INDEX);
            let used =
                self.store.scan(Tree::Durable, keys, |key, _| ControlFlow::Break(key.object()))?;
            let in_batches = search.given.iter().filter(|given| given.end > first);
            end = in_batches.map(|given| given.start.max(first)).chain(used).fold(end, u64::min);
            search.next = end.max(first + 1);
            if first < end {
                break first..end;
            }
            probes = probes.saturating_add(1);
        };

        let mut transaction = Transaction::new(Need::Upkeep);
        transaction.put(Tree::Durable, NEXT_INO_KEY, &numbers.end.to_le_bytes());
        self.store.apply(cx, &transaction)?;
        // The batch's inodes and their orphan items, and the end of all orphan items.
        let [first, root] = [Ino(numbers.start), Ino::ROOT];
        self.store.keep_apart(shard, [Inode::key(first), orphan_key(first), Inode::key(root)]);
        search.given[shard] = numbers.clone();
        Ok(Batch { numbers, generation: search.generation })
    }
}
