//! `mount`: takes the image, starts the first server, mounts, and becomes the supervisor.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::{fs, io, process, thread};

use anyhow::{Context, Result, bail};
use rustix::mount::MountFlags;
use rustix::process::{Resource, Rlimit, setrlimit};
use wappa::Declaration;
use wappa_direct::Listener as DirectListener;
use wappa_fuse::{MountRequest, Unmount};
use wappa_oplog::{Held, OpLog};
use wappa_os::loop_device::LoopDevice;
use wappa_os::trace_file::NewTrace;
use wappa_os::{Image, Use, logging, mount_table, report};

use crate::child::{Child, Program};
use crate::control::{Listener, Socket};
use crate::link::{Link, MountSpec, Mounted, Order};
use crate::options::Standby;
use crate::recovery::Recovery;
use crate::signals::Signals;
use crate::stateless::Holdings;
use crate::succession::Succession;
use crate::supervisor::{Identity, Supervisor};
use crate::watchdog::Watchdog;
use crate::{MountOptions, detach, oom, reports, server, source};

/// The arguments of `mount`.
#[derive(Debug, PartialEq, clap::Args)]
pub struct MountArgs {
    /// The image file or the block device; a directory, an address or `none` if the file system has no disk.
    pub image: PathBuf,

    /// The directory to mount on.
    pub dir: PathBuf,

    /// Mount options, separated by commas.
    #[arg(long, short, value_name = "OPTS")]
    pub options: Vec<String>,

    /// Serve from this process, and log to standard error, until the mount ends.
    #[arg(long)]
    pub foreground: bool,

    /// Record every call in this new file, for `wappa replay`. Calls then run one at a time.
    #[arg(long, value_name = "TRACE")]
    pub record: Option<PathBuf>,
}

/// The canonical path of `dir`, if something can be mounted there.
pub fn mount_point(dir: &Path) -> Result<PathBuf> {
    let shown = dir.display();
    match rustix::fs::statfs(dir).map_err(io::Error::from).and_then(|_| fs::metadata(dir)) {
        Ok(found) if found.is_dir() => Ok(fs::canonicalize(dir)?),
        Ok(_) => bail!("{shown} is not a directory; name one to mount on"),
        Err(error) => match error.kind() {
            io::ErrorKind::NotFound => bail!("{shown} does not exist; make the directory first"),
            io::ErrorKind::NotConnected => {
                bail!("{shown} is a mount whose server is gone; clear it with `wappa umount`")
            }
            _ => bail!("cannot mount on {shown}: {error}"),
        },
    }
}

pub(crate) fn run(declaration: &Declaration, args: &MountArgs) -> Result<ExitCode> {
    if !args.foreground && !detach::is_detached() {
        return detach::spawn();
    }
    // Writing back dirty pages needs the server, so its own allocations must not wait for writeback.
    // Only root can set this flag, and servers inherit it.
    let _ = rustix::process::configure_io_flusher_behavior(true);
    if !args.foreground {
        return supervise(declaration, args, || {
            let program = Program::new(std::env::current_exe()?, Some(declaration.name().into()));
            let server = program.spawn()?;
            Ok((Some(program.pinned_to(&server)), server))
        });
    }
    thread::scope(|scope| {
        supervise(declaration, args, || {
            let (ours, theirs) = UnixStream::pair()?;
            let theirs = Arc::new(Link::to_supervisor(theirs)?);
            scope.spawn(|| server::run(declaration, theirs, None));
            Ok((None, Child::new(Link::to_server(ours)?, None)))
        })
    })
}

fn supervise(
    declaration: &Declaration,
    args: &MountArgs,
    first: impl FnOnce() -> Result<(Option<Program>, Child)>,
) -> Result<ExitCode> {
    let (signals, dir) = (Signals::catch()?, mount_point(&args.dir)?);
    let mut supervisor = start(declaration, args, &dir, first)?;
    logging::set_source(&supervisor.spec.source);
    let listener = start_serving(&mut supervisor).inspect_err(|_| abandon(&dir));
    let listener = listener?;
    log::info!("mounted at {}", dir.display());
    supervise_until_end(supervisor, listener, &signals)
}

pub(crate) fn supervise_until_end(
    supervisor: Supervisor,
    mut listener: Listener,
    signals: &Signals,
) -> Result<ExitCode> {
    let (dir, is_in_foreground) = (supervisor.dir.clone(), supervisor.server.is_thread());
    let outcome = supervisor.run(&mut listener, signals);
    match &outcome {
        Ok(()) => log::info!("unmounted {dir}"),
        Err(error) if detach::is_detached() => log::error!("the server of {dir}: {error}"),
        Err(_) => {}
    }
    listener.finish(&outcome);
    // The server's thread may hang, and so cannot be joined.
    if let (Err(error), true) = (&outcome, is_in_foreground) {
        report::error(error);
        process::exit(1);
    }
    outcome.map(|()| ExitCode::SUCCESS)
}

fn start(
    declaration: &Declaration,
    args: &MountArgs,
    dir: &Path,
    first: impl FnOnce() -> Result<(Option<Program>, Child)>,
) -> Result<Supervisor> {
    let mut options = MountOptions::parse(&args.options)?;
    declaration.check_options(&options.own)?;
    let key = wappa::host::read_key(&options.own)?;
    if !key.is_empty() {
        // A core dump would hold the key. Servers inherit the limit.
        setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
    }
    if declaration.is_read_only() {
        options.flags |= MountFlags::RDONLY;
    }
    if declaration.is_untrusted() {
        options.distrust();
    }
    let directories = match declaration.max_directories() {
        0 => Vec::new(),
        limit => source::directories(&args.image, limit)?,
    };
    let source = match declaration.needs_device() {
        true => args.image.clone(),
        false => source::absolute(&args.image, &directories)?,
    };
    options.adapt_to(&args.image);
    options.inherit_from(&directories);
    let mut request = MountRequest::new(declaration.name(), &source, dir);
    (request.flags, request.allow_other) = (options.flags, options.allow_other);
    request.labels = options.labels.clone();
    (request.is_shared, request.wants_handles) = (options.direct.is_some(), options.file_handles);
    request.writes_through = options.write_through;
    request.check()?;
    let reports = reports::choose(options.reports.as_deref(), dir)?;

    let (mut image, mut error_probe, mut claim, mut placeholder) = (None, None, None, None);
    if declaration.needs_device() {
        let usage = if options.read_only() { Use::Read } else { Use::Write };
        let mut opened = Image::open(&args.image, usage)?;
        request.source = opened.path().to_owned();
        let taken = opened.take_claim();
        if rustix::process::geteuid().is_root() {
            placeholder = if opened.is_device() { None } else { placeholder_for(opened.file()) };
            let device = opened.is_device().then_some(opened.path());
            let device = placeholder.as_ref().map(LoopDevice::path).or(device);
            request.block_device = device.map(Path::to_owned);
        }
        error_probe = wappa_os::reopen(opened.file()).ok();
        (image, claim) = (Some(opened.file().try_clone()?), taken);
    }

    let log = OpLog::new().context("cannot make the op log")?;
    let succession = Succession::new()?;
    let trace = args.record.as_deref().map(NewTrace::create).transpose()?;
    let direct_listener = options
        .direct
        .clone()
        .map(DirectListener::new)
        .transpose()
        .context("cannot open the direct host's listener")?;
    let mut spec = MountSpec {
        source: source.as_os_str().as_bytes().to_vec().into(),
        read_only: options.read_only(),
        cache_bytes: options.cache_bytes,
        options: options.own,
        key: key.into(),
        is_recoverable: options.standby != Some(Standby::Off) && !args.foreground,
        is_recorded: trace.is_some(),
        direct: direct_listener.as_ref().map(DirectListener::setup),
    };
    let ((program, server), mut files) = (first()?, vec![log.as_fd()]);
    let holdings = Holdings::new(&directories, declaration.is_stateless() && !args.foreground)?;
    holdings.pass_to(&server);
    let mut scores = oom::Scores::new();
    if !args.foreground {
        scores.protect_supervisor();
    }
    files.extend(trace.iter().map(|trace| trace.file().as_fd()));
    files.extend(
        direct_listener.iter().flat_map(DirectListener::files).chain(image.iter().map(AsFd::as_fd)),
    );
    let ready = server.ask(&Order::Start(spec.clone()), &files, None).and_then(Identity::try_from);
    let identity = ready.with_context(|| format!("cannot mount {}", args.image.display()))?;
    let lacks = match options.standby {
        Some(Standby::On | Standby::Shadow) if !identity.is_recoverable => Some("standby"),
        Some(Standby::Shadow) if !identity.has_shadow => Some("shadow"),
        _ => None,
    };
    if let Some(what) = lacks {
        let place = if args.foreground { " in the foreground" } else { "" };
        bail!("{}{place} has no {what}; leave that option out", declaration.name());
    }

    // A mount that names the block device claims it itself, so ours must be released.
    let names_device = request.block_device.is_some() && placeholder.is_none();
    let mut claim = claim.filter(|_| !names_device);
    let mut mounted = wappa_fuse::mount(&request, &identity.config);
    let is_busy = |error: &anyhow::Error| error.downcast_ref() == Some(&rustix::io::Errno::BUSY);
    // A kernel without `CONFIG_BLK_DEV_WRITE_MOUNTED` mounts no device that we have open for writing.
    if names_device && mounted.as_ref().is_err_and(is_busy) {
        claim = Some(wappa_os::claim(&request.source).context("the device is in use")?);
        placeholder = image.as_ref().and_then(placeholder_for);
        request.block_device = placeholder.as_ref().map(|it| it.path().to_owned());
        mounted = wappa_fuse::mount(&request, &identity.config);
    }
    let (fuse, settings) = mounted?;
    drop(placeholder);
    image.iter().for_each(wappa_os::share_lock_with_udev);
    let number = mount_table::holding(dir).inspect_err(|_| abandon(dir))?.0.device;
    spec.is_recoverable = identity.is_recoverable && settings.can_resend();
    if identity.is_recoverable && !spec.is_recoverable {
        log::warn!("a crash of the server will end the mount; recovery needs Linux 6.9");
    }
    if spec.is_recoverable && !spec.read_only && !declaration.is_stateless() {
        // Use a temporary mapping, since the OOM killer counts what a process keeps mapped.
        let mapping = log.as_fd().try_clone_to_owned().and_then(OpLog::adopt);
        mapping.iter().for_each(|log| log.ring.warm_up());
    }
    let watchdog = Watchdog::new(options.deadline, spec.is_recoverable);
    Ok(Supervisor {
        succession,
        dir: dir.display().to_string(),
        spec,
        mounted: Mounted { settings, number },
        mount_id: reports::mount_id(dir),
        fuse: fuse.into(),
        image: image.map(Held::from),
        _claim: claim.map(Held::from),
        error_probe: error_probe.map(Held::from),
        holdings,
        log,
        direct_listener,
        trace: trace.map(NewTrace::keep).transpose()?.map(Held::from),
        control: None,
        server,
        program,
        identity,
        history: Default::default(),
        recovery: Recovery::new(
            watchdog,
            scores,
            reports,
            options.standby == Some(Standby::Shadow),
        ),
        is_signalled: false,
        is_being_unmounted: false,
    })
}

/// Only if the mount names a block device does the kernel wait for the server at unmount, or pass
/// `sync` on. Where there are no loop devices, the mount does without.
fn placeholder_for(image: &File) -> Option<LoopDevice> {
    let attach = || LoopDevice::placeholder(&wappa_os::reopen(image)?);
    attach().inspect_err(|error| log::info!("sync(2) will not reach the server: {error:#}")).ok()
}

fn start_serving(supervisor: &mut Supervisor) -> Result<Listener> {
    supervisor.rank_servers();
    supervisor.keep_standby();
    let Supervisor { mounted, fuse, server, direct_listener, control, .. } = supervisor;
    direct_listener
        .iter_mut()
        .try_for_each(|direct_listener| direct_listener.open(mounted.number.clone()))?;
    let listener = Socket::bind(&mounted.number).and_then(|it| Listener::new(control.insert(it)));
    let listener = listener.context("cannot open the control socket")?;
    server.ask(&Order::Serve(mounted.clone()), &[fuse.as_fd()], None)?;
    if detach::is_detached() {
        oom::shrink_supervisor();
        detach::announce_ready()?;
    }
    Ok(listener)
}

/// Removes a mount that failed before `wappa mount` returned.
fn abandon(dir: &Path) {
    if let Err(error) = wappa_fuse::unmount(dir, Unmount::Abort) {
        log::debug!("cannot take {} down again: {error}", dir.display());
    }
}
