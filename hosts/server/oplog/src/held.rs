//! Descriptors that pass from one supervisor to the next.
//!
//! The next supervisor inherits the whole descriptor table, so a descriptor is saved as its number.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::{fs, io};

use rustix::fs::{AtFlags, StatxFlags, statx};
use rustix::io::{FdFlags, fcntl_setfd};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use wappa::sync::Mutex;

/// The device and the inode.
type Identity = (u32, u32, u64);

static INHERITED: Mutex<BTreeMap<RawFd, OwnedFd>> = Mutex::new(BTreeMap::new());

/// A descriptor that can be saved, and loaded once by the process that has [inherited](inherit) it.
///
/// One that was closed after it was saved is loaded as a socket whose peer has hung up.
pub struct Held<T = OwnedFd> {
    file: T,
    /// Shows whether the number has been used again.
    identity: Identity,
}

fn identity(file: impl AsFd) -> Identity {
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    let found = statx(file, "", flags, StatxFlags::INO);
    found.map(|it| (it.stx_dev_major, it.stx_dev_minor, it.stx_ino)).unwrap_or_default()
}

/// Takes all descriptors but the standard streams, for [`Held`] to load.
///
/// # Safety
///
/// Nothing in this process owns one of them, and there is no other thread.
pub unsafe fn inherit() -> io::Result<()> {
    let names = Vec::from_iter(fs::read_dir("/proc/self/fd")?.flatten().map(|it| it.path()));
    // The listing's own descriptor is closed by now.
    let open = names.iter().filter(|path| path.is_symlink());
    for number in open.filter_map(|path| path.file_name()?.to_str()?.parse().ok()) {
        if number > 2 {
            // SAFETY: it is open, and the caller promises that it has no owner.
            let file = unsafe { OwnedFd::from_raw_fd(number) };
            fcntl_setfd(&file, FdFlags::CLOEXEC)?;
            INHERITED.lock().insert(number, file);
        }
    }
    Ok(())
}

/// Closes the inherited descriptors that nothing has loaded.
pub fn close_unclaimed() {
    INHERITED.lock().clear();
}

impl<T> Held<T> {
    pub(crate) fn into_inner(self) -> T {
        self.file
    }
}

impl<T: AsFd> From<T> for Held<T> {
    fn from(file: T) -> Held<T> {
        Held { identity: identity(&file), file }
    }
}

impl<T> Deref for Held<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.file
    }
}

impl<T: AsFd> AsFd for Held<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl<T: AsFd> Serialize for Held<T> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        (self.as_fd().as_raw_fd(), self.identity).serialize(to)
    }
}

impl<'de, T: From<OwnedFd>> Deserialize<'de> for Held<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Held<T>, D::Error> {
        let ((number, saved), mut all) =
            (<(RawFd, Identity)>::deserialize(from)?, INHERITED.lock());
        let is_same = all.get(&number).is_some_and(|file| identity(file) == saved);
        let file = match is_same.then(|| all.remove(&number)).flatten() {
            Some(file) => file,
            None => UnixStream::pair().map_err(de::Error::custom)?.0.into(),
        };
        Ok(Held { identity: identity(&file), file: file.into() })
    }
}
