//! Finds the direct mount that a path leads into, from the path's text alone.
//!
//! A path qualifies if it spells out the mount's directory, or starts from a directory in the
//! mount. A path that gets there through a symbolic link or `..` is left to the kernel.

use std::os::fd::RawFd;
use std::sync::{Arc, Mutex, RwLock};

use rustix::fs::{AtFlags, FileType, StatxFlags};
use wappa_client::raw::Place;

use crate::arguments::Path;
use crate::calls::Listing;
use crate::intercept::Call;
use crate::mounts::{Link, Mount};
use crate::process::{self, Process};
use crate::{Declined, Failure, Result, descriptors, locked, mount_table, only_if};

/// A directory that relative paths start from. If it has moved since, the server declines those
/// paths.
pub struct Base {
    /// The mount table's epoch when this was found.
    epoch: u64,
    mount_id: u64,
    ino: u64,
    /// Its absolute path, or empty if no path from here can be direct.
    path: Vec<u8>,
    pub listing: Mutex<Listing>,
}

static WORKING_DIRECTORY: RwLock<Option<Arc<Base>>> = RwLock::new(None);

/// Runs `call` on the place that `path` names from the directory `dirfd`, if it is on a direct
/// mount.
pub fn with_place<T>(
    dirfd: RawFd,
    path: &Path,
    call: impl FnOnce(&Process, &Arc<Link>, Place) -> Result<T>,
) -> Result<T> {
    let process = process::with_current_mounts()?;
    process.with_place(dirfd, path.bytes()?, |link, place| call(&process, link, place))
}

/// Promotes the placeholder that a path such as `/dev/fd/5` may name. For the directory itself,
/// such as `/proc/self/fd`, it promotes all of them.
pub fn hand_over(path: &[u8]) -> Result<()> {
    let lists_descriptors = |name: &[u8]| name == b"fd" || name == b"fdinfo";
    // A relative path may start in such a directory.
    let mut dir = None;
    for name in names_in(path) {
        if dir.is_none_or(lists_descriptors) && name[0].is_ascii_digit() {
            mount_table::number(name).map_or(Ok(()), descriptors::hand_over)?;
        }
        dir = Some(name);
    }
    if dir.is_some_and(lists_descriptors) {
        process::disconnect();
    }
    Ok(())
}

/// The descriptor that a path like `/proc/self/fd/5` or `/dev/fd/5` names.
pub fn own_descriptor(path: &[u8]) -> Option<RawFd> {
    mount_table::number(below(b"/proc/self/fd", path).or_else(|| below(b"/dev/fd", path))?)
}

/// Makes a `chdir` or `fchdir`, and forgets the cached working directory. `ready` is the result of
/// preparing its argument.
pub fn change_directory(ready: Result<()>, call: Call) -> Result<usize> {
    let _process = ready.and_then(|()| process::shared())?;
    let mut known = locked(WORKING_DIRECTORY.write());
    *known = None;
    call.in_kernel()
}

impl Process {
    pub fn with_place<T>(
        &self,
        dirfd: RawFd,
        path: &[u8],
        call: impl FnOnce(&Arc<Link>, Place) -> Result<T>,
    ) -> Result<T> {
        let mounts = self.mounts.all();
        only_if(!mounts.is_empty() && (1..libc::PATH_MAX as usize).contains(&path.len()))?;
        if path.starts_with(b"/") {
            let into = |mount| Some((mount, below(Mount::dir(mount), path)?));
            let (mount, rest) = mounts.iter().rev().find_map(into).ok_or(Declined)?;
            return call(mount.link()?, in_root(rest));
        }

        let base = self.base(dirfd)?;
        if let Some(mount) = mounts.iter().find(|mount| mount.entry.id == base.mount_id) {
            let link = mount.link()?;
            let outcome = below(mount.dir(), &base.path)
                .ok_or(Declined)
                .and_then(|base_path| call(link, Place { base: base.ino, base_path, path }));
            if matches!(outcome, Err(Declined)) {
                self.forget_base(dirfd);
            }
            return outcome;
        }

        only_if(!base.path.is_empty())?;
        let into = |mount| {
            let way = below(&base.path, Mount::dir(mount)).filter(|way| !way.is_empty())?;
            Some((mount, below(way, path)?)).filter(|_| mount.entry.parent_id == base.mount_id)
        };
        let (mount, rest) = mounts.iter().rev().find_map(into).ok_or(Declined)?;
        call(mount.link()?, in_root(rest))
    }

    /// The base for a directory that has just been opened at `place`.
    pub fn base_at(&self, link: &Link, place: Place, ino: u64) -> Arc<Base> {
        self.new_base(
            link.mount.id,
            ino,
            [&link.mount.dir, place.base_path, place.path].join(&b'/'),
        )
    }

    fn new_base(&self, mount_id: u64, ino: u64, path: Vec<u8>) -> Arc<Base> {
        Arc::new(Base { epoch: self.mounts.epoch, mount_id, ino, path, listing: Mutex::default() })
    }

    pub fn base(&self, dirfd: RawFd) -> Result<Arc<Base>> {
        let is_current = |base: &Arc<Base>| base.epoch == self.mounts.epoch;
        if dirfd != libc::AT_FDCWD {
            if descriptors::is_placeholder(dirfd) {
                return self.with_file(dirfd, |file| file.base.clone().ok_or(Declined));
            }
            only_if(!self.has_async_io)?;
            if let Some(base) = self.directory(dirfd).filter(is_current) {
                return Ok(base);
            }
            let base = self.find_base(dirfd)?;
            self.set_directory(dirfd, Some(base.clone()));
            return Ok(base);
        }
        if let Some(base) = locked(WORKING_DIRECTORY.read()).clone().filter(is_current) {
            return Ok(base);
        }
        // Hold the lock while asking the kernel, so that no `chdir` comes in between.
        let mut known = locked(WORKING_DIRECTORY.write());
        Ok(known.insert(self.find_base(dirfd)?).clone())
    }

    fn forget_base(&self, dirfd: RawFd) {
        match dirfd {
            libc::AT_FDCWD => *locked(WORKING_DIRECTORY.write()) = None,
            _ => self.set_directory(dirfd, None),
        }
    }

    fn find_base(&self, dirfd: RawFd) -> Result<Arc<Base>> {
        let (mount_id, ino) = directory_identity(dirfd)?;
        let path = if dirfd == libc::AT_FDCWD {
            rustix::process::getcwd(Vec::new())
        } else if self.mounts.all().iter().any(|mount| mount.entry.id == mount_id) {
            rustix::fs::readlink(format!("/proc/thread-self/fd/{dirfd}"), Vec::new())
        } else {
            Ok(Default::default())
        };
        Ok(self.new_base(mount_id, ino, path.unwrap_or_default().into_bytes()))
    }
}

/// A directory's mount id and inode number. The kernel answers from its cache, without asking the
/// server.
fn directory_identity(fd: RawFd) -> Result<(u64, u64)> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    let wanted = StatxFlags::TYPE | StatxFlags::INO | StatxFlags::MNT_ID;
    let facts = rustix::fs::statx(descriptors::borrow(fd)?, c"", flags, wanted).or_decline()?;
    only_if(FileType::from_raw_mode(facts.stx_mode.into()).is_dir())?;
    Ok((facts.stx_mnt_id, facts.stx_ino))
}

fn in_root(path: &[u8]) -> Place<'_> {
    Place::in_root(if path.is_empty() { b"." } else { path })
}

pub fn components(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/').filter(|name| !name.is_empty())
}

/// The components of a path, without `.`.
pub fn names_in(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    components(path).filter(|&name| name != b".")
}

/// What is left of `path` after `dir`, which is canonical.
fn below<'a>(dir: &[u8], mut path: &'a [u8]) -> Option<&'a [u8]> {
    if dir.starts_with(b"/") != path.starts_with(b"/") {
        return None;
    }
    for name in components(dir) {
        path = skip_separators(path).strip_prefix(name)?;
        if !matches!(path, [] | [b'/', ..]) {
            return None;
        }
    }
    Some(skip_separators(path))
}

/// Skips slashes and `./`.
fn skip_separators(mut path: &[u8]) -> &[u8] {
    while let [b'/', rest @ ..] | [b'.', b'/', rest @ ..] = path {
        path = rest;
    }
    path
}
