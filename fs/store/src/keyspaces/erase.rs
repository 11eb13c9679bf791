//! Erasing a keyspace, in time that follows what it alone holds.

use wappa::{Context, Result};

use super::unshare::Needs;
use crate::engine::Engine;
use crate::shares::Unshared;
use crate::tree::Relink;
use crate::{Key, Keyspace, Need, Store, Transaction, Tree};

impl Store {
    /// Erases a bounded part of a keyspace's durable items, and releases their blocks. Returns whether
    /// none is left, even after a crash.
    ///
    /// The transaction that put them out of use must be durable, since others may overwrite the
    /// blocks that they shared with it from now on.
    pub fn erase(&self, cx: &Context, keyspace: Keyspace) -> Result<bool> {
        let engine = &*self.engine;
        engine.check_can_copy()?;
        let has_erased = engine.erase_first(cx, &mut engine.shares.lock(), keyspace)?;
        engine.release_deferred(Some(cx));
        if !has_erased {
            {
                let _unchanged = engine.shares.lock();
                engine.end_allowance(cx, keyspace)?;
            }
            engine.checkpoint()?;
            engine.shares.lock().has_removed_nodes = false;
        }
        Ok(!has_erased)
    }
}

impl Engine {
    /// Erases the keyspace's first shared node or the items of its first leaf, if there are any.
    #[inline(never)]
    fn erase_first(&self, cx: &Context, unshared: &mut Unshared, own: Keyspace) -> Result<bool> {
        let (cx, keys) = (Some(cx), own.keys());
        let mut next = keys.start;
        while next < keys.end {
            let step = self.reach(next, |step| step.keyspace.is_some())?;
            let end = own.bound(step.bounds.high, own);
            let transaction = match step.keyspace {
                Some(keyspace) if keyspace != own => None,
                Some(_) if self.owners(step.child.block())? > 1 => {
                    let removal = Some(Relink::Remove(next));
                    let mut transaction = Transaction::unlogged(Need::Removal, removal);
                    transaction.release(step.child.run());
                    unshared.has_removed_nodes = true;
                    Some(transaction)
                }
                Some(_) => {
                    return self.unshare_highest(cx, unshared, next, Needs::exactly(Need::Removal));
                }
                None => self.deletions(next, end)?,
            };
            if let Some(transaction) = transaction {
                return self.recount(cx, unshared, &transaction).map(|_| true);
            }
            if step.keyspace.is_none() && self.with_node(next, 0, |leaf| leaf.len() == 0)? {
                self.rebalance(Tree::Durable, next)?;
                // Its neighbour may have taken its keys over.
                if self.reach(next, |step| step.level == 0)?.child != step.child {
                    continue;
                }
            }
            next = end;
        }
        Ok(false)
    }

    fn deletions(&self, first: Key, end: Key) -> Result<Option<Transaction>> {
        let mut transaction = Transaction::unlogged(Need::Removal, None);
        self.for_each_item(first..end, |key, _, run| {
            transaction.delete(Tree::Durable, key);
            run.inspect(|&run| transaction.release(run));
        })?;
        Ok(Some(transaction).filter(|it| it.bytes() > 0))
    }
}
