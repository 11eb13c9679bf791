//! The file operations that workloads share, each as few system calls as it can be.

use std::ffi::{CStr, CString};
use std::fs::File;
use std::io::Write;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::{panic, thread};

use anyhow::{Context, Result, ensure};
use rustix::fs::{AtFlags, Mode, OFlags, RawDir, Stat};

use super::contents::{BLOCK_BYTES, CHUNK_BYTES, Check, Contents, MAX_CALL_BYTES};

/// `count` names of equal length, in ascending order.
pub fn names(prefix: &str, count: u64) -> Result<Vec<CString>> {
    (0..count).map(|number| Ok(CString::new(format!("{prefix}-{number:08}"))?)).collect()
}

pub fn open(dir: impl AsFd, name: &CStr, flags: OFlags) -> Result<File> {
    let file = rustix::fs::openat(dir, name, flags | OFlags::CLOEXEC, Mode::RUSR | Mode::WUSR);
    Ok(file.with_context(|| format!("cannot open {name:?}"))?.into())
}

pub fn create(dir: impl AsFd, name: &CStr) -> Result<File> {
    open(dir, name, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)
}

pub fn unlink(dir: impl AsFd, name: &CStr) -> Result<()> {
    let outcome = rustix::fs::unlinkat(dir, name, AtFlags::empty());
    outcome.with_context(|| format!("cannot remove {name:?}"))
}

pub fn stat(dir: impl AsFd, name: &CStr) -> Result<Stat> {
    rustix::fs::statat(dir, name, AtFlags::empty()).with_context(|| format!("cannot find {name:?}"))
}

/// Visits every name but `.` and `..`. Unlike `fs::read_dir`, it allocates nothing for each.
pub fn list(dir: &Path, mut visit: impl FnMut(&CStr)) -> Result<()> {
    let file = rustix::fs::open(dir, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty());
    let file = file.with_context(|| format!("cannot open {}", dir.display()))?;
    // As large as libc's.
    let mut buffer = [MaybeUninit::uninit(); 32 << 10];
    let mut entries = RawDir::new(file, &mut buffer);
    while let Some(entry) = entries.next() {
        let entry = entry.with_context(|| format!("cannot list {}", dir.display()))?;
        if !matches!(entry.file_name().to_bytes(), b"." | b"..") {
            visit(entry.file_name());
        }
    }
    Ok(())
}

/// Writes the bytes in `range` of the file numbered `number`, at the file's position.
pub fn write(
    mut file: impl Write,
    contents: &Contents,
    number: u64,
    range: Range<u64>,
) -> Result<()> {
    for offset in range.clone().step_by(CHUNK_BYTES) {
        let len = (range.end - offset).min(CHUNK_BYTES as u64) as usize;
        file.write_all(contents.at(number, offset, len)).context("cannot write")?;
    }
    Ok(())
}

/// Does `work` on each item, in a thread of its own if there are several.
pub fn in_parallel<T: Send>(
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
