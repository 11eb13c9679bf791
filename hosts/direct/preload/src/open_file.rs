//! An open file description, in the kernel's sense: a file, its flags and its position.
//!
//! Unusual cases and invalid arguments are declined, so that the kernel gives its own answer. A
//! transfer that the server declines half-way is declined as a whole: the position has not moved,
//! so the kernel repeats all of it.

use std::ffi::c_int;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex};

use rustix::fs::SeekFrom;
use wappa_client::raw::{File, Place};

use crate::arguments::Buffer;
use crate::mounts::Link;
use crate::paths::{Base, names_in};
use crate::{Declined, Error, Failure, Result, locked, only_if};

/// The flags that only matter while a file is being opened.
const OPENING_FLAGS: c_int =
    libc::O_CREAT | libc::O_EXCL | libc::O_NOCTTY | libc::O_TRUNC | libc::O_CLOEXEC;
/// The kernel sets this on each file, although libc's constant is zero.
pub const O_LARGEFILE: c_int = 0o100_000;

/// Up to this total size, the buffers of a `writev` are joined and written in one request.
const MAX_JOINED_BYTES: usize = 256 << 10;
/// The client splits a transfer only at multiples of this, counted from the start of the transfer
/// or of the file.
const PAGE_BYTES: u64 = 4096;

pub struct OpenFile {
    pub file: File,
    pub link: Arc<Link>,
    /// As `F_GETFL` gives them.
    pub flags: c_int,
    /// Set if the file is a directory.
    pub base: Option<Arc<Base>>,
    position: Mutex<u64>,
    /// The path by which it was opened, from the mount's root.
    path: Vec<u8>,
}

/// Where a transfer begins.
#[derive(Clone, Copy)]
pub enum At {
    /// At the file's position, which then moves.
    Position,
    Offset(i64),
}

impl At {
    /// For `preadv2` and `pwritev2`.
    pub fn with_flags(offset: i64, flags: c_int) -> Result<At> {
        only_if(flags == 0).map(|()| if offset == -1 { At::Position } else { At::Offset(offset) })
    }
}

pub fn is_range(offset: i64, len: i64) -> bool {
    offset >= 0 && len >= 0 && offset.checked_add(len).is_some()
}

impl OpenFile {
    pub fn new(
        file: File,
        link: Arc<Link>,
        place: Place,
        flags: c_int,
        base: Option<Arc<Base>>,
    ) -> OpenFile {
        let flags = flags & !OPENING_FLAGS | O_LARGEFILE;
        let path = [place.base_path, place.path].join(&b'/');
        OpenFile { file, link, flags, base, position: Mutex::new(0), path }
    }

    /// Its normalized path from the mount's root. A path that was served directly has no symbolic
    /// link or `..` in it.
    fn path_in_mount(&self) -> Vec<u8> {
        Vec::from_iter(names_in(&self.path)).join(&b'/')
    }

    /// Its canonical path, if that still leads to it.
    pub fn path(&self) -> Result<Vec<u8>> {
        let path = self.path_in_mount();
        only_if(self.file.is_at(&path)).map(|()| [&self.link.mount.dir[..], &path].join(&b'/'))
    }

    /// Whether it was opened at `place`, or somewhere below it.
    pub fn is_below(&self, place: Place) -> bool {
        let mut own = names_in(&self.path);
        names_in(place.base_path).chain(names_in(place.path)).all(|name| own.next() == Some(name))
    }

    fn for_writing(&self) -> Result<&File> {
        self.link.for_writing()?;
        only_if(self.flags & libc::O_ACCMODE != libc::O_RDONLY).map(|()| &self.file)
    }

    pub fn for_copying_to(&self) -> Result<()> {
        self.for_writing().and(only_if(self.flags & libc::O_APPEND == 0))
    }

    /// Where a transfer would begin.
    pub fn offset(&self, at: At) -> Result<u64> {
        match at {
            At::Offset(offset) => offset.try_into().map_err(|_| Declined),
            At::Position => Ok(*locked(self.position.lock())),
        }
    }

    pub fn set_len(&self, len: i64) -> Result<()> {
        only_if(len >= 0).and(self.for_writing())?.set_len(len as u64)
    }

    pub fn allocate(&self, mode: c_int, offset: i64, len: i64) -> Result<()> {
        only_if(is_range(offset, len) && len > 0 && mode & !libc::FALLOC_FL_KEEP_SIZE == 0)?;
        self.for_writing()?.allocate(offset as u64, len as u64, mode != 0)
    }

    pub fn for_reading(&self) -> Result<()> {
        only_if(self.flags & libc::O_ACCMODE != libc::O_WRONLY && self.base.is_none())
    }

    pub fn read(&self, buffers: &[Buffer], at: At) -> Result<usize> {
        self.for_reading()?;
        self.transfer(buffers, at, |start| {
            let done = transfer_each(buffers, |buffer, before| {
                buffer.fill(|bytes| self.read_at(bytes, start + before as u64))
            })?;
            Ok((done, start + done as u64))
        })
    }

    fn read_at(&self, bytes: &mut [u8], offset: u64) -> Result<usize> {
        let done = self.file.read_at(bytes, offset)?;
        let end = offset + done as u64;
        // Programs take a short read for the end of the file. If this one may have been split, read
        // on to make sure.
        let may_be_split = [done as u64, end].iter().any(|it| it.is_multiple_of(PAGE_BYTES));
        if 0 < done && done < bytes.len() && may_be_split {
            return add_transfer(done, self.file.read_at(&mut bytes[done..], end));
        }
        Ok(done)
    }

    pub fn write(&self, buffers: &[Buffer], at: At) -> Result<usize> {
        let file = self.for_writing()?;
        let appends = self.flags & libc::O_APPEND != 0;
        let whole = |bytes: &[u8], start: u64| match appends && !bytes.is_empty() {
            true => file.append(bytes),
            false => self.write_at(bytes, start).map(|done| (done, start + done as u64)),
        };
        self.transfer(buffers, at, |start| {
            if let [only] = buffers {
                return whole(only.get()?, start);
            }
            let len = total_len(buffers)?;
            if len <= MAX_JOINED_BYTES {
                let mut joined = Vec::with_capacity(len);
                for buffer in buffers {
                    joined.extend_from_slice(buffer.get()?);
                }
                return whole(&joined, start);
            }
            only_if(!appends)?;
            let done = transfer_each(buffers, |buffer, before| {
                self.write_at(buffer.get()?, start + before as u64)
            })?;
            Ok((done, start + done as u64))
        })
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> Result<usize> {
        if bytes.is_empty() {
            return Ok(0);
        }
        match self.file.write_at(bytes, offset)? {
            done if done == bytes.len() => Ok(done),
            done => add_transfer(done, self.file.write_at(&bytes[done..], offset + done as u64)),
        }
    }

    /// Runs `transfer` at the offset that `at` gives. `transfer` returns the number of bytes and
    /// the offset at which it ended.
    fn transfer(
        &self,
        buffers: &[Buffer],
        at: At,
        transfer: impl FnOnce(u64) -> Result<(usize, u64)>,
    ) -> Result<usize> {
        let len = total_len(buffers)? as i64;
        let from = |start: i64| {
            only_if(start >= 0 && start.checked_add(len).is_some())?;
            transfer(start as u64)
        };
        match at {
            At::Offset(start) => Ok(from(start)?.0),
            At::Position => {
                let mut position = locked(self.position.lock());
                let (done, end) = from(*position as i64)?;
                *position = end;
                Ok(done)
            }
        }
    }

    pub fn seek(&self, offset: i64, whence: c_int) -> Result<usize> {
        let mut position = locked(self.position.lock());
        let origin = match whence {
            libc::SEEK_SET => 0,
            libc::SEEK_CUR => *position,
            libc::SEEK_END if self.base.is_none() => self.file.stat()?.size,
            _ => return Err(Declined),
        };
        let target = (origin as i64).checked_add(offset).filter(|&target| target >= 0);
        *position = target.ok_or(Declined)? as u64;
        Ok(*position as usize)
    }

    /// Opens the same file through the kernel, with the same flags and position. `root` is the
    /// mount's root.
    pub fn to_kernel(&self, root: BorrowedFd) -> Result<OwnedFd> {
        let flags = self.flags & !libc::O_ACCMODE;
        let fd = self.file.reopen(root, &self.path_in_mount(), flags).or_fail()?;
        rustix::fs::seek(&fd, SeekFrom::Start(*locked(self.position.lock()))).or_fail()?;
        Ok(fd)
    }
}

/// The total length of the buffers. Declines if it is more than the kernel takes in one call.
fn total_len(buffers: &[Buffer]) -> Result<usize> {
    let len = buffers.iter().fold(0, |sum: usize, buffer| sum.saturating_add(buffer.len()));
    only_if(buffers.len() <= libc::UIO_MAXIOV as usize && len < 0x7fff_f000).map(|()| len)
}

/// Calls `transfer` on each buffer, with the number of bytes before it, until one transfer is
/// short.
fn transfer_each(
    buffers: &[Buffer],
    transfer: impl Fn(&Buffer, usize) -> Result<usize>,
) -> Result<usize> {
    let mut done = 0;
    for buffer in buffers {
        let wanted = done + buffer.len();
        done = add_transfer(done, transfer(buffer, done))?;
        if done < wanted {
            break;
        }
    }
    Ok(done)
}

/// Adds the result of a further transfer to `done`. As in the kernel, an error after some bytes
/// becomes a short count, and the next call gets the error.
fn add_transfer(done: usize, rest: Result<usize>) -> Result<usize> {
    match rest {
        Err(Error::Os(_)) if done > 0 => Ok(done),
        rest => Ok(done + rest?),
    }
}
