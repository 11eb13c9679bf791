//! The calls by name, other than `open`.
//!
//! An attempt that [follows one that had begun](wappa_fuse::Visit::earlier) comes before any other
//! request, so the names tell it whether the work is done.

use std::ops::ControlFlow;

use wappa::{Access, Attr, Errno, FileType, Ino, Mode, Rename, RenameMode, posix};
use wappa_fuse::Pin;
use wappa_ring::{Answer, Entry, Error, Place, Result};

use super::walk::Reached;
use super::{Call, Desk, require};
use crate::paths::Dir;
use crate::turns::MOVES;

/// A listing goes in parts, since the directory cannot change meanwhile.
const LISTING_BYTES: u32 = 32 << 10;

impl<'a> Call<'a> {
    pub(super) fn stat(&mut self, at: Place) -> Result<Answer> {
        Ok(match self.examine(at)? {
            Ok(pin) => Answer::Found(pin.attr, self.lease(pin.attr.ino)),
            Err(dir) => Answer::Absent(self.lease(dir)),
        })
    }

    pub(super) fn access(&mut self, at: Place, rwx: u32) -> Result<()> {
        let wanted = Access::from_bits(rwx).ok_or(Error::Declined)?;
        let Pin { attr, .. } = &self.examine(at)?.map_err(|_| Errno::ENOENT)?;
        // Only the kernel knows whether the mount is `noexec`.
        let is_plain =
            attr.mode.file_type() == FileType::Regular && !wanted.contains(Access::EXECUTE);
        require(is_plain || attr.mode.is_dir())?;
        if wanted.contains(Access::WRITE) {
            self.check_change(attr)?;
        }
        self.check_access(attr, wanted)
    }

    pub(super) fn examine(&mut self, at: Place) -> Result<Reached<Pin<'a>>> {
        if !(at.path == b"." || at.path.ends_with(b"/") || at.path.ends_with(b"/.")) {
            return Ok(match self.walk_to_name(at)? {
                Ok((dir, name)) => self.look(&dir, name)?.ok_or(dir.attr.ino),
                Err(lacking) => Err(lacking),
            });
        }
        Ok(match self.walk(at)? {
            Ok(dir) => Ok(self.visit.pin(self.fs.getattr(self.cx, dir.attr.ino)?)),
            Err(lacking) => Err(lacking),
        })
    }

    pub(super) fn list(&mut self, at: Place, position: u64, desk: &mut Desk) -> Result<Answer> {
        let dir = self.walk(at)?.map_err(|_| Errno::ENOENT)?.attr;
        self.check_access(&dir, Access::READ)?;
        self.check_unwatched(dir.ino)?;
        let (buffer, mut len, mut is_last) = (desk.buffer(LISTING_BYTES)?, 0, true);
        let _turn = self.door.turns.read(dir.ino);
        let handle = self.fs.opendir(self.cx, dir.ino)?;
        let listed =
            self.visit.list(dir.ino, handle, position, &mut |name, ino, file_type, next| {
                let entry = Entry { name, ino: ino.0, file_type, next };
                match postcard::to_slice(&entry, &mut buffer[len..]) {
                    Ok(bytes) => len += bytes.len(),
                    Err(_) => is_last = false,
                }
                if is_last { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
            });
        self.fs.releasedir(self.cx, dir.ino, handle);
        listed?;
        if position == 0 && self.client.peer.may_write {
            self.visit.note_access(dir.ino, true);
        }
        self.client.ring.data(self.ticket.slot).copy_from(0, &buffer[..len]);
        Ok(Answer::Listed { dir: dir.ino.0, len: len as u32, is_last })
    }

    pub(super) fn mkdir(&mut self, at: Place, mode: u16, umask: u16) -> Result<()> {
        let (dir, name) = self.walk_to_change(at)?;
        let new = self.rules(dir.features).new_inode(
            &dir.attr,
            Mode::new(FileType::Directory, mode & 0o1777),
            umask,
        )?;
        self.take_dirs(&[dir.attr.ino])?;
        match self.fs.mkdir(self.cx, dir.attr.ino, name, &new) {
            Err(Errno::EEXIST) if self.visit.earlier().is_some() => Ok(()),
            // Dropping the pin has it forgotten.
            made => Ok(made.map(|attr| drop(self.visit.pin(attr)))?),
        }
    }

    pub(super) fn unlink(&mut self, at: Place) -> Result<()> {
        let (dir, name) = self.walk_to_change(at)?;
        self.take_dirs(&[dir.attr.ino])?;
        let Some(victim) = self.find(&dir, name)? else { return self.unless_done() };
        self.claim_name(&dir, &victim.attr)?;
        self.ending_with(Some(victim), || self.fs.unlink(self.cx, dir.attr.ino, name))
    }

    pub(super) fn rename(&mut self, from: Place, to: Place, no_replace: bool) -> Result<()> {
        let ((source, from), (target, to)) = (self.walk_to_change(from)?, self.walk_to_change(to)?);
        let mut rename = Rename::new(source.attr.ino, from, target.attr.ino, to);
        let inodes = [rename.from_dir, rename.to_dir, MOVES];
        let count = if rename.from_dir == rename.to_dir { 1 } else { inodes.len() };
        self.take_dirs(&inodes[..count])?;

        let Some(moved) = self.find(&source, from)? else { return self.unless_done() };
        let displaced = self.find(&target, to)?;
        match &displaced {
            Some(_) if no_replace => return Err(Errno::EEXIST.into()),
            Some(displaced) if displaced.attr.ino == moved.attr.ino => return Err(Error::Declined),
            Some(displaced) => self.claim_name(&target, &displaced.attr)?,
            None if no_replace => rename.mode = RenameMode::NoReplace,
            None => {}
        }
        self.claim_name(&source, &moved.attr)?;
        self.ending_with(displaced, || self.fs.rename(self.cx, &rename))
    }

    /// Takes their turns.
    pub(super) fn take_dirs(&mut self, dirs: &[Ino]) -> Result<()> {
        self.held.change = Some(self.door.turns.change(dirs));
        require(!self.door.turns.is_any_ceded(dirs))
    }

    /// The outcome of a request whose name is not there.
    fn unless_done(&self) -> Result<()> {
        self.visit.earlier().map(drop).ok_or(Errno::ENOENT.into())
    }

    /// Takes the turn of an inode that is to lose its name in `dir`.
    fn claim_name(&mut self, dir: &Dir, inode: &Attr) -> Result<()> {
        self.check_change(inode)?;
        require(
            !inode.mode.is_dir() && posix::sticky_permits(&dir.attr, inode, self.cx.caller().uid),
        )?;
        let (is_known_to_kernel, pins) = self.visit.holders(inode.ino);
        require(
            !is_known_to_kernel
                && self.held.change.as_mut().is_some_and(|it| it.try_add(inode.ino)),
        )?;
        if pins > 1 {
            self.door.close_parked(&self.visit, inode.ino);
        }
        Ok(())
    }

    /// Makes a change by which `victim` may die.
    fn ending_with(
        &self,
        victim: Option<Pin>,
        change: impl FnOnce() -> wappa::Result<()>,
    ) -> Result<()> {
        let Some(victim) = victim else { return Ok(change()?) };
        Ok(self.visit.letting_go(victim.attr.ino, || {
            let _victim = victim;
            change()
        })?)
    }
}
