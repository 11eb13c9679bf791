//! Any number of transactions that survive a crash all together or not at all.
//!
//! They are not logged, and no checkpoint is taken between them. So the first thing that makes one of
//! them durable is the checkpoint after the last.

use core::sync::atomic::Ordering::SeqCst;

use wappa::{Errno, Result};

use crate::engine::Engine;
use crate::{Store, Transaction};

/// Applies the transactions of [`Store::atomically`].
pub struct Group<'a>(&'a Engine);

impl Group<'_> {
    /// Applies a transaction that changes only items, or fails and changes nothing.
    pub fn apply(&self, transaction: &mut Transaction) -> Result<()> {
        if !transaction.changes_only_items() || transaction.has_shares {
            return Err(Errno::EINVAL);
        }
        self.0.check_transaction(transaction)?;
        self.0.state.check_writable()?;
        transaction.leave_unlogged();
        // Without a context, it does not wait for a checkpoint however many nodes are dirty.
        self.0.apply(None, transaction)
    }
}

impl Store {
    /// Makes all that `work` applies through the group durable at once. All the nodes that it changes
    /// stay in memory until then, and each takes a free block.
    ///
    /// Nobody else may change those items or any shared node meanwhile. If `work` fails, the store
    /// becomes read-only, so that the device keeps none of it.
    pub fn atomically<T>(&self, work: impl FnOnce(&Group) -> Result<T>) -> Result<T> {
        let engine = &*self.engine;
        self.check_writable()?;
        engine.settle()?;
        engine.shares.lock().has_removed_nodes = false;
        let outcome = {
            let _no_checkpoint = engine.checkpointing.lock();
            engine.is_grouping.store(true, SeqCst);
            let outcome = work(&Group(engine));
            engine.is_grouping.store(false, SeqCst);
            outcome.map_err(|errno| engine.state.fail("a group of changes", errno.into()))?
        };
        engine.checkpoint()?;
        Ok(outcome)
    }
}
