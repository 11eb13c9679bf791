//! `fsck`.

use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Result, anyhow, bail, ensure};
use wappa::{Check, Declaration, Errno, Mount, Report};
use wappa_os::process::own_context;
use wappa_os::{Image, ImageDevice, Use, report};

use crate::contents;
use crate::meter::Meter;

/// The arguments of `fsck`.
#[derive(Debug, PartialEq, clap::Args)]
pub struct FsckArgs {
    /// The image file or the block device.
    pub image: PathBuf,

    /// Repair what is wrong. Without this, nothing is written.
    #[arg(long, short_alias = 'y')]
    pub repair: bool,

    /// Also read all file data, and list the damaged files. With --repair, their damaged parts
    /// become readable, with whatever they hold.
    #[arg(long)]
    pub data: bool,
}

/// The exit codes of fsck(8).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FsckStatus {
    /// Nothing is wrong.
    Clean = 0,
    /// Everything that was wrong is repaired.
    Repaired = 1,
    /// Problems remain.
    Damaged = 4,
    /// The check could not be made.
    Failed = 8,
    /// The command line is wrong.
    Usage = 16,
}

impl From<FsckStatus> for ExitCode {
    fn from(status: FsckStatus) -> ExitCode {
        ExitCode::from(status as u8)
    }
}

/// Checks the volume, repairs it if asked to, and prints what was found.
pub fn run(declaration: &Declaration, args: &FsckArgs) -> Result<FsckStatus> {
    let shown = args.image.display();
    ensure!(declaration.needs_device(), "{} has no disk to check", declaration.name());
    let image = Image::open(&args.image, if args.repair { Use::Write } else { Use::Read })?;
    // A repair would take the remains of an older volume for the volume, and destroy the newer.
    if args.repair
        && let Some(other) = contents::recognise(&image)?.filter(|&it| it != contents::OURS)
    {
        bail!("{shown} holds {other}; check the path, or use that one's own checker");
    }
    let mut mount = Mount::new(vec![Arc::new(ImageDevice::new(image)?)])?;
    mount.source = args.image.as_os_str().as_bytes().to_vec();
    mount.read_only = !args.repair;

    let outcome = {
        let meter = Meter::new("checking");
        let progress = |done, total| meter.show(done, total);
        let mut how = Check::default();
        (how.repair, how.data) = (args.repair, args.data);
        how.progress = meter.is_seen().then_some(&progress);
        declaration.check(&own_context(), &mount, &how)
    };
    match outcome {
        Ok(found) => conclude(args, &found),
        Err(failure) if failure.errno() == Errno::EUCLEAN => {
            report::say(format!("{shown}: {failure}"));
            Ok(FsckStatus::Damaged)
        }
        Err(failure) => Err(anyhow!("cannot check {shown}: {failure}")),
    }
}

fn conclude(args: &FsckArgs, found: &Report) -> Result<FsckStatus> {
    let problems = |count| format!("{count} problem{}", if count == 1 { "" } else { "s" });
    let (status, verdict) = match (found.found, found.repaired) {
        (0, 0) => (FsckStatus::Clean, "clean".to_owned()),
        (0, repaired) => (FsckStatus::Repaired, format!("{} repaired", problems(repaired))),
        (left, 0) => (FsckStatus::Damaged, format!("{} found", problems(left))),
        (left, repaired) => {
            (FsckStatus::Damaged, format!("{} repaired, {left} left", problems(repaired)))
        }
    };
    report::print(&found.problems)?;
    report::print([format!("{}: {verdict}; {}", args.image.display(), found.summary)])?;
    Ok(status)
}
