//! `tune`, which changes a volume whether it is mounted or not.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use uuid::Uuid;
use wappa::host::Maintenance;
use wappa::{Declaration, Errno, Mount, Scrubbed, Tune};
use wappa_os::process::own_context;
use wappa_os::{Image, Use, report, size};

use crate::mounted::Mounted;
use crate::scrub::{explain, scrub_all};

/// The arguments of `tune`.
#[derive(Debug, PartialEq, clap::Args)]
#[command(group = clap::ArgGroup::new("change").required(true).multiple(true))]
pub struct TuneArgs {
    /// The image file or the block device, or the directory of a mount.
    pub volume: PathBuf,

    /// Convert it to the newest format, which earlier releases cannot open. This reads all its data.
    #[arg(long, group = "change")]
    pub upgrade_format: bool,

    /// Give it this name.
    #[arg(long, short = 'L', group = "change")]
    pub label: Option<OsString>,

    /// Give it this UUID, or a new one with `random`.
    #[arg(long, short = 'U', group = "change", value_name = "random|UUID", value_parser = parse_uuid)]
    pub uuid: Option<Uuid>,
}

fn parse_uuid(text: &str) -> Result<Uuid> {
    if text == "random" {
        return Ok(Uuid::new_v4());
    }
    let advice = "give `random`, or 32 hexadecimal digits that are not all zeros";
    Uuid::try_parse(text).ok().filter(|uuid| !uuid.is_nil()).context(advice)
}

/// Makes the changes.
pub fn run(declaration: &Declaration, args: &TuneArgs) -> Result<()> {
    if args.volume.is_dir() {
        let mount = Mounted::at(&args.volume)?;
        let set_uuid = |uuid| mount.maintain(Maintenance::SetUuid(uuid)).map(drop);
        return change(
            args,
            mount.used_bytes(),
            |how| mount.tune(how),
            set_uuid,
            |at| mount.scrub(at),
        );
    }
    let (shown, cx) = (args.volume.display(), &own_context());
    ensure!(declaration.needs_device(), "{} has no disk to tune", declaration.name());
    let mut mount = Mount::new(vec![Image::open(&args.volume, Use::Write)?.into_device()?])?;
    mount.background = false;
    let fs = declaration.init(cx, &mount).map_err(|why| anyhow!("cannot tune {shown}: {why}"))?;
    let stats = fs.statfs(cx)?;
    let used_bytes = (stats.blocks - stats.blocks_free) * u64::from(fs.config().block_bytes);
    let set_uuid = |uuid| fs.set_uuid(cx, uuid);
    let outcome = change(args, used_bytes, |how| fs.tune(cx, how), set_uuid, |at| fs.scrub(cx, at));
    outcome.and(fs.destroy(cx).map_err(|errno| anyhow!("cannot write {shown}: {errno}")))
}

fn change(
    args: &TuneArgs,
    used_bytes: u64,
    tune: impl Fn(&Tune) -> wappa::Result<bool>,
    set_uuid: impl Fn([u8; 16]) -> wappa::Result<()>,
    scrub: impl Fn(u128) -> wappa::Result<Scrubbed>,
) -> Result<()> {
    let (shown, mut how) = (args.volume.display(), Tune::default());
    how.upgrade_format = args.upgrade_format;
    how.label = args.label.as_ref().map(|label| label.as_bytes().to_vec());
    let is_upgraded = tune(&how).map_err(|errno| match errno {
        Errno::EINVAL => anyhow!("cannot tune {shown}: the label is too long"),
        Errno::EPROTO => anyhow!(
            "cannot tune {shown}: the loaded wappa.ko is too old for the new format; unmount all \
             kernel mounts, so that a newer one is loaded"
        ),
        _ => anyhow!("cannot tune {shown}: {}", explain(errno)),
    })?;
    if let Some(label) = &args.label {
        report::print([format!("{shown}: its label is now {label:?}")])?;
    }
    if let Some(uuid) = args.uuid {
        set_uuid(uuid.into_bytes())
            .map_err(|errno| anyhow!("cannot change the UUID of {shown}: {}", explain(errno)))?;
        report::print([format!("{shown}: its UUID is now {uuid}")])?;
    }
    if !args.upgrade_format {
        return Ok(());
    }
    // A scrub adds the checksums that are missing, also after an earlier run was interrupted.
    let found = match scrub_all("adding checksums", used_bytes, scrub) {
        Err(Errno::EOPNOTSUPP) => Scrubbed::default(),
        found => found.map_err(|errno| anyhow!("cannot add checksums to {shown}: {errno}"))?,
    };
    let state = if is_upgraded { "converted to" } else { "already has" };
    report::print([format!("{shown}: {state} the newest format")])?;
    let unchecked = size::show(found.unchecked_bytes);
    ensure!(
        found.unchecked_bytes == 0,
        "{shown} has no room for the checksums of {unchecked}; free some, and run this again"
    );
    ensure!(found.damaged.is_empty(), "{shown} has damaged files; `wappa scrub` lists them");
    Ok(())
}
