//! `wappa upgrade`.

use std::fmt;
use std::fs::File;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use rustix::ioctl::{Opcode, Updater, ioctl, opcode};
use serde::Serialize;
use wappa_os::mount_table::{self, Entry};
use wappa_os::report;
use wappa_server::control::{Upgrade, Upgraded};

use crate::file_systems::Choice;
use crate::status::{self, Host, field};
use crate::{kernel, modules, recording, upgrade_all};

#[derive(clap::Args)]
pub struct Args {
    /// The mount's directory, or anything in it.
    #[arg(required_unless_present = "all", requires = "to")]
    dir: Option<PathBuf>,
    /// The new version, named as for `wappa mount --fs`.
    #[arg(long, value_name = "NAME|PATH")]
    to: Option<PathBuf>,
    /// Move every mount of a built-in file system to the release of this program.
    #[arg(long, conflicts_with_all = ["dir", "to"])]
    all: bool,
    /// How long applications may be held for running calls to end, and again for the takeover.
    #[arg(long, default_value_t = 5000, value_name = "MS", value_parser = clap::value_parser!(u64).range(1..=100_000))]
    timeout_ms: u64,
    /// Print one JSON object.
    #[arg(long)]
    json: bool,
}

/// `struct wappa_upgrade` in the kernel host.
#[repr(C)]
struct UpgradeRequest {
    module: [u8; 64],
    timeout_ms: u64,
    started_ns: u64,
    pause_ns: u64,
    message: [u8; 512],
}

const UPGRADE: Opcode = opcode::read_write::<UpgradeRequest>(0xb9, 0x57);

/// An upgrade that is done.
#[derive(Serialize)]
pub struct Summary {
    #[serde(flatten)]
    to: Version,
    from: Version,
    started_ns: u64,
    pause_us: u64,
}

#[derive(Serialize)]
struct Version {
    fs: String,
    version: String,
}

impl Version {
    fn of(host: &Host) -> Version {
        Version { fs: host.get("fs"), version: host.get("version") }
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let [from, to] =
            [&self.from, &self.to].map(|version| format!("{} {}", version.fs, version.version));
        write!(out, "upgraded from {from} to {to}, with a pause of {} us", self.pause_us)
    }
}

pub fn run(args: &Args) -> Result<()> {
    let (Some(dir), Some(to)) = (&args.dir, &args.to) else {
        return upgrade_all::run(args.timeout_ms, args.json);
    };
    let (mount, host) = status::find(dir)?;
    let choice = Choice { fs: to.clone() };
    let upgrade = |host| upgrade(&mount, host, &choice, args.timeout_ms);
    let summary = recording::around(&mount, host, &choice, upgrade)
        .with_context(|| format!("{} is not upgraded", mount.dir.display()))?;
    let line =
        if args.json { serde_json::to_value(summary)?.to_string() } else { summary.to_string() };
    Ok(report::print([line])?)
}

pub fn upgrade(mount: &Entry, host: Host, choice: &Choice, timeout_ms: u64) -> Result<Summary> {
    wappa_prov_commands::await_tracker(mount);
    let from = Version::of(&host);
    let Upgraded { started_ns, pause_us } = match host {
        Host::Kernel(description) => in_kernel(mount, choice, &description, timeout_ms)?,
        Host::Server(server) => server.upgrade(&request(choice, timeout_ms)?)?,
    };
    let host = Host::of(mount)?.context("the mount has ended meanwhile")?;
    Ok(Summary { to: Version::of(&host), from, started_ns, pause_us })
}

fn request(choice: &Choice, timeout_ms: u64) -> Result<Upgrade> {
    let (program, name) = match choice.built_in() {
        Some(declaration) => (std::env::current_exe()?, Some(declaration.name().into())),
        None => (choice.program()?, None),
    };
    Ok(Upgrade { program: program.into(), name, timeout: Duration::from_millis(timeout_ms) })
}

fn in_kernel(
    mount: &Entry,
    choice: &Choice,
    description: &str,
    timeout_ms: u64,
) -> Result<Upgraded> {
    ensure!(
        rustix::process::geteuid().is_root(),
        "only root can upgrade the kernel host; use sudo"
    );
    ensure!(is_visible(mount), "another mount covers it; unmount that first");
    let top = File::open(&mount.dir)?;
    let (module, was_loaded) = load(&choice.for_kernel()?)?;
    let mut request =
        UpgradeRequest { module: [0; _], timeout_ms, started_ns: 0, pause_ns: 0, message: [0; _] };
    request.module.iter_mut().zip(module.bytes()).for_each(|(to, from)| *to = from);
    // SAFETY: this is a mount of the kernel host, whose command reads and writes one such order.
    let outcome = unsafe { ioctl(&top, Updater::<UPGRADE, UpgradeRequest>::new(&mut request)) };
    if let Err(errno) = outcome {
        if !was_loaded {
            modules::unload_if_unused(&module);
        }
        let message = String::from_utf8_lossy(&request.message);
        return Err(match message.trim_end_matches('\0') {
            "" => errno.into(),
            why => anyhow!("{why}"),
        });
    }
    field(description, "module").inspect(|old| modules::unload_if_unused(old));
    Ok(Upgraded { started_ns: request.started_ns, pause_us: request.pause_ns / 1000 })
}

/// Whether its directory leads to this mount, and not to one that lies over it.
pub fn is_visible(mount: &Entry) -> bool {
    mount_table::holding(&mount.dir).is_ok_and(|(top, _)| top.device == mount.device)
}

/// Returns the module's name, and whether it was there already.
fn load(choice: &Choice) -> Result<(String, bool)> {
    if choice.is_module() {
        return Ok((modules::insert(&choice.fs, kernel::HOST)?, false));
    }
    let name = modules::resolve(choice.module_name()?);
    let was_loaded = modules::is_loaded(&name);
    if !was_loaded {
        let is_host_behind = modules::waiting_release(kernel::HOST).is_some();
        let advice = if is_host_behind && modules::installed(&name).is_some() {
            "it may need the new wappa.ko, which waits until no kernel mount is left"
        } else {
            "check its name, and that wappa-dkms and this kernel's headers are installed"
        };
        modules::probe_or_advise(&name, advice)?;
    }
    Ok((name, was_loaded))
}
