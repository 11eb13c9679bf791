//! A file system serving a connection, until the mount ends.

use std::io;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use rustix::mount::MountFlags;
use wappa::host::Outcome;
use wappa::sync::Mutex;
use wappa::{Caller, Errno, Features, FileSystem, Handle, Ino, Result};
use wappa_core::{
    Attempt, Core, DirectTransport, ENOTCONN, Effect, Header, Holder, Policy, Writes, kernel,
};
use wappa_oplog::faults;

use crate::abi::{InHeader, ReadIn};
use crate::calls::{self, Call, Kind, op};
use crate::free_space::FreeSpace;
use crate::latencies::Latencies;
use crate::leaks::Leaks;
use crate::notifier::Notice;
use crate::passthrough::Passthrough;
use crate::pollers::Pollers;
use crate::pool::{self, Cost, Pool, Service};
use crate::recovery::Recovery;
use crate::reply::{Answer, Reply};
use crate::sampling::Sampling;
use crate::{Connection, Notifier, parked, request};

/// From this size on, copying a request's data takes longer than waking another thread.
const BULK_BYTES: usize = 64 << 10;

/// The first release that is known to pass `sync` on, to a mount that names a block device.
const SYNCFS_SINCE: [u32; 2] = [7, 3];

/// What a session serves.
pub struct Served {
    /// A file system on the streamed path; see [`wappa::streamed`].
    pub fs: Box<dyn FileSystem>,
    /// See [`Declaration::writes_data`](wappa::Declaration::writes_data).
    pub writes_data: bool,
    /// See [`Declaration::stateless`](wappa::Declaration::stateless).
    pub is_stateless: bool,
    /// Whether a successor may have to complete a request.
    pub is_recoverable: bool,
    /// The device number that the mount has got, as `MAJOR:MINOR`.
    pub device_number: String,
}

/// Serves one mount.
pub struct Session {
    /// The mount's core, which a direct transport shares.
    pub core: Arc<Core>,
    pub(crate) connection: Connection,
    pub(crate) notifier: Arc<Notifier>,
    pub(crate) passthrough: Passthrough,
    pub(crate) pool: Pool,
    pub(crate) recovery: Recovery,
    pub(crate) leaks: Leaks,
    pub(crate) writes_data: bool,
    pub(crate) free_space: FreeSpace,
    pub(crate) sampling: Sampling,
    /// The thread and the file of the latest `swapon`, whose further requests need no look at `/proc`.
    pub(crate) last_swapon: Mutex<Option<(u32, Ino)>>,
    latencies: Latencies,
}

impl Session {
    /// Joins a connection to a file system.
    pub fn new(
        connection: Connection,
        served: Served,
        notifier: Arc<Notifier>,
    ) -> io::Result<Self> {
        let Served { fs, writes_data, is_stateless, is_recoverable, device_number } = served;
        let settings = *connection.settings;
        let hears_sync = !device_number.starts_with("0:") && kernel::is_from(SYNCFS_SINCE);
        let is_read_only = settings.flags().contains(MountFlags::RDONLY);
        let policy = Policy {
            flags: settings.flags(),
            kernel_caches_writes: settings.caches_writes(),
            is_shared: settings.is_shared,
            is_recoverable,
            is_stateless,
            commits_when_idle: !hears_sync && !is_stateless && !is_read_only,
        };
        let core = Arc::new(Core::new(fs, connection.log.clone(), policy, device_number)?);
        notifier.pollers.get_or_init(|| Pollers::new(&connection.log));
        Ok(Session {
            passthrough: Passthrough::new(&connection),
            pool: Pool::new(core.gate.clone())?,
            core,
            connection,
            notifier,
            recovery: Recovery::default(),
            leaks: Leaks::default(),
            writes_data,
            free_space: FreeSpace::default(),
            sampling: Sampling::default(),
            last_swapon: Mutex::default(),
            latencies: Latencies::new(),
        })
    }

    /// Gives a mount that was made [shared](crate::MountRequest::is_shared) its direct transport,
    /// before it is served.
    pub fn share_with(&self, direct: Arc<dyn DirectTransport>) {
        self.notifier.direct.get_or_init(|| direct.clone());
        self.core.share_with(direct);
    }

    /// Serves until the kernel unmounts or [`stop`](Self::stop) is called. By then the file system
    /// has been destroyed and dropped; the result says whether everything became durable.
    pub fn serve(&self) -> Result<()> {
        self.inherit_parked();
        self.notifier.wake_all_pollers();
        thread::scope(|scope| {
            let notify = || self.notifier.run(&self.connection.device);
            let commit = || self.core.commit_when_idle();
            let named = |name: &str| thread::Builder::new().name(name.into());
            let committer = named("commit").spawn_scoped(scope, commit);
            match committer.and_then(|_| named("notify").spawn_scoped(scope, notify)) {
                Ok(_) => self.pool.run(self),
                Err(error) => log::error!("cannot start a thread: {error}"),
            }
            self.finish()
        })
    }

    /// Ends the file system whether or not it is mounted. Later requests fail.
    pub fn stop(&self) {
        // `serve` reports the outcome.
        let _ = self.finish();
        self.notifier.close();
        self.pool.end();
    }

    /// Has the kernel hand over what it has cached of writes to open files. `syncfs` starts that, but
    /// does not wait for it.
    pub fn collect_cached_writes(&self) {
        self.collect(self.core.open_files.being_written());
    }

    /// Whether the kernel still has the mount, here or in another mount namespace.
    pub fn is_connected(&self) -> bool {
        self.connection.is_alive()
    }

    /// Reports the counters of the host and of the file system. Returns false, and reports nothing,
    /// once the mount has ended.
    pub fn counters(&self, report: &mut dyn FnMut(&str, u64)) -> bool {
        let report_all = |fs: &dyn FileSystem| {
            report("fuse_requests", self.pool.requests());
            report("fuse_threads", self.pool.threads() as u64);
            report("fuse_parked_requests", self.pool.parked.count() as u64);
            report("fuse_inodes", self.core.kernel_inodes() as u64);
            report("fuse_open_files", self.core.open_files.count() as u64);
            report("op_log_bytes", self.connection.log.ring.bytes());
            fs.counters(report);
        };
        self.is_connected() && self.core.with_fs(report_all).is_ok()
    }

    /// How long each kind of request has taken, as lines for a mount's status.
    pub fn latencies(&self) -> String {
        self.latencies.describe()
    }

    /// Waits for one file's cached writes. That takes further requests, so the caller must hold no
    /// inode lock.
    pub(crate) fn collect_cached_writes_of(&self, ino: Ino) {
        if self.core.open_files.has_writers(ino) {
            self.collect(vec![ino]);
        }
    }

    /// Has the kernel ask for the attributes before it next uses them. This waits for nothing.
    pub(crate) fn expire_attributes(&self, ino: Ino) {
        Notice::Attributes(ino).deliver(&self.connection.device);
    }

    fn collect(&self, files: Vec<Ino>) {
        if self.connection.settings.caches_writes() && !files.is_empty() {
            let notices: Vec<_> = files.into_iter().map(Notice::Inode).collect();
            let deliver = || self.notifier.deliver_now(&notices, &self.connection.device);
            self.core.end_isolation();
            self.pool.depend_on_others(deliver);
        }
    }

    fn finish(&self) -> Result<()> {
        for id in self.pool.parked.take_all().into_keys() {
            Reply::new(&self.connection.device, id).send(Err(ENOTCONN));
        }
        self.core.finish()
    }

    fn call(
        &self,
        header: &InHeader,
        attempt: &Attempt,
        body: request::Body,
        answer: &mut Answer,
    ) -> Result<()> {
        let (opcode, ino) = (header.opcode, Ino(header.nodeid));
        if attempt.must_fail() {
            return self.fail(opcode, body);
        }
        if opcode == op::DESTROY {
            return self.finish();
        }
        if let Some(outcome) = self.held_answer(attempt, answer) {
            return outcome;
        }
        let is_stamped = op::is(opcode, Kind::Changes)
            && !(self.core.policy.kernel_caches_writes && op::is(opcode, Kind::KernelStamps));
        let cx = self.core.context(Caller::new(header.uid, header.gid, header.pid), is_stamped);
        let cx = cx.with_handle(self.handle_of(opcode, body));
        let outcome = self.core.serve(attempt, cx, |request| {
            let (fs, cx) = (request.fs, request.cx);
            Call { session: self, request, fs, cx, ino }.run(opcode, body, answer)
        });
        // The VFS holds its own locks until it has the answer.
        if !self.core.policy.is_shared {
            attempt.unlock();
        }
        outcome?
    }

    /// The open file that a request comes through, if the file system wants to know.
    #[inline]
    fn handle_of(&self, opcode: u32, body: request::Body) -> Option<Handle> {
        let is_wanted = self.core.config.features.contains(Features::OPEN_FILES);
        let number = is_wanted.then(|| calls::file_number(opcode, body))??;
        self.core.open_files.get(number).ok().map(|file| file.handle)
    }

    /// Parks a request that has failed only because it has to wait. Returns any other's outcome.
    fn park_if_waiting(
        &self,
        (header, bytes): (&InHeader, &[u8]),
        attempt: &Attempt,
        lock_changes: u64,
        errno: Errno,
    ) -> Option<Errno> {
        let (id, parked) = (header.unique, &self.pool.parked);
        let mut request = parked::Request::default();
        if let Some((future, outcomes)) = attempt.take_pending() {
            (request.future, request.outcomes) = (Some(future), outcomes);
        } else if header.opcode != op::SETLKW || errno != Errno::EAGAIN {
            return Some(errno);
        } else if self.core.interrupt_deadline(id).is_some() {
            return Some(Errno::EINTR);
        }
        let waits_for_lock = request.future.is_none();
        request.deadline = waits_for_lock.then(|| Instant::now() + parked::LOCK_RETRY);
        request.bytes = bytes.to_vec();
        parked.park(id, request);
        let is_missed = waits_for_lock && parked.lock_changes() != lock_changes;
        if is_missed || self.core.interrupt_deadline(id).is_some() {
            parked.wake(id);
        }
        if waits_for_lock {
            self.pool.ask_for_tick();
        }
        None
    }

    fn attempt(
        &self,
        (header, bytes): (&InHeader, &[u8]),
        body: request::Body,
        outcomes: Vec<Outcome>,
        answer: &mut Answer,
    ) {
        let (id, opcode, ino) = (header.unique, header.opcode, Ino(header.nodeid));
        let effect = match opcode {
            _ if op::is(opcode, Kind::Changes) => Effect::Changes,
            _ if op::is(opcode, Kind::Syncs) => Effect::Syncs,
            _ => Effect::Reads,
        };
        let attempt = self.core.begin(Header { id, opcode, ino, effect, holder: Holder::Kernel });
        attempt.outlast_signals_to(protected_caller(header));
        if op::is(opcode, Kind::Parks) {
            attempt.allow_parking(outcomes);
        }
        let reply =
            (!op::is(opcode, Kind::Silent)).then(|| Reply::new(&self.connection.device, id));
        let lock_changes = self.pool.parked.lock_changes();
        let mut outcome = self.latencies.time(opcode, || self.call(header, &attempt, body, answer));
        if let Err(errno) = outcome {
            let Some(errno) = self.park_if_waiting((header, bytes), &attempt, lock_changes, errno)
            else {
                answer.finish();
                return reply.into_iter().for_each(Reply::postpone);
            };
            outcome = Err(errno);
        }
        log::trace!("opcode {opcode} on inode {}: {outcome:?}", ino.0);
        let body = answer.finish();
        let outcome = outcome.map(|()| body);
        faults::served();
        match reply {
            Some(reply) if self.holds_back(&attempt, outcome) => return reply.postpone(),
            Some(reply) => reply.send(outcome),
            None => {}
        }
        faults::answered();
        attempt.end();
    }
}

/// The caller of a request that must not fail for a signal which the caller survives. The change
/// might happen all the same, and few programs heed `EINTR` from `close`.
fn protected_caller(header: &InHeader) -> Option<u32> {
    let is = |kind| op::is(header.opcode, kind);
    (is(Kind::Changes) || is(Kind::Syncs) || header.opcode == op::FLUSH).then_some(header.pid)
}

impl Service for Session {
    fn connection(&self) -> &Connection {
        &self.connection
    }

    fn cost(&self, bytes: &[u8]) -> Cost {
        let Some((header, mut body)) = request::parse(bytes) else { return Cost::Little };
        let data_bytes = match header.opcode {
            op::FSYNC | op::FSYNCDIR | op::SYNCFS => return Cost::Waiting,
            op::WRITE => bytes.len(),
            op::READ => body.take().map_or(0, |read: ReadIn| read.size as usize),
            _ => 0,
        };
        if data_bytes < BULK_BYTES { Cost::Little } else { Cost::Copying }
    }

    fn arrive(&self, bytes: &[u8]) {
        request::parse(bytes).iter().for_each(|(header, _)| self.recovery.arrive(header));
    }

    fn serve(&self, bytes: &[u8], outcomes: Vec<Outcome>, answer: &mut Answer) {
        let Some((header, body)) = request::parse(bytes) else {
            return log::error!("the kernel sent a request with a bad header");
        };
        self.attempt((&header, bytes), body, outcomes, answer);
        self.recovery.depart(&header);
    }

    fn resume_parked(&self) -> Option<parked::Request> {
        loop {
            let (id, mut request) = self.pool.parked.take_woken()?;
            if request.future.is_none() {
                return Some(request);
            }
            let caller = request::parse(&request.bytes).and_then(|it| protected_caller(&it.0));
            request.deadline = self.core.deadline_for(id, caller);
            match request.deadline {
                // Dropping the future is how the file system hears of it.
                Some(deadline) if deadline <= Instant::now() => {
                    Reply::new(&self.connection.device, id).send(Err(Errno::EINTR));
                }
                deadline => {
                    self.pool.parked.park(id, request);
                    match (deadline, self.core.interrupt_deadline(id)) {
                        (Some(_), _) => self.pool.ask_for_tick(),
                        // The interrupt came while the request was not parked.
                        (None, Some(_)) => self.pool.parked.wake(id),
                        (None, None) => {}
                    }
                }
            }
        }
    }

    fn waiting_threads(&self) -> usize {
        self.core.waiting_threads()
    }

    fn tick(&self) -> Option<Duration> {
        let is_sampling = self.sampling.rotate(|ino| {
            let sample = |writes: &mut Writes| std::mem::replace(&mut writes.is_sampled, true);
            let is_new = self.core.open_files.with_writes(ino, sample) == Some(false);
            if is_new {
                self.expire_attributes(ino);
            }
            is_new
        });
        let next_deadline = self.pool.parked.wake_overdue();
        if is_sampling { Some(pool::TICK) } else { next_deadline }
    }

    fn disconnected(&self) {
        self.stop();
    }
}
