//! `wappa upgrade`.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use rustix::ioctl::{Opcode, Updater, ioctl, opcode};
use serde_json::json;
use wappa_server::control::{Upgrade, Upgraded};
use wappa_server::report;

use crate::file_systems::Choice;
use crate::status::{self, Host, field};
use crate::{modules, prov};

#[derive(clap::Args)]
pub struct Args {
    /// The mount's directory, or anything in it.
    dir: PathBuf,
    /// The new version, named as for `wappa mount --fs`.
    #[arg(long, value_name = "NAME|PATH")]
    to: PathBuf,
    /// How long applications may be held for running calls to end, and again for the takeover.
    #[arg(long, default_value_t = 5000, value_name = "MS", value_parser = clap::value_parser!(u64).range(1..=100_000))]
    timeout_ms: u64,
    /// Print one JSON object.
    #[arg(long)]
    json: bool,
}

/// `struct wappa_upgrade` in the kernel host.
#[repr(C)]
struct Order {
    module: [u8; 64],
    timeout_ms: u64,
    started_ns: u64,
    pause_ns: u64,
    message: [u8; 512],
}

const UPGRADE: Opcode = opcode::read_write::<Order>(0xb9, 0x57);

pub fn run(args: &Args) -> Result<()> {
    let (choice, (mount, host)) = (Choice { fs: args.to.clone() }, status::find(&args.dir)?);
    prov::await_tracker(&mount);
    let old = host.description().to_owned();
    let outcome = match host {
        Host::Kernel(_) => in_kernel(&mount.dir, &choice, &old, args.timeout_ms),
        Host::Server(server) => {
            request(&choice, args.timeout_ms).and_then(|it| server.upgrade(&it))
        }
    };
    let Upgraded { started_ns, pause_us } =
        outcome.with_context(|| format!("{} is not upgraded", mount.dir.display()))?;

    let new = status::find(&args.dir)?.1.description().to_owned();
    let [[old_fs, old_version], [fs, version]] =
        [&old, &new].map(|text| ["fs", "version"].map(|key| field(text, key).unwrap_or_default()));
    let line = if args.json {
        let from = json!({ "fs": old_fs, "version": old_version });
        json!({ "fs": fs, "version": version, "from": from, "started_ns": started_ns, "pause_us": pause_us }).to_string()
    } else {
        format!(
            "upgraded from {old_fs} {old_version} to {fs} {version}, with a pause of {pause_us} us"
        )
    };
    Ok(report::print([line])?)
}

fn request(choice: &Choice, timeout_ms: u64) -> Result<Upgrade> {
    let (program, name) = match choice.built_in() {
        Some(declaration) => (std::env::current_exe()?, Some(declaration.name().into())),
        None => (choice.program()?, None),
    };
    Ok(Upgrade { program: program.into(), name, timeout: Duration::from_millis(timeout_ms) })
}

fn in_kernel(dir: &Path, choice: &Choice, description: &str, timeout_ms: u64) -> Result<Upgraded> {
    ensure!(
        rustix::process::geteuid().is_root(),
        "only root can upgrade the kernel host; use sudo"
    );
    let top = File::open(dir)?;
    let (module, was_loaded) = load(choice)?;
    let mut order =
        Order { module: [0; _], timeout_ms, started_ns: 0, pause_ns: 0, message: [0; _] };
    order.module.iter_mut().zip(module.bytes()).for_each(|(to, from)| *to = from);
    // SAFETY: this is a mount of the kernel host, whose command reads and writes one such order.
    let outcome = unsafe { ioctl(&top, Updater::<UPGRADE, Order>::new(&mut order)) };
    if let Err(errno) = outcome {
        if !was_loaded {
            modules::unload_if_unused(&module);
        }
        let message = String::from_utf8_lossy(&order.message);
        return Err(match message.trim_end_matches('\0') {
            "" => errno.into(),
            why => anyhow!("{why}"),
        });
    }
    field(description, "module").inspect(|old| modules::unload_if_unused(old));
    Ok(Upgraded { started_ns: order.started_ns, pause_us: order.pause_ns / 1000 })
}

/// Returns the module's name, and whether it was there already.
fn load(choice: &Choice) -> Result<(String, bool)> {
    if choice.is_module() {
        return Ok((modules::insert(&choice.fs, "wappa")?, false));
    }
    let name = choice.module_name()?.replace('-', "_");
    let was_loaded = modules::is_loaded(&name);
    if !was_loaded {
        modules::probe(&name)?;
    }
    Ok((name, was_loaded))
}
