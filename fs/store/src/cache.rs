//! Reading: finding items, loading the nodes that are absent, and bounding how many are present.

use core::ops::{ControlFlow, RangeInclusive};
use core::sync::atomic::{AtomicU32, Ordering::Relaxed};

use wappa::Result;
use wappa::pages::{Exclusive, PAGE_BYTES, View};

use crate::disk::Disk;
use crate::engine::Engine;
use crate::error::Error;
use crate::layout::Layout;
use crate::memory::Buffer;
use crate::tree::{Node, Step, page_kind};
use crate::{Key, Tree};

const MIN_CACHED_NODES: usize = 64;
/// Bounds the memory and the time that recovery needs, however large the cache was.
const MAX_DIRTY_NODES: usize = 16384;
const EVICTION_BATCH: usize = 32;
/// After this many loads, a call suspends eviction until it returns, so that it makes progress.
const LOADS_BEFORE_PINNING: u32 = 16;

/// The cache's limits, counted in nodes.
#[derive(Clone, Copy, Hash)]
pub(crate) struct Limits {
    pub cached: usize,
    /// A checkpoint starts in the background at this many writable nodes.
    pub dirty_soft: usize,
    /// Transactions wait for one at this many writable and frozen nodes.
    pub dirty_hard: usize,
}

impl Limits {
    pub fn for_cache(bytes: u64) -> Limits {
        let cached = ((bytes / PAGE_BYTES as u64).min(1 << 30) as usize).max(MIN_CACHED_NODES);
        let dirty = cached.min(MAX_DIRTY_NODES);
        Limits { cached, dirty_soft: dirty / 2, dirty_hard: dirty * 7 / 8 }
    }
}

/// What the shrinker needs when it cannot get the exclusive view, for which it must not wait.
#[derive(Default)]
pub(crate) struct Reclaim {
    /// How many nodes could be evicted, when that was last seen.
    evictable: AtomicU32,
    /// How many the worker is to evict.
    deferred: AtomicU32,
}

/// Counts one call's loads, to guarantee that it gets all its nodes into memory at once.
pub(crate) struct Loads<'a> {
    pins: &'a AtomicU32,
    count: u32,
    pinning: bool,
}

impl Loads<'_> {
    pub fn pin(&mut self) {
        if !core::mem::replace(&mut self.pinning, true) {
            self.pins.fetch_add(1, Relaxed);
        }
    }
}

impl Drop for Loads<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.pinning {
            self.pins.fetch_sub(1, Relaxed);
        }
    }
}

/// Reads and checks the node that `step` refers to.
pub(crate) fn read_node(
    disk: &Disk,
    layout: Layout,
    seed: u32,
    step: &Step,
) -> Result<Buffer, Error> {
    let block = step.child.block();
    let mut buffer = disk.read_block(block)?;
    let node = Node::of_mut(buffer.page_mut());
    if node.unseal(seed).is_none_or(|seal| step.child.checksum != seal.checksum) {
        return Err(Error::damage(block, "the node's checksum is wrong"));
    }
    step.keyspace.inspect(|&keyspace| node.move_into(keyspace));
    node.verify(step.level, step.bounds, layout).map_err(|flaw| Error::damage(block, flaw))?;
    Ok(buffer)
}

impl Engine {
    #[inline]
    pub fn loads(&self) -> Loads<'_> {
        Loads { pins: &self.pins, count: 0, pinning: false }
    }

    /// Calls `visit` with the item's value, if there is such an item.
    pub fn get(&self, tree: Tree, key: Key, visit: &mut dyn FnMut(&[u8])) -> Result<()> {
        let mut loads = self.loads();
        loop {
            let view = self.pages.shared();
            if let Some(leaf) = self.trees.leaf(&view, tree, key) {
                let page = view.read(leaf);
                let node = Node::of(&page);
                if let Ok(index) = node.search(key) {
                    visit(node.value(index));
                }
                return Ok(());
            }
            drop(view);
            self.load(key, &mut loads)?;
        }
    }

    pub fn scan(
        &self,
        tree: Tree,
        keys: RangeInclusive<Key>,
        visit: &mut dyn FnMut(Key, &[u8]) -> ControlFlow<()>,
    ) -> Result<()> {
        let (mut next, last) = keys.into_inner();
        let mut loads = self.loads();
        loop {
            let view = self.pages.shared();
            let Some(leaf) = self.trees.leaf(&view, tree, next) else {
                drop(view);
                self.load(next, &mut loads)?;
                continue;
            };
            let page = view.read(leaf);
            let node = Node::of(&page);
            for index in node.search(next).unwrap_or_else(|index| index)..node.len() {
                let key = node.key(index);
                if key > last || visit(key, node.value(index)).is_break() {
                    return Ok(());
                }
            }
            match self.trees.descend(&view, tree, next, |_| ()).bounds.high {
                Some(high) if high <= last => next = high,
                _ => return Ok(()),
            }
            loads = self.loads();
        }
    }

    /// Loads the first absent node on the way to `key` in the durable tree.
    #[cold]
    pub fn load(&self, key: Key, loads: &mut Loads) -> Result<(), Error> {
        loads.count = loads.count.saturating_add(1);
        if loads.count >= LOADS_BEFORE_PINNING {
            loads.pin();
        }
        let absent = self.trees.descend(&self.pages.shared(), Tree::Durable, key, |_| ());
        if absent.child.resident().is_some() {
            return Ok(());
        }
        let read = read_node(&self.disk, self.layout(), *self.seed, &absent);

        let mut view = self.pages.exclusive();
        // Meanwhile the node may have been loaded, changed and even had its block reused.
        let now = self.trees.descend(&view, Tree::Durable, key, |_| ());
        let is_same = (now.child, now.keyspace) == (absent.child, absent.keyspace);
        let Some((parent, index)) = now.parent.filter(|_| is_same) else {
            return Ok(());
        };
        let contents = read?;
        view.reserve(1)?;
        let page = view.alloc(page_kind(now.level));
        view.page_mut(page).copy_from_slice(&contents);
        let child = now.child.with_page(Some(page));
        Node::of_mut(view.page_mut(parent)).set_child(index, child);
        self.trees.header_mut(&mut view).clean += 1;
        self.bound_cache(&mut view);
        drop(view);
        self.disk.pool.put_back(contents);
        Ok(())
    }

    /// Reserves one page. If there is no memory for it, a clean node gives up its own.
    pub fn reserve_page(&self, view: &mut Exclusive) -> Result<()> {
        view.reserve(1).or_else(|_| {
            self.evict(view, EVICTION_BATCH);
            view.reserve(1)
        })
    }

    pub fn bound_cache(&self, view: &mut Exclusive) {
        let header = self.trees.header(view);
        let excess = header.cached().saturating_sub(self.limits.cached);
        // With few clean nodes among many dirty ones, a sweep costs more than it frees.
        if excess > 0 && header.clean.get() as usize > self.limits.cached / 16 {
            self.evict(view, excess + EVICTION_BATCH.min(self.limits.cached / 16));
        }
        self.count_evictable(view);
    }

    /// Evicts up to `nodes`, or leaves that to the worker while anyone has a view. Returns how many
    /// more could go.
    pub fn shrink(&self, nodes: u64) -> u64 {
        let Reclaim { evictable, deferred } = &self.reclaim;
        if let Some(mut view) = self.pages.try_exclusive() {
            self.evict(&mut view, nodes as usize);
            self.count_evictable(&view);
        } else if nodes > 0 {
            deferred.fetch_add(nodes.min(evictable.load(Relaxed).into()) as u32, Relaxed);
            self.doorbell.ring();
        }
        evictable.load(Relaxed).saturating_sub(deferred.load(Relaxed)).into()
    }

    pub fn evict_deferred(&self) {
        if self.reclaim.deferred.load(Relaxed) > 0 {
            let mut view = self.pages.exclusive();
            self.evict(&mut view, self.reclaim.deferred.swap(0, Relaxed) as usize);
            self.count_evictable(&view);
        }
    }

    /// Notes how many nodes could be evicted: all the clean ones but the root.
    pub fn count_evictable(&self, view: &View) {
        let clean = self.trees.header(view).clean.get();
        self.reclaim.evictable.store(clean.saturating_sub(1), Relaxed);
    }

    fn evict(&self, view: &mut Exclusive, nodes: usize) {
        if self.pins.load(Relaxed) == 0 {
            self.trees.evict(view, nodes);
        }
    }
}
