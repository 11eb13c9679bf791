//! A mount, and the calls that take a path.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use rustix::fs::{AtFlags, CWD, Mode, OFlags, StatxFlags};
use wappa::{Attr, DeviceNumber, Ino, Timestamp};

use crate::raw::{self, Client, Error, Place};
use crate::{File, Open};

/// A connection to a direct mount. Paths are relative to its root.
#[derive(Clone)]
pub struct Mount {
    /// None if the server has refused this process, which then uses the kernel.
    client: Option<Arc<Client>>,
    root: PathBuf,
    umask: u32,
}

/// The result of a direct call or, if that was declined, of the same call through the kernel.
pub(crate) fn or_else<T>(
    direct: raw::Result<T>,
    kernel: impl FnOnce() -> io::Result<T>,
) -> io::Result<T> {
    match direct {
        Ok(value) => Ok(value),
        Err(Error::Os(errno)) => Err(io::Error::from_raw_os_error(errno.code())),
        Err(Error::Declined) => kernel(),
    }
}

pub(crate) fn attr_of(dir: impl rustix::fd::AsFd, path: &Path) -> io::Result<Attr> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW;
    let found = rustix::fs::statx(dir, path, flags, StatxFlags::BASIC_STATS | StatxFlags::BTIME)?;
    let mode = wappa::Mode::from_bits(found.stx_mode.into()).ok_or(io::ErrorKind::InvalidData)?;
    let mut attr = Attr::new(Ino(found.stx_ino), mode);
    (attr.nlink, attr.uid, attr.gid) = (found.stx_nlink, found.stx_uid, found.stx_gid);
    (attr.size, attr.allocated) = (found.stx_size, found.stx_blocks * 512);
    attr.rdev =
        DeviceNumber(rustix::fs::makedev(found.stx_rdev_major, found.stx_rdev_minor) as u32);
    [attr.atime, attr.mtime, attr.ctime, attr.btime] =
        [found.stx_atime, found.stx_mtime, found.stx_ctime, found.stx_btime]
            .map(|time| Timestamp::from_parts(time.tv_sec, time.tv_nsec));
    Ok(attr)
}

/// Reads the umask from `/proc`, because the system call reports it only by changing it.
fn umask() -> io::Result<u32> {
    let status = fs::read("/proc/self/status")?;
    let status = String::from_utf8_lossy(&status);
    let digits = status.lines().find_map(|line| line.strip_prefix("Umask:"));
    let umask = digits.and_then(|digits| u32::from_str_radix(digits.trim(), 8).ok());
    umask.ok_or_else(|| io::Error::other("cannot find the umask"))
}

fn place(path: &Path) -> Place<'_> {
    Place::in_root(path.as_os_str().as_bytes())
}

impl Mount {
    /// Connects to the direct mount whose root this is. If its server has no room, or the process
    /// is more confined than the server, all calls go through the kernel.
    pub fn connect(root: impl AsRef<Path>) -> io::Result<Mount> {
        let root = fs::canonicalize(root)?;
        let explain = |error: io::Error| {
            io::Error::new(error.kind(), format!("cannot connect to {}: {error}", root.display()))
        };
        let client = match Client::connect(&root) {
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => None,
            client => Some(client.map_err(explain)?),
        };
        Ok(Mount { client, root, umask: umask()? })
    }

    /// Opens a file.
    pub fn open(&self, path: impl AsRef<Path>, how: Open) -> io::Result<File> {
        let (path, flags) = (path.as_ref(), how.flags | OFlags::CLOEXEC);
        let (at, bits) = (place(path), flags.bits().cast_signed());
        let direct = self.client().and_then(|it| it.open(at, bits, how.mode, self.umask));
        or_else(direct.map(|file| File::direct(file, flags, at.path)), || {
            let mode = Mode::from_bits_retain(how.mode);
            Ok(File::of_kernel(rustix::fs::open(self.full_path(path), flags, mode)?.into()))
        })
    }

    /// The attributes of `path`, without following a final symbolic link. `generation` and `flags`
    /// may be left empty.
    pub fn attr(&self, path: impl AsRef<Path>) -> io::Result<Attr> {
        let direct = self.client().and_then(|it| it.stat(place(path.as_ref())));
        or_else(direct, || attr_of(CWD, &self.full_path(path.as_ref())))
    }

    /// Makes a directory.
    pub fn create_dir(&self, path: impl AsRef<Path>) -> io::Result<()> {
        let direct = self.client().and_then(|it| it.mkdir(place(path.as_ref()), 0o777, self.umask));
        or_else(direct, || fs::create_dir(self.full_path(path.as_ref())))
    }

    /// Removes `path`, which must not be a directory.
    pub fn remove_file(&self, path: impl AsRef<Path>) -> io::Result<()> {
        let direct = self.client().and_then(|it| it.unlink(place(path.as_ref())));
        or_else(direct, || fs::remove_file(self.full_path(path.as_ref())))
    }

    /// Renames `from`, and replaces `to` if that exists.
    pub fn rename(&self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> io::Result<()> {
        let (from, to) = (from.as_ref(), to.as_ref());
        let direct = self.client().and_then(|it| it.rename(place(from), place(to), false));
        or_else(direct, || fs::rename(self.full_path(from), self.full_path(to)))
    }

    /// The names in a directory, without `.` and `..`.
    pub fn list(&self, path: impl AsRef<Path>) -> io::Result<Vec<OsString>> {
        let list = || {
            let (mut names, mut position, mut at) = (Vec::new(), 0, place(path.as_ref()));
            loop {
                let (dir, is_last) = self.client()?.list(at, position, &mut |entry| {
                    position = entry.next;
                    if !matches!(entry.name, b"." | b"..") {
                        names.push(OsStr::from_bytes(entry.name).to_owned());
                    }
                })?;
                if is_last {
                    return Ok(names);
                }
                at = Place { base: dir, base_path: place(path.as_ref()).path, path: b"" };
            }
        };
        let through_kernel = || fs::read_dir(self.full_path(path.as_ref()));
        or_else(list(), || through_kernel()?.map(|entry| Ok(entry?.file_name())).collect())
    }

    fn client(&self) -> raw::Result<&Arc<Client>> {
        self.client.as_ref().ok_or(Error::Declined)
    }

    fn full_path(&self, path: &Path) -> PathBuf {
        self.root.join(path.strip_prefix("/").unwrap_or(path))
    }
}
