//! Copying a whole subvolume, while nothing else changes.
//!
//! The store shares the items. What is left is to take out those that a copy must not have.

use alloc::collections::BTreeSet;
use core::ops::ControlFlow::{Break, Continue};

use wappa::{Context, Ino, Result};
use wappa_store::{Need, Transaction, Tree};

use crate::format::{Entry, Inode, SubvolumeId, keys_from, kind};
use crate::orphans::STEP_ITEMS;
use crate::volume::Volume;

impl Volume {
    /// Returns the copy's root, whose parent is still to be set.
    #[inline(never)]
    pub(super) fn copy_whole(&self, cx: &Context, root: Ino, id: SubvolumeId) -> Result<Inode> {
        let (cx, source) = (&cx.carrying(&[]), SubvolumeId::of(root));
        self.directory(root)?;
        self.resolve_doubts(cx, source.inos())?;
        self.for_each_orphan(source, &mut |ino| self.finish_truncation(cx, ino))?;
        self.store.copy(cx, source.keyspace(), id.keyspace())?;
        self.for_each_orphan(source, &mut |ino| self.delete_inode(cx, id.ino(ino)).map(drop))?;

        let mut holders = BTreeSet::new();
        self.for_each_nested(source, &mut |root| {
            holders.insert(id.ino(root.parent));
            Ok(())
        })?;
        holders.into_iter().try_for_each(|dir| self.drop_nested(cx, dir))?;
        self.inode(id.ino(root))
    }

    fn for_each_orphan(
        &self,
        id: SubvolumeId,
        visit: &mut dyn FnMut(Ino) -> Result<()>,
    ) -> Result<()> {
        let mut next = *id.inos().start();
        while let Some(ino) = self.first_orphan(next)?.filter(|ino| id.inos().contains(ino)) {
            visit(ino)?;
            next = Ino(ino.0 + 1);
        }
        Ok(())
    }

    /// Removes a directory's entries that name other subvolumes.
    #[inline(never)]
    fn drop_nested(&self, cx: &Context, dir: Ino) -> Result<()> {
        let (mut inode, mut next) = (self.inode(dir)?, Some(0));
        while let Some(first) = next {
            let (mut transaction, mut dropped) = (Transaction::new(Need::Growth), 0);
            let keys = keys_from(dir.0, kind::ENTRY, first);
            next = self.store.scan(Tree::Durable, keys, |key, value| {
                if dropped == STEP_ITEMS {
                    return Break(key.index());
                }
                if Entry::decode(key, value).is_some_and(|(entry, _)| !entry.is_local_to(dir)) {
                    transaction.delete(Tree::Durable, key);
                    dropped += 1;
                }
                Continue(())
            })?;
            inode.add_links(-(dropped as i32))?;
            inode.put(&mut transaction);
            self.store.apply(cx, &transaction)?;
        }
        Ok(())
    }
}
