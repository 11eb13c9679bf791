//! Opening, syncing and closing.

use wappa::{Caching, Errno, Features, Handle, Ino, OpenFlags, Result};
use wappa_core::open_flags;

use super::Call;
use crate::abi::{self, OpenOut, ReleaseIn, structures};
use crate::notifier::Notice;

structures! {
    OpenIn = fuse_open_in { flags: u32, _open_flags: u32 }
    FlushIn = fuse_flush_in { fh: u64, _pad: u64, lock_owner: u64 }
    FsyncIn = fuse_fsync_in { _fh: u64, fsync_flags: u32, _pad: u32 }
    PollIn = fuse_poll_in { fh: u64, kh: u64, flags: u32, _events: u32 }
    PollOut = fuse_poll_out { revents: u32, _pad: u32 }
}

impl Call<'_> {
    pub(super) fn open(&self, open: OpenIn) -> Result<OpenOut> {
        let flags = open_flags(open.flags);
        self.request.lock_if_shared(&[self.ino]);
        self.request.check_open(self.ino, flags)?;
        if self.refresh_shared_cache(self.ino) {
            self.tell_size()?;
        }
        self.opened(self.ino, self.request.open_once(self.ino, flags)?, open.flags)
    }

    /// Drops the pages of a file that a client may have changed. Returns whether this is its first
    /// open on a shared mount.
    ///
    /// The kernel could do that at each open. But it would also drop a page that another thread has
    /// just written and not yet sent, and then read the old contents back into the cache.
    pub(super) fn refresh_shared_cache(&self, ino: Ino) -> bool {
        let Some(direct) = self.core().direct().filter(|_| !self.open_files().is_open(ino)) else {
            return false;
        };
        if direct.take_change(ino) {
            Notice::Inode(ino).deliver(&self.session.connection.device);
        }
        true
    }

    /// The kernel appends where it believes the end to be, and the direct transport may have moved that
    /// since it asked. It learns of a new end only with the data there.
    fn tell_size(&self) -> Result<()> {
        let Some(last) = self.attr()?.size.checked_sub(1) else { return Ok(()) };
        // The page may be in a pipe, so the byte must be the real one. A damaged file still opens.
        let mut byte = [0];
        let _ = self.fs.read(&self.cx.without_parking(), self.ino, last, &mut byte);
        Notice::Bytes(self.ino, last, byte.into()).deliver(&self.session.connection.device);
        Ok(())
    }

    pub(super) fn opened(&self, ino: Ino, handle: Handle, bits: u32) -> Result<OpenOut> {
        let flags = open_flags(bits);
        let is_writer = flags.contains(OpenFlags::WRITE);
        let is_first_writer = is_writer && !self.open_files().has_writers(ino);
        // The file is open by now, so the request cannot be served again.
        let cx = &self.cx.without_parking();
        let ask = || self.fs.backing_file(cx, ino, handle).ok().flatten();
        let add = || self.request.add_open_file(ino, handle, bits);
        let opener = (ino, cx.caller().uid);
        let (fh, backing_id) = self.session.passthrough.open(self.session, opener, ask, add)?;
        if let Some(backing_id) = backing_id {
            // The backing file would keep these flags when `fcntl` clears them.
            let is_kept = flags.contains(OpenFlags::DIRECT)
                || flags.contains(OpenFlags::WRITE | OpenFlags::APPEND);
            let by_request = if is_kept { abi::FOPEN_DIRECT_IO } else { 0 };
            return Ok(OpenOut { fh, open_flags: abi::FOPEN_PASSTHROUGH | by_request, backing_id });
        }
        let caching =
            self.request.has(Features::OPEN_FILES).then(|| self.fs.caching(cx, ino, handle));
        let is_cached_writer = is_writer && self.caches_writes();
        if is_cached_writer {
            self.note_writer(ino, flags);
        }
        // A page of a hole has to be read again, so that it has space before it can be mapped.
        let may_map_holes = is_cached_writer && is_first_writer && flags.contains(OpenFlags::READ);
        let is_write_through = self.bypasses_cache(flags) && !self.has_capabilities(ino);
        let open_flags = match (caching.and_then(Result::ok), self.core().config.attr_lifetime) {
            (Some(Caching::Uncached), _) => abi::FOPEN_DIRECT_IO,
            (Some(Caching::Nonseekable), _) => abi::FOPEN_DIRECT_IO | abi::FOPEN_NONSEEKABLE,
            _ if is_write_through => abi::FOPEN_DIRECT_IO,
            _ if may_map_holes && self.session.free_space.is_low() => 0,
            (Some(Caching::Keep), _) => abi::FOPEN_KEEP_CACHE,
            (Some(Caching::Refresh), _) | (_, Some(_)) => 0,
            (_, None) => abi::FOPEN_KEEP_CACHE,
        };
        Ok(OpenOut { fh, open_flags, backing_id: 0 })
    }

    /// A write bypasses the cache if it is going to be refused. So does one to a file whose pages
    /// expire, since the kernel may drop the page and read the old one before it sends the write.
    pub(super) fn bypasses_cache(&self, flags: OpenFlags) -> bool {
        let keeps_mmap = self.session.connection.settings.maps_uncached_files()
            || !flags.contains(OpenFlags::READ);
        let expires = self.core().config.attr_lifetime.is_some();
        flags.contains(OpenFlags::WRITE) && (!self.session.writes_data || expires && keeps_mmap)
    }

    /// Only a write through the cache makes the kernel remove a file's capabilities.
    fn has_capabilities(&self, ino: Ino) -> bool {
        self.request.has(Features::XATTRS)
            && self.session.writes_data
            && self.fs.getxattr(&self.cx.without_parking(), ino, b"security.capability").is_ok()
    }

    pub(super) fn flush(&self, flush: FlushIn) -> Result<()> {
        if !self.request.has(Features::FLUSH) && !self.request.has(Features::LOCKS) {
            // The kernel never asks again, which saves a round trip at every close.
            return Err(Errno::ENOSYS);
        }
        let handle = self.open_files().get(flush.fh)?.handle;
        if self.request.has(Features::LOCKS) {
            self.release_locks(flush.lock_owner);
            self.open_files().remove_lock_owner(flush.fh, flush.lock_owner);
        }
        if self.request.has(Features::FLUSH) {
            self.fs.flush(self.cx, self.ino, handle)
        } else {
            Ok(())
        }
    }

    pub(super) fn release(&self, release: ReleaseIn) -> Result<()> {
        let file = self.open_files().get(release.fh)?;
        if file.is_writable() {
            self.request.lock_if_shared(&[self.ino]);
        }
        // What is left are the locks of the open file itself, of which the kernel says nothing.
        self.open_files().lock_owners(release.fh).into_iter().for_each(|it| self.release_locks(it));
        if !self.request.is_resumed() {
            file.release(self.fs, self.cx);
        }
        if self.open_files().remove(release.fh, file).is_some_and(|it| it.has_reservations) {
            self.unreserve_all();
        }
        self.session.passthrough.close(self.session, file.ino);
        if self.request.has(Features::OPEN_FILES) {
            self.session.notifier.pollers.get().iter().for_each(|it| it.remove(release.fh));
        }
        Ok(())
    }

    pub(super) fn fsync(&self, fsync: FsyncIn) -> Result<()> {
        self.fs.fsync(self.cx, self.ino, fsync.fsync_flags & abi::FUSE_FSYNC_FDATASYNC != 0)
    }

    pub(super) fn poll(&self, poll: PollIn) -> Result<PollOut> {
        if !self.request.has(Features::OPEN_FILES) {
            // The kernel then takes every file to be ready.
            return Err(Errno::ENOSYS);
        }
        let handle = self.open_files().get(poll.fh)?.handle;
        // This comes first, so that no change after the answer is missed.
        if poll.flags & abi::FUSE_POLL_SCHEDULE_NOTIFY != 0
            && let Some(pollers) = self.session.notifier.pollers.get()
        {
            pollers.add(poll.fh, self.ino, poll.kh)?;
        }
        Ok(PollOut { revents: self.fs.poll(self.cx, self.ino, handle)?.bits(), _pad: 0 })
    }

    pub(super) fn syncfs(&self) -> Result<()> {
        self.session.collect_cached_writes();
        self.request.sync()
    }

    /// Syncing the root stands in for `sync`, which the kernel does not always pass on.
    pub(super) fn fsyncdir(&self, fsync: FsyncIn) -> Result<()> {
        self.request.fsyncdir(self.ino, fsync.fsync_flags & abi::FUSE_FSYNC_FDATASYNC != 0)
    }
}
