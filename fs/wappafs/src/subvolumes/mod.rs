//! Subvolumes.
//!
//! The high bits of an inode's number are its subvolume's, so a subvolume's items are one of the
//! store's keyspaces. A copy of a subvolume shares the tree's nodes. One of a plain directory has items
//! of its own, and shares the data.
//!
//! ```text
//!          add                      add                   remove                  sweeper
//! unused ───────► dead, being built ───────► recorded ───────────► dead, waiting ─────────► unused
//! ```
//!
//! So one transaction makes a whole subvolume appear or vanish, and a crash leaves at most a dead one.

mod changes;
mod compare;
mod copy;
mod erase;
mod limits;
mod moves;
mod whole;

use alloc::sync::Arc;
use core::ops::ControlFlow::Break;
use core::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed, Ordering::SeqCst};

use wappa::guard::Flag;
use wappa::sync::{ReadGuard, ShardedLock};
use wappa::{
    Attr, Context, CopyOptions, Errno, Ino, Invalidate, Mount, Name, NewInode, Result, Subvolume,
};
use wappa_store::{Need, Transaction, Tree};

use self::limits::Estimates;
use crate::format::{Inode, NEXT_SUBVOLUME_KEY, Record, SubvolumeId, keys_from, kind, malformed};
use crate::volume::Volume;

pub(crate) struct Subvolumes {
    /// Every change holds it for reading, before all other locks. Whoever adds or removes a
    /// subvolume holds it for writing.
    pub gate: ShardedLock,
    /// Counts the removals, by which a reader tells that it has to look again.
    removals: AtomicU64,
    is_building: AtomicBool,
    /// Counts the starts and the ends of lists of moves, and so is odd during one.
    moves: AtomicU64,
    estimates: Estimates,
    has_worker: Flag,
    invalidate: Arc<dyn Invalidate>,
}

impl Subvolumes {
    pub fn new(mount: &Mount) -> Subvolumes {
        // Lockdep names a lock after the file that makes it, which for a tuple is one of `core`.
        let gate = ShardedLock::default();
        let (removals, is_building, moves, estimates) = Default::default();
        let (has_worker, invalidate) = (Flag::new(mount.background), mount.invalidate.clone());
        Subvolumes { gate, removals, is_building, moves, estimates, has_worker, invalidate }
    }

    /// Whether the gate is likely to stay shut for long.
    #[inline]
    pub fn is_building(&self) -> bool {
        self.is_building.load(Relaxed)
    }

    /// Linux detaches the mounts at and below the name, so a refused call must not do this.
    fn announce(&self, dir: Ino, name: Name) {
        self.invalidate.entry(dir, name);
        self.invalidate.inode(dir);
    }
}

/// What one subvolume changes its inodes' generations by. A call that has it saves a lookup.
#[derive(Clone, Copy)]
pub(crate) struct Salt(SubvolumeId, u32);

impl Salt {
    pub const TOP: Salt = Salt(SubvolumeId(0), 0);
}

/// What a new subvolume starts with.
#[derive(Clone, Copy)]
pub(crate) enum Contents<'a> {
    Empty(&'a NewInode),
    CopyOf(Ino, &'a CopyOptions),
}

impl Volume {
    /// Admits a call that changes these inodes.
    #[inline]
    pub(crate) fn changing<const N: usize>(&self, inos: [Ino; N]) -> Result<ReadGuard<'_, ()>> {
        let guard = self.subvolumes.gate.read();
        inos.into_iter().try_for_each(|ino| self.check_changeable(ino)).map(|()| guard)
    }

    /// Makes a call that reads an inode. It does not wait for the gate, so the inode's subvolume may
    /// be erased meanwhile.
    #[inline]
    pub(crate) fn reading<T>(&self, ino: Ino, read: impl FnOnce() -> Result<T>) -> Result<T> {
        self.reading_salted(ino, |_| read())
    }

    #[inline]
    pub(crate) fn reading_salted<T>(
        &self,
        ino: Ino,
        read: impl FnOnce(Salt) -> Result<T>,
    ) -> Result<T> {
        let removals = self.subvolumes.removals.load(SeqCst);
        let outcome = read(self.salt(ino)?.ok_or(Errno::ESTALE)?);
        if self.subvolumes.removals.load(SeqCst) != removals {
            self.check_live(ino)?;
        }
        outcome
    }

    #[inline]
    pub(crate) fn is_in_live_subvolume(&self, ino: Ino) -> Result<bool> {
        Ok(self.salt(ino)?.is_some())
    }

    /// The salt of an inode's subvolume, if that is live.
    #[inline]
    fn salt(&self, ino: Ino) -> Result<Option<Salt>> {
        match SubvolumeId::of(ino) {
            id if id.is_top() => Ok(Some(Salt::TOP)),
            id => Ok(self.record(id)?.map(|record| Salt(id, record.salt()))),
        }
    }

    #[inline(never)]
    pub(crate) fn record(&self, id: SubvolumeId) -> Result<Option<Record>> {
        let key = id.record_key();
        let found = self.store.get(Tree::Durable, key, |value| Record::decode(key, value))?;
        found.map(|record| record.ok_or_else(|| malformed(key))).transpose()
    }

    /// The attributes with the generation that hosts see.
    #[inline]
    pub(crate) fn salted(&self, mut attr: Attr, Salt(known, salt): Salt) -> Result<Attr> {
        attr.generation ^= match SubvolumeId::of(attr.ino) == known {
            true => salt,
            false => self.salt(attr.ino)?.map_or(0, |it| it.1),
        };
        Ok(attr)
    }

    fn is_root(&self, ino: Ino) -> Result<bool> {
        Ok(ino == Ino::ROOT || self.record(SubvolumeId::of(ino))?.is_some_and(|it| it.root == ino))
    }

    /// Serves `make_subvolume` and `copy_subvolume`.
    #[inline(never)]
    pub(crate) fn add_subvolume(
        &self,
        cx: &Context,
        dir: Ino,
        name: Name,
        contents: Contents,
    ) -> Result<()> {
        self.check_can_share()?;
        let outcome = {
            let (_gate, _sweeper) = (self.subvolumes.gate.write(), self.sweeper.lock());
            self.subvolumes.is_building.store(true, Relaxed);
            let outcome = self.build_and_name(cx, dir, name, contents);
            self.subvolumes.is_building.store(false, Relaxed);
            outcome
        };
        // A server that has crashed may have made it, and left the host with a stale name.
        if outcome.is_ok()
            || outcome == Err(Errno::EEXIST) && self.is_callers_subvolume(cx, dir, name)
        {
            self.subvolumes.announce(dir, name);
        }
        outcome.inspect_err(|_| self.erase_soon(cx))?;
        self.store.sync()
    }

    fn is_callers_subvolume(&self, cx: &Context, dir: Ino, name: Name) -> bool {
        let _gate = self.subvolumes.gate.read();
        let found = self.find(dir, name).and_then(|slot| self.inode(slot.taken()?.1.ino));
        found.is_ok_and(|it| {
            SubvolumeId::of(it.attr.ino) != SubvolumeId::of(dir)
                && [0, it.attr.uid].contains(&cx.caller().uid)
        })
    }

    /// Serves `delete_subvolume`.
    #[inline(never)]
    pub(crate) fn remove_subvolume(
        &self,
        cx: &Context,
        dir: Ino,
        name: Name,
        root: Ino,
    ) -> Result<()> {
        let outcome = self.take_name(cx, dir, name, root);
        if matches!(outcome, Ok(()) | Err(Errno::ENOENT)) {
            self.subvolumes.announce(dir, name);
        }
        outcome.map(|()| self.erase_soon(cx))
    }

    fn take_name(&self, cx: &Context, dir: Ino, name: Name, root: Ino) -> Result<()> {
        let _gate = self.subvolumes.gate.write();
        self.check_changeable(dir)?;
        let (key, entry) = self.find(dir, name)?.taken()?;
        if entry.ino != root {
            return Err(Errno::EAGAIN);
        }
        let id = SubvolumeId::of(root);
        if id == SubvolumeId::of(dir) {
            return Err(Errno::EINVAL);
        }
        self.for_each_nested(id, &mut |_| Err(Errno::ENOTEMPTY))?;
        let mut transaction = Transaction::new(Need::Removal);
        transaction.delete(Tree::Durable, key);
        transaction.delete(Tree::Durable, id.record_key());
        transaction.put(Tree::Durable, id.dead_key(), &[]);
        let (_sweeper, _lock) = (self.sweeper.lock(), self.locks.write(dir));
        self.change_dir(cx, &mut transaction, dir, -1)?;
        // This is the way out of a full volume, so it may use the last blocks.
        self.store.unshare(cx, transaction.keys(), Need::Removal)?;
        self.apply(cx, &mut transaction)?;
        self.subvolumes.removals.fetch_add(1, SeqCst);
        self.subvolumes.estimates.forget(id);
        // Once the sweeper has begun, a power cut must not bring the subvolume back.
        self.store.sync()
    }

    /// Serves `next_subvolume`.
    #[inline(never)]
    pub(crate) fn find_subvolume(&self, dir: Ino, mut first: u64) -> Result<Option<Subvolume>> {
        self.check_can_share()?;
        if (dir, first) == (Ino::ROOT, 0) {
            let (uuid, created) = (self.store.uuid(), self.inode(dir)?.attr.btime);
            return Ok(Some(describe(Record { root: dir, limit_bytes: 0, created, uuid }, &[])));
        }
        while let Some(record) = self.next_record(first)? {
            if let Some(path) = self.path_of(record.root, dir, usize::MAX) {
                return Ok(Some(describe(record, path.get(1..).unwrap_or_default())));
            }
            first = SubvolumeId::of(record.root).0 + 1;
        }
        Ok(None)
    }

    /// Removes the record of a subvolume whose last inode has just been deleted.
    #[inline]
    pub(crate) fn drop_if_empty(&self, cx: &Context, id: SubvolumeId) -> Result<()> {
        if id.is_top() || self.store.scan(Tree::Durable, id.keys(), |_, _| Break(()))?.is_some() {
            return Ok(());
        }
        // The store may have room set aside for it.
        while !self.store.erase(cx, id.keyspace())? {}
        let mut transaction = Transaction::new(Need::Removal);
        transaction.delete(Tree::Durable, id.record_key());
        self.subvolumes.estimates.forget(id);
        self.store.apply(cx, &transaction)
    }

    #[inline]
    fn check_live(&self, ino: Ino) -> Result<()> {
        if self.is_in_live_subvolume(ino)? { Ok(()) } else { Err(Errno::ESTALE) }
    }

    #[inline]
    fn check_changeable(&self, ino: Ino) -> Result<()> {
        self.check_live(ino)?;
        if SubvolumeId::of(ino).is_read_only() { Err(Errno::EROFS) } else { Ok(()) }
    }

    #[inline(never)]
    fn build_and_name(&self, cx: &Context, dir: Ino, name: Name, contents: Contents) -> Result<()> {
        self.check_changeable(dir)?;
        self.directory(dir)?;
        let key = self.find(dir, name)?.vacant()?;
        let id = self
            .begin_subvolume(cx, matches!(contents, Contents::CopyOf(_, how) if how.read_only))?;
        let mut transaction = Transaction::new(Need::Growth);
        let (mut root, uuid) = match contents {
            Contents::Empty(new) => (self.new_inode_in(cx, &mut transaction, id, dir, new)?, None),
            Contents::CopyOf(source, how) => {
                self.check_live(source)?;
                let root = match self.is_root(source)? {
                    true => self.copy_whole(cx, source, id)?,
                    false => {
                        // The checksums that are copied may be of overwrites that are not durable yet.
                        // The other kind of copy ends with a checkpoint, which sees to that.
                        transaction.after_data();
                        self.copy_tree(cx, source, id)?
                    }
                };
                (Inode { parent: dir, ..root }, how.uuid)
            }
        };
        root.put(&mut transaction);
        root.entry().put(&mut transaction, key, name);
        let record = Record::new(cx, root.attr.ino);
        let record = Record { uuid: uuid.unwrap_or(record.uuid), ..record };
        record.put(&mut transaction);
        transaction.delete(Tree::Durable, id.dead_key());
        let _lock = self.locks.write(dir);
        self.change_dir(cx, &mut transaction, dir, 1)?;
        root.attr.generation ^= record.salt();
        self.apply_making(cx, &mut transaction, Some(&root.attr))
    }

    /// Takes an unused number, for a subvolume that counts as dead until it is named. Numbers go
    /// round, since a host may still have inodes of one that was deleted lately.
    #[inline(never)]
    fn begin_subvolume(&self, cx: &Context, read_only: bool) -> Result<SubvolumeId> {
        const NUMBERS: u64 = SubvolumeId::READ_ONLY;
        let read = |value: &[u8]| value.try_into().map_or(0, u64::from_le_bytes);
        let hint = self.store.get(Tree::Durable, NEXT_SUBVOLUME_KEY, read)?.unwrap_or(0) % NUMBERS;
        for number in (hint.max(1)..NUMBERS).chain(1..hint) {
            let id = SubvolumeId(if read_only { number | NUMBERS } else { number });
            let is_dead = self.store.get(Tree::Durable, id.dead_key(), |_| ())?.is_some();
            if !is_dead && self.record(id)?.is_none() && self.store.is_vacant(id.keyspace())? {
                let mut transaction = Transaction::new(Need::Growth);
                transaction.put(Tree::Durable, NEXT_SUBVOLUME_KEY, &(number + 1).to_le_bytes());
                transaction.put(Tree::Durable, id.dead_key(), &[]);
                return self.store.apply(cx, &transaction).map(|()| id);
            }
        }
        Err(Errno::ENOSPC)
    }

    fn next_record(&self, first: u64) -> Result<Option<Record>> {
        let keys = keys_from(0, kind::SUBVOLUME, first);
        let found = self
            .store
            .scan(Tree::Durable, keys, |key, value| Break(Record::decode(key, value).ok_or(key)))?;
        found.transpose().map_err(malformed)
    }

    /// Shows `visit` the root of each subvolume that has its name in this one.
    #[inline(never)]
    fn for_each_nested(
        &self,
        id: SubvolumeId,
        visit: &mut dyn FnMut(&Inode) -> Result<()>,
    ) -> Result<()> {
        let mut first = 0;
        while let Some(Record { root, .. }) = self.next_record(first)? {
            match self.inode(root) {
                Ok(root) if root.attr.nlink > 0 && SubvolumeId::of(root.parent) == id => {
                    visit(&root)?
                }
                Ok(_) | Err(Errno::ESTALE) => {}
                Err(errno) => return Err(errno),
            }
            first = SubvolumeId::of(root).0 + 1;
        }
        Ok(())
    }
}

fn describe(record: Record, path: &[u8]) -> Subvolume {
    let (id, mut it) = (SubvolumeId::of(record.root), Subvolume::default());
    (it.number, it.path, it.read_only) = (id.0, path.to_vec(), id.is_read_only());
    (it.uuid, it.created) = (record.uuid, record.created);
    it.limit_bytes = Some(record.limit_bytes).filter(|&bytes| bytes > 0);
    it
}
