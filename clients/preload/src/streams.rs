//! Our own kind of `DIR`.
//!
//! Opening a directory through the kernel costs more than listing it directly, so a stream starts
//! with its first batch of entries and no descriptor. It is *anchored*, by opening its path and
//! checking the inode, when it may have to outlast that path or the program asks for the
//! descriptor.

use std::ffi::{CString, c_void};
use std::mem::{MaybeUninit, offset_of};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::{Arc, Mutex, OnceLock};

use libc::dirent64;
use rustix::fs::{AtFlags, Mode, OFlags, RawDir, SeekFrom, StatxFlags};
use wappa_client::raw::{Entry, Place};

use crate::mounts::Link;
use crate::process::{self, Process};
use crate::{Declined, Failure, Result, locked, only_if, os};

/// Libc's `DIR` begins with its descriptor, which is never negative.
pub const MARK: RawFd = -0x5741_5050;

#[repr(C)]
pub struct Stream {
    mark: RawFd,
    device: u64,
    ino: u64,
    /// Absolute.
    path: CString,
    anchor: OnceLock<OwnedFd>,
    batch: Mutex<Batch>,
}

#[derive(Default)]
struct Batch {
    /// `dirent64` records, in words for their alignment.
    records: Vec<u64>,
    /// The index of the first word that is not handed out yet.
    next: usize,
    is_last: bool,
    /// The directory's position after the last record that was handed out.
    position: u64,
}

/// Owns the open streams.
static OPEN: Mutex<Vec<Arc<Stream>>> = Mutex::new(Vec::new());

/// Readies all streams for a change that may break their paths.
pub fn anchor_all(_: &Process) {
    for stream in locked(OPEN.lock()).iter() {
        let _ = stream.anchor();
    }
}

impl Stream {
    /// The stream stays where it is until it is closed.
    pub fn open(link: &Link, place: Place) -> Result<*const c_void> {
        let mut batch = Batch::default();
        let ino = batch.fill_directly(link, place)?;
        let path = [&link.mount.dir, place.base_path, place.path].join(&b'/');
        only_if(path.len() < libc::PATH_MAX as usize)?;
        let is_long = !batch.is_last;
        let stream = Arc::new(Stream {
            mark: MARK,
            device: link.mount.device,
            ino,
            path: CString::new(path).or_decline()?,
            anchor: OnceLock::new(),
            batch: Mutex::new(batch),
        });
        if is_long {
            stream.anchor().map_err(|_| Declined)?;
        }
        let address = Arc::as_ptr(&stream).cast();
        locked(OPEN.lock()).push(stream);
        Ok(address)
    }

    /// Takes the stream at `address` from the open ones, and returns it.
    pub fn take(address: *const Stream) -> Option<Arc<Stream>> {
        let mut open = locked(OPEN.lock());
        let index = open.iter().rposition(|stream| Arc::as_ptr(stream) == address)?;
        Some(open.swap_remove(index))
    }

    pub fn anchor_if_any(&self) -> Option<BorrowedFd<'_>> {
        self.anchor.get().map(OwnedFd::as_fd)
    }

    pub fn anchor(&self) -> Result<BorrowedFd<'_>> {
        if let Some(fd) = self.anchor_if_any() {
            return Ok(fd);
        }
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let fd = rustix::fs::open(&self.path, flags, Mode::empty()).or_fail()?;
        let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
        let facts = rustix::fs::statx(&fd, c"", flags, StatxFlags::INO).or_fail()?;
        let device = rustix::fs::makedev(facts.stx_dev_major, facts.stx_dev_minor);
        if (device, facts.stx_ino) != (self.device, self.ino) {
            return Err(os(libc::ENOENT));
        }
        Ok(self.anchor.get_or_init(|| fd).as_fd())
    }

    /// Gives the next entry's record to `take`. It stays where it is until the next call.
    pub fn next<T>(&self, take: impl FnOnce(&[u64]) -> T) -> Result<Option<T>> {
        let mut batch = locked(self.batch.lock());
        while batch.next == batch.records.len() && !batch.is_last {
            drop(batch);
            self.refill()?;
            batch = locked(self.batch.lock());
        }
        Ok(batch.pop().map(take))
    }

    fn refill(&self) -> Result<()> {
        let process = process::with_current_mounts();
        let mut batch = locked(self.batch.lock());
        if batch.next < batch.records.len() {
            return Ok(());
        }
        let directly = process.as_ref().map_err(|_| Declined).and_then(|process| {
            process.with_place(libc::AT_FDCWD, self.path.as_bytes(), |link, place| {
                only_if(link.mount.device == self.device)?;
                only_if(batch.fill_directly(link, place)? == self.ino)
            })
        });
        if directly.is_ok() {
            return Ok(());
        }
        batch.clear();
        match self.anchor().and_then(|fd| batch.fill_from_kernel(fd)) {
            // To libc too, a directory that was removed has simply ended.
            Err(crate::Error::Os(errno)) if errno.code() == libc::ENOENT => batch.is_last = true,
            outcome => outcome?,
        }
        Ok(())
    }

    pub fn position(&self) -> u64 {
        locked(self.batch.lock()).position
    }

    pub fn seek(&self, position: u64) {
        let mut batch = locked(self.batch.lock());
        batch.clear();
        batch.position = position;
    }
}

const NAME_OFFSET: usize = offset_of!(dirent64, d_name);
const _: () = assert!(offset_of!(dirent64, d_reclen) == 16 && NAME_OFFSET == 19);

impl Batch {
    fn clear(&mut self) {
        self.records.clear();
        (self.next, self.is_last) = (0, false);
    }

    /// Returns the directory's number.
    fn fill_directly(&mut self, link: &Link, place: Place) -> Result<u64> {
        self.clear();
        let (ino, is_last) = link.client.list(place, self.position, &mut |entry: Entry| {
            self.push(entry.ino, entry.next, entry.file_type as u8, entry.name);
        })?;
        self.finish(is_last);
        Ok(ino)
    }

    fn fill_from_kernel(&mut self, fd: BorrowedFd) -> Result<()> {
        rustix::fs::seek(fd, SeekFrom::Start(self.position)).or_fail()?;
        let mut buffer = vec![MaybeUninit::uninit(); 32 << 10];
        let mut entries = RawDir::new(fd, &mut buffer);
        while let Some(entry) = entries.next().transpose().or_fail()? {
            let d_type = (entry.file_type().as_raw_mode() >> 12) as u8;
            self.push(entry.ino(), entry.next_entry_cookie(), d_type, entry.file_name().to_bytes());
            if entries.is_buffer_empty() {
                break;
            }
        }
        self.finish(self.records.is_empty());
        Ok(())
    }

    fn push(&mut self, ino: u64, next: u64, d_type: u8, name: &[u8]) {
        let len = (NAME_OFFSET + name.len() + 1).next_multiple_of(8);
        let mut tail = [0; size_of::<dirent64>() - 16];
        tail[..2].copy_from_slice(&(len as u16).to_ne_bytes());
        tail[2] = d_type;
        tail[3..][..name.len()].copy_from_slice(name);
        self.records.extend([ino, next]);
        self.records.extend(tail[..len - 16].as_chunks().0.iter().copied().map(u64::from_ne_bytes));
    }

    fn finish(&mut self, is_last: bool) {
        self.is_last = is_last;
        // Some programs copy a whole `dirent64`, however short its name is.
        self.records.reserve(size_of::<dirent64>() / 8);
    }

    fn pop(&mut self) -> Option<&[u64]> {
        let rest = &self.records[self.next..];
        let &[_, position, len, ..] = rest else { return None };
        let record = &rest[..usize::from(len as u16) / 8];
        (self.next, self.position) = (self.next + record.len(), position);
        Some(record)
    }
}
