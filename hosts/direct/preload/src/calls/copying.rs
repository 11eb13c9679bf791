//! `copy_file_range` and `FICLONE`, which `cp` tries in turn for each file.

use std::ffi::c_uint;
use std::os::fd::RawFd;

use rustix::fs::{FileType, OFlags};

use crate::arguments::Pointer;
use crate::descriptors::{self, is_placeholder};
use crate::open_file::{At, OpenFile};
use crate::{Declined, Failure, Result, only_if, os, process};

/// The two files of a copy, whose modes allow it.
enum Pair<'a> {
    OnOneMount {
        from: &'a OpenFile,
        to: &'a OpenFile,
    },
    /// One is not on FUSE, so the kernel would refuse.
    Apart,
}

fn with_pair<T>(from: RawFd, to: RawFd, call: impl FnOnce(Pair) -> Result<T>) -> Result<T> {
    only_if(from != to && (is_placeholder(from) || is_placeholder(to)))?;
    let process = process::with_current_mounts()?;
    let on_one_mount = |from: &OpenFile, to: &OpenFile| {
        only_if(from.link.mount.id == to.link.mount.id)?;
        from.for_reading().and(to.for_copying_to())
    };
    match (is_placeholder(from), is_placeholder(to)) {
        // Descriptors are locked in the order of their numbers.
        (true, true) => process.with_file(from.min(to), |first| {
            process.with_file(from.max(to), |second| {
                let (from, to) = if from < to { (first, second) } else { (second, first) };
                on_one_mount(from, to).and_then(|()| call(Pair::OnOneMount { from, to }))
            })
        }),
        (true, false) => {
            process.with_file(from, OpenFile::for_reading)?;
            check_foreign(to, OFlags::WRONLY).and_then(|()| call(Pair::Apart))
        }
        (false, true) => {
            process.with_file(to, OpenFile::for_copying_to)?;
            check_foreign(from, OFlags::RDONLY).and_then(|()| call(Pair::Apart))
        }
        (false, false) => Err(Declined),
    }
}

/// Declines unless it is a regular file outside FUSE that is plainly open with this `access`.
fn check_foreign(fd: RawFd, access: OFlags) -> Result<()> {
    descriptors::check_not_own(fd)?;
    let file = descriptors::borrow(fd)?;
    let flags = rustix::fs::fcntl_getfl(file).or_decline()?;
    let mode = flags & (OFlags::ACCMODE | OFlags::APPEND | OFlags::PATH);
    only_if(mode == access || mode == OFlags::RDWR)?;
    only_if(rustix::fs::fstatfs(file).or_decline()?.f_type != libc::FUSE_SUPER_MAGIC)?;
    let file_type = FileType::from_raw_mode(rustix::fs::fstat(file).or_decline()?.st_mode);
    only_if(file_type == FileType::RegularFile)
}

/// FUSE cannot clone.
pub fn clone(to: RawFd, from: RawFd) -> Result<()> {
    with_pair(from, to, |pair| {
        Err(os(if matches!(pair, Pair::Apart) { libc::EXDEV } else { libc::EOPNOTSUPP }))
    })
}

pub fn copy_range(
    (from, from_at): (RawFd, Pointer<i64>),
    (to, to_at): (RawFd, Pointer<i64>),
    len: usize,
    flags: c_uint,
) -> Result<usize> {
    only_if(flags == 0)?;
    with_pair(from, to, |pair| {
        let given = [from_at.read_unless_null()?, to_at.read_unless_null()?];
        let Pair::OnOneMount { from, to } = pair else { return Err(os(libc::EXDEV)) };
        let [source, target] = given.map(|offset| offset.map_or(At::Position, At::Offset));
        let (source, target) = (from.offset(source)?, to.offset(target)?);
        only_if(source.max(target).checked_add(len as u64).is_some())?;
        let copied = to.file.copy_from(&from.file, source, target, len as u64)?;
        for (file, pointer, start) in [(from, &from_at, source), (to, &to_at, target)] {
            let end = (start + copied as u64) as i64;
            match pointer.is_null() {
                _ if copied == 0 => {}
                true => _ = file.seek(end, libc::SEEK_SET)?,
                false => pointer.write(end).map_err(|_| os(libc::EFAULT))?,
            }
        }
        Ok(copied)
    })
}
