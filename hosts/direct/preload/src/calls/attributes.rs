//! Changing an open file's mode, owner and times, and its extended attributes.

use std::ffi::{c_int, c_uint};
use std::os::fd::RawFd;

use wappa_client::raw::{AttrChange, NewTime, Timestamp, XattrMode};

use crate::arguments::{Buffer, Path, Pointer};
use crate::descriptors::{with_file, with_file_to_change};
use crate::{Declined, Result, only_if, os};

fn change(fd: RawFd, change: AttrChange) -> Result<()> {
    with_file_to_change(fd, |open| open.link.for_writing().and_then(|_| open.file.set_attr(change)))
}

pub fn chmod(fd: RawFd, mode: c_uint) -> Result<()> {
    change(fd, AttrChange::Permissions(mode as u16 & 0o7777))
}

pub fn chown(fd: RawFd, uid: c_uint, gid: c_uint) -> Result<()> {
    let [uid, gid] = [uid, gid].map(|id| Some(id).filter(|&id| id != c_uint::MAX));
    change(fd, AttrChange::Owner { uid, gid })
}

/// `futimens` is `utimensat` with no path.
pub fn set_times(
    fd: RawFd,
    path: &Path,
    times: &Pointer<[libc::timespec; 2]>,
    flags: c_int,
) -> Result<()> {
    only_if(path.is_null() && flags == 0)?;
    let decode = |time: libc::timespec| match time.tv_nsec {
        libc::UTIME_OMIT => Ok(NewTime::Unchanged),
        libc::UTIME_NOW => Ok(NewTime::Now),
        nanos @ 0..1_000_000_000 => {
            Ok(NewTime::At(Timestamp::from_parts(time.tv_sec, nanos as u32)))
        }
        _ => Err(Declined),
    };
    let times = match times.read_unless_null()? {
        Some([atime, mtime]) => [decode(atime)?, decode(mtime)?],
        None => [NewTime::Now; 2],
    };
    only_if(times != [NewTime::Unchanged; 2])?;
    change(fd, AttrChange::Times(times))
}

pub fn set_xattr(fd: RawFd, name: &Path, value: &Buffer, flags: c_int) -> Result<()> {
    with_file_to_change(fd, |open| {
        let mode = match flags {
            0 => XattrMode::Either,
            libc::XATTR_CREATE => XattrMode::Create,
            libc::XATTR_REPLACE => XattrMode::Replace,
            _ => return Err(Declined),
        };
        open.link.for_writing()?;
        open.file.set_xattr(name.bytes()?, value.get()?, mode)
    })
}

pub fn get_xattr(fd: RawFd, name: &Path, out: &Buffer) -> Result<usize> {
    with_file(fd, |open| give(&open.file.xattr(name.bytes()?)?, out))
}

pub fn list_xattrs(fd: RawFd, out: &Buffer) -> Result<usize> {
    with_file(fd, |open| give(&open.file.xattr_names()?, out))
}

/// An empty buffer asks only how long the value is.
fn give(value: &[u8], out: &Buffer) -> Result<usize> {
    if out.len() > 0 {
        out.fill(|bytes| {
            let room = bytes.get_mut(..value.len()).ok_or(os(libc::ERANGE));
            room.map(|room| room.copy_from_slice(value))
        })?;
    }
    Ok(value.len())
}
