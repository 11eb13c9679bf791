//! `wappa sched start`, `upgrade` and `stop`.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::json;
use wappa_os::report;
use wappa_sched::host::trace;

use super::host::{Control, PolicyModule, SCHED_EXT_DIR};
use super::reservation;
use super::status::Status;

#[derive(clap::Args)]
struct Policy {
    /// wfq, shinjuku, locality, arbiter, another installed policy, or the path of a module or a project.
    #[arg(value_name = "NAME|PATH")]
    name: PathBuf,
    /// The policy's own options. An upgrade without any keeps those that it has.
    #[arg(short, long, value_name = "NAME=NUMBER,...")]
    options: Vec<String>,
}

#[derive(clap::Args)]
pub struct Start {
    #[command(flatten)]
    policy: Policy,
    /// Schedule only the programs of `wappa sched run`. They get half of a CPU that other tasks want too.
    #[arg(long)]
    partial: bool,
    /// Record to this new file, for `wappa replay`, until the policy stops.
    #[arg(long, value_name = "FILE")]
    record: Option<PathBuf>,
    /// Fall back to the default scheduler when a task has waited this long.
    #[arg(long, default_value_t = 5000, value_name = "MS")]
    #[arg(value_parser = clap::value_parser!(u32).range(1500..=30_000))]
    timeout_ms: u32,
}

#[derive(clap::Args)]
pub struct Upgrade {
    #[command(flatten)]
    policy: Policy,
    /// Print one JSON object.
    #[arg(long)]
    json: bool,
}

pub fn start(args: &Start) -> Result<()> {
    let control = Control::open()?;
    let last = Status::read()?;
    ensure!(!last.is_running(), "{} is running; upgrade or stop it", last.get("policy"));
    // A fall-back leaves its module behind, which would stand in for a newer one of that name.
    drop(last.module());
    reservation::restore()?;

    let recording = args.record.as_deref().map(create_recording).transpose()?;
    let outcome = launch(control, args, recording.as_ref());
    if let (Err(_), Some(path)) = (&outcome, &args.record)
        && fs::metadata(path).is_ok_and(|file| file.len() <= trace::MAGIC.len() as u64)
    {
        fs::remove_file(path)?;
    }
    outcome.with_context(|| format!("cannot start {}", args.policy.name.display()))?;
    // A kernel in lockdown allows no writes to debugfs, and the policy is still of use there.
    if args.partial
        && let Err(error) = reservation::raise()
    {
        report::say(format_args!(
            "cannot reserve half of each CPU, so busy tasks outside the policy leave it 5%: {error:#}"
        ));
    }
    Ok(())
}

fn launch(control: Control, args: &Start, recording: Option<&File>) -> Result<()> {
    if let Ok(other) = fs::read_to_string(format!("{SCHED_EXT_DIR}/root/ops")) {
        bail!("the sched_ext scheduler {} is running; stop it first", other.trim_end());
    }
    let program = super::attach_program()?;
    let module = PolicyModule::load(&args.policy.name)?;
    let record_fd = recording.map_or(-1, File::as_raw_fd);
    control.ask(&format!("start {} {record_fd} {}", module.0, args.policy.options.join(",")))?;

    // The device's last closing undoes a start that is not complete.
    let attach = Command::new(&program)
        .args([if args.partial { "partial" } else { "all" }, &args.timeout_ms.to_string()])
        .stdin(control.0)
        .output()
        .with_context(|| format!("cannot run {}", program.display()))?;
    if attach.status.success() {
        return Ok(());
    }
    let (status, complaint) = (Status::read()?, String::from_utf8_lossy(&attach.stderr));
    match (status.get("reason"), complaint.lines().last()) {
        ("", Some(cause)) => bail!("{cause}"),
        ("", None) => bail!("{} ended early ({})", program.display(), attach.status),
        (reason, _) => bail!("{reason}"),
    }
}

/// Only its owner may read it, since it shows what every process did when.
fn create_recording(path: &Path) -> Result<File> {
    let file = File::options().append(true).create_new(true).mode(0o600).open(path);
    file.and_then(|mut file| file.write_all(&trace::MAGIC).map(|()| file)).map_err(|error| {
        let is_taken = error.kind() == ErrorKind::AlreadyExists;
        let cause = if is_taken { "it exists; name a new file".into() } else { error.to_string() };
        anyhow!("cannot record to {}: {cause}", path.display())
    })
}

pub fn upgrade(args: &Upgrade) -> Result<()> {
    let (control, old) = (Control::open()?, Status::read()?);
    old.require_running()?;
    let (policy, old_version) = (old.get("policy"), old.get("version"));
    let replace = || {
        let module = PolicyModule::load(&args.policy.name)?;
        control.ask(&format!("upgrade {} {}", module.0, args.policy.options.join(",")))
    };
    let times = replace().with_context(|| format!("{policy} is not upgraded"))?;
    drop(old.module());

    let microseconds = |ns: &str| ns.parse::<u64>().map(|ns| ns as f64 / 1000.0);
    let (pause_ns, handover_ns) = times.split_once(' ').unwrap_or((&times, &times));
    let (pause_us, handover_us) = (microseconds(pause_ns)?, microseconds(handover_ns)?);
    let new = Status::read()?;
    let version = new.get("version");
    let line = if args.json {
        let from = json!({ "version": old_version });
        json!({
            "policy": policy, "version": version, "from": from,
            "pause_us": pause_us, "handover_us": handover_us,
        })
        .to_string()
    } else {
        format!("upgraded {policy} from {old_version} to {version}, with a pause of {pause_us} us")
    };
    Ok(report::print([line])?)
}

pub fn stop() -> Result<()> {
    let (control, before) = (Control::open()?, Status::read()?);
    let _unloaded_last = before.module();
    reservation::restore()?;
    before.require_running()?;
    let outcome = control.ask("stop");
    let after = Status::read()?;
    after.require_no_failure()?;
    outcome?;
    let flaw = match after.get("recording") {
        "overrun" => "a ring was overrun; record to a faster disk, or raise wappa_sched's ring_kib",
        "unwritable" => "its file could not be written; is the disk full?",
        _ => return Ok(()),
    };
    bail!("{} has stopped, but its recording ends early: {flaw}", after.get("policy"))
}
