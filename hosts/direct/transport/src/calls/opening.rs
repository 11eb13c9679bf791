//! Opening, making and closing regular files.

use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::OFlags;
use wappa::{Attr, Errno, Features, FileType, Handle, Mode, Name, OpenFlags};
use wappa_core::{Reference, Request, open_flags};
use wappa_ring::{Answer, Error, Place, Result};

use super::{Call, require};
use crate::handles::Opened;
use crate::paths::Dir;

/// What may go with `O_DIRECTORY`.
const FOR_DIRECTORY: OFlags = OFlags::DIRECTORY
    .union(OFlags::NOFOLLOW)
    .union(OFlags::NONBLOCK)
    .union(OFlags::NOCTTY)
    .union(OFlags::CLOEXEC)
    .union(OFlags::LARGEFILE);

/// The client sees to `O_APPEND` and `O_SYNC`.
const KNOWN: OFlags = FOR_DIRECTORY
    .union(OFlags::WRONLY)
    .union(OFlags::RDWR)
    .union(OFlags::CREATE)
    .union(OFlags::EXCL)
    .union(OFlags::TRUNC)
    .union(OFlags::APPEND)
    .union(OFlags::DIRECT)
    .union(OFlags::SYNC)
    .union(OFlags::DSYNC)
    .union(OFlags::NOATIME);

const STICKY: u16 = 0o1000;
/// What an attempt notes before it makes the file.
const MAKING: u64 = 1;

impl<'a> Call<'a> {
    pub(super) fn open(
        &mut self,
        at: Place,
        number: u32,
        flags: u32,
        mode: u16,
        umask: u16,
    ) -> Result<Answer> {
        let (how, flags) = (OFlags::from_bits_retain(flags), open_flags(flags));
        require(KNOWN.contains(how) && !how.contains(OFlags::WRONLY | OFlags::RDWR))?;
        if let Some(file) =
            self.request.attempt.is_resent().then(|| self.client.handle(number)).flatten()
        {
            let attr = self.fs.getattr(self.cx, file.ino)?;
            return Ok(Answer::Opened { attr, lease: None, may_park: false });
        }
        let key = self.client.vacant_key(number)?;
        require(self.transport.handle_table.has_room())?;
        if how.contains(OFlags::DIRECTORY) {
            require(FOR_DIRECTORY.contains(how))?;
            return self.open_directory(at, key);
        }
        // Only FUSE knows of uncached files and of `poll`.
        require(!self.request.has(Features::OPEN_FILES))?;
        let (dir, name) = match self.walk_to_name(at)? {
            Ok(found) => found,
            Err(lacking) => return Ok(Answer::Absent(self.lease(lacking))),
        };
        require(!self.transport.watches.has(dir.attr.ino))?;
        let (pin, handle) = if how.contains(OFlags::CREATE) {
            self.lock_directories(&dir, &dir)?;
            self.make_or_open(&dir, name, how, Mode::new(FileType::Regular, mode), umask)?
        } else if let Some(pin) = self.request.lookup(dir.attr.ino, name)? {
            self.open_found(pin, how)?
        } else {
            return Ok(Answer::Absent(self.lease(dir.attr.ino)));
        };

        let file = Opened::new(key, pin.attr.ino, handle, flags, how.contains(OFlags::NOATIME));
        if let Err(file) = self.transport.add_handle(self.client, file) {
            file.release(self.fs, self.cx);
            return Err(Errno::ENOMEM.into());
        }
        let attr = pin.keep();
        let may_park = !self.request.has(Features::ACCESS) && !self.request.has(Features::FLUSH);
        // A file that is opened for writing may change when it is flushed.
        let may_lease = !flags.contains(OpenFlags::WRITE) || !self.request.has(Features::FLUSH);
        let lease = may_lease.then(|| self.lease(attr.ino)).flatten();
        Ok(Answer::Opened { attr, lease, may_park })
    }

    fn make_or_open(
        &mut self,
        dir: &Dir,
        name: Name,
        how: OFlags,
        mode: Mode,
        umask: u16,
    ) -> Result<(Reference<'a>, Handle)> {
        let (flags, uid) = (open_flags(how.bits()), self.cx.caller().uid);
        let is_own = |file: &Attr| file.uid == uid && file.mode.file_type() == FileType::Regular;
        // Most are new, and the file system looks for the name anyway.
        if self.check_dir_change(dir).is_ok() && mode.permissions() & !0o777 == 0 {
            let new = self.rules(dir.features).new_inode(&dir.attr, mode, umask)?;
            // A client can change its request meanwhile, but gains nothing on a file of its own.
            let is_ours = |file: &Attr| {
                self.request.note_from_last_attempt() == Some(MAKING)
                    && is_own(file)
                    && self.check_change(file).is_ok()
            };
            self.request.leave_note(MAKING);
            match self.request.create(&dir.attr, name, &new, flags, is_ours) {
                Ok(made) => {
                    // Nobody can find the file while its directory is locked.
                    self.since = self.transport.leases.now();
                    return Ok(made);
                }
                Err(Errno::EEXIST) => self.request.leave_note(0),
                Err(_) => return Err(Error::Declined),
            }
        }
        let pin = self.request.lookup(dir.attr.ino, name)?.ok_or(Error::Declined)?;
        if how.contains(OFlags::EXCL) {
            return Err(Errno::EEXIST.into());
        }
        // The kernel may be set to protect others' files there.
        require(is_own(&pin.attr) || dir.attr.mode.permissions() & STICKY == 0)?;
        self.open_found(pin, how)
    }

    fn open_found(
        &mut self,
        mut pin: Reference<'a>,
        how: OFlags,
    ) -> Result<(Reference<'a>, Handle)> {
        let (ino, flags) = (pin.attr.ino, open_flags(how.bits()));
        require(
            pin.attr.mode.file_type() == FileType::Regular && !self.transport.watches.has(ino),
        )?;
        require(!how.contains(OFlags::NOATIME) || pin.attr.uid == self.cx.caller().uid)?;
        self.check_access(&pin.attr, Request::access_of(flags))?;
        if flags.contains(OpenFlags::WRITE) {
            self.begin_data_change(&pin.attr)?;
        } else {
            require(
                !how.contains(OFlags::TRUNC) && !self.request.core.open_files.has_writers(ino),
            )?;
        }
        if how.contains(OFlags::TRUNC) {
            match self.request.holds_inode_lock() {
                true => require(self.request.try_lock(ino))?,
                false => self.request.lock(&[ino]),
            }
            let old = self.fs.getattr(self.cx, ino)?;
            self.begin_data_change(&old)?;
            pin.attr = self.resize(&old, 0)?;
        }
        Ok((pin, self.fs.open(self.cx, ino, flags)?))
    }

    pub(super) fn close(&mut self, number: u32) -> Result<()> {
        // An earlier server may have closed it.
        let Some(file) = self.client.handle(number) else { return Ok(()) };
        let is_event =
            file.flags.contains(OpenFlags::WRITE) && self.check_unwatched(file.ino).is_err();
        require(!is_event || file.was_kept.swap(true, Relaxed))?;
        // No worker waits for a client that closes what it is using. The handle then lasts as long
        // as that client.
        let mut is_open = file.is_open.try_write().ok_or(Error::Declined)?;
        Ok(self.transport.close(&self.request, self.client, &file, &mut is_open)?)
    }
}
