//! Erasing the items of dead subvolumes, in bounded steps.

use core::ops::ControlFlow::{Break, Continue};
use core::sync::atomic::Ordering::Relaxed;

use wappa::{Context, Errno, Result, log};
use wappa_store::{Need, Transaction, Tree};

use crate::format::{SubvolumeId, keys_from, kind, malformed};
use crate::orphans::STEP_ITEMS;
use crate::volume::Volume;

impl Volume {
    /// Leaves the work to the sweeper, or does it all if the mount has none.
    pub(crate) fn erase_soon(&self, cx: &Context) {
        if self.subvolumes.has_worker.load(Relaxed) {
            return self.sweeper.bell.ring();
        }
        let _sweeper = self.sweeper.lock();
        while self.store.check_writable().is_ok() && self.erase_step(cx) == Ok(true) {}
    }

    /// Erases some items, and returns whether there were any. The caller holds the sweeper's lock.
    #[inline(never)]
    pub(crate) fn erase_step(&self, cx: &Context) -> Result<bool> {
        let dead = keys_from(0, kind::DEAD_SUBVOLUME, 0);
        let first =
            self.store.scan(Tree::Durable, dead, |key, _| Break(SubvolumeId(key.index())))?;
        let Some(id) = first else { return Ok(false) };
        let warn =
            |errno: &Errno| log::warn!("cannot free a deleted subvolume's space yet ({errno})");
        self.erase_some(cx, id).inspect_err(warn).map(|()| true)
    }

    fn erase_some(&self, cx: &Context, id: SubvolumeId) -> Result<()> {
        if !id.is_valid() || self.record(id)?.is_some() {
            return Err(malformed(id.dead_key()));
        }
        let (mut transaction, mut items) = (Transaction::new(Need::Removal), 0);
        for keys in [id.orphan_keys(), id.keys()] {
            let bad_key = self.store.scan(Tree::Durable, keys, |key, value| {
                if items == STEP_ITEMS {
                    return Break(None);
                }
                if key.kind() == kind::EXTENT {
                    let Some(extent) = self.decode_extent(Tree::Durable, key, value) else {
                        return Break(Some(key));
                    };
                    transaction.release(extent.run);
                }
                transaction.delete(Tree::Durable, key);
                items += 1;
                Continue(())
            })?;
            bad_key.flatten().map_or(Ok(()), |key| Err(malformed(key)))?;
        }
        if items < STEP_ITEMS {
            transaction.delete(Tree::Durable, id.dead_key());
        }
        self.store.apply(cx, &transaction)
    }
}
