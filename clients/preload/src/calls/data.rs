//! Reading, writing and syncing.

use std::ffi::{c_int, c_uint};

use crate::arguments::{Array, Buffer};
use crate::descriptors::with_file;
use crate::open_file::At;
use crate::{Error, Result, only_if};

type Vectors = Array<Buffer>;

interpose! {
    #[cancellation_point]
    fn read | __read(fd: c_int, buffer: Buffer) -> Result<usize> {
        with_file(fd, |file| file.read(&[buffer], At::Position))
    }

    #[cancellation_point]
    fn pread | pread64 | __pread64(fd: c_int, buffer: Buffer, offset: i64) -> Result<usize> {
        with_file(fd, |file| file.read(&[buffer], At::Offset(offset)))
    }

    // When the buffer is too small, libc ends the program.
    #[cancellation_point]
    fn __read_chk(fd: c_int, buffer: Buffer, room: usize) -> Result<usize> {
        only_if(buffer.len() <= room)?;
        with_file(fd, |file| file.read(&[buffer], At::Position))
    }

    #[cancellation_point]
    fn __pread_chk | __pread64_chk(
        fd: c_int, buffer: Buffer, offset: i64, room: usize,
    ) -> Result<usize> {
        only_if(buffer.len() <= room)?;
        with_file(fd, |file| file.read(&[buffer], At::Offset(offset)))
    }

    #[cancellation_point]
    fn readv(fd: c_int, pieces: Vectors) -> Result<usize> {
        with_file(fd, |file| file.read(pieces.get()?, At::Position))
    }

    #[cancellation_point]
    fn preadv | preadv64(fd: c_int, pieces: Vectors, offset: i64) -> Result<usize> {
        with_file(fd, |file| file.read(pieces.get()?, At::Offset(offset)))
    }

    #[cancellation_point]
    fn preadv2 | preadv64v2(
        fd: c_int, pieces: Vectors, offset: i64, flags: c_int,
    ) -> Result<usize> {
        with_file(fd, |file| file.read(pieces.get()?, plain_start(offset, flags)?))
    }

    #[cancellation_point]
    fn write | __write(fd: c_int, buffer: Buffer) -> Result<usize> {
        with_file(fd, |file| file.write(&[buffer], At::Position))
    }

    #[cancellation_point]
    fn pwrite | pwrite64 | __pwrite64(fd: c_int, buffer: Buffer, offset: i64) -> Result<usize> {
        with_file(fd, |file| file.write(&[buffer], At::Offset(offset)))
    }

    #[cancellation_point]
    fn writev(fd: c_int, pieces: Vectors) -> Result<usize> {
        with_file(fd, |file| file.write(pieces.get()?, At::Position))
    }

    #[cancellation_point]
    fn pwritev | pwritev64(fd: c_int, pieces: Vectors, offset: i64) -> Result<usize> {
        with_file(fd, |file| file.write(pieces.get()?, At::Offset(offset)))
    }

    #[cancellation_point]
    fn pwritev2 | pwritev64v2(
        fd: c_int, pieces: Vectors, offset: i64, flags: c_int,
    ) -> Result<usize> {
        with_file(fd, |file| file.write(pieces.get()?, plain_start(offset, flags)?))
    }

    fn lseek | lseek64 | __lseek(fd: c_int, offset: i64, whence: c_int) -> Result<u64> {
        with_file(fd, |file| file.seek(offset, whence))
    }

    #[cancellation_point]
    fn fsync(fd: c_int) -> Result<()> {
        with_file(fd, |open| open.file.sync(false))
    }

    #[cancellation_point]
    fn fdatasync(fd: c_int) -> Result<()> {
        with_file(fd, |open| open.file.sync(true))
    }

    fn ftruncate | ftruncate64(fd: c_int, len: i64) -> Result<()> {
        with_file(fd, |file| only_if(len >= 0).and(file.for_writing())?.set_len(len as u64))
    }

    fn fallocate | fallocate64(fd: c_int, mode: c_int, offset: i64, len: i64) -> Result<()> {
        allocate(fd, mode, offset, len)
    }

    fn posix_fallocate | posix_fallocate64(fd: c_int, offset: i64, len: i64) -> Result<c_int> {
        match allocate(fd, 0, offset, len) {
            Err(Error::Os(errno)) => Ok(errno.code()),
            outcome => outcome.map(|()| 0),
        }
    }

    // The next three are hints for the kernel's cache, which a direct file does not use.
    fn posix_fadvise | posix_fadvise64(fd: c_int, _: i64, len: i64, advice: c_int) -> Result<()> {
        let known = libc::POSIX_FADV_NORMAL..=libc::POSIX_FADV_NOREUSE;
        with_file(fd, |_| only_if(len >= 0 && known.contains(&advice)))
    }

    fn readahead(fd: c_int) -> Result<()> {
        with_file(fd, |file| only_if(file.flags & libc::O_ACCMODE != libc::O_WRONLY))
    }

    fn sync_file_range(fd: c_int, offset: i64, len: i64, flags: c_uint) -> Result<()> {
        let known = libc::SYNC_FILE_RANGE_WAIT_BEFORE
            | libc::SYNC_FILE_RANGE_WRITE
            | libc::SYNC_FILE_RANGE_WAIT_AFTER;
        with_file(fd, |_| only_if(is_range(offset, len) && flags & !known == 0))
    }
}

fn plain_start(offset: i64, flags: c_int) -> Result<At> {
    only_if(flags == 0).map(|()| if offset == -1 { At::Position } else { At::Offset(offset) })
}

fn is_range(offset: i64, len: i64) -> bool {
    offset >= 0 && len >= 0 && offset.checked_add(len).is_some()
}

fn allocate(fd: c_int, mode: c_int, offset: i64, len: i64) -> Result<()> {
    with_file(fd, |file| {
        only_if(is_range(offset, len) && len > 0 && mode & !libc::FALLOC_FL_KEEP_SIZE == 0)?;
        match file.for_writing()?.allocate(offset as u64, len as u64, mode != 0) {
            // Libc's `posix_fallocate` then writes zeros.
            Err(Error::Os(errno)) if errno.code() == libc::EOPNOTSUPP => Err(Error::Declined),
            outcome => outcome,
        }
    })
}
