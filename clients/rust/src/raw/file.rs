//! The calls on an open file.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU64};

use rustix::fs::{AtFlags, Mode, OFlags, ResolveFlags, StatxFlags};
use wappa::sync::Mutex;
use wappa::{Attr, Errno, Ino};
use wappa_ring::handshake::{HANDLES_DIR, handle_key};
use wappa_ring::{Answer, BLOCK_BYTES, Cache, DATA_BYTES, Error, Lease, Place, Request, Result};

use super::channel::{ENOTCONN, SlotGuard};
use super::client::{Client, unexpected};
use super::extents::{Extents, Reader};
use super::write_cache::WriteCache;

/// Longer reads and writes bypass the caches, since a request costs little beside copying them.
const MAX_CACHED_BYTES: usize = 16 << 10;
const READAHEAD_BYTES: usize = 64 << 10;

/// An open regular file. It has no position.
pub struct File {
    pub(super) client: Arc<Client>,
    /// Zero once it is closed.
    pub(super) handle: u32,
    ino: Ino,
    flags: OFlags,
    /// The lease under which the handle may be parked when the file is closed.
    parking: Option<Lease>,
    worker: AtomicU8,
    /// Where a sequential read would go on.
    next_read: AtomicU64,
    attr: Mutex<Option<(Attr, Lease)>>,
    write_cache: Mutex<WriteCache>,
    extents: Extents,
}

/// After some progress an error becomes a short count, and the next call meets the error again.
fn short_count(done: usize, error: Error) -> Result<usize> {
    if done > 0 { Ok(done) } else { Err(error) }
}

impl File {
    pub(super) fn new(
        client: Arc<Client>,
        handle: u32,
        flags: OFlags,
        attr: Attr,
        lease: Option<Lease>,
        may_park: bool,
    ) -> File {
        File {
            worker: client.channel.home(),
            client,
            handle,
            ino: attr.ino,
            flags,
            parking: lease.filter(|_| may_park),
            next_read: 0.into(),
            attr: lease.map(|lease| (attr, lease)).into(),
            write_cache: Mutex::default(),
            extents: Extents::default(),
        }
    }

    /// The inode's number.
    pub fn ino(&self) -> u64 {
        self.ino.0
    }

    /// Fills `buffer`, unless the file ends or an error comes first.
    pub fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<usize> {
        offset
            .checked_add(buffer.len() as u64)
            .filter(|&end| end <= i64::MAX as u64)
            .ok_or(Errno::EINVAL)?;
        if self.flags & OFlags::ACCMODE == OFlags::WRONLY {
            return Err(Errno::EBADF.into());
        }
        let (client, is_uncached) = (&*self.client, self.flags.contains(OFlags::DIRECT));
        let reader = Reader { client, handle: self.handle, worker: &self.worker, is_uncached };
        if let Some(len) = self.extents.read(reader, offset, buffer) {
            return Ok(len);
        }
        if buffer.len() <= MAX_CACHED_BYTES && !is_uncached {
            if let Some(len) = self.read_through_cache(buffer, offset)? {
                return Ok(len);
            }
        } else if self.known_attr().is_some_and(|attr| offset >= attr.size) {
            return Ok(0);
        }
        let mut done = 0;
        while done < buffer.len() {
            let rest = &mut buffer[done..];
            let read = self.read_with(offset + done as u64, rest.len(), |bytes, is_at_end| {
                rest[..bytes.len()].copy_from_slice(bytes);
                (bytes.len(), is_at_end)
            });
            match read {
                Ok((len, true)) => return Ok(done + len),
                Ok((len, false)) => done += len,
                Err(error) => return short_count(done, error),
            }
        }
        Ok(done)
    }

    /// Calls `then` with up to `len` bytes in the shared buffer, and with whether the file ends there.
    pub fn read_with<T>(
        &self,
        offset: u64,
        len: usize,
        then: impl FnOnce(&[u8], bool) -> T,
    ) -> Result<T> {
        let mut slot = self.client.channel.claim_slot();
        let (len, is_at_end, _) = self.fetch(&mut slot, offset, len)?;
        Ok(then(slot.data(len), is_at_end))
    }

    /// Returns `None` if the server sent less than was needed, although the file does not end there.
    fn read_through_cache(&self, buffer: &mut [u8], offset: u64) -> Result<Option<usize>> {
        let Client { blocks, channel, .. } = &*self.client;
        let is_sequential = self.next_read.swap(offset + buffer.len() as u64, Relaxed) == offset;
        if let Some(len) = blocks.read(&channel.lease_table, self.ino, offset, buffer) {
            return Ok(Some(len));
        }
        let skip = offset as usize % BLOCK_BYTES;
        let (start, needed) = (offset - skip as u64, skip + buffer.len());
        let wanted = match is_sequential && offset > 0 {
            true => READAHEAD_BYTES,
            false => needed.next_multiple_of(BLOCK_BYTES),
        };
        let mut slot = channel.claim_slot();
        let (len, is_at_end, lease) = self.fetch(&mut slot, start, wanted)?;
        let data = &*slot.data(len);
        if let Some(lease) = lease {
            blocks.insert(self.ino, start / BLOCK_BYTES as u64, data, is_at_end, lease);
        }
        let part = data.get(skip..needed.min(len)).unwrap_or_default();
        buffer[..part.len()].copy_from_slice(part);
        Ok((is_at_end || len >= needed).then_some(part.len()))
    }

    fn fetch(
        &self,
        slot: &mut SlotGuard,
        offset: u64,
        len: usize,
    ) -> Result<(usize, bool, Option<Lease>)> {
        let request =
            Request::Read { handle: self.handle, offset, len: len.min(DATA_BYTES) as u32 };
        match slot.call(&self.worker, &request)? {
            Answer::Read { len, is_at_end, lease } => {
                lease.into_iter().for_each(|lease| self.extents.note_request(lease));
                Ok((len as usize, is_at_end, lease))
            }
            other => unexpected(other),
        }
    }

    /// Writes all of `data`, unless an error comes first.
    pub fn write_at(&self, data: &[u8], offset: u64) -> Result<usize> {
        let mut done = 0;
        while done < data.len() {
            let part = &data[done..data.len().min(done + DATA_BYTES)];
            match self.write(part, Some(offset.saturating_add(done as u64))) {
                Ok((len, _)) => done += len,
                Err(error) if done == 0 => return Err(error),
                Err(_) => break,
            }
        }
        self.sync_if_asked().map(|()| done)
    }

    /// Appends `data` atomically. Returns the number of bytes written, and the file's new end.
    pub fn append(&self, data: &[u8]) -> Result<(usize, u64)> {
        if data.len() > DATA_BYTES {
            return Err(Error::Declined);
        }
        let written = self.write(data, None)?;
        self.sync_if_asked().map(|()| written)
    }

    /// Writes `len` bytes, which `fill` puts into the shared buffer. If the server declines the
    /// write, this returns the bytes for the caller to write through the kernel.
    pub fn write_with(
        &self,
        offset: u64,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<Option<Vec<u8>>> {
        let mut slot = self.client.channel.claim_slot();
        fill(slot.data(len));
        match self.store(&mut slot, Some(offset), len.min(DATA_BYTES), None) {
            Ok((written, ..)) if written < len => Err(Errno::ENOSPC.into()),
            Ok(_) => {
                drop(slot);
                self.sync_if_asked().map(|()| None)
            }
            Err(Error::Declined) => Ok(Some(slot.data(len).to_vec())),
            Err(error) => Err(error),
        }
    }

    fn write(&self, data: &[u8], offset: Option<u64>) -> Result<(usize, u64)> {
        let (client, write_cache) = (&*self.client, &mut *self.write_cache.lock());
        let mut cache = None;
        if data.len() <= MAX_CACHED_BYTES && !self.flags.intersects(OFlags::DIRECT | OFlags::DSYNC)
        {
            if let Some(end) = write_cache.add(&client.channel.ring, data, offset) {
                return Ok((data.len(), end));
            }
            cache = write_cache.request(&client.busy_caches, data.len(), offset);
        }
        let mut slot = client.channel.claim_slot();
        slot.data(data.len()).copy_from_slice(data);
        write_cache.note_request();
        let (len, answered_end, has_cache) = self.store(&mut slot, offset, data.len(), cache)?;
        let end = offset.map_or(answered_end, |offset| offset + len as u64);
        write_cache.note_answer(end, has_cache.then_some(answered_end));
        Ok((len, end))
    }

    fn store(
        &self,
        slot: &mut SlotGuard,
        offset: Option<u64>,
        len: usize,
        cache: Option<Cache>,
    ) -> Result<(usize, u64, bool)> {
        let request = Request::Write { handle: self.handle, offset, len: len as u32, cache };
        match slot.call(&self.worker, &request)? {
            Answer::Written { len, end, has_cache } => Ok((len as usize, end, has_cache)),
            other => unexpected(other),
        }
    }

    /// Serves `O_SYNC` and `O_DSYNC`. It never declines, or the caller would repeat the write.
    fn sync_if_asked(&self) -> Result<()> {
        if !self.flags.intersects(OFlags::SYNC | OFlags::DSYNC) {
            return Ok(());
        }
        match self.sync(!self.flags.contains(OFlags::SYNC)) {
            Err(Error::Declined) => {
                let sync = |file| Ok(rustix::fs::fsync(file)?);
                let code = |error: io::Error| error.raw_os_error().map_or(ENOTCONN, Errno::new);
                Ok(self.to_kernel(b"", 0).and_then(sync).map_err(code)?)
            }
            outcome => outcome,
        }
    }

    /// The attributes.
    pub fn stat(&self) -> Result<Attr> {
        if let Some(attr) = self.known_attr() {
            return Ok(attr);
        }
        let answer = self.client.call(&Request::StatFile { handle: self.handle })?;
        let Answer::Found(attr, lease) = answer else { return unexpected(answer) };
        *self.attr.lock() = lease.map(|lease| (attr, lease));
        Ok(attr)
    }

    fn known_attr(&self) -> Option<Attr> {
        let (attr, lease) = (*self.attr.lock())?;
        self.client.channel.lease_table.is_valid(&lease).then_some(attr)
    }

    /// Makes the file durable.
    pub fn sync(&self, data_only: bool) -> Result<()> {
        self.client.call(&Request::Sync { handle: self.handle, data_only }).map(drop)
    }

    /// Truncates or extends the file.
    pub fn set_len(&self, len: u64) -> Result<()> {
        self.client.call(&Request::SetLen { handle: self.handle, len }).map(drop)
    }

    /// Allocates space, as `fallocate` does.
    pub fn allocate(&self, offset: u64, len: u64, keep_size: bool) -> Result<()> {
        let request = Request::Allocate { handle: self.handle, offset, len, keep_size };
        self.client.call(&request).map(drop)
    }

    /// Copies from a file of the same client, as `copy_file_range` does.
    pub fn copy_from(&self, from: &File, source: u64, target: u64, len: u64) -> Result<usize> {
        if !Arc::ptr_eq(&self.client, &from.client) {
            return Err(Error::Declined);
        }
        let request = Request::Copy { from: from.handle, source, to: self.handle, target, len };
        match self.client.call(&request)? {
            Answer::Written { len, .. } => self.sync_if_asked().map(|()| len as usize),
            other => unexpected(other),
        }
    }

    /// Whether this path from the mount's root leads to the file.
    pub fn is_at(&self, path: &[u8]) -> bool {
        !path.is_empty()
            && self.client.stat(Place::in_root(path)).is_ok_and(|attr| attr.ino == self.ino)
    }

    /// Opens the same inode through the kernel, whatever has become of its name and permissions.
    ///
    /// It goes by `path` from the mount's `root` if it can, since the kernel needs the name for
    /// `/proc` and for watchers.
    pub fn reopen(&self, root: BorrowedFd, path: &[u8], flags: i32) -> io::Result<OwnedFd> {
        let extra = OFlags::from_bits_retain(flags.cast_unsigned());
        let flags = self.flags & OFlags::ACCMODE | OFlags::CLOEXEC | extra;
        let plainly = ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
        let open =
            |path: &[u8], flags| rustix::fs::openat2(root, path, flags, Mode::empty(), plainly);
        let is_same = |file: &OwnedFd| {
            let quick = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
            rustix::fs::statx(file, c"", quick, StatxFlags::INO)
                .is_ok_and(|it| it.stx_ino == self.ino.0)
        };
        let by_name =
            |path: &[u8]| self.is_at(path).then(|| open(path, flags).ok())?.filter(is_same);
        if let Some(file) = by_name(path).or_else(|| by_name(&self.locate()?)) {
            return Ok(file);
        }
        let key = handle_key(self.client.channel.number, self.handle);
        let path = format!("{HANDLES_DIR}/{key:x}");
        match open(path.as_bytes(), flags) {
            // The kernel does not check the permissions of a file that it believes it has just created.
            Err(rustix::io::Errno::ACCESS | rustix::io::Errno::PERM) => {
                Ok(open((path + ".new").as_bytes(), flags | OFlags::CREATE | OFlags::EXCL)?)
            }
            outcome => Ok(outcome?),
        }
    }

    /// A directory's present path.
    fn locate(&self) -> Option<Vec<u8>> {
        let request = Request::Locate { handle: self.handle };
        self.flags.contains(OFlags::DIRECTORY).then(|| self.fetch_bytes(&request).ok())?
    }

    /// Like [`reopen`](Self::reopen), from the root at which the client has connected.
    pub fn to_kernel(&self, path: &[u8], flags: i32) -> io::Result<OwnedFd> {
        let root =
            rustix::fs::open(&self.client.root, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        self.reopen(root.as_fd(), path, flags)
    }

    /// Lets go of the image, in the child of a fork that is going to leak the file.
    pub fn close_image(&mut self) {
        self.extents = Extents::default();
    }

    /// Closes the file, and reports a cached write that has failed.
    pub fn close(mut self) -> Result<()> {
        self.release()
    }

    /// Like [`close`](Self::close), but the file stays open if the server declines. The server
    /// declines once for a watched file, whose close event only the kernel can send.
    pub fn try_close(&mut self) -> Result<()> {
        if self.parking.is_some() {
            return self.release();
        }
        let outcome = self.client.call(&Request::Close { handle: self.handle }).map(drop);
        if outcome != Err(Error::Declined) || self.client.channel.is_dead() {
            self.handle = 0;
            return outcome
                .or_else(|error| if error == Error::Declined { Ok(()) } else { Err(error) });
        }
        outcome
    }

    fn release(&mut self) -> Result<()> {
        let (client, handle) = (&self.client, std::mem::take(&mut self.handle));
        let handles = match self.parking.take() {
            Some(lease) => client.names.park(&client.channel, self.ino, handle, lease),
            None => [handle, 0],
        };
        let ask = |handle| client.call(&Request::Close { handle });
        let again = |error, handle| if error == Error::Declined { ask(handle) } else { Err(error) };
        let close = |handle| match ask(handle).or_else(|error| again(error, handle)) {
            Ok(_) | Err(Error::Declined) => Ok(()),
            Err(error) => Err(error),
        };
        let outcome =
            handles.into_iter().filter(|&it| it != 0).map(close).fold(Ok(()), Result::and);
        self.write_cache.get_mut().release(&client.busy_caches);
        outcome
    }
}

impl Drop for File {
    fn drop(&mut self) {
        let _ = self.release();
    }
}
