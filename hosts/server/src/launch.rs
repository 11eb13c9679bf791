//! The three ways in which a server starts: a new mount, an upgrade and a recovery.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use wappa::host::Restart;
use wappa::op::ContextRecord;
use wappa::op::trace::Tracer;
use wappa::{DataPath, Declaration, FileSystem, Mount, Start, Takeover, host};
use wappa_direct::Transport;
use wappa_fuse::{Connection, Notifier, Served, Session};
use wappa_oplog::{CallLogger, OpLog, faults};
use wappa_os::process::own_context;
use wappa_os::trace_file::TraceFile;
use wappa_os::{Image, ImageDevice, logging};

use crate::call_report::CallReport;
use crate::device::{self, ServerDevice};
use crate::journal::Journal;
use crate::link::{Link, MountSpec, Mounted, Order, PausedState, Received, RecoveryPlan, Reply};
use crate::server::{Server, Unfinished, next_order};
use crate::stateless::Inheritance;
use crate::warm_up;

/// That of the store, for a mount with no option `commit`.
const DEFAULT_COMMIT_INTERVAL: Duration = Duration::from_secs(5);

/// Follows the first orders. Returns the server, with the number of the order that it has yet to
/// answer.
pub fn launch(declaration: &Declaration, link: Arc<Link>) -> Result<(Server, u64)> {
    let mut inheritance = Inheritance::default();
    let (number, spec, mounted, mut files) = loop {
        let Received { number, message, files } = next_order(&link)?;
        match message {
            Order::Restarts { id } => inheritance.add_restarts(id, files)?,
            Order::Directory => inheritance.add_directory(files),
            Order::Start(spec) => {
                return Parts::new(declaration, link, spec, inheritance, files.into_iter())?
                    .start(number);
            }
            Order::StandBy(spec, mounted) => break (number, spec, mounted, files.into_iter()),
            _ => bail!("the first order is out of place"),
        }
    };
    let fuse = files.next().context("the FUSE device is missing")?;
    let mut parts = Parts::new(declaration, link, spec, inheritance, files)?;
    parts.mount.start = Start::Resuming;
    wappa_fuse::prepare_buffers();
    parts.link.send(number, &Reply::Done, &[])?;

    let has_journal = parts.is_recoverable && parts.restart.is_none();
    let warm_pages = has_journal.then(|| warm_up::until_order(&parts.link)).flatten();
    let Received { number, message, mut files } = next_order(&parts.link)?;
    match message {
        Order::TakeOver(paused) => {
            // Giving their memory back would lengthen the pause.
            let _ = warm_pages.map(|pages| thread::Builder::new().spawn(|| drop(pages)));
            parts.take_over(number, paused, files, fuse, mounted)
        }
        Order::Recover(succession) => {
            warm_pages.iter().for_each(|pages| parts.mount.pages.take_from(pages));
            Ok((parts.recover(succession, files.pop(), fuse, mounted)?, number))
        }
        _ => bail!("the second order is out of place"),
    }
}

/// What a server has before its file system runs.
struct Parts<'a> {
    declaration: &'a Declaration,
    link: Arc<Link>,
    /// The mount as the host's data path sees it. `mount_with` derives the file system's from this.
    mount: Mount,
    device: Option<Arc<ServerDevice>>,
    notifier: Arc<Notifier>,
    log: Arc<OpLog>,
    is_recoverable: bool,
    /// For a stateless file system, until it has started.
    restart: Option<Restart>,
    tracers: Vec<Tracer>,
    is_recorded: bool,
    direct: Option<Arc<Transport>>,
}

impl<'a> Parts<'a> {
    fn new(
        declaration: &'a Declaration,
        link: Arc<Link>,
        spec: MountSpec,
        mut inheritance: Inheritance,
        mut files: impl Iterator<Item = OwnedFd>,
    ) -> Result<Self> {
        logging::set_source(&spec.source);
        host::verify_memory(spec.is_recoverable && !faults::asks_for("trusting"));
        let log = Arc::new(OpLog::adopt(files.next().context("the op log is missing")?)?);
        let trace = if spec.is_recorded { files.next() } else { None };
        let direct = spec.direct.map(|setup| {
            let files =
                files.next().zip(files.next()).context("the direct host's listener is missing")?;
            anyhow::Ok(Transport::new(setup, files.into(), &log)?)
        });
        let direct = direct.transpose()?;
        let open = |file| ImageDevice::new(Image::inherit(File::from(file), spec.read_only)?);
        let device = files.next().map(open).transpose()?;
        let device = device.map(|device| Arc::new(device::supervised(device, log.clone())));
        let notifier = Arc::new(Notifier::isolated_by(crate::isolated::keep_only));
        let mut mount = Mount::new(device.iter().map(|device| device.clone() as _).collect())?;
        (mount.source, mount.options) = (spec.source.into_vec(), spec.options);
        (mount.read_only, mount.invalidate) = (spec.read_only, notifier.clone());
        mount.cache_bytes = spec.cache_bytes.unwrap_or_else(wappa_os::memory::default_cache_bytes);
        mount.key = spec.key.into_vec();
        inheritance.equip(&mut mount)?;
        let restart = inheritance.records.map(|records| Restart::new(&mut mount, Some(records)));
        let tracers = Vec::from_iter(trace.map(|file| Tracer::new(TraceFile::new(file), &mount)));
        let is_recoverable = spec.is_recoverable;
        Ok(Parts {
            declaration,
            link,
            mount,
            device,
            notifier,
            log,
            is_recoverable,
            restart,
            tracers,
            is_recorded: spec.is_recorded,
            direct,
        })
    }

    fn start(mut self, number: u64) -> Result<(Server, u64)> {
        let journal = Arc::new(Journal::new(self.log.clone()));
        let mount = self.mount_with(&journal);
        let (fs, cx) =
            ContextRecord::record(&own_context(), |cx| self.declaration.init(cx, &mount));
        let fs = fs?;
        host::check_recorder(&*fs, &own_context(), mount.read_only)?;
        self.tracers.iter().for_each(|it| it.describe(self.declaration, cx.clone(), &mount));
        let restart = self.restart.take().filter(|_| !journal.is_used());
        self.is_recoverable &= journal.is_used() || restart.is_some();
        if !self.is_recoverable {
            host::verify_memory(false);
        }
        let fs = self.stack(fs, restart, None)?;
        self.report_ready(number, &*fs)?;
        // After a failure the device may be someone else's, so `fs` is dropped without an unmount.
        let Received { number, message: Order::Serve(mounted), mut files } =
            next_order(&self.link)?
        else {
            bail!("the second order is out of place");
        };
        let fuse = files.pop().context("the FUSE device is missing")?;
        let connection = Connection::new(fuse, mounted.settings, self.log.clone());
        let session = self.session(connection, fs, &mounted)?;
        Ok((self.assemble(session, mounted), number))
    }

    /// Takes over in an upgrade. Until `Accept` the device is fenced, so this server's death changes
    /// nothing.
    fn take_over(
        mut self,
        number: u64,
        paused: PausedState,
        pages: Vec<OwnedFd>,
        fuse: OwnedFd,
        mounted: Mounted,
    ) -> Result<(Server, u64)> {
        self.device.iter().for_each(|device| device.set_fenced(true));
        host::pause_workers(Duration::ZERO);
        let pages = pages.try_into().map_err(|_| anyhow!("pages are missing"))?;
        let takeover = Takeover::new(&paused.state)?;
        let connection =
            Connection::take_over(fuse, mounted.settings, self.log.clone(), &takeover)?;
        let mount = self.mount_with(&Arc::new(Journal::new(self.log.clone())));
        let restart = self.restart.take().filter(|_| Restart::has_made(&takeover));
        let fs = match &restart {
            Some(restart) => restart.take_over(self.declaration, &own_context(), &mount, &takeover),
            None => self.declaration.take_over(&own_context(), &mount, &takeover),
        };
        let fs = self.stack(fs?, restart, None)?;
        self.report_ready(number, &*fs)?;
        let (declaration, tracers) = (self.declaration, self.tracers.clone());
        let session = self.session(connection, fs, &mounted)?;
        let server = self.assemble(session, mounted);

        let Received { number, message: Order::Accept, .. } = next_order(&server.link)? else {
            bail!("the third order is out of place");
        };
        // SAFETY: the predecessor has been paused since it described them, and once the supervisor
        // has accepted a successor it never lets the predecessor resume.
        unsafe { server.pages.adopt(paused.ledger, pages) }?;
        tracers.iter().for_each(|tracer| tracer.describe(declaration, empty_context(), &mount));
        server.device.iter().for_each(|device| device.set_fenced(false));
        host::resume_workers();
        Ok((server, number))
    }

    /// Takes over from a dead server, all of whose I/O has ended.
    fn recover(
        mut self,
        plan: RecoveryPlan,
        report: Option<OwnedFd>,
        fuse: OwnedFd,
        mounted: Mounted,
    ) -> Result<Server> {
        let report = report.map(CallReport::new);
        let reporter = report.clone().map(|file| Tracer::for_report(file, &self.mount));
        let journal = Arc::new(Journal::inherited(self.log.clone(), &plan, reporter.clone()));
        let RecoveryPlan { is_shadow, reports_calls, forgets, defers_calls, .. } = plan;
        let reporter = reporter.filter(|_| reports_calls);
        self.tracers.extend(reporter.clone());
        let (cx, mut mount) = (own_context(), self.mount_with(&journal));
        let fs = if is_shadow {
            let own = self.device.as_deref().map(|it| self.copy_of(it)).transpose()?;
            mount.devices = own.iter().map(|it| it.clone() as _).collect();
            mount.background = false;
            let shadow = self.declaration.shadow().context("there is no shadow")?;
            let shadow = shadow.init(&cx, &mount)?;
            // It may take a checkpoint as it starts, and has nothing else to write.
            own.iter().for_each(|device| device.set_fenced(true));
            wappa_fuse::as_shadow(shadow)
        } else {
            mount.pages.sealing_once(|| self.declaration.init(&cx, &mount))?
        };
        faults::recovering("redone");

        let mut history = journal.history();
        let restart =
            self.restart.take().filter(|_| history.is_none() && self.declaration.is_stateless());
        ensure!(history.is_some() || restart.is_some(), "the file system has not resumed");
        let answers = history.as_mut().map(|it| std::mem::take(&mut it.answers));
        if let (Some(reporter), Some(report)) = (reporter, &report) {
            reporter.describe(self.declaration, empty_context(), &mount);
            history.into_iter().for_each(|history| report.add_calls(history, defers_calls));
        }
        let connection = Connection::new(fuse, mounted.settings, self.log.clone());
        let mut session =
            self.session(connection, self.stack(fs, restart, Some(&cx))?, &mounted)?;
        session.recover(answers.unwrap_or_default(), is_shadow);
        let seconds = self.mount.options.get("commit").and_then(|it| it.parse().ok());
        let commit_interval =
            seconds.filter(|&it| it > 0).map_or(DEFAULT_COMMIT_INTERVAL, Duration::from_secs);
        let unfinished =
            Unfinished { is_shadow, forgets, report, log: self.log.clone(), commit_interval };
        let mut server = self.assemble(session, mounted);
        server.unfinished = Some(unfinished);
        faults::recovering("resent");
        Ok(server)
    }

    /// The same device, with a fence of its own.
    fn copy_of(&self, device: &ServerDevice) -> Result<Arc<ServerDevice>> {
        let image = Image::inherit(device.image().file().try_clone()?, self.mount.read_only)?;
        Ok(Arc::new(device::supervised(ImageDevice::new(image)?, self.log.clone())))
    }

    fn mount_with(&self, journal: &Arc<Journal>) -> Mount {
        let mut mount = self.mount.clone();
        mount.journal = self.is_recoverable.then(|| journal.clone() as _);
        self.tracers.iter().for_each(|tracer| tracer.watch(&mut mount));
        mount
    }

    /// Puts the host's layers on a file system. There is a context only after a crash.
    fn stack(
        &self,
        mut fs: Box<dyn FileSystem>,
        restart: Option<Restart>,
        recovering: Option<&wappa::Context>,
    ) -> Result<Box<dyn FileSystem>> {
        if self.is_recoverable && restart.is_none() {
            fs = host::observed(fs, CallLogger(self.log.clone()));
        }
        let fs = self.tracers.iter().cloned().fold(fs, host::observed);
        let fs = match (restart, recovering) {
            (Some(restart), Some(cx)) => restart.recover(self.declaration, cx, fs),
            (Some(restart), None) => restart.wrap(self.declaration, fs),
            (None, _) => fs,
        };
        let is_mapped = fs.config().data_path == DataPath::Mapped;
        let fs = wappa::streamed(fs, &self.mount)?;
        let Some(direct) = &self.direct else { return Ok(fs) };
        let device = self.device.as_ref().filter(|_| is_mapped);
        Ok(direct.stack(fs, device.map(|it| it.image().file().try_clone()).transpose()?))
    }

    fn report_ready(&self, number: u64, fs: &dyn FileSystem) -> Result<()> {
        let ready = Reply::Ready {
            name: self.declaration.name().into(),
            version: self.declaration.version().into(),
            config: fs.config(),
            is_recoverable: self.is_recoverable,
            has_shadow: self.declaration.shadow().is_some(),
        };
        self.link.send(number, &ready, &[])
    }

    fn session(
        &self,
        connection: Connection,
        fs: Box<dyn FileSystem>,
        mounted: &Mounted,
    ) -> Result<Session> {
        let served = Served {
            fs,
            writes_data: self.declaration.writes_data(),
            is_stateless: self.declaration.is_stateless(),
            is_recoverable: self.is_recoverable,
            device_number: mounted.number.clone(),
        };
        Ok(Session::new(connection, served, self.notifier.clone())?)
    }

    fn assemble(self, session: Session, mounted: Mounted) -> Server {
        Server {
            session: session.into(),
            direct: self.direct,
            link: self.link,
            device: self.device,
            pages: self.mount.pages,
            mount_number: mounted.number,
            is_recorded: self.is_recorded,
            unfinished: None,
        }
    }
}

/// The context to record for a file system that continues from another's state. A replay needs none of
/// the times and random numbers that it has used.
fn empty_context() -> ContextRecord<'static> {
    ContextRecord::record(&own_context(), |_| ()).1
}
