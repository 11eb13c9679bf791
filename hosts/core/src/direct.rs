//! A *shared* mount: one that also has the direct transport, whose requests the kernel does not see.
//!
//! The kernel then caches no attributes, listings, absent names or writes, and drops a file's pages
//! when it opens one that a client has changed. It does cache the names that it has found. So the direct
//! transport declines to change the names of an inode that the kernel refers to, to shrink such a
//! file, or to change the data of a file that the kernel has open. Those changes go through the
//! kernel, whose caches and checks thus stay right.
//!
//! Direct clients have caches too. The core tells the transport when they have to be recalled.

use std::sync::Arc;

use wappa::{Context, FileSystem, Ino, OpenFlags};

use crate::{Core, Request, Watcher};

/// What the core and FUSE need from the direct transport.
pub trait DirectTransport: Send + Sync {
    /// Hears that an inode has been locked exclusively. Its leases end, and none may be granted.
    fn begin_change(&self, ino: Ino);

    /// Hears that the inode is about to be unlocked.
    fn end_change(&self, ino: Ino);

    /// Hears that a request of the kernel's has locked an inode. It writes out what clients have
    /// cached of the file, and closes the handles that they keep only for reuse.
    fn recall(&self, request: &Request, ino: Ino);

    /// Forgets all paths, since a directory is about to be moved, removed or restricted.
    fn invalidate_paths(&self, request: &Request);

    /// Hears of a change that the file system has made by itself, to an inode or to some name.
    fn invalidate(&self, ino: Option<Ino>);

    /// Hears that a call is about to use this much space, on which write caches may be counting.
    fn make_room(&self, request: &Request, bytes: u64);

    /// Leaves a directory's names alone for a moment, in which the kernel tries a call again. The
    /// kernel does that only once.
    fn yield_directory(&self, dir: Ino);

    /// Hears that a watch may be about to be added to an inode. The request holds no lock.
    fn note_watcher(&self, request: &Request, ino: Ino, watcher: Watcher);

    /// Whether a client may have changed the file's data since this was last asked. The request
    /// holds the file's lock.
    fn take_change(&self, ino: Ino) -> bool;

    /// Whether a client has the file open for writing.
    fn has_writer(&self, ino: Ino) -> bool;

    /// Answers an ioctl, if it is the transport's.
    fn ioctl(&self, ino: Ino, command: u32, argument: &mut [u8]) -> bool;

    /// The name in the root of the hidden directory through which the kernel can open a file that a
    /// client has open.
    fn handles_dir(&self) -> &'static str;

    /// The file with this number in that directory, if it is the caller's. It comes with a new pin.
    fn pin_handle(&self, request: &Request, number: u64) -> Option<(Ino, OpenFlags)>;

    /// Ends what a successor of an earlier release could not take over. No request is under way.
    fn before_handover(&self, core: &Core);

    /// Closes the clients' files, before the file system is destroyed. No request is under way.
    fn end(&self, fs: &dyn FileSystem, cx: &Context);
}

impl Core {
    /// Gives a [shared](crate::Policy::is_shared) mount its direct transport, before it is served.
    pub fn share_with(&self, direct: Arc<dyn DirectTransport>) {
        self.direct.get_or_init(|| direct);
    }

    /// The direct transport, if the mount has one.
    #[inline]
    pub fn direct(&self) -> Option<&dyn DirectTransport> {
        self.direct.get().map(Arc::as_ref)
    }
}
