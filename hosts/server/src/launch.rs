//! The three ways in which a server comes to serve: a new mount, an upgrade and a recovery.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use wappa::block::BlockDevice;
use wappa::op::ContextRecord;
use wappa::op::trace::Tracer;
use wappa::{DataPath, Declaration, FileSystem, Mount, Start, Takeover, host};
use wappa_direct::Door;
use wappa_fuse::{Connection, Notifier, Session};
use wappa_oplog::{CallLogger, OpLog, faults};
use wappa_os::process::own_context;
use wappa_os::trace_file::TraceFile;
use wappa_os::{Image, ImageDevice, logging};

use crate::device::{self, ServerDevice};
use crate::journal::Journal;
use crate::link::{Brief, Estate, Link, Mounted, Order, Received, Report, Succession};
use crate::server::{Duty, Server, next_order};

/// Follows the first orders. Returns the server, with the number of the order that it has yet to
/// answer.
pub fn launch(declaration: &Declaration, link: Arc<Link>) -> Result<(Server, u64)> {
    let Received { number, message, files } = next_order(&link)?;
    let mut files = files.into_iter();
    let (brief, mounted) = match message {
        Order::Start(brief) => return Parts::new(declaration, link, brief, files)?.start(number),
        Order::StandBy(brief, mounted) => (brief, mounted),
        _ => bail!("the first order is out of place"),
    };
    let fuse = files.next().context("the FUSE device is missing")?;
    let mut parts = Parts::new(declaration, link, brief, files)?;
    parts.mount.start = Start::Resuming;
    parts.link.send(number, &Report::Done, &[])?;

    let Received { number, message, mut files } = next_order(&parts.link)?;
    match message {
        Order::TakeOver(estate) => parts.take_over(number, estate, files, fuse, mounted),
        Order::Recover(succession) => {
            Ok((parts.recover(succession, files.pop(), fuse, mounted)?, number))
        }
        _ => bail!("the second order is out of place"),
    }
}

/// What a server has before its file system runs.
struct Parts<'a> {
    declaration: &'a Declaration,
    link: Arc<Link>,
    /// As the host's data mover has it. The file system's is made from this.
    mount: Mount,
    device: Option<Arc<ServerDevice>>,
    notifier: Arc<Notifier>,
    log: Arc<OpLog>,
    is_recoverable: bool,
    tracers: Vec<Tracer>,
    door: Option<Arc<Door>>,
}

impl<'a> Parts<'a> {
    fn new(
        declaration: &'a Declaration,
        link: Arc<Link>,
        brief: Brief,
        mut files: impl Iterator<Item = OwnedFd>,
    ) -> Result<Self> {
        logging::set_source(&brief.source);
        host::verify_memory(brief.is_recoverable && !faults::asks_for("trusting"));
        let log = Arc::new(OpLog::adopt(files.next().context("the op log is missing")?)?);
        let trace = if brief.is_recorded { files.next() } else { None };
        let door = brief.door.map(|setup| {
            let files = files.next().zip(files.next()).context("the lobby is missing")?;
            anyhow::Ok(Door::new(setup, files.into(), &log)?)
        });
        let door = door.transpose()?;
        let open = |file| ImageDevice::new(Image::inherit(File::from(file), brief.read_only)?);
        let device = files.next().map(open).transpose()?;
        let device = device.map(|device| Arc::new(device::supervised(device, log.clone())));
        let notifier = Arc::new(Notifier::isolated_by(crate::apart::keep_only));
        let mut mount = Mount::new(device.iter().map(|device| device.clone() as _).collect())?;
        (mount.source, mount.options) = (brief.source.into_vec(), brief.options);
        (mount.read_only, mount.invalidate) = (brief.read_only, notifier.clone());
        mount.cache_bytes = brief.cache_bytes.unwrap_or(mount.cache_bytes);
        mount.key = brief.key.into_vec();
        let tracers = Vec::from_iter(trace.map(|file| Tracer::new(TraceFile::new(file), &mount)));
        let is_recoverable = brief.is_recoverable;
        Ok(Parts { declaration, link, mount, device, notifier, log, is_recoverable, tracers, door })
    }

    fn start(mut self, number: u64) -> Result<(Server, u64)> {
        let journal = Arc::new(Journal::new(self.log.clone()));
        let mount = self.mount_with(&journal);
        let (fs, cx) =
            ContextRecord::record(&own_context(), |cx| self.declaration.init(cx, &mount));
        let fs = fs?;
        host::check_recorder(&*fs, &own_context(), mount.read_only)?;
        self.tracers.iter().for_each(|it| it.describe(self.declaration, cx.clone(), &mount));
        self.is_recoverable &= journal.is_used();
        if !self.is_recoverable {
            host::verify_memory(false);
        }
        let fs = self.stack(fs)?;
        self.report_ready(number, &*fs)?;
        // After a failure the device may be someone else's, so `fs` ends as in a crash.
        let Received { number, message: Order::Serve(mounted), mut files } =
            next_order(&self.link)?
        else {
            bail!("the second order is out of place");
        };
        let fuse = files.pop().context("the FUSE device is missing")?;
        let connection = Connection::new(fuse, mounted.settings, self.log.clone());
        let session = self.session(connection, fs)?;
        Ok((self.assemble(session, mounted), number))
    }

    /// Until the last order it is fenced off, and its death changes nothing.
    fn take_over(
        self,
        number: u64,
        estate: Estate,
        pages: Vec<OwnedFd>,
        fuse: OwnedFd,
        mounted: Mounted,
    ) -> Result<(Server, u64)> {
        self.device.iter().for_each(|device| device.set_fenced(true));
        host::pause_workers(Duration::ZERO);
        let pages = pages.try_into().map_err(|_| anyhow!("pages are missing"))?;
        let takeover = Takeover::new(&estate.state)?;
        let connection =
            Connection::take_over(fuse, mounted.settings, self.log.clone(), &takeover)?;
        let mount = self.mount_with(&Arc::new(Journal::new(self.log.clone())));
        let fs = self.stack(self.declaration.take_over(&own_context(), &mount, &takeover)?)?;
        self.report_ready(number, &*fs)?;
        let (declaration, tracers) = (self.declaration, self.tracers.clone());
        let session = self.session(connection, fs)?;
        let server = self.assemble(session, mounted);

        let Received { number, message: Order::Accept, .. } = next_order(&server.link)? else {
            bail!("the third order is out of place");
        };
        // SAFETY: the predecessor has been paused since it described them, and once the supervisor
        // has accepted a successor it never lets the predecessor resume.
        unsafe { server.pages.adopt(estate.ledger, pages) }?;
        tracers.iter().for_each(|tracer| tracer.describe(declaration, bare_context(), &mount));
        server.device.iter().for_each(|device| device.set_fenced(false));
        host::resume_workers();
        Ok((server, number))
    }

    /// The predecessor is gone, with all its I/O.
    fn recover(
        mut self,
        Succession { is_shadow, tells_calls, forgets }: Succession,
        report: Option<OwnedFd>,
        fuse: OwnedFd,
        mounted: Mounted,
    ) -> Result<Server> {
        let report = report.map(TraceFile::new);
        let reporter = report.clone().map(|file| Tracer::new(file, &self.mount));
        let journal = Arc::new(Journal::inherited(self.log.clone(), is_shadow, reporter.clone()));
        let reporter = reporter.filter(|_| tells_calls);
        self.tracers.extend(reporter.clone());
        let (cx, mut mount) = (own_context(), self.mount_with(&journal));
        let fs = if is_shadow {
            mount.devices =
                self.device.iter().map(|it| refusing_writes(it)).collect::<Result<_>>()?;
            mount.background = false;
            let shadow = self.declaration.shadow().context("there is no shadow")?;
            wappa_fuse::as_shadow(shadow.init(&cx, &mount)?)
        } else {
            mount.pages.sealing_once(|| self.declaration.init(&cx, &mount))?
        };
        faults::recovering("redone");

        let history = journal.history().context("the file system has not resumed")?;
        if let Some(reporter) = reporter {
            reporter.describe(self.declaration, bare_context(), &mount);
            crate::journal::recount(&history, &reporter);
        }
        let connection = Connection::new(fuse, mounted.settings, self.log.clone());
        let mut session = self.session(connection, self.stack(fs)?)?;
        session.succeed(history.answers, is_shadow);
        let mut server = self.assemble(session, mounted);
        server.duty = Some(Duty { is_shadow, forgets, report });
        faults::recovering("resent");
        Ok(server)
    }

    fn mount_with(&self, journal: &Arc<Journal>) -> Mount {
        let mut mount = self.mount.clone();
        mount.journal = self.is_recoverable.then(|| journal.clone() as _);
        self.tracers.iter().for_each(|tracer| tracer.watch(&mut mount));
        mount
    }

    /// Puts the host's layers on a file system.
    fn stack(&self, mut fs: Box<dyn FileSystem>) -> Result<Box<dyn FileSystem>> {
        if self.is_recoverable {
            fs = host::observed(fs, CallLogger(self.log.clone()));
        }
        let fs = self.tracers.iter().cloned().fold(fs, host::observed);
        let is_mapped = fs.config().data_path == DataPath::Mapped;
        let fs = wappa::streamed(fs, &self.mount)?;
        let Some(door) = &self.door else { return Ok(fs) };
        let device = self.device.as_ref().filter(|_| is_mapped);
        Ok(door.stack(fs, device.map(|it| it.image().file().try_clone()).transpose()?))
    }

    fn report_ready(&self, number: u64, fs: &dyn FileSystem) -> Result<()> {
        let ready = Report::Ready {
            name: self.declaration.name().into(),
            version: self.declaration.version().into(),
            config: fs.config(),
            is_recoverable: self.is_recoverable,
            has_shadow: self.declaration.shadow().is_some(),
        };
        self.link.send(number, &ready, &[])
    }

    fn session(&self, connection: Connection, fs: Box<dyn FileSystem>) -> Result<Session> {
        Ok(Session::new(connection, fs, self.notifier.clone(), self.is_recoverable)?)
    }

    fn assemble(self, session: Session, mounted: Mounted) -> Server {
        Server {
            session: session.serving(self.declaration, mounted.number.clone()).into(),
            door: self.door,
            link: self.link,
            device: self.device,
            pages: self.mount.pages,
            mount_number: mounted.number,
            duty: None,
        }
    }
}

/// For a file system that went on from another's state, and so has drawn nothing that matters.
fn bare_context() -> ContextRecord<'static> {
    ContextRecord::record(&own_context(), |_| ()).1
}

fn refusing_writes(device: &ServerDevice) -> Result<Arc<dyn BlockDevice>> {
    let copy = ImageDevice::new(Image::inherit(device.image().file().try_clone()?, true)?)?;
    copy.set_fenced(true);
    Ok(Arc::new(copy))
}
