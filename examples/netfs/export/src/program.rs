//! The command line.

use std::net::SocketAddr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::{Arc, atomic::AtomicBool};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use clap::Parser;
use rustix::process::{Resource, Rlimit, setrlimit};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use wappa::{Declaration, Mount, Options, net::TcpListener};
use wappa_os::{Image, Use, logging, report};

use crate::{Server, key_file};

/// Serves a volume to netfs clients, until a signal ends that.
#[derive(Parser)]
struct Args {
    /// The image file or the block device; `none` if the file system has no disk.
    image: PathBuf,
    /// The file system [default: the first that this program has].
    #[arg(long, value_name = "NAME")]
    fs: Option<String>,
    /// Where to listen.
    #[arg(long, value_name = "IP:PORT", default_value = "127.0.0.1:7450")]
    listen: SocketAddr,
    /// The key that clients need, which is made if it is missing. Whoever has it has every right to
    /// the files [default: ~/.config/wappa/netfs.key].
    #[arg(long, value_name = "FILE")]
    keyfile: Option<PathBuf>,
    /// The file system's own mount options, separated by commas.
    #[arg(long, short, value_name = "OPTS")]
    options: Vec<String>,
    /// Write nothing, and take only clients that mount read-only.
    #[arg(long)]
    read_only: bool,
    /// How long to keep the open files of a client that is not heard from.
    #[arg(long, value_name = "SECONDS", default_value_t = 90, value_parser = clap::value_parser!(u32).range(5..))]
    lease: u32,
}

/// Exports the file system among `declarations` that `--fs` names, or else the first.
pub fn main(declarations: &[&Declaration]) -> ExitCode {
    let args = Args::parse();
    logging::start("netfs-export", logging::Destination::StandardError);
    let outcome = choose(declarations, &args).and_then(|declaration| serve(declaration, &args));
    outcome.inspect_err(report::error).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn choose<'a>(declarations: &[&'a Declaration], args: &Args) -> Result<&'a Declaration> {
    let is_meant = |it: &&&Declaration| args.fs.as_ref().is_none_or(|name| name == it.name());
    declarations.iter().find(is_meant).copied().ok_or_else(|| {
        let names: Vec<_> = declarations.iter().map(|it| it.name()).collect();
        anyhow!("this program has no such file system; name one of: {}", names.join(", "))
    })
}

fn serve(declaration: &Declaration, args: &Args) -> Result<()> {
    let stop = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        signal_hook::flag::register(signal, stop.clone())?;
    }
    // A core dump would hold the key.
    setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
    // A client on this machine needs the server in order to write back its dirty pages, so the
    // server's own allocations must not wait for that writeback. The call fails harmlessly unless
    // we are root.
    let _ = rustix::process::configure_io_flusher_behavior(true);
    let keyfile = args.keyfile.clone().map_or_else(key_file::usual_path, Ok)?;
    let key = key_file::read_or_make(&keyfile)?;
    let listener = TcpListener::bind(args.listen).map_err(|errno| {
        anyhow!("cannot listen at {}: {errno}; choose another --listen", args.listen)
    })?;
    let (address, shown) = (listener.local_addr()?, args.image.display());
    let lease = Duration::from_secs(args.lease.into());
    let server = Server::new(declaration, &mount(declaration, args)?, key, lease)
        .with_context(|| format!("cannot export {shown}"))?;
    report::print([
        format!("exporting {} at {address}", declaration.name()),
        format!("the key is in {}; clients mount with -o keyfile=FILE", keyfile.display()),
    ])?;
    server.run(&listener, &stop).map_err(|errno| {
        anyhow!("the final sync failed ({errno}), so recent changes may be lost; run `wappa fsck`")
    })
}

fn mount(declaration: &Declaration, args: &Args) -> Result<Mount> {
    let usage = if args.read_only { Use::Read } else { Use::Write };
    let open = || Image::open(&args.image, usage)?.into_device();
    let mut mount = Mount::new(Vec::from_iter(declaration.needs_device().then(open).transpose()?))?;
    mount.source = args.image.as_os_str().as_bytes().to_vec();
    (mount.read_only, mount.options) = (args.read_only, Options::new(args.options.join(",")));
    Ok(mount)
}
