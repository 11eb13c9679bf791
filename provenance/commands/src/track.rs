//! `wappa prov track` and `untrack`. The tracker is a program of its own, so that `wappa` builds and
//! runs without clang and libelf.

use std::io::{self, Read};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use wappa_lab::Lab;
use wappa_os::mount_table::Entry;
use wappa_prov::tracker::{Control, TrackerRequest, ask_tracker};

const PROGRAM: &str = "wappa-track";

#[derive(clap::Args)]
pub struct Args {
    /// The mount's directory, or anything in it.
    dir: PathBuf,
}

/// The path of the tracker, which is built first if this is a source tree.
pub fn tracker_program() -> Result<PathBuf> {
    Lab::helper(PROGRAM, PROGRAM)
}

/// Makes the mount's tracker, if there is one, store its events and leave the mount closed for a
/// moment, so that it can be unmounted.
pub fn await_tracker(mount: &Entry) {
    if let Some((Ok(major), Ok(minor))) =
        mount.device.split_once(':').map(|(a, b)| (a.parse(), b.parse()))
    {
        ask_tracker(rustix::fs::makedev(major, minor), TrackerRequest::CatchUp);
    }
}

fn open(args: &Args) -> Result<(PathBuf, u64)> {
    ensure!(rustix::process::geteuid().is_root(), "only root can track processes; use sudo");
    let control = Control::open(&args.dir)?;
    Ok((control.top, control.device))
}

pub fn start(args: &Args) -> Result<()> {
    let (top, device) = open(args)?;
    if ask_tracker(device, TrackerRequest::CatchUp) {
        return Ok(());
    }
    let program = tracker_program()?;
    let mut command = Command::new(&program);
    command
        .arg(top)
        .current_dir("/")
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::piped());
    let mut tracker =
        command.spawn().with_context(|| format!("cannot run {}", program.display()))?;
    // The tracker closes its standard error once it has started.
    let mut stderr = Vec::new();
    tracker
        .stderr
        .take()
        .ok_or(io::Error::from(io::ErrorKind::BrokenPipe))?
        .read_to_end(&mut stderr)?;
    if ask_tracker(device, TrackerRequest::CatchUp) {
        return Ok(());
    }
    let (status, stderr) = (tracker.wait()?, String::from_utf8_lossy(&stderr));
    match stderr.lines().last() {
        Some(cause) => bail!("cannot start the tracker: {cause}"),
        None => bail!("the tracker ended at once ({status})"),
    }
}

pub fn stop(args: &Args) -> Result<()> {
    let (top, device) = open(args)?;
    ensure!(
        ask_tracker(device, TrackerRequest::Stop),
        "{} has no tracker; there is nothing to stop",
        top.display()
    );
    Ok(())
}
