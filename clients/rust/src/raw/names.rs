//! The cache of lookups, and of parked handles.
//!
//! A *parked* handle is one that the program has closed but the server still has open, so that the
//! next open of the same file needs no request.

use std::sync::atomic::Ordering::SeqCst;

use hashbrown::HashMap;
use wappa::sync::Mutex;
use wappa::{Attr, Ino};
use wappa_ring::{Lease, Place, Ring};

use super::channel::Channel;

/// About 40 MiB. A cache that is full is emptied.
const MAX_NAMES: usize = 200_000;

/// Likewise.
const MAX_DIRECTORIES: usize = 4096;
/// How many lookups in a directory have to miss for each request that looks ahead.
const MISSES_PER_BATCH: u32 = 3;

/// A path's attributes, or `None` if it does not exist.
pub type Lookup = (Option<Attr>, Lease);

#[derive(Default)]
pub struct Names {
    paths: Mutex<Paths>,
    /// By a directory's base and its path from there.
    progress: Mutex<HashMap<DirectoryKey, Progress>>,
    /// By parking cell. The cell itself says whether the server has taken the handle back.
    parked: Mutex<HashMap<usize, Parked>>,
}

#[derive(Default)]
struct Paths {
    by_base: HashMap<u64, HashMap<Box<[u8]>, Lookup>>,
    count: usize,
}

type DirectoryKey = (u64, Box<[u8]>);

/// How far a directory's attributes have been fetched ahead. That is done only once, and only in step
/// with the misses, so a program that needs few of them loses little.
struct Progress {
    misses: u32,
    /// The position at which to go on, or `None` at the end.
    next: Option<u64>,
}

struct Parked {
    ino: Ino,
    handle: u32,
    lease: Lease,
}

impl Names {
    #[inline]
    pub fn get(&self, channel: &Channel, at: &Place) -> Option<Lookup> {
        let known = *self.paths.lock().by_base.get(&at.base)?.get(at.path)?;
        channel.lease_table.is_valid(&known.1).then_some(known)
    }

    pub fn put(&self, at: &Place, attr: Option<Attr>, lease: Option<Lease>) {
        let Some(lease) = lease else { return };
        let paths = &mut *self.paths.lock();
        if paths.count >= MAX_NAMES {
            *paths = Paths::default();
        }
        let entry = paths.by_base.entry(at.base).or_default().entry_ref(at.path);
        paths.count += usize::from(matches!(entry, hashbrown::hash_map::EntryRef::Vacant(_)));
        entry.insert((attr, lease));
    }

    /// Counts a miss in a directory. Returns the position from which to fetch ahead, if that is due.
    pub fn note_miss(&self, dir: &Place) -> Option<u64> {
        let mut all = self.progress.lock();
        if all.len() >= MAX_DIRECTORIES {
            all.clear();
        }
        let start = Progress { misses: 0, next: Some(0) };
        let progress = all.entry((dir.base, dir.path.into())).or_insert(start);
        progress.misses = (progress.misses + 1) % MISSES_PER_BATCH;
        progress.next.take_if(|_| progress.misses == 0)
    }

    /// Hears where the next fetch in a directory is to begin.
    pub fn note_fetched(&self, dir: &Place, next: Option<u64>) {
        self.progress.lock().insert((dir.base, dir.path.into()), Progress { misses: 0, next });
    }

    /// Parks a handle. Returns up to two handles that the caller must close, with zero for none.
    pub fn park(&self, channel: &Channel, ino: Ino, handle: u32, lease: Lease) -> [u32; 2] {
        let (mut parked, cell) = (self.parked.lock(), channel.ring.parking(ino));
        parked.insert(Ring::parking_cell(ino), Parked { ino, handle, lease });
        let evicted = cell.swap(handle, SeqCst);
        // The server revokes the lease and then empties the cell. So either it finds this handle,
        // or this check finds the lease revoked.
        [evicted, if channel.lease_table.is_valid(&lease) { 0 } else { cell.swap(0, SeqCst) }]
    }

    /// Takes the parked handle of `ino`, if that was opened under `lease`.
    pub fn unpark(&self, channel: &Channel, ino: Ino, lease: Lease) -> Option<u32> {
        let parked = self.parked.lock();
        let found = parked.get(&Ring::parking_cell(ino));
        let handle = found.filter(|it| (it.ino, it.lease) == (ino, lease))?.handle;
        channel.ring.parking(ino).compare_exchange(handle, 0, SeqCst, SeqCst).ok()
    }
}
