//! Orphans: inodes whose deletion or truncation has begun.
//!
//! An inode becomes one in the transaction that takes its last name or cuts its size, and stays one
//! until its last item or excess extent is gone. That work goes in bounded steps, and the next mount
//! finishes whatever a crash interrupted.
//!
//! A truncation that an error interrupts has taken effect all the same. The *excess* extents that
//! it leaves past the size are hidden, and are freed before the file can reach them again.

use core::ops::ControlFlow::{Break, Continue};
use core::sync::atomic::Ordering::Relaxed;

use wappa::{Context, Errno, Ino, Result, log};
use wappa_store::{Key, Need, Transaction, Tree};

use crate::format::{
    BLOCK_BYTES, Backing, Inode, MAX_INO, SubvolumeId, keys_from, kind, malformed, orphan_key,
};
use crate::volume::Volume;

/// How many items one step removes.
pub(crate) const STEP_ITEMS: usize = 48;

/// What a step of a deletion leaves of the inode.
#[derive(Clone, Copy, PartialEq)]
enum Left {
    /// It is not to be deleted.
    Everything,
    Something,
    Nothing,
}

impl Volume {
    /// Frees what an inode holds once nobody refers to it, and the inode itself if it has no links.
    pub(crate) fn release_inode(&self, cx: &Context, ino: Ino) {
        let release = || {
            self.drop_leases(cx, ino, 0..u64::MAX)?;
            self.drop_pending(cx, ino, 0..u64::MAX)?;
            if self.store.check_writable().is_err() || !self.is_in_live_subvolume(ino)? {
                return Ok(());
            }
            if self.delete_inode(cx, ino)? {
                return self.drop_if_empty(cx, SubvolumeId::of(ino));
            }
            if self.is_orphan(ino)? { self.finish_truncation(cx, ino) } else { Ok(()) }
        };
        if let Err(errno) = release() {
            self.postpone(ino, errno);
        }
    }

    /// Finishes every truncation and, if no inode is in use, every deletion. Nothing else changes
    /// the volume meanwhile.
    pub(crate) fn sweep_orphans(&self, cx: &Context, delete: bool) {
        let (mut next, mut is_done) = (Ino(0), true);
        while let Ok(Some(ino)) = self.first_orphan(next).inspect_err(|_| is_done = false) {
            let finish = || {
                if !self.is_in_live_subvolume(ino)? {
                    Ok(())
                } else if delete && self.delete_inode(cx, ino)? {
                    self.drop_if_empty(cx, SubvolumeId::of(ino))
                } else {
                    self.finish_truncation(cx, ino)
                }
            };
            if let Err(errno) = finish() {
                self.postpone(ino, errno);
                is_done = false;
            }
            next = Ino(ino.0 + 1);
        }
        self.may_have_excess.store(!is_done, Relaxed);
    }

    pub(crate) fn first_orphan(&self, from: Ino) -> Result<Option<Ino>> {
        if from.0 > MAX_INO {
            return Ok(None);
        }
        let keys = keys_from(0, kind::ORPHAN, from.0);
        self.store.scan(Tree::Durable, keys, |key, _| Break(Ino(key.index())))
    }

    #[cold]
    pub(crate) fn postpone(&self, ino: Ino, errno: Errno) {
        self.may_have_excess.store(true, Relaxed);
        log::warn!("cannot free the space of inode {} yet ({errno}); it is tried again", ino.0);
    }

    /// Whether an extent at `block` would be an excess one. The caller holds the inode's lock.
    #[inline]
    pub(crate) fn is_excess(&self, ino: Ino, block: u64) -> Result<bool> {
        Ok(self.may_have_excess.load(Relaxed) && self.half_truncated(ino, block)?.is_some())
    }

    /// Frees the file's excess extents, unless all lie from `end` on. The caller holds the inode's
    /// lock for writing.
    #[inline]
    pub(crate) fn clear_excess(&self, cx: &Context, ino: Ino, end: u64) -> Result<()> {
        if self.may_have_excess.load(Relaxed) { self.cut_excess(cx, ino, end) } else { Ok(()) }
    }

    pub(crate) fn finish_truncation(&self, cx: &Context, ino: Ino) -> Result<()> {
        let _lock = self.locks.write(ino);
        self.cut_excess(cx, ino, u64::MAX)
    }

    #[cold]
    #[inline(never)]
    fn cut_excess(&self, cx: &Context, ino: Ino, end: u64) -> Result<()> {
        let inode = self.half_truncated(ino, end.saturating_sub(1))?;
        inode.map_or(Ok(()), |mut inode| self.cut_rest(cx, &mut inode))
    }

    /// The inode, if its truncation is unfinished and `block` lies past its size.
    #[cold]
    #[inline(never)]
    fn half_truncated(&self, ino: Ino, block: u64) -> Result<Option<Inode>> {
        if !self.is_orphan(ino)? {
            return Ok(None);
        }
        let inode = self.inode(ino)?;
        let end = inode.attr.size.div_ceil(BLOCK_BYTES);
        let mut is_unfinished = inode.attr.nlink > 0;
        // A file with no name is an orphan anyway, and what it has preallocated must stay.
        if block >= end && !is_unfinished {
            self.walk(Tree::Durable, ino, end, &mut |extent| {
                is_unfinished = extent.backing == Backing::Written;
                !is_unfinished
            })?;
        }
        Ok((block >= end && is_unfinished).then_some(inode))
    }

    pub(crate) fn is_orphan(&self, ino: Ino) -> Result<bool> {
        Ok(ino.0 <= MAX_INO && self.store.get(Tree::Durable, orphan_key(ino), |_| ())?.is_some())
    }

    /// Deletes the inode if it has no links, and returns whether it did. Only a scrub can reach such
    /// an inode.
    pub(crate) fn delete_inode(&self, cx: &Context, ino: Ino) -> Result<bool> {
        loop {
            let _lock = self.locks.write(ino);
            let mut transaction = Transaction::new(Need::Removal);
            let left = self.plan_deletion(&mut transaction, ino)?;
            if left == Left::Everything {
                return Ok(false);
            }
            self.apply(cx, &mut transaction)?;
            if left == Left::Nothing {
                return Ok(true);
            }
        }
    }

    /// Puts one step of a deletion into the transaction.
    fn plan_deletion(&self, transaction: &mut Transaction, ino: Ino) -> Result<Left> {
        let (mut is_dead, mut items) = (false, 0);
        let keys = Inode::key(ino)..=Key::new(ino.0, u8::MAX, Key::MAX_INDEX);
        let stopped = self.store.scan(Tree::Durable, keys, |key, value| {
            if !is_dead {
                is_dead = key == Inode::key(ino) && Inode::has_no_links(value);
                return if is_dead { Continue(()) } else { Break(Ok(Left::Everything)) };
            }
            if items == STEP_ITEMS {
                return Break(Ok(Left::Something));
            }
            if key.kind() == kind::EXTENT {
                let Some(extent) = self.decode_extent(Tree::Durable, key, value) else {
                    return Break(Err(key));
                };
                transaction.release(extent.run);
            }
            transaction.delete(Tree::Durable, key);
            items += 1;
            Continue(())
        })?;
        match stopped {
            Some(left) => left.map_err(malformed),
            None if !is_dead => Ok(Left::Everything),
            None => {
                transaction.delete(Tree::Durable, Inode::key(ino));
                transaction.delete(Tree::Durable, orphan_key(ino));
                Ok(Left::Nothing)
            }
        }
    }
}
