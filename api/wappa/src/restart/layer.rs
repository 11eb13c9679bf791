//! The calls that change the table, or that return the file system's own numbers and handles.

use alloc::vec::Vec;
use core::mem;
use core::ops::ControlFlow;

use super::Saved;
use super::records::PendingRename;
use super::table::{OpenFile, Table};
use super::translated::Translated;
use crate::sync::{Condvar, Mutex, MutexGuard};
use crate::{
    Attr, Context, DirEntry, Errno, Failure, FileSystem, Handle, Handover, Ino, Layer, Mount, Name,
    NewInode, OpenFlags, Rename, RenameMode, Result, SetAttr,
};

const FORGET_BUCKETS: usize = 64;

pub struct Restartable {
    base: Translated,
    hands_over: bool,
    /// Taken after the table's lock.
    forgets: Mutex<Forgets>,
    forget_ended: Condvar,
}

/// The host keeps a lookup from overlapping a `forget` of the same number. But the file system may
/// hear of a `forget` later, or under another number, so this does the same for its own numbers.
struct Forgets {
    running: Vec<Ino>,
    /// How many have ended.
    clock: u64,
    /// The clock at the end of the last one, for each remainder of a number.
    last: Vec<u64>,
}

impl Restartable {
    pub fn new(base: Translated, hands_over: bool) -> Restartable {
        let forgets =
            Forgets { running: Vec::new(), clock: 0, last: alloc::vec![0; FORGET_BUCKETS] };
        Restartable { base, hands_over, forgets: forgets.into(), forget_ended: Condvar::new() }
    }

    /// Finds out whether a dead server had made a rename.
    pub fn settle(&self, cx: &Context, rename: &PendingRename) {
        let (dir, name) = &rename.from;
        let found = Name::new(name).and_then(|name| self.base.lookup(cx, *dir, name));
        let mut table = self.table();
        let is_done = match (found, rename.swapped) {
            (Ok(attr), Some(swapped)) => table.old_number(swapped) == Some(attr.ino),
            (found, _) => found == Err(Errno::ENOENT),
        };
        table.end_rename(rename, is_done);
    }

    fn table(&self) -> MutexGuard<'_, Table> {
        self.base.table.lock()
    }

    /// Enters an inode that has just been made or named.
    #[inline(never)]
    fn enter(&self, place: Option<(Ino, Name)>, attr: Attr) -> Result<Attr> {
        if self.base.numbers_last {
            return Ok(attr);
        }
        let mut table = self.table();
        let ino = table.enter(&attr)?;
        place.into_iter().for_each(|(dir, name)| table.link(dir, name.as_bytes(), ino));
        Ok(Attr { ino, ..attr })
    }

    /// Enters what a lookup has found, unless the file system may have forgotten it since `clock`.
    #[inline(never)]
    fn enter_found(&self, dir: Ino, name: &[u8], attr: &Attr, clock: u64) -> Result<Option<Ino>> {
        let mut table = self.table();
        let mut forgets = self.forgets.lock();
        if forgets.running.contains(&attr.ino) {
            drop(table);
            self.forget_ended.wait(&mut forgets);
            return Ok(None);
        }
        let is_doubtful = forgets.last[attr.ino.0 as usize % FORGET_BUCKETS] > clock;
        if is_doubtful && table.host_number(attr.ino).is_none() {
            return Ok(None);
        }
        drop(forgets);
        table.child(dir, name).map(|earlier| table.recognize(earlier, attr)).transpose()?;
        let ino = table.enter(attr)?;
        table.link(dir, name, ino);
        Ok(Some(ino))
    }

    /// Finds what has a name again, and opens its files, while it still has that name.
    fn secure(&self, cx: &Context, dir: Ino, name: Name) -> Option<Ino> {
        let has_to_ask = self.base.numbers_last && self.table().has_unopened();
        let ino = match has_to_ask {
            true => self.base.lookup(cx, dir, name).ok()?.ino,
            false => self.table().child(dir, name.as_bytes())?,
        };
        let _ = self.base.own_number(cx, ino);
        self.reopen_files(cx, ino);
        Some(ino)
    }

    fn reopen_files(&self, cx: &Context, ino: Ino) {
        let unopened = self.table().unopened(ino);
        unopened.into_iter().for_each(|handle| _ = self.base.own_handle(cx, handle));
    }

    fn remove(
        &self,
        cx: &Context,
        dir: Ino,
        name: Name,
        call: impl Fn() -> Result<()>,
    ) -> Result<()> {
        self.secure(cx, dir, name);
        call().inspect(|()| self.table().unlink(dir, name.as_bytes()))
    }

    fn opened(
        &self,
        cx: &Context,
        ino: Ino,
        flags: Option<OpenFlags>,
        own: Handle,
    ) -> Result<Handle> {
        let file = OpenFile { ino, flags, own: Some(own) };
        let handle = self.table().open(file);
        handle.inspect_err(|_| self.base.close(cx, file))
    }

    fn close(&self, cx: &Context, handle: Handle) {
        let file = self.table().close(handle);
        file.into_iter().for_each(|file| self.base.close(cx, file));
    }
}

impl Layer for Restartable {
    type Base = Translated;

    const FORWARDS_ALL: bool = true;

    fn wrap(_: &Context, _: &Mount, base: Translated) -> Result<Self, Failure> {
        Ok(Restartable::new(base, false))
    }

    fn base(&self) -> &Translated {
        &self.base
    }

    fn hand_over(&self, cx: &Context, handover: &mut Handover) -> Result<(), Failure> {
        if self.hands_over {
            self.base.hand_over(cx, handover)?;
        }
        let mut table = self.table();
        let saved =
            Saved { has_own_state: self.hands_over, entries: mem::take(&mut table.entries) };
        let outcome = handover.put(&saved);
        table.entries = saved.entries;
        outcome
    }

    fn getattr(&self, cx: &Context, ino: Ino) -> Result<Attr> {
        self.base.getattr(cx, ino).map(|attr| Attr { ino, ..attr })
    }

    fn setattr(&self, cx: &Context, ino: Ino, changes: &SetAttr) -> Result<Attr> {
        self.base.setattr(cx, ino, changes).map(|attr| Attr { ino, ..attr })
    }

    fn parent(&self, cx: &Context, ino: Ino) -> Result<Ino> {
        self.base.parent(cx, ino).map(|own| self.table().host_number(own).unwrap_or(own))
    }

    fn lookup(&self, cx: &Context, dir: Ino, name: Name) -> Result<Attr> {
        if self.base.numbers_last {
            return self.base.lookup(cx, dir, name);
        }
        loop {
            let clock = self.forgets.lock().clock;
            let attr = self.base.lookup(cx, dir, name).inspect_err(|&errno| {
                if errno == Errno::ENOENT {
                    self.table().unlink(dir, name.as_bytes());
                }
            })?;
            // This may be another name of an inode from before the restart.
            let is_other_name = {
                let table = self.table();
                table.old_number(attr.ino).is_some() && table.child(dir, name.as_bytes()).is_none()
            };
            if is_other_name {
                let _ = self.base.own_number(&cx.without_parking(), attr.ino);
            }
            if let Some(ino) = self.enter_found(dir, name.as_bytes(), &attr, clock)? {
                return Ok(Attr { ino, ..attr });
            }
        }
    }

    fn forget(&self, cx: &Context, ino: Ino) {
        if self.base.numbers_last {
            return self.base.forget(cx, ino);
        }
        let mut table = self.table();
        // The file system may be keeping such an inode for us.
        if table.old_number(ino).is_some() && table.is_nameless(ino) {
            let _ = MutexGuard::unlocked(&mut table, || self.base.own_number(cx, ino));
        }
        let forgotten = table.forget(ino);
        self.forgets.lock().running.extend(&forgotten);
        drop(table);
        for own in forgotten {
            self.base.fs.forget(cx, own);
            let forgets = &mut *self.forgets.lock();
            forgets.running.retain(|&other| other != own);
            forgets.clock += 1;
            forgets.last[own.0 as usize % FORGET_BUCKETS] = forgets.clock;
            self.forget_ended.notify_all();
        }
    }

    fn readdir(
        &self,
        cx: &Context,
        dir: Ino,
        handle: Handle,
        position: u64,
        emit: &mut dyn FnMut(DirEntry) -> ControlFlow<()>,
    ) -> Result<()> {
        self.base.readdir(cx, dir, handle, position, &mut |entry| {
            let table = self.table();
            let unfound = || {
                table.child(dir, entry.name.as_bytes()).filter(|&it| table.old_number(it).is_some())
            };
            let ino = table.host_number(entry.ino).or_else(unfound).unwrap_or(entry.ino);
            drop(table);
            emit(DirEntry { ino, ..entry })
        })
    }

    fn mknod(&self, cx: &Context, dir: Ino, name: Name, new: &NewInode) -> Result<Attr> {
        self.enter(Some((dir, name)), self.base.mknod(cx, dir, name, new)?)
    }

    fn mkdir(&self, cx: &Context, dir: Ino, name: Name, new: &NewInode) -> Result<Attr> {
        self.enter(Some((dir, name)), self.base.mkdir(cx, dir, name, new)?)
    }

    fn symlink(
        &self,
        cx: &Context,
        dir: Ino,
        name: Name,
        new: &NewInode,
        target: &[u8],
    ) -> Result<Attr> {
        self.enter(Some((dir, name)), self.base.symlink(cx, dir, name, new, target)?)
    }

    fn create(
        &self,
        cx: &Context,
        dir: Ino,
        name: Name,
        new: &NewInode,
        flags: OpenFlags,
    ) -> Result<(Attr, Handle)> {
        let (attr, own) = self.base.create(cx, dir, name, new, flags)?;
        let attr = self.enter(Some((dir, name)), attr)?;
        Ok((attr, self.opened(cx, attr.ino, Some(flags), own)?))
    }

    fn tmpfile(&self, cx: &Context, dir: Ino, new: &NewInode) -> Result<Attr> {
        self.enter(None, self.base.tmpfile(cx, dir, new)?)
    }

    fn link(&self, cx: &Context, ino: Ino, dir: Ino, name: Name) -> Result<Attr> {
        self.enter(Some((dir, name)), self.base.link(cx, ino, dir, name)?)
    }

    fn unlink(&self, cx: &Context, dir: Ino, name: Name) -> Result<()> {
        self.remove(cx, dir, name, || self.base.unlink(cx, dir, name))
    }

    fn rmdir(&self, cx: &Context, dir: Ino, name: Name) -> Result<()> {
        self.remove(cx, dir, name, || self.base.rmdir(cx, dir, name))
    }

    fn rename(&self, cx: &Context, rename: &Rename) -> Result<()> {
        let Rename { from_dir, from, to_dir, to, mode, .. } = *rename;
        let mut own = rename.clone();
        own.from_dir = self.base.own_number(cx, from_dir)?;
        own.to_dir = self.base.own_number(cx, to_dir)?;
        let (moved, displaced) = (self.secure(cx, from_dir, from), self.secure(cx, to_dir, to));
        let pending = PendingRename {
            from: (from_dir, from.as_bytes().into()),
            to: (to_dir, to.as_bytes().into()),
            moved,
            swapped: displaced.filter(|_| mode == RenameMode::Exchange),
        };
        self.table().begin_rename(&pending)?;
        Translated::mark_request(cx);
        let outcome = self.base.fs.rename(cx, &own);
        self.table().end_rename(&pending, outcome.is_ok() && !self.base.numbers_last);
        outcome
    }

    /// Those who had the file open before come first, in case an open is exclusive.
    fn open(&self, cx: &Context, ino: Ino, flags: OpenFlags) -> Result<Handle> {
        self.reopen_files(&cx.without_parking(), ino);
        self.opened(cx, ino, Some(flags), self.base.open(cx, ino, flags)?)
    }

    fn opendir(&self, cx: &Context, dir: Ino) -> Result<Handle> {
        self.opened(cx, dir, None, self.base.opendir(cx, dir)?)
    }

    fn release(&self, cx: &Context, _: Ino, handle: Handle, _: OpenFlags) {
        self.close(cx, handle);
    }

    fn releasedir(&self, cx: &Context, _: Ino, handle: Handle) {
        self.close(cx, handle);
    }
}
