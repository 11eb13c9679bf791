//! What a subvolume uses, and the limit on that.
//!
//! Nothing is counted on the disk, so a subvolume with no limit pays nothing. One with a limit has an
//! *estimate* in memory, which all growth adds to and nothing takes from. Its items are counted again
//! only when the estimate reaches the limit.

use alloc::collections::BTreeMap;
use core::ops::ControlFlow::Continue;

use wappa::sync::Mutex;
use wappa::{Context, Errno, Ino, Result};
use wappa_store::{Need, Transaction, Tree};

use crate::format::{BLOCK_BYTES, FileExtent, Record, SubvolumeId, kind};
use crate::volume::Volume;

/// What an item takes beside its value.
const ITEM_BYTES: u64 = 20;

#[derive(Default)]
pub(super) struct Estimates(Mutex<BTreeMap<SubvolumeId, u64>>);

impl Estimates {
    pub fn forget(&self, id: SubvolumeId) {
        self.0.lock().remove(&id);
    }
}

impl Volume {
    /// Admits from one to `wanted` units of `unit_bytes` to an inode's subvolume, and returns how many.
    #[inline]
    pub(crate) fn charge(&self, ino: Ino, unit_bytes: u64, wanted: u64) -> Result<u64> {
        match SubvolumeId::of(ino) {
            id if id.is_top() => Ok(wanted),
            id => self.charge_subvolume(id, unit_bytes.max(1), wanted),
        }
    }

    /// Serves `limit_subvolume`.
    #[inline(never)]
    pub(crate) fn set_limit(&self, cx: &Context, root: Ino, limit_bytes: u64) -> Result<()> {
        let (_gate, id) = (self.subvolumes.gate.write(), SubvolumeId::of(root));
        self.check_can_share().and(self.check_changeable(root))?;
        let record = self.record(id)?.filter(|record| record.root == root).ok_or(Errno::EINVAL)?;
        let mut transaction = Transaction::new(Need::Upkeep);
        Record { limit_bytes, ..record }.put(&mut transaction);
        self.subvolumes.estimates.forget(id);
        self.apply(cx, &mut transaction)
    }

    /// Counts a subvolume's items, and its blocks with those that are pending.
    pub(crate) fn used_bytes(&self, id: SubvolumeId) -> Result<u64> {
        let mut bytes = 0;
        for tree in [Tree::Scratch, Tree::Durable] {
            self.store.scan(tree, id.keys(), |key, value| {
                let extent =
                    FileExtent::decode(tree, key, value).filter(|_| key.kind() == kind::EXTENT);
                bytes += ITEM_BYTES
                    + value.len() as u64
                    + extent.map_or(0, FileExtent::blocks) * BLOCK_BYTES;
                Continue::<()>(())
            })?;
        }
        Ok(bytes)
    }

    #[inline(never)]
    fn charge_subvolume(&self, id: SubvolumeId, unit_bytes: u64, wanted: u64) -> Result<u64> {
        let limit = self.record(id)?.map_or(0, |record| record.limit_bytes);
        // What was admitted before a crash stays so.
        if limit == 0 || self.store.is_restoring() {
            return Ok(wanted);
        }
        let mut estimates = self.subvolumes.estimates.0.lock();
        let estimate = estimates.entry(id).or_insert(limit);
        if limit.saturating_sub(*estimate) < unit_bytes {
            *estimate = self.used_bytes(id)?;
        }
        let granted = wanted.min(limit.saturating_sub(*estimate) / unit_bytes);
        *estimate += granted * unit_bytes;
        if granted > 0 { Ok(granted) } else { Err(Errno::EDQUOT) }
    }
}
