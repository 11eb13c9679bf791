//! The mounts that may be direct, and the connections to them.
//!
//! The mount table is read when the program first uses a path, and a mount is connected to when a
//! path first leads into it. After a mount has changed, its old connection lasts only as long as
//! its open files.

use std::arch::x86_64::_rdtsc;
use std::ffi::{CString, OsStr};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{AtFlags, CWD, Mode, OFlags, StatxFlags};
use rustix::process::{self, Resource};
use wappa_client::raw::Client;

use crate::descriptors::{Claim, PrivateFd};
use crate::mount_table::{self, Entry};
use crate::{Declined, Failure, Result, image, only_if, proc_files};

/// Polling the mount table on each call would double the cost of a `stat`, so it is polled at most
/// once in this many cycles, about 0.1 ms.
const WATCH_CYCLES: u64 = 1 << 18;
/// Renaming a mount's parent directory changes the table without a poll event, so the table is also
/// read about once a second.
const READ_CYCLES: u64 = 1 << 31;

pub struct Mounts {
    all: Vec<Mount>,
    /// The open mount table, on which `poll` reports each change.
    watch: Option<PrivateFd>,
    watched_at: AtomicU64,
    read_at: AtomicU64,
    has_changed: AtomicBool,
    /// Incremented at each change, which invalidates the cached locations of directories.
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
    dir: CString,
    /// Set once the mount's entry has changed, since it may have become read-only.
    is_outdated: AtomicBool,
    /// Whether the server has opened a regular file. For some file systems it never does.
    pub opens_files: AtomicBool,
}

impl Mounts {
    pub const fn new() -> Mounts {
        Mounts {
            all: Vec::new(),
            watch: None,
            watched_at: AtomicU64::new(0),
            read_at: AtomicU64::new(0),
            has_changed: AtomicBool::new(true),
            epoch: 0,
        }
    }

    pub fn all(&self) -> &[Mount] {
        &self.all
    }

    /// Whether the table has changed. It asks the kernel only when a check is due, and needs no
    /// exclusive lock.
    pub fn have_changed(&self) -> bool {
        let now = cycles();
        // If the thread has moved to a CPU whose counter is behind, the difference wraps, and the
        // check is due.
        let is_due = |last: &AtomicU64, every| {
            now.wrapping_sub(last.load(Relaxed)) > every
                && now.wrapping_sub(last.swap(now, Relaxed)) > every
        };
        if is_due(&self.watched_at, WATCH_CYCLES) && self.is_marked()
            || is_due(&self.read_at, READ_CYCLES) && self.differ_from_table()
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
        let mut old = std::mem::take(&mut self.all);
        self.forget();
        if let Ok((entries, table)) = read_table()
            && let Ok(watch) = PrivateFd::copy_of(table)
        {
            let mount = |entry| match old.iter().position(|it| it.entry == entry) {
                Some(index) => old.swap_remove(index),
                None => Mount { entry, link: OnceLock::new() },
            };
            (self.all, self.watch) = (entries.into_iter().map(mount).collect(), Some(watch));
        }
        for link in old.iter().filter_map(|mount| mount.link.get()?.as_ref()) {
            link.is_outdated.store(true, Relaxed);
        }
        (self.has_changed, self.read_at) = (false.into(), cycles().into());
    }

    pub fn forget(&mut self) {
        *self = Mounts { epoch: self.epoch + 1, ..Mounts::new() };
    }

    /// Drops the connections in the child of a fork, without closing the parent's sessions.
    pub fn abandon(&mut self) {
        for mount in &mut self.all {
            if let Some(link) = mount.link.take().flatten().and_then(Link::into_unique) {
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

    /// The connection to this mount. The first call connects, and a failure is remembered.
    pub fn link(&self) -> Result<&Arc<Link>> {
        self.link.get_or_init(|| Link::new(&self.entry).ok().map(Arc::new)).as_ref().ok_or(Declined)
    }
}

impl Link {
    fn new(mount: &Entry) -> Result<Link> {
        // The server knows neither the file size limit nor the real ids, which `access` uses.
        only_if(mount.is_plain && process::getrlimit(Resource::Fsize).current.is_none())?;
        only_if(
            process::getuid() == process::geteuid() && process::getgid() == process::getegid(),
        )?;
        // A mount over one of its parent directories may hide this mount.
        let dir = OsStr::from_bytes(&mount.dir);
        let top = rustix::fs::statx(CWD, dir, AtFlags::STATX_DONT_SYNC, StatxFlags::MNT_ID);
        only_if(top.or_decline()?.stx_mnt_id == mount.id)?;

        let client = Client::connect(dir.as_ref()).or_decline()?;
        client.read_from_image(image::RULES);
        let (_claims, dir) =
            (client.descriptors().map(Claim::new), CString::new(&*mount.dir).or_decline()?);
        Ok(Link {
            _claims,
            client,
            mount: mount.clone(),
            dir,
            is_outdated: false.into(),
            opens_files: false.into(),
        })
    }

    /// Opens the mount's root with `O_PATH`, which sends no request to the server.
    pub fn open_root(&self, close_on_exec: bool) -> Result<OwnedFd> {
        let flags = if close_on_exec { OFlags::PATH | OFlags::CLOEXEC } else { OFlags::PATH };
        rustix::fs::open(&self.dir, flags, Mode::empty()).or_decline()
    }

    /// Takes the connection out of its `Arc`, or leaks it if it is shared.
    fn into_unique(link: Arc<Link>) -> Option<Link> {
        Arc::try_unwrap(link).map_err(std::mem::forget).ok()
    }

    /// The client, for a call that changes something. Declines if the mount is or may be read-only.
    pub fn for_writing(&self) -> Result<&Arc<Client>> {
        only_if(!self.mount.is_read_only && !self.is_outdated.load(Relaxed)).map(|()| &self.client)
    }
}

/// The FUSE mounts, and the open table.
fn read_table() -> Result<(Vec<Entry>, OwnedFd)> {
    proc_files::read("/proc/self/mountinfo").map(|(table, file)| (mount_table::parse(&table), file))
}

fn cycles() -> u64 {
    // SAFETY: The direct path ends before a process forbids itself this instruction.
    unsafe { _rdtsc() }
}
