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
        let (mut transaction, mut orphans) = (Transaction::new(Need::Removal), 0);
        self.store.scan(Tree::Durable, id.orphan_keys(), |key, _| {
            transaction.delete(Tree::Durable, key);
            orphans += 1;
            if orphans < STEP_ITEMS { Continue(()) } else { Break(()) }
        })?;
        if orphans == 0 {
            if !self.store.erase(cx, id.keyspace())? {
                return Ok(());
            }
            transaction.delete(Tree::Durable, id.dead_key());
        }
        self.store.apply(cx, &transaction)
    }
}
