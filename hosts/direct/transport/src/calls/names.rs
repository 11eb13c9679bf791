//! The calls by name, other than `open`.

use std::ops::ControlFlow;

use wappa::{Access, Attr, Errno, Features, FileType, Ino, Mode, Rename, RenameMode, posix};
use wappa_core::Reference;
use wappa_ring::handshake::HANDLES_DIR;
use wappa_ring::{Answer, Entry, Error, Examined, Place, Result};

use super::walk::Reached;
use super::{Call, Scratch, require};
use crate::paths::Dir;

/// A listing goes in parts, since the directory cannot change meanwhile.
const LISTING_BYTES: u32 = 32 << 10;
/// How many names of a directory are examined in one request.
const EXAMINED_NAMES: usize = 32;

impl<'a> Call<'a> {
    pub(super) fn stat(&mut self, at: Place) -> Result<Answer> {
        Ok(match self.examine(at)? {
            Ok(pin) => Answer::Found(pin.attr, self.name_lease(pin.attr.ino)),
            Err(dir) => Answer::Absent(self.name_lease(dir)),
        })
    }

    pub(super) fn access(&mut self, at: Place, rwx: u32) -> Result<()> {
        let wanted = Access::from_bits(rwx).ok_or(Error::Declined)?;
        let Reference { attr, .. } = &self.examine(at)?.map_err(|_| Errno::ENOENT)?;
        // Only the kernel knows whether the mount is `noexec`.
        let is_plain =
            attr.mode.file_type() == FileType::Regular && !wanted.contains(Access::EXECUTE);
        require(is_plain || attr.mode.is_dir())?;
        if wanted.contains(Access::WRITE) {
            self.check_change(attr)?;
        }
        self.check_access(attr, wanted)
    }

    pub(super) fn examine(&mut self, at: Place) -> Result<Reached<Reference<'a>>> {
        if !(at.path == b"." || at.path.ends_with(b"/") || at.path.ends_with(b"/.")) {
            return Ok(match self.walk_to_name(at)? {
                Ok((dir, name)) => self.request.lookup(dir.attr.ino, name)?.ok_or(dir.attr.ino),
                Err(lacking) => Err(lacking),
            });
        }
        Ok(match self.walk(at)? {
            Ok(dir) => Ok(self.request.refer_to(self.fs.getattr(self.cx, dir.attr.ino)?)),
            Err(lacking) => Err(lacking),
        })
    }

    pub(super) fn list(
        &mut self,
        at: Place,
        position: u64,
        scratch: &mut Scratch,
    ) -> Result<Answer> {
        let dir = self.walk(at)?.map_err(|_| Errno::ENOENT)?.attr;
        self.check_access(&dir, Access::READ)?;
        self.check_unwatched(dir.ino)?;
        let (buffer, mut len, mut is_last) = (scratch.buffer(LISTING_BYTES)?, 0, true);
        self.request.open_and_list(dir.ino, position, &mut |name, ino, file_type, next| {
            let entry = Entry { name, ino: ino.0, file_type, next };
            match postcard::to_slice(&entry, &mut buffer[len..]) {
                Ok(bytes) => len += bytes.len(),
                Err(_) => is_last = false,
            }
            if is_last { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })?;
        if position == 0 && self.client.peer.may_write {
            self.request.note_access(dir.ino, true);
        }
        self.client.ring.data(self.ticket.slot).copy_from(0, &buffer[..len]);
        Ok(Answer::Listed { dir: dir.ino.0, len: len as u32, is_last })
    }

    /// Gives only what comes with a lease, and nothing if the caller may not list the directory.
    pub(super) fn examine_entries(
        &mut self,
        at: Place,
        position: u64,
        scratch: &mut Scratch,
    ) -> Result<Answer> {
        let dir = self.walk(at)?.map_err(|_| Errno::ENOENT)?.attr;
        // Unless inode numbers last, one from a listing may mean nothing.
        if !self.is_steady()
            || !self.request.has(Features::EXPORT)
            || self.check_access(&dir, Access::READ | Access::EXECUTE).is_err()
        {
            return Ok(Answer::Examined { len: 0, next: None });
        }
        let (mut entries, mut next) = (Vec::with_capacity(EXAMINED_NAMES), None);
        self.request.open_and_list(dir.ino, position, &mut |name, ino, _, after| {
            let is_hidden = dir.ino == Ino::ROOT && name == HANDLES_DIR.as_bytes();
            if !is_hidden && !matches!(name, b"." | b"..") {
                entries.push((name.to_vec(), ino));
            }
            next = (entries.len() == EXAMINED_NAMES).then_some(after);
            next.map_or(ControlFlow::Continue(()), |_| ControlFlow::Break(()))
        })?;
        let (buffer, mut len) = (scratch.buffer(LISTING_BYTES)?, 0);
        for (name, ino) in &entries {
            // An inode that has lost this name since the listing gets no lease.
            if let Ok(Reference { attr, .. }) = self.request.lookup_number(*ino)
                && let Some(lease) = self.lease(*ino)
                && let Ok(bytes) =
                    postcard::to_slice(&Examined { name, attr, lease }, &mut buffer[len..])
            {
                len += bytes.len();
            }
        }
        self.client.ring.data(self.ticket.slot).copy_from(0, &buffer[..len]);
        Ok(Answer::Examined { len: len as u32, next })
    }

    pub(super) fn mkdir(&mut self, at: Place, mode: u16, umask: u16) -> Result<()> {
        let (dir, name) = self.walk_to_change(at)?;
        let mode = Mode::new(FileType::Directory, mode & 0o1777);
        let new = self.rules(dir.features).new_inode(&dir.attr, mode, umask)?;
        self.lock_directories(&dir, &dir)?;
        Ok(self.request.make(&dir.attr, name, &new, b"").map(drop)?)
    }

    pub(super) fn unlink(&mut self, at: Place) -> Result<()> {
        let (dir, name) = self.walk_to_change(at)?;
        self.lock_directories(&dir, &dir)?;
        self.request.remove(&dir.attr, name, false, |victim| self.claim_name(&dir, victim))
    }

    pub(super) fn rename(&mut self, from: Place, to: Place, no_replace: bool) -> Result<()> {
        let ((source, from), (target, to)) = (self.walk_to_change(from)?, self.walk_to_change(to)?);
        let mut rename = Rename::new(source.attr.ino, from, target.attr.ino, to);
        if no_replace {
            rename.mode = RenameMode::NoReplace;
        }
        self.lock_directories(&source, &target)?;
        // An earlier attempt has found the name free, and may have given it to a copy.
        let must_be_free = no_replace && !self.request.is_resumed();
        let admit = |moved: &Attr, displaced: Option<&Attr>| {
            match displaced {
                Some(_) if must_be_free => return Err(Errno::EEXIST.into()),
                Some(displaced) if displaced.ino == moved.ino => return Err(Error::Declined),
                Some(displaced) => self.claim_name(&target, displaced)?,
                None => {}
            }
            self.claim_name(&source, moved)
        };
        self.request.rename(&rename, [&source.attr, &target.attr], admit).map(drop)
    }

    /// The two may be the same.
    pub(super) fn lock_directories(&self, first: &Dir, second: &Dir) -> Result<()> {
        let [first, second] = [first.attr.ino, second.attr.ino];
        self.request.lock_directories(first, second);
        require(!self.transport.yielded.has_any_of(&[first, second]))
    }

    /// Checks and locks an inode that is to lose its name in `dir`.
    fn claim_name(&self, dir: &Dir, inode: &Attr) -> Result<()> {
        self.check_change(inode)?;
        require(
            !inode.mode.is_dir() && posix::sticky_permits(&dir.attr, inode, self.cx.caller().uid),
        )?;
        let (is_known_to_kernel, pins) = self.request.holders(inode.ino);
        require(!is_known_to_kernel && self.request.try_lock(inode.ino))?;
        if pins > 1 {
            self.transport.close_parked(&self.request, inode.ino);
        }
        Ok(())
    }
}
