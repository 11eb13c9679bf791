//! Everything that takes a `DIR`, and the working directory.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsRawFd, RawFd};
use std::ptr;

use libc::dirent64;

use crate::arguments::{Argument, Path, Pointer, Registers};
use crate::entry::Call;
use crate::places::{self, with_place};
use crate::streams::{self, Stream};
use crate::{Declined, Error, Result, descriptors, only_if, process};

const FTW_CHDIR: c_int = 4;
const FTS_LOGICAL: c_int = 2;
const FTS_NOCHDIR: c_int = 4;

/// An open `DIR`, of libc's or of ours. Either begins with an `int`.
struct Dir(Pointer<RawFd>);

impl Argument<'_> for Dir {
    unsafe fn take(call: Call, registers: &mut impl Registers) -> Self {
        // SAFETY: The caller's promise covers that `int`.
        Dir(unsafe { Pointer::take(call, registers) })
    }
}

impl Dir {
    fn ours(&self) -> Result<&Stream> {
        only_if(self.0.read()? == streams::MARK)?;
        // SAFETY: It has the mark, so `Stream::open` made it, and it is still open.
        Ok(unsafe { &*self.0.checked()?.cast() })
    }
}

interpose! {
    fn opendir(path: Path) -> Result<*const c_void> {
        with_place(libc::AT_FDCWD, &path, |_, link, place| Stream::open(link, place))
    }

    fn closedir(dir: Dir) -> Result<()> {
        let Ok(address) = dir.ours().map(ptr::from_ref) else {
            descriptors::forget_directory(dir.0.read()?);
            return Err(Declined);
        };
        let process = process::shared();
        let stream = Stream::take(address);
        let anchor = stream.as_deref().and_then(Stream::anchor_if_any);
        if let (Ok(process), Some(fd)) = (&process, anchor) {
            process.set_directory(fd.as_raw_fd(), None);
        }
        Ok(())
    }

    fn readdir | readdir64(dir: Dir) -> Result<*const c_void> {
        Ok(dir.ours()?.next(|record| record.as_ptr().cast())?.unwrap_or(ptr::null()))
    }

    fn readdir_r | readdir64_r(
        dir: Dir, entry: Pointer<dirent64>, result: Pointer<*mut dirent64>,
    ) -> Result<c_int> {
        let (stream, Ok(entry)) = (dir.ours()?, entry.checked()) else { return Ok(libc::EFAULT) };
        let copy = |record: &[u64]| {
            // The program need not have room for the padding after the longest name.
            let len = size_of_val(record).min(std::mem::offset_of!(dirent64, d_name) + 256);
            // SAFETY: The program has room for an entry with any name.
            unsafe { ptr::copy_nonoverlapping(record.as_ptr().cast::<u8>(), entry.cast(), len) };
            entry
        };
        let (next, status) = match stream.next(copy) {
            Err(Error::Os(errno)) => (None, errno.code()),
            next => (next?, 0),
        };
        Ok(result.write(next.unwrap_or(ptr::null_mut())).map_or(libc::EFAULT, |()| status))
    }

    fn telldir(dir: Dir) -> Result<u64> {
        dir.ours().map(Stream::position)
    }

    fn seekdir(dir: Dir, position: i64) -> Result<()> {
        dir.ours().map(|stream| stream.seek(position as u64))
    }

    fn rewinddir(dir: Dir) -> Result<()> {
        dir.ours().map(|stream| stream.seek(0))
    }

    fn dirfd(dir: Dir) -> Result<RawFd> {
        let stream = dir.ours()?;
        let _no_fork_meanwhile = process::shared();
        Ok(stream.anchor()?.as_raw_fd())
    }

    fn chdir | fchdir(call: Call) -> Result<c_int> {
        places::change_directory(|| call.checked_in_libc())
    }

    fn nftw | nftw64(_: usize, _: usize, _: c_int, flags: c_int) {
        if flags & FTW_CHDIR != 0 {
            places::distrust_working_directory();
        }
    }

    fn fts_open | fts64_open(_: usize, options: c_int) {
        if options & (FTS_LOGICAL | FTS_NOCHDIR) == 0 {
            places::distrust_working_directory();
        }
    }
}
