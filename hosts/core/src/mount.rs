//! One mounted file system, and the way of a request to it.

use std::io;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, OnceLock};

use rustix::mount::MountFlags;
use wappa::guard::{Flag, Guarded};
use wappa::posix::AtimePolicy;
use wappa::sync::RwLock;
use wappa::{Caller, Config, Context, Errno, FileSystem, Result, SyncLevel};
use wappa_oplog::{OpLog, faults};

use crate::attempt::Marks;
use crate::callers::Callers;
use crate::clock::{self, Clock};
use crate::idle_commit::IdleCommit;
use crate::inode_locks::InodeLocks;
use crate::recovery::Recovery;
use crate::references::{self, References};
use crate::waits::Waits;
use crate::{Attempt, DirectTransport, Effect, Gate, Header, OpenFiles, Request};

/// The error of every request after the mount has ended.
pub const ENOTCONN: Errno = Errno::new(libc::ENOTCONN);

/// What was settled when the mount was made.
#[derive(Clone, Copy, Hash)]
pub struct Policy {
    /// Such as `ro`, `sync` and `noatime`.
    pub flags: MountFlags,
    /// Whether the kernel caches writes. It then owns each regular file's size, `mtime` and `ctime`,
    /// and tells us of them later.
    pub kernel_caches_writes: bool,
    /// Whether some requests bypass the kernel, so that the locks of the VFS are not enough.
    pub is_shared: bool,
    /// Whether a successor may have to complete a request.
    pub is_recoverable: bool,
    /// Whether the file system is [stateless](wappa::Declaration::stateless), so that `sync`
    /// reaches what lies beneath it with no help.
    pub is_stateless: bool,
    /// Whether to commit as soon as changes pause, because `sync` never arrives.
    pub commits_when_idle: bool,
}

impl Default for Policy {
    fn default() -> Policy {
        Policy {
            flags: MountFlags::empty(),
            kernel_caches_writes: false,
            is_shared: false,
            is_recoverable: false,
            is_stateless: false,
            commits_when_idle: false,
        }
    }
}

impl Policy {
    /// Which reads change the access time of a file or of a directory.
    #[inline]
    pub fn atime(self, of_directory: bool) -> AtimePolicy {
        if self.flags.intersects(MountFlags::RDONLY | MountFlags::NOATIME)
            || (of_directory && self.flags.contains(MountFlags::NODIRATIME))
        {
            AtimePolicy::Never
        } else if self.flags.contains(MountFlags::STRICTATIME) {
            AtimePolicy::Always
        } else {
            AtimePolicy::Relative
        }
    }

    /// Whether each change of a directory is made durable before it is answered.
    #[inline]
    pub fn syncs_directories(self) -> bool {
        self.flags.intersects(MountFlags::SYNCHRONOUS | MountFlags::DIRSYNC)
    }
}

/// A mounted file system, with all that its transports share.
pub struct Core {
    /// Every call holds this lock shared, and [`finish`](Self::finish) takes the file system away.
    fs: RwLock<Option<Box<dyn FileSystem>>>,
    /// What `destroy` returned.
    outcome: OnceLock<Result<()>>,
    is_ending: Flag,
    pub(crate) is_shut_down: Flag,
    /// The file system's configuration.
    pub config: Guarded<Config>,
    /// The mount's settings.
    pub policy: Guarded<Policy>,
    /// The volume's device number, as `MAJOR:MINOR`.
    pub device_number: String,
    /// A thread is inside from before it takes a request until it has answered.
    pub gate: Arc<Gate>,
    /// The regular files that the kernel has open.
    pub open_files: OpenFiles,
    pub(crate) log: Arc<OpLog>,
    pub(crate) references: References,
    pub(crate) marks: Marks,
    pub(crate) inode_locks: InodeLocks,
    pub(crate) callers: Callers,
    pub(crate) recovery: Recovery,
    pub(crate) waits: Waits,
    pub(crate) direct: OnceLock<Arc<dyn DirectTransport>>,
    clock: Clock,
    idle_commit: Option<IdleCommit>,
}

impl Core {
    /// Serves a file system on the streamed path (see [`wappa::streamed`]), with the references and
    /// open files that stand in `log`.
    pub fn new(
        fs: Box<dyn FileSystem>,
        log: Arc<OpLog>,
        policy: Policy,
        device_number: String,
    ) -> io::Result<Core> {
        // The numbers of the tables are part of the op log's format.
        let table = references::SHARDS;
        Ok(Core {
            config: Guarded::new(fs.config()),
            fs: RwLock::new(Some(fs)),
            outcome: OnceLock::new(),
            is_ending: Flag::new(false),
            is_shut_down: Flag::new(false),
            policy: Guarded::new(policy),
            device_number,
            gate: Arc::default(),
            references: References::new(|shard| log.table(shard)),
            open_files: OpenFiles::new(log.table(table), log.table(table + 1)),
            marks: log.table(table + 2).into(),
            log,
            inode_locks: InodeLocks::default(),
            callers: Callers::default(),
            recovery: Recovery::default(),
            waits: Waits::default(),
            direct: OnceLock::new(),
            clock: Clock::new()?,
            idle_commit: policy.commits_when_idle.then(IdleCommit::default),
        })
    }

    /// Begins an attempt at a request. The thread must be inside the [`gate`](Self::gate), unless
    /// the server is not yet ready for an upgrade.
    #[inline]
    pub fn begin(&self, header: Header) -> Attempt<'_> {
        self.plant_fault(header.id);
        wappa::host::begin_request();
        let attempt = Attempt::new(self, header);
        faults::point();
        attempt
    }

    /// The context of a caller's request. With `is_stamped` its time comes from the kernel, at the
    /// cost of two system calls, so that it is in order with the times of other file systems.
    #[inline]
    pub fn context(&self, caller: Caller, is_stamped: bool) -> Context<'_> {
        let now = if is_stamped { self.clock.stamp() } else { self.clock.now() };
        Context::new(caller, now).witnessed_by(&self.callers)
    }

    /// Has `serve` make the request's calls. Fails with [`ENOTCONN`], or with `EIO` if the request
    /// [must fail](Attempt::must_fail).
    #[inline]
    pub fn serve<T>(
        &self,
        attempt: &Attempt,
        cx: Context,
        serve: impl FnOnce(Request) -> T,
    ) -> Result<T> {
        if attempt.must_fail() {
            return Err(Errno::EIO);
        }
        self.make_room_in_log();
        let cx = cx.waiting_through(attempt);
        let cx = &if self.policy.is_recoverable { cx.recorded_by(attempt) } else { cx };
        self.with_fs(|fs| {
            let serve = || serve(Request { core: self, fs, cx, attempt });
            match (&self.idle_commit, attempt.header.effect) {
                (Some(idle), Effect::Changes) => idle.while_changing(serve),
                (Some(idle), Effect::Syncs) => idle.while_busy(serve),
                _ => serve(),
            }
        })
    }

    /// Calls the file system outside any request, or fails with [`ENOTCONN`].
    #[inline]
    pub fn with_fs<T>(&self, call: impl FnOnce(&dyn FileSystem) -> T) -> Result<T> {
        // Waiting here for `finish` could deadlock with a call that waits for this one.
        let guard = self.fs.try_read();
        let Some(fs) = guard.as_deref().and_then(Option::as_deref) else {
            assert!(self.is_ending.load(SeqCst), "a stray write has changed the mount's lock");
            return Err(ENOTCONN);
        };
        Ok(call(fs))
    }

    /// The context of the calls that the server makes for itself.
    pub fn own_context() -> Context<'static> {
        Context::new(Caller::default(), clock::coarse())
    }

    /// Makes everything durable, as a request would.
    pub fn sync(&self, level: SyncLevel) -> Result<()> {
        self.with_fs(|fs| fs.sync(&Core::own_context(), level)).unwrap_or(Err(Errno::EIO))
    }

    /// Runs [`Policy::commits_when_idle`] on this thread, until the mount ends.
    pub fn commit_when_idle(&self) {
        // The file system logs a failure, and reports it to the next `fsync`.
        let commit = || _ = self.gate.inside(|| self.sync(SyncLevel::Durable));
        self.idle_commit.iter().for_each(|idle| idle.run(commit));
    }

    /// Whether the shutdown ioctl has stopped the file system.
    #[inline]
    pub fn is_shut_down(&self) -> bool {
        self.is_shut_down.load(Relaxed)
    }

    /// How many inodes the kernel refers to.
    pub fn kernel_inodes(&self) -> usize {
        self.references.count()
    }

    /// Waits for the calls under way, closes all files, and destroys the file system. The result
    /// says whether everything became durable, and is the same each time.
    pub fn finish(&self) -> Result<()> {
        *self.outcome.get_or_init(|| {
            self.idle_commit.iter().for_each(IdleCommit::close);
            self.is_ending.store(true, SeqCst);
            let fs = self.fs.write().take().ok_or(ENOTCONN)?;
            let cx = Core::own_context().witnessed_by(&self.callers);
            self.direct().iter().for_each(|direct| direct.end(&*fs, &cx));
            for (number, file) in self.open_files.all() {
                file.release(&*fs, &cx);
                self.open_files.remove(number, file);
            }
            fs.destroy(&cx)
        })
    }
}
