//! Everything that the kernel believes about its server, and so everything that another server
//! would need to take this one's place. It knows of no file system and no thread.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::OFlags;
use rustix::mount::MountFlags;
use rustix::thread::{CapabilitySet, CapabilitySets};
use serde::{Deserialize, Serialize};
use wappa::guard::Guarded;
use wappa::{Config, Features};
use wappa_core::kernel;
use wappa_oplog::OpLog;
use zerocopy::IntoBytes;

use crate::abi::{self, InitIn, InitOut};
use crate::calls::op;
use crate::mounting::{self, MountRequest, Unmount};
use crate::parked::SavedRequest;
use crate::reply::Reply;
use crate::request;

/// The most data that one request or answer carries.
pub const MAX_DATA_BYTES: usize = 1 << 20;
/// The same with its headers.
pub const BUFFER_BYTES: usize = MAX_DATA_BYTES + 4096;

/// How many readahead and writeback requests the kernel may have under way.
const MAX_BACKGROUND: u16 = 64;
/// The same for a file system whose attributes expire, and which probably waits for a network.
const MAX_REMOTE_BACKGROUND: u16 = 1024;

/// A mounted FUSE connection.
pub struct Connection {
    /// Reading it never blocks. All threads share it, so that any server can answer any request.
    pub(crate) device: OwnedFd,
    pub(crate) settings: Guarded<Settings>,
    /// The requests that the previous server had parked.
    pub(crate) inherited: Vec<SavedRequest>,
    pub(crate) log: Arc<OpLog>,
}

/// What was settled at mount time.
#[derive(Clone, Copy, Debug, Hash, Serialize, Deserialize)]
pub struct Settings {
    /// The `INIT` flags that both sides have.
    pub(crate) capabilities: u64,
    pub(crate) mount_flags: u32,
    /// See [`MountRequest::is_shared`].
    pub(crate) is_shared: bool,
}

impl Settings {
    /// Whether the kernel caches writes. It then owns each regular file's size, `mtime` and `ctime`,
    /// and tells us of them later.
    pub(crate) fn caches_writes(self) -> bool {
        self.capabilities & abi::FUSE_WRITEBACK_CACHE != 0
    }

    /// Whether the kernel opens and closes directories without a request.
    pub(crate) fn skips_opendir(self) -> bool {
        self.capabilities & abi::FUSE_NO_OPENDIR_SUPPORT != 0
    }

    /// Whether a file that bypasses the cache can be mapped all the same. Linux 6.6 began to.
    pub(crate) fn maps_uncached_files(self) -> bool {
        self.capabilities & abi::FUSE_DIRECT_IO_ALLOW_MMAP != 0
    }

    /// Whether the kernel can move a file's data to and from a backing file. Linux 6.9 began to.
    pub(crate) fn has_passthrough(self) -> bool {
        self.capabilities & abi::FUSE_PASSTHROUGH != 0
    }

    /// Whether the kernel can send a dead server's requests to another. Linux 6.9 began to.
    pub fn can_resend(self) -> bool {
        self.capabilities & abi::FUSE_HAS_RESEND != 0
    }

    pub(crate) fn flags(self) -> MountFlags {
        MountFlags::from_bits_retain(self.mount_flags)
    }
}

/// Mounts, and agrees with the kernel on what suits a file system with this `config`. Users of the
/// mount wait until a [`Session`](crate::Session) serves it.
pub fn mount(request: &MountRequest, config: &Config) -> Result<(OwnedFd, Settings)> {
    let device = request.attach()?;
    let background = config.attr_lifetime.map_or(MAX_BACKGROUND, |_| MAX_REMOTE_BACKGROUND);
    match negotiate(&device, background, |minor| wanted(request, config, minor)) {
        Ok(capabilities) => {
            if let Err(error) = request.raise_readahead() {
                log::debug!("cannot raise the mount's readahead: {error}");
            }
            let (mount_flags, is_shared) = (request.flags.bits(), request.is_shared);
            Ok((device, Settings { capabilities, mount_flags, is_shared }))
        }
        Err(error) => {
            drop(device);
            mounting::unmount(&request.dir, Unmount::Abort)?;
            Err(error.context("cannot agree with the kernel on FUSE"))
        }
    }
}

impl Connection {
    /// The connection of a [`mount`], with its tables as they stand in `log`.
    pub fn new(device: OwnedFd, settings: Settings, log: Arc<OpLog>) -> Connection {
        Connection { device, settings: Guarded::new(settings), inherited: Vec::new(), log }
    }

    /// Whether requests wait to be read.
    pub(crate) fn has_requests(&self) -> bool {
        has_requests(&self.device)
    }

    /// Whether the kernel still has the mount, here or in another namespace.
    pub(crate) fn is_alive(&self) -> bool {
        let mut watched = [PollFd::new(&self.device, PollFlags::empty())];
        poll(&mut watched, Some(&Timespec::default())) != Ok(1)
    }
}

/// Whether the kernel has requests on this device that no server has read.
pub fn has_requests(device: &OwnedFd) -> bool {
    let mut watched = [PollFd::new(device, PollFlags::IN)];
    poll(&mut watched, Some(&Timespec::default())).is_ok() && watched[0].revents() == PollFlags::IN
}

fn negotiate(channel: &OwnedFd, max_background: u16, wanted: impl Fn(u32) -> u64) -> Result<u64> {
    let mut buffer = vec![0; BUFFER_BYTES];
    let len = rustix::io::retry_on_intr(|| rustix::io::read(channel, &mut buffer[..]))?;
    let parsed = request::parse(&buffer[..len]).filter(|(header, _)| header.opcode == op::INIT);
    let (header, mut body) = parsed.context("the first request is not INIT")?;
    let reply = Reply::new(channel, header.unique);

    // Older kernels send only the start of the structure.
    let mut offer = InitIn::default();
    offer.as_mut_bytes().iter_mut().zip(body.rest()).for_each(|(to, from)| *to = *from);
    ensure!(
        offer.major == abi::MAJOR_VERSION && offer.minor >= abi::OLDEST_MINOR_VERSION,
        "it speaks version {}.{}; use Linux 5.14 or later",
        offer.major,
        offer.minor
    );
    let agreed = wanted(offer.minor) & (u64::from(offer.flags2) << 32 | u64::from(offer.flags));
    let answer = InitOut {
        major: abi::MAJOR_VERSION,
        minor: abi::MINOR_VERSION,
        max_readahead: offer.max_readahead,
        flags: agreed as u32,
        flags2: (agreed >> 32) as u32,
        max_background,
        congestion_threshold: max_background / 4 * 3,
        max_write: MAX_DATA_BYTES as u32,
        max_pages: (MAX_DATA_BYTES / rustix::param::page_size()) as u16,
        time_gran: 1,
        // Backing files then lie on a plain file system, and overlayfs can still go on top.
        max_stack_depth: (agreed & abi::FUSE_PASSTHROUGH != 0).into(),
        ..InitOut::default()
    };
    reply.send(Ok(answer.as_bytes()));
    rustix::fs::fcntl_setfl(channel, OFlags::NONBLOCK)?;
    Ok(agreed)
}

/// Older kernels leave stale pages in the cache after an asynchronous direct write, and no flag tells.
const ASYNC_DIO_SINCE: [u32; 2] = [7, 3];

/// From this version on, the kernel calls a name stale that it has found through a file handle.
/// Overlayfs finds its lower files that way if it can, and then fails with `ESTALE`.
const EPOCHS_SINCE_MINOR: u32 = 44;

/// Root's server has no other way than `/proc` to refuse a write before it is cached.
fn can_check_writes() -> bool {
    let may_look = |sets: CapabilitySets| sets.effective.contains(CapabilitySet::SYS_PTRACE);
    !rustix::process::geteuid().is_root() || rustix::thread::capabilities(None).is_ok_and(may_look)
}

/// The features that do not go with a kernel that caches writes.
const UNCACHED_WRITES: Features = Features::OWN_TIMES.union(Features::BACKING_FILES);

/// Whether listings can do without `OPENDIR`. The kernel then caches them for good, and gives them to
/// whoever has the permissions. Like NFS, each request has to continue from a bare position.
fn needs_no_opendir(config: &Config) -> bool {
    config.entry_lifetime.is_none()
        && config.features.contains(Features::EXPORT)
        && !config.features.intersects(Features::ACCESS | Features::OPEN_FILES)
}

fn wanted(request: &MountRequest, config: &Config, offered_minor: u32) -> u64 {
    let is_shared = request.is_shared;
    let always = abi::FUSE_INIT_EXT
        | abi::FUSE_HAS_RESEND
        | abi::FUSE_ASYNC_READ
        | abi::FUSE_BIG_WRITES
        | abi::FUSE_MAX_PAGES
        | abi::FUSE_DONT_MASK
        | abi::FUSE_HANDLE_KILLPRIV_V2
        | abi::FUSE_SETXATTR_EXT
        | abi::FUSE_HAS_IOCTL_DIR
        | abi::FUSE_PARALLEL_DIROPS;
    // Each inode that the kernel learns of is one whose names the direct transport may not change.
    let listing = if is_shared { 0 } else { abi::FUSE_DO_READDIRPLUS | abi::FUSE_READDIRPLUS_AUTO };
    let writes_through = is_shared
        || request.writes_through
        || !can_check_writes()
        || config.features.intersects(UNCACHED_WRITES);
    // A kernel that caches writes never asks for a file's size again, which is no good where
    // attributes expire.
    let caching = match config.attr_lifetime {
        None if writes_through => abi::FUSE_CACHE_SYMLINKS,
        None => abi::FUSE_WRITEBACK_CACHE | abi::FUSE_CACHE_SYMLINKS,
        Some(_) => abi::FUSE_AUTO_INVAL_DATA | abi::FUSE_DIRECT_IO_ALLOW_MMAP,
    };
    let choose =
        |feature, with, without| if config.features.contains(feature) { with } else { without };
    let has_handles = config.features.contains(Features::EXPORT)
        && (request.wants_handles || offered_minor < EPOCHS_SINCE_MINOR);
    let async_dio = if kernel::is_from(ASYNC_DIO_SINCE) { abi::FUSE_ASYNC_DIO } else { 0 };
    always
        | listing
        | caching
        | if needs_no_opendir(config) && !is_shared { abi::FUSE_NO_OPENDIR_SUPPORT } else { 0 }
        // The pieces of a long append to a backing file must arrive in order.
        | choose(Features::BACKING_FILES, 0, async_dio)
        | choose(Features::XATTRS, abi::FUSE_POSIX_ACL | abi::FUSE_SECURITY_CTX, 0)
        | choose(Features::BACKING_FILES, if is_shared { 0 } else { abi::FUSE_PASSTHROUGH }, 0)
        | choose(Features::LOCKS, abi::FUSE_POSIX_LOCKS, 0)
        | choose(Features::LOCKS | Features::FLOCK, abi::FUSE_FLOCK_LOCKS, 0)
        | if has_handles { abi::FUSE_EXPORT_SUPPORT } else { abi::FUSE_NO_EXPORT_SUPPORT }
}
