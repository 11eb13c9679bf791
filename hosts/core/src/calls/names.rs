//! Linking, removing and moving names.
//!
//! `remove` and `rename` show the transport what they have found, through `admit`, before they
//! change it. It may be asked more than once, and it may lock those inodes itself.

use wappa::{Attr, Errno, Ino, Name, Rename, Result, posix};

use crate::inode_locks::RENAME_LOCK;
use crate::{Reference, Request};

/// What each of some names stands for.
type Entries<'a, const N: usize> = [Option<Reference<'a>>; N];

impl<'a> Request<'a> {
    /// Gives an inode another name.
    pub fn link(&self, ino: Ino, dir: Ino, name: Name) -> Result<Reference<'a>> {
        self.lock(&[dir, if self.core.policy.is_shared { ino } else { dir }]);
        let parent = self.getattr(dir)?;
        posix::may_extend(&parent)?;
        posix::may_alter(&self.getattr(ino)?)?;
        let linked = match self.made_earlier(dir, name) {
            Some(attr) => attr,
            None => self.fs.link(self.cx, ino, dir, name)?,
        };
        self.finish_change(&parent)?;
        Ok(self.refer_to(linked))
    }

    /// Removes a name, by `rmdir` if `is_dir` and otherwise by `unlink`.
    #[inline]
    pub fn remove<E: From<Errno>>(
        &self,
        dir: &Attr,
        name: Name,
        is_dir: bool,
        admit: impl Fn(&Attr) -> Result<(), E>,
    ) -> Result<(), E> {
        let admit = |[victim]: &Entries<1>| victim.as_ref().map_or(Ok(()), |it| admit(&it.attr));
        match self.lock_entries([(dir.ino, name)], admit)? {
            [Some(victim)] => {
                posix::may_remove(dir, &victim.attr)?;
                victim.drop_after(|| match is_dir {
                    true => self.fs.rmdir(self.cx, dir.ino, name),
                    false => self.fs.unlink(self.cx, dir.ino, name),
                })?;
            }
            [None] if self.is_resumed() => {}
            [None] => return Err(Errno::ENOENT.into()),
        }
        Ok(self.finish_change(dir)?)
    }

    /// Moves a name from the directory `from` to `to`. `admit` gets what is moved, and what has the
    /// new name. So does the caller, though perhaps swapped.
    #[inline]
    pub fn rename<E: From<Errno>>(
        &self,
        rename: &Rename,
        [from, to]: [&Attr; 2],
        admit: impl Fn(&Attr, Option<&Attr>) -> Result<(), E>,
    ) -> Result<[Option<Attr>; 2], E> {
        // The note is the number of what had the old name.
        let is_pending = |it: &&Reference| {
            self.note_from_last_attempt().is_none_or(|note| note == it.attr.ino.0)
        };
        let check = |[moved, displaced]: &Entries<2>| {
            let Some(moved) = moved.as_ref().filter(is_pending) else { return Ok(()) };
            let displaced = displaced.as_ref().map(|it| &it.attr);
            admit(&moved.attr, displaced)?;
            posix::may_remove(from, &moved.attr)?;
            Ok(displaced.map_or(posix::may_extend(to), |it| posix::may_remove(to, it))?)
        };
        let names = [(from.ino, rename.from), (to.ino, rename.to)];
        let [moved, displaced] = self.lock_entries::<2, E>(names, check)?;
        let found = [&moved, &displaced].map(|it| it.as_ref().map(|it| it.attr));
        if let Some(moved) = moved.as_ref().filter(is_pending) {
            self.leave_note(moved.attr.ino.0);
            let change = || self.fs.rename(self.cx, rename);
            displaced.map_or_else(change, |displaced| displaced.drop_after(change))?;
        } else if !self.is_resumed() {
            return Err(Errno::ENOENT.into());
        }
        if to.ino != from.ino {
            self.finish_change(to)?;
        }
        self.finish_change(from)?;
        Ok(found)
    }

    /// Locks the directories of one or two names.
    #[inline]
    pub fn lock_directories(&self, first: Ino, second: Ino) {
        match first == second {
            true => self.lock(&[first]),
            false => self.lock(&[first, second, RENAME_LOCK]),
        }
    }

    /// Locks the directories of some names and, if the first name exists, the inodes that have them.
    ///
    /// Which inodes those are is known only under the first locks, so the others are merely tried.
    /// If that fails, it releases everything, waits for all the locks in order, and looks again.
    #[inline]
    fn lock_entries<const N: usize, E: From<Errno>>(
        &self,
        names: [(Ino, Name); N],
        admit: impl Fn(&Entries<N>) -> Result<(), E>,
    ) -> Result<Entries<'a, N>, E> {
        let (first, last, is_shared) = (names[0].0, names[N - 1].0, self.core.policy.is_shared);
        let mut has_paths = false;
        self.lock_directories(first, last);
        loop {
            let mut entries = [const { None }; N];
            for (entry, (dir, name)) in entries.iter_mut().zip(names) {
                *entry = self.find_entry(dir, name)?;
            }
            if entries[0].is_none() {
                return Ok(entries);
            }
            admit(&entries)?;
            // Without sharing, the VFS has locked them, but a directory has readers that it ignores.
            let found = entries.iter().flatten().map(|it| &it.attr);
            let inodes = found.filter(|it| is_shared || it.mode.is_dir());
            let needs_paths = is_shared && inodes.clone().any(|it| it.mode.is_dir());
            if (has_paths || !needs_paths) && inodes.clone().all(|it| self.try_lock(it.ino)) {
                return Ok(entries);
            }
            let mut all: Vec<Ino> = inodes.map(|it| it.ino).collect();
            all.push(first);
            all.extend((first != last).then_some([last, RENAME_LOCK]).iter().flatten());
            self.attempt.unlock();
            has_paths = needs_paths;
            if needs_paths {
                self.lock_paths();
            }
            self.lock(&all);
        }
    }

    /// Makes a change of names durable, if the mount or the directory asks for that.
    #[inline]
    pub(super) fn finish_change(&self, dir: &Attr) -> Result<()> {
        self.rules().finish_change(dir, self.core.policy.syncs_directories())
    }
}
