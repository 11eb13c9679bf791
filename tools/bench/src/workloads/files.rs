//! The file operations that workloads share, each as few system calls as it can be.
//!
//! They go through the C library like any program's, or `wappa run` would not see them.

use std::ffi::{CStr, CString};
use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::{panic, thread};

use anyhow::{Context, Result, ensure};
use nix::errno::Errno;
use nix::fcntl::{self, OFlag};
use nix::sys::stat::{self, FileStat, Mode};
use nix::unistd::{self, UnlinkatFlags};
use rustix::fs::OFlags;

use super::contents::{BLOCK_BYTES, CHUNK_BYTES, Check, Contents, MAX_CALL_BYTES};

/// `count` names of equal length, in ascending order.
pub fn names(prefix: &str, count: u64) -> Result<Vec<CString>> {
    (0..count).map(|number| Ok(CString::new(format!("{prefix}-{number:08}"))?)).collect()
}

pub fn open(dir: impl AsFd, name: &CStr, flags: OFlags) -> Result<File> {
    let flags = OFlag::from_bits_retain(flags.bits().cast_signed()) | OFlag::O_CLOEXEC;
    let file = fcntl::openat(dir, name, flags, Mode::S_IRUSR | Mode::S_IWUSR);
    Ok(file.with_context(|| format!("cannot open {name:?}"))?.into())
}

pub fn create(dir: impl AsFd, name: &CStr) -> Result<File> {
    open(dir, name, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)
}

pub fn unlink(dir: impl AsFd, name: &CStr) -> Result<()> {
    let outcome = unistd::unlinkat(dir, name, UnlinkatFlags::NoRemoveDir);
    outcome.with_context(|| format!("cannot remove {name:?}"))
}

pub fn stat(dir: impl AsFd, name: &CStr) -> Result<FileStat> {
    stat::fstatat(dir, name, fcntl::AtFlags::empty())
        .with_context(|| format!("cannot find {name:?}"))
}

/// Visits every name but `.` and `..`. Unlike `fs::read_dir`, it allocates nothing for each.
pub fn list(dir: &Path, mut visit: impl FnMut(&CStr)) -> Result<()> {
    let path = CString::new(dir.as_os_str().as_bytes())?;
    // SAFETY: the path ends with a zero.
    let stream = unsafe { libc::opendir(path.as_ptr()) };
    ensure!(!stream.is_null(), "cannot open {path:?}: {}", io::Error::last_os_error());
    let error = loop {
        Errno::clear();
        // SAFETY: the stream is open.
        let entry = unsafe { libc::readdir(stream) };
        if entry.is_null() {
            break io::Error::last_os_error();
        }
        // SAFETY: the entry lasts until the next call, and its name ends with a zero.
        let name = unsafe { CStr::from_ptr((&raw const (*entry).d_name).cast()) };
        if !matches!(name.to_bytes(), b"." | b"..") {
            visit(name);
        }
    };
    // SAFETY: the stream is open, and is not used again.
    unsafe { libc::closedir(stream) };
    ensure!(error.raw_os_error() == Some(0), "cannot list {path:?}: {error}");
    Ok(())
}

/// Writes the bytes in `range` of the file numbered `number`, at the file's position.
pub fn write(mut file: &File, contents: &Contents, number: u64, range: Range<u64>) -> Result<()> {
    for offset in range.clone().step_by(CHUNK_BYTES) {
        let len = (range.end - offset).min(CHUNK_BYTES as u64) as usize;
        file.write_all(contents.at(number, offset, len)).context("cannot write")?;
    }
    Ok(())
}

/// Does `work` on each item, in a thread of its own if there are several.
pub fn side_by_side<T: Send>(
    items: &mut [T],
    work: impl Fn(&mut T) -> Result<()> + Sync,
) -> Result<()> {
    if let [only] = items {
        return work(only);
    }
    thread::scope(|scope| {
        let threads: Vec<_> = items.iter_mut().map(|item| scope.spawn(|| work(item))).collect();
        let mut outcomes = threads.into_iter().map(|thread| thread.join());
        outcomes.try_for_each(|outcome| outcome.unwrap_or_else(|cause| panic::resume_unwind(cause)))
    })
}

/// Reads files and checks what they hold.
pub struct Reader<'a> {
    contents: &'a Contents,
    /// Has an aligned chunk in it, as direct I/O needs.
    space: Vec<u8>,
}

impl<'a> Reader<'a> {
    pub fn new(contents: &'a Contents) -> Self {
        // Not zeros, whose pages would be faulted in while the clock runs.
        Self { contents, space: vec![1; CHUNK_BYTES + BLOCK_BYTES] }
    }

    pub fn for_large_calls(contents: &'a Contents) -> Self {
        Self { contents, space: vec![1; MAX_CALL_BYTES + BLOCK_BYTES] }
    }

    /// Reads to the end of the file numbered `number`, which must have `bytes`.
    pub fn whole(&mut self, file: &File, number: u64, bytes: u64, check: Check) -> Result<()> {
        let mut offset = 0;
        while let len @ 1.. = self.part(file, number, offset, CHUNK_BYTES, check)? {
            offset += len as u64;
        }
        ensure!(offset == bytes, "file {number} has {offset} bytes and should have {bytes}");
        Ok(())
    }

    /// Makes one read of up to `len` bytes, and returns how many it got.
    pub fn part(
        &mut self,
        file: &File,
        number: u64,
        offset: u64,
        len: usize,
        check: Check,
    ) -> Result<usize> {
        let start = self.space.as_ptr().align_offset(BLOCK_BYTES);
        let buffer = &mut self.space[start..][..len];
        let len = file.read_at(buffer, offset).context("cannot read")?;
        self.contents.check(number, offset, &buffer[..len], check).map(|()| len)
    }
}
