//! A [`wappa::Directory`] for the hosts in user space, made of system calls.
//!
//! Every call starts from a descriptor and passes one name, so none can leave the directory.
//!
//! ```text
//! calls   the file system's calls
//! inodes  a descriptor for each inode in use, or the name by which to open it again
//! os      the system calls that need more than a line
//! store   keeps files that have no name open, outside the server
//! ```

mod calls;
mod inodes;
mod os;
mod store;
#[cfg(test)]
mod tests;

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;

use rustix::fs::{CWD, Mode, OFlags};
use rustix::io::Errno;
use rustix::mount::OpenTreeFlags;
use wappa::Directory;

pub use self::store::{FileStore, StoreClient};

/// Opens a directory for [`serve`]. An administrator gets a private copy of its mount, in which
/// nothing is mounted below it. For others, a name that has a mount on it gives `EXDEV`.
pub fn open(path: &Path) -> io::Result<OwnedFd> {
    let dir =
        rustix::fs::open(path, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    match rustix::mount::open_tree(CWD, path, flags) {
        // In a user namespace, the mounts below may be locked.
        Err(Errno::PERM | Errno::INVAL) => Ok(dir),
        copy => Ok(copy?),
    }
}

/// Serves the directory that [`open`] has returned. With a store, an open file that loses its last
/// name can still be found by its number after this process has died.
pub fn serve(dir: OwnedFd, store: Option<StoreClient>) -> wappa::Result<Directory> {
    os::obey_quotas()?;
    Ok(Directory::new(Arc::new(calls::Backing::new(dir, store)?)))
}
