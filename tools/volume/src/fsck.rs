//! `fsck`, of an image or of a view of a mounted volume.

use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Result, anyhow, bail, ensure};
use wappa::block::BlockDevice;
use wappa::{Check, Declaration, Errno, Failure, Mount, Report};
use wappa_os::process::own_context;
use wappa_os::{Image, Use, report};

use crate::contents;
use crate::meter::Meter;
use crate::mounted::Mounted;
use crate::scrub::explain;
use crate::view::View;

/// How many views of a mount are tried.
const VIEW_ATTEMPTS: usize = 3;

/// The arguments of `fsck`.
#[derive(Debug, PartialEq, clap::Args)]
pub struct FsckArgs {
    /// The image file or the block device, or the directory of a mount.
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
    let outcome = match args.image.is_dir() {
        true => check_mounted(declaration, args)?,
        false => check(declaration, args, open_image(args)?),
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

fn open_image(args: &FsckArgs) -> Result<Arc<dyn BlockDevice>> {
    let image = Image::open(&args.image, if args.repair { Use::Write } else { Use::Read })?;
    // A repair would take the remains of an older volume for the volume, and destroy the newer.
    if args.repair
        && let Some(other) = contents::recognise(&image)?.filter(|&it| it != contents::OURS)
    {
        let shown = args.image.display();
        bail!("{shown} holds {other}; check the path, or use that one's own checker");
    }
    image.into_device()
}

/// What was found in a view counts only if the mount has kept the view to the end.
fn check_mounted(declaration: &Declaration, args: &FsckArgs) -> Result<Result<Report, Failure>> {
    let (mount, shown) = (Arc::new(Mounted::at(&args.image)?), args.image.display());
    ensure!(!args.repair, "{shown} is mounted; unmount it, and repair its image");
    ensure!(!args.data, "{shown} is mounted; `wappa scrub` checks its data");
    // A mount that cannot write any more can still be checked.
    let _ = mount.sync();
    let refusal = |errno| match errno {
        Errno::EBUSY => anyhow!(
            "cannot check {shown}: another check is running, or was killed less than a minute ago"
        ),
        _ => anyhow!("cannot check {shown}: {}", explain(errno)),
    };
    for _ in 0..VIEW_ATTEMPTS {
        let view = View::open(mount.clone()).map_err(refusal)?;
        let outcome = check(declaration, args, view.clone());
        match view.close() {
            Err(Errno::ESTALE) => {}
            closed => return closed.map(|()| outcome).map_err(refusal),
        }
    }
    bail!(
        "cannot check {shown}: the mount keeps giving up its view, as it does when it is nearly \
         full; try again when it is less busy, or unmount it"
    )
}

fn check(
    declaration: &Declaration,
    args: &FsckArgs,
    device: Arc<dyn BlockDevice>,
) -> Result<Report, Failure> {
    let mut mount = Mount::new(vec![device])?;
    mount.source = args.image.as_os_str().as_bytes().to_vec();
    mount.read_only = !args.repair;
    let meter = Meter::new("checking");
    let progress = |done, total| meter.show(done, total);
    let mut how = Check::default();
    (how.repair, how.data) = (args.repair, args.data);
    how.progress = meter.is_seen().then_some(&progress);
    declaration.check(&own_context(), &mount, &how)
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
