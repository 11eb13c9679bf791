//! What is known of names, and the handles that were kept for another open.

use std::sync::atomic::Ordering::SeqCst;

use hashbrown::HashMap;
use wappa::sync::Mutex;
use wappa::{Attr, Ino};
use wappa_ring::{Lease, Place, Ring};

use super::channel::Channel;

/// About 40 MiB. Then it starts anew.
const MAX_NAMES: usize = 200_000;

/// What a path stands for, if anything.
pub type Known = (Option<Attr>, Lease);

#[derive(Default)]
pub struct Names {
    paths: Mutex<Paths>,
    /// By parking cell. The cell itself says whether the server has taken the handle back.
    parked: Mutex<HashMap<usize, Parked>>,
}

#[derive(Default)]
struct Paths {
    by_base: HashMap<u64, HashMap<Box<[u8]>, Known>>,
    count: usize,
}

struct Parked {
    ino: Ino,
    handle: u32,
    lease: Lease,
}

impl Names {
    #[inline]
    pub fn get(&self, channel: &Channel, at: &Place) -> Option<Known> {
        let known = *self.paths.lock().by_base.get(&at.base)?.get(at.path)?;
        channel.board.honours(&known.1).then_some(known)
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

    /// Keeps a handle for another open. Returns those that have to be closed, with zero for none.
    pub fn park(&self, channel: &Channel, ino: Ino, handle: u32, lease: Lease) -> [u32; 2] {
        let (mut parked, cell) = (self.parked.lock(), channel.ring.parking(ino));
        parked.insert(Ring::parking_cell(ino), Parked { ino, handle, lease });
        let evicted = cell.swap(handle, SeqCst);
        // The server recalls the lease and then empties the cell, so one of us sees the other.
        [evicted, if channel.board.honours(&lease) { 0 } else { cell.swap(0, SeqCst) }]
    }

    /// A handle that was opened under this lease.
    pub fn unpark(&self, channel: &Channel, ino: Ino, lease: Lease) -> Option<u32> {
        let parked = self.parked.lock();
        let found = parked.get(&Ring::parking_cell(ino));
        let handle = found.filter(|it| (it.ino, it.lease) == (ino, lease))?.handle;
        channel.ring.parking(ino).compare_exchange(handle, 0, SeqCst, SeqCst).ok()
    }
}
