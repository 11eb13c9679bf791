//! An open file, which moves to the kernel when the server declines it.

use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::OnceLock;
use std::{fs, io};

use rustix::fs::OFlags;
use wappa::Attr;
use wappa_ring::DATA_BYTES;

use crate::mount::{attr_of, or_else};
use crate::raw::{self, Error};

/// How to open a file. It can always be read.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Open {
    pub(crate) flags: OFlags,
    pub(crate) mode: u32,
}

impl Default for Open {
    fn default() -> Open {
        Open::new()
    }
}

impl Open {
    /// Only for reading.
    pub const fn new() -> Open {
        Open { flags: OFlags::RDONLY, mode: 0 }
    }

    /// For writing too.
    pub const fn write(self) -> Open {
        self.with(OFlags::RDWR)
    }

    /// Create the file if it is missing, with the permissions `mode` less the umask.
    pub const fn create(self, mode: u32) -> Open {
        Open { mode, ..self.with(OFlags::CREATE) }
    }

    /// Like [`create`](Self::create), but fail if the file exists.
    pub const fn create_new(self, mode: u32) -> Open {
        self.create(mode).with(OFlags::EXCL)
    }

    /// Truncate the file to zero bytes.
    pub const fn truncate(self) -> Open {
        self.with(OFlags::TRUNC)
    }

    /// Bypass the caches, as `O_DIRECT` does.
    pub const fn uncached(self) -> Open {
        self.with(OFlags::DIRECT)
    }

    const fn with(self, flags: OFlags) -> Open {
        Open { flags: self.flags.union(flags), ..self }
    }
}

/// An open file. Threads may share it.
pub struct File {
    /// The direct handle, with the flags and the path by which to reopen it through the kernel.
    direct: Option<(raw::File, OFlags, Box<[u8]>)>,
    kernel: OnceLock<fs::File>,
}

impl File {
    /// The most that [`read_with`](Self::read_with) and [`write_with`](Self::write_with) take.
    pub const MAX_BUFFER_BYTES: usize = DATA_BYTES;

    pub(crate) fn direct(file: raw::File, flags: OFlags, path: &[u8]) -> File {
        File { direct: Some((file, flags & OFlags::DIRECT, path.into())), kernel: OnceLock::new() }
    }

    pub(crate) fn of_kernel(file: fs::File) -> File {
        File { direct: None, kernel: file.into() }
    }

    /// Fills `buffer`, unless the file ends first, and returns how many bytes that was.
    pub fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let mut done = 0;
        while done < buffer.len() {
            let (rest, at) = (&mut buffer[done..], offset.saturating_add(done as u64));
            let direct = self.try_direct(|file| file.read_at(rest, at));
            match or_else(direct, || self.kernel()?.read_at(rest, at))? {
                0 => break,
                len => done += len,
            }
        }
        Ok(done)
    }

    /// Calls `then` with up to `len` bytes from `offset`, in the buffer that the server has filled.
    /// The slice is empty only at the end of the file. `then` should not use the mount.
    pub fn read_with<T>(
        &self,
        offset: u64,
        len: usize,
        then: impl FnOnce(&[u8]) -> T,
    ) -> io::Result<T> {
        let mut then = Some(then);
        let mut show = |bytes: &[u8]| then.take().map(|then| then(bytes));
        let direct = self.try_direct(|file| file.read_with(offset, len, |bytes, _| show(bytes)));
        let shown = or_else(direct, || {
            let mut buffer = vec![0; len.min(Self::MAX_BUFFER_BYTES)];
            let len = self.kernel()?.read_at(&mut buffer, offset)?;
            Ok(show(&buffer[..len]))
        })?;
        shown.ok_or_else(|| io::ErrorKind::Other.into())
    }

    /// Writes all of `data`.
    pub fn write_all_at(&self, mut data: &[u8], mut offset: u64) -> io::Result<()> {
        while !data.is_empty() {
            let direct = self.try_direct(|file| file.write_at(data, offset));
            let len = or_else(direct, || self.kernel()?.write_at(data, offset))?;
            (data, offset) = (&data[len..], offset + len as u64);
        }
        Ok(())
    }

    /// Writes `len` bytes, which `fill` puts straight into the buffer that the server reads.
    /// `fill` must set every byte, and should not use the mount.
    pub fn write_with(
        &self,
        offset: u64,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> io::Result<()> {
        if len > Self::MAX_BUFFER_BYTES {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "the buffer is not that long"));
        }
        let declined = match self.direct.as_ref().filter(|_| self.kernel.get().is_none()) {
            Some((file, ..)) => {
                or_else(file.write_with(offset, len, fill), || Err(io::ErrorKind::Other.into()))?
            }
            None => {
                let mut buffer = vec![0; len];
                fill(&mut buffer);
                Some(buffer)
            }
        };
        declined.map_or(Ok(()), |data| self.kernel()?.write_all_at(&data, offset))
    }

    /// The attributes. `generation` and `flags` may be left empty.
    pub fn attr(&self) -> io::Result<Attr> {
        or_else(self.try_direct(raw::File::stat), || attr_of(self.kernel()?, Path::new("")))
    }

    /// Truncates or extends the file.
    pub fn set_len(&self, len: u64) -> io::Result<()> {
        or_else(self.try_direct(|file| file.set_len(len)), || self.kernel()?.set_len(len))
    }

    /// Makes the file durable, as `fsync` does.
    pub fn sync_all(&self) -> io::Result<()> {
        or_else(self.try_direct(|file| file.sync(false)), || self.kernel()?.sync_all())
    }

    /// Makes the file durable except perhaps for its times, as `fdatasync` does.
    pub fn sync_data(&self) -> io::Result<()> {
        or_else(self.try_direct(|file| file.sync(true)), || self.kernel()?.sync_data())
    }

    /// Opens the same file through the kernel, for locks, `mmap` and whatever else this type lacks.
    /// From then on, every call on this file goes through the kernel.
    pub fn kernel(&self) -> io::Result<&fs::File> {
        match (self.kernel.get(), &self.direct) {
            (None, Some((file, flags, path))) => {
                let file = file.to_kernel(path, flags.bits().cast_signed())?;
                Ok(self.kernel.get_or_init(|| file.into()))
            }
            (file, _) => file.ok_or_else(|| io::ErrorKind::NotConnected.into()),
        }
    }

    /// Closes the file. Unlike dropping it, this reports a cached write that has failed.
    pub fn close(self) -> io::Result<()> {
        or_else(self.direct.map_or(Ok(()), |(file, ..)| file.close()), || Ok(()))
    }

    fn try_direct<T>(&self, call: impl FnOnce(&raw::File) -> raw::Result<T>) -> raw::Result<T> {
        match (&self.direct, self.kernel.get()) {
            (Some((file, ..)), None) => call(file),
            _ => Err(Error::Declined),
        }
    }
}
