//! Refuses a write before the kernel caches it, since a later error would come too late.
//!
//! The kernel asks nothing before it caches a write, unless the file's attributes have expired. Then
//! it renews them first, and fails the write if that fails. So a file is *watched* by giving it
//! attributes that expire at once. That is done while space is [low](crate::free_space), while the
//! file is immutable, append-only or under a limit, and [now and then](crate::sampling) otherwise.
//!
//! That request does not say where the write goes, so the server looks in `/proc`. If an ordinary
//! user's may not, it answers that the file is setuid. The kernel does not cache a write to such a
//! file, and the mount is `nosuid`.
//!
//! A store through a mapping is not announced at all, so it is judged when its page is read.

use wappa::{Attr, Errno, FileType, Ino, OpenFlags, Result, Span, posix};

use super::Call;
use crate::abi::AttrOut;
use crate::system_call::{self, MAX_PIPE_BYTES, Place, SystemCall, Write};

/// From this size on a write is reserved even while there is room, since several may come at once.
const LARGE_BYTES: u64 = 4 << 20;

impl Call<'_> {
    /// Whether the attributes that the kernel is about to get have to expire at once.
    pub(super) fn keeps_watching(&self, file: &Attr) -> bool {
        if file.mode.file_type() != FileType::Regular || !self.caches_writes() {
            return false;
        }
        match self.open_files().with_writes(file.ino, |it| it.is_sampled) {
            None => false,
            Some(_) if self.must_watch(file) => true,
            Some(is_sampled) => is_sampled && self.sample(file.ino),
        }
    }

    fn must_watch(&self, file: &Attr) -> bool {
        self.session.free_space.is_low()
            || posix::may_alter(file).is_err()
            || self.has_limit(file.ino)
    }

    fn has_limit(&self, ino: Ino) -> bool {
        self.fs.has_limit(self.cx, ino) == Ok(true)
    }

    fn sample(&self, ino: Ino) -> bool {
        let is_sampled = self.session.sampling.grant(ino);
        self.open_files().with_writes(ino, |it| it.is_sampled = is_sampled);
        is_sampled
    }

    /// Hears of a file that has just been opened for writing.
    pub(super) fn note_writer(&self, ino: Ino, flags: OpenFlags) {
        let is_low = self.is_low_after(0);
        let is_sampled = self.session.free_space.is_limited() && self.sample(ino);
        // Only such an open is allowed of an append-only file.
        let is_protected = flags.contains(OpenFlags::APPEND)
            && self.fs.getattr(self.cx, ino).is_ok_and(|file| posix::may_alter(&file).is_err());
        if is_low || is_sampled || is_protected || self.has_limit(ino) {
            self.session.expire_attributes(ino);
        }
    }

    /// Has the next write fail too, after a cached one has.
    pub(super) fn stop_writers(&self, errno: Errno) {
        self.open_files().with_writes(self.ino, |it| it.failure = Some(errno));
        self.session.expire_attributes(self.ino);
    }

    /// Answers a request for attributes that came through an open file, and so may precede a write.
    pub(super) fn admit_write(&self, fh: u64) -> Result<AttrOut> {
        let flags = self.open_files().get(fh).map_or(OpenFlags::READ, |file| file.flags);
        if !flags.contains(OpenFlags::WRITE) || !self.caches_writes() {
            return Ok(self.attr_out(&self.attr()?));
        }
        self.is_low_after(0);
        let file = self.attr()?;
        let known =
            self.open_files().with_writes(self.ino, |it| (it.is_sampled, it.failure.take()));
        let (is_sampled, failure) = known.unwrap_or_default();
        let mut out = self.attr_out(&file);
        if !is_sampled && failure.is_none() && !self.must_watch(&file) {
            return Ok(out);
        }
        let caller = self.cx.caller();
        let write = match system_call::of(caller.pid) {
            SystemCall::Write(write) => write,
            SystemCall::ReadOrSeek => return Ok(out),
            SystemCall::Unknown if caller.uid != 0 && !rustix::process::geteuid().is_root() => {
                // Writing back now would have the kernel discard this answer, so `setattr` does that.
                out.attr.mode |= libc::S_ISUID;
                return Ok(AttrOut { attr_valid: 0, attr_valid_nsec: 0, ..out });
            }
            SystemCall::Unknown if !flags.contains(OpenFlags::READ) => {
                Write { place: Place::Unknown, len: MAX_PIPE_BYTES }
            }
            // If this is a write, its program would otherwise never end.
            SystemCall::Unknown => return failure.map_or(Ok(out), Err),
        };
        match write.place {
            Place::At(_) => posix::may_alter(&file)?,
            Place::End | Place::Unknown => posix::may_extend(&file)?,
        }
        failure
            .filter(|errno| !matches!(*errno, Errno::ENOSPC | Errno::EDQUOT))
            .map_or(Ok(()), Err)?;
        // A direct write is not cached, and fails by itself.
        if !flags.contains(OpenFlags::DIRECT)
            && (self.write_back_if_low_after(write.len)
                || write.len >= LARGE_BYTES
                || self.has_limit(self.ino))
        {
            self.reserve_for(write)?;
        }
        Ok(out)
    }

    /// Judges a read into the cache of a file that may be mapped for writing. An error becomes
    /// `SIGBUS`.
    pub(super) fn admit_fault(&self, span: Span) -> Result<()> {
        let file = self.attr()?;
        let span = Span::new(span.offset, file.size.saturating_sub(span.offset).min(span.len));
        let is_in_doubt = posix::may_alter(&file).is_err()
            || (self.is_low_after(span.len) || self.has_limit(self.ino)) && self.needs_space(span);
        if !is_in_doubt || !self.is_mapped_by_caller() {
            return Ok(());
        }
        let verdict = posix::may_alter(&file).and_then(|()| self.reserve_for_fault(span));
        match verdict {
            Err(_) if system_call::of(self.cx.caller().pid) == SystemCall::ReadOrSeek => Ok(()),
            verdict => verdict,
        }
    }

    fn is_mapped_by_caller(&self) -> bool {
        let (thread, device) = (self.cx.caller().pid, &self.core().device_number);
        let mapper = self.open_files().with_writes(self.ino, |it| it.mapper).flatten();
        let is_mapped =
            mapper == Some(thread) || system_call::maps_for_writing(thread, device, self.ino);
        if is_mapped {
            self.open_files().with_writes(self.ino, |it| it.mapper = Some(thread));
        }
        is_mapped
    }
}
