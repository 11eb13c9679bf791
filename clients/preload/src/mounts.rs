//! The mounts that may be direct, and the connections to them.
//!
//! The table is read at a program's first path, and a mount is connected to at the first path that
//! leads into it. When the table changes, all is forgotten; open files keep their old connections.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{AtFlags, CWD, StatxFlags};
use rustix::process::{self, Resource};
use rustix::time::{ClockId, clock_gettime};
use wappa_client::raw::Client;

use crate::mount_table::{self, Entry};
use crate::own::{Claim, Hidden};
use crate::{Declined, Failure, Result, only_if};

/// Asking the kernel whether the table has changed would double the cost of a `stat`, so an answer
/// is believed for this long.
const WATCH_EVERY_NS: u64 = 100_000;
/// Renaming a mount's parent changes the table without a mark.
const READ_EVERY_NS: u64 = 1_000_000_000;

pub struct Mounts {
    all: Vec<Mount>,
    /// The open table, which `poll` marks at each change.
    watch: Option<Hidden>,
    watch_due_ns: AtomicU64,
    read_due_ns: AtomicU64,
    has_changed: AtomicBool,
    /// Counts the changes, for those who remember where a directory is.
    pub epoch: u64,
}

pub struct Mount {
    pub entry: Entry,
    /// Holds `None` if the mount turned out not to be direct.
    link: OnceLock<Option<Arc<Link>>>,
}

/// A connection to a direct mount.
pub struct Link {
    _claims: [Claim; 2],
    pub client: Arc<Client>,
    pub mount: Entry,
}

impl Mounts {
    pub const fn new() -> Mounts {
        Mounts {
            all: Vec::new(),
            watch: None,
            watch_due_ns: AtomicU64::new(0),
            read_due_ns: AtomicU64::new(0),
            has_changed: AtomicBool::new(true),
            epoch: 0,
        }
    }

    pub fn all(&self) -> &[Mount] {
        &self.all
    }

    /// Looks for a change, if it is time to. Others' calls go on meanwhile.
    pub fn have_changed(&self) -> bool {
        let now_ns = now_ns();
        let is_due = |due_ns: &AtomicU64, every_ns| {
            now_ns >= due_ns.load(Relaxed) && now_ns >= due_ns.swap(now_ns + every_ns, Relaxed)
        };
        if is_due(&self.watch_due_ns, WATCH_EVERY_NS) && self.is_marked()
            || is_due(&self.read_due_ns, READ_EVERY_NS) && self.differ_from_table()
        {
            self.has_changed.store(true, Relaxed);
        }
        self.has_changed.load(Relaxed)
    }

    fn is_marked(&self) -> bool {
        self.watch.as_ref().is_some_and(|watch| {
            poll(&mut [PollFd::new(watch, PollFlags::PRI)], Some(&Timespec::default())) != Ok(0)
        })
    }

    fn differ_from_table(&self) -> bool {
        let known = self.all.iter().map(|mount| &mount.entry);
        self.watch.is_none() || read_table().is_ok_and(|(entries, _)| known.ne(&entries))
    }

    /// Reads the table, unless another thread just has.
    pub fn refresh(&mut self) {
        if !*self.has_changed.get_mut() {
            return;
        }
        self.forget();
        if let Ok((entries, table)) = read_table()
            && let Ok(watch) = Hidden::copy_of(table)
        {
            let unconnected = |entry| Mount { entry, link: OnceLock::new() };
            (self.all, self.watch) = (entries.into_iter().map(unconnected).collect(), Some(watch));
        }
        *self.has_changed.get_mut() = false;
        *self.read_due_ns.get_mut() = now_ns() + READ_EVERY_NS;
    }

    pub fn forget(&mut self) {
        *self = Mounts { epoch: self.epoch + 1, ..Mounts::new() };
    }

    /// In a fork's child, whose connections are the parent's.
    pub fn abandon(&mut self) {
        for mount in &mut self.all {
            if let Some(link) = mount.link.take().flatten().and_then(Link::sole) {
                // SAFETY: This is the child. No open file is left that has the link, and the client
                // is leaked.
                unsafe { link.client.abandon() };
                std::mem::forget(link.client);
            }
        }
        self.forget();
    }
}

impl Mount {
    pub fn dir(&self) -> &[u8] {
        &self.entry.dir
    }

    /// Connects, unless that has been tried.
    pub fn link(&self) -> Result<&Arc<Link>> {
        self.link.get_or_init(|| Link::new(&self.entry).ok().map(Arc::new)).as_ref().ok_or(Declined)
    }
}

impl Link {
    fn new(mount: &Entry) -> Result<Link> {
        // The server knows neither of the limit nor of the real ids, which `access` goes by.
        only_if(mount.is_plain && process::getrlimit(Resource::Fsize).current.is_none())?;
        only_if(
            process::getuid() == process::geteuid() && process::getgid() == process::getegid(),
        )?;
        // A mount over one of its parents may hide it.
        let dir = OsStr::from_bytes(&mount.dir);
        let top = rustix::fs::statx(CWD, dir, AtFlags::STATX_DONT_SYNC, StatxFlags::MNT_ID);
        only_if(top.or_decline()?.stx_mnt_id == mount.id)?;

        let client = Client::connect(dir.as_ref()).or_decline()?;
        Ok(Link { _claims: client.descriptors().map(Claim::new), client, mount: mount.clone() })
    }

    /// The link, or else a leak.
    fn sole(link: Arc<Link>) -> Option<Link> {
        Arc::try_unwrap(link).map_err(std::mem::forget).ok()
    }

    /// Declines a change to a read-only mount.
    pub fn for_writing(&self) -> Result<&Arc<Client>> {
        only_if(!self.mount.is_read_only).map(|()| &self.client)
    }
}

/// The FUSE mounts, and the open table.
fn read_table() -> Result<(Vec<Entry>, File)> {
    let mut file = File::open("/proc/self/mountinfo").or_decline()?;
    let mut table = Vec::with_capacity(8192);
    file.read_to_end(&mut table).or_decline()?;
    Ok((mount_table::parse(&table), file))
}

fn now_ns() -> u64 {
    let now = clock_gettime(ClockId::Monotonic);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}
