//! `mkfs`.
//!
//! A refusal must leave everything as it was, and the last to refuse is the file system itself. So
//! it is shown a `Blank` device of the new size, and only its first write changes the image.

mod blank;
mod fill;
mod survey;
mod walk;

use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::parent_id;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use wappa::{Declaration, Format, Mount, Options};
use wappa_os::process::{self, own_context};
use wappa_os::{Image, ImageDevice, Use, report, size};

use self::{blank::Blank, survey::Survey};
use crate::contents;

const DEFAULT_BYTES: u64 = 4 << 30;

/// The arguments of `mkfs`.
#[derive(Debug, PartialEq, clap::Args)]
pub struct MkfsArgs {
    /// The image file, which is made if it is missing, or the block device.
    pub image: PathBuf,

    /// The volume's size, such as 512M or 4G [default: the present size; 4G for a new file].
    #[arg(long, value_parser = size::parse, allow_hyphen_values = true)]
    pub size: Option<u64>,

    /// A name for the volume.
    #[arg(long, short = 'L')]
    pub label: Option<OsString>,

    /// The version of the disk format, for a volume that earlier releases are to open [default: the
    /// newest].
    #[arg(long, value_name = "VERSION")]
    pub format: Option<u32>,

    /// Fill the volume with a copy of this directory.
    #[arg(long, value_name = "DIR")]
    pub from: Option<PathBuf>,

    /// The file system's own mount options, for the time that it is being filled.
    #[arg(long, short, value_name = "OPTS", requires = "from")]
    pub options: Option<String>,

    /// Erase whatever the image holds.
    #[arg(long, short)]
    pub force: bool,
}

/// Formats the image, and fills the volume if asked to.
pub fn run(declaration: &Declaration, args: &MkfsArgs) -> Result<()> {
    let name = declaration.name();
    ensure!(
        declaration.needs_device(),
        "{name} has no disk to format; mount it with `wappa mount none DIR --fs {name}`"
    );
    let shown = args.image.display();
    // systemd asks blkid whether the device is empty, and blkid does not know our volumes. So this is
    // run at every boot, and its failure would stop the mount.
    let is_run_by_makefs = process::name(parent_id()).is_some_and(|it| it == "systemd-makefs");
    if is_run_by_makefs && contents::is_ours(&args.image) {
        return Ok(report::print([format!("{shown}: holds {} already", contents::OURS)])?);
    }
    let created = create_if_missing(&args.image)?;
    let bytes = format(declaration, args, created)?;
    Ok(report::print([format!("{shown}: made a {name} volume of {}", size::show(bytes))])?)
}

fn create_if_missing(path: &Path) -> Result<bool> {
    if fs::symlink_metadata(path).is_ok() {
        return Ok(false);
    }
    let shown = path.display();
    let is_device_name = path.starts_with("/dev") && !path.starts_with("/dev/shm");
    ensure!(!is_device_name, "there is no device {shown}; check the name with `lsblk`");
    File::create_new(path).with_context(|| format!("cannot create {shown}"))?;
    Ok(true)
}

fn format(declaration: &Declaration, args: &MkfsArgs, created: bool) -> Result<u64> {
    let image = Image::open(&args.image, Use::Write)?;
    let path = image.path().to_owned();
    // Another `mkfs` may have reached the new file first.
    let created = created && image.bytes()? == 0;
    let outcome = format_image(declaration, args, image);
    if created && outcome.is_err() {
        fs::remove_file(&path)?;
    } else if created && let Some(dir) = path.parent().and_then(|dir| File::open(dir).ok()) {
        dir.sync_all().with_context(|| format!("cannot make {} durable", path.display()))?;
    }
    outcome
}

fn format_image(declaration: &Declaration, args: &MkfsArgs, image: Image) -> Result<u64> {
    let shown = args.image.display();
    let holds = contents::describe(&image).with_context(|| format!("cannot read {shown}"))?;
    if let Some(what) = holds
        && !args.force
    {
        bail!("{shown} already holds {what}; add --force to erase it");
    }
    let present = image.bytes()?;
    let survey = args.from.as_deref().map(|top| Survey::of(top, &image)).transpose()?;
    let roomy = survey.as_ref().map_or(0, |it| (2 * it.cost_bytes()).next_multiple_of(1 << 30));
    let bytes = args.size.unwrap_or(if present == 0 { DEFAULT_BYTES.max(roomy) } else { present });
    ensure!(
        !image.is_device() || bytes <= present,
        "{shown} has only {}; give a smaller --size, or none",
        size::show(present)
    );
    if let Some(survey) = survey.as_ref().filter(|survey| survey.data_bytes > bytes) {
        let [needed, given] = [survey.data_bytes, bytes].map(size::show);
        bail!("the files hold {needed}, which a volume of {given} cannot; give a larger --size");
    }

    let blank = Arc::new(Blank::new(ImageDevice::with_size(image, bytes)?, bytes, holds.is_some()));
    let outcome = make(declaration, args, &blank, survey.as_ref());
    if let Some(error) = blank.error() {
        bail!("cannot make {shown} a blank image of {}: {error}", size::show(bytes));
    }
    match outcome {
        Ok(()) => Ok(bytes),
        Err(error) if blank.abandon().unwrap_or(true) && holds.is_some() => {
            bail!("{error:#} ({shown} is erased)")
        }
        Err(error) => Err(error),
    }
}

fn make(
    declaration: &Declaration,
    args: &MkfsArgs,
    blank: &Arc<Blank>,
    survey: Option<&Survey>,
) -> Result<()> {
    let mount = || -> Result<Mount> {
        let mut mount = Mount::new(vec![blank.clone()])?;
        mount.source = args.image.as_os_str().as_bytes().to_vec();
        mount.options = Options::new(args.options.as_deref().unwrap_or_default());
        declaration.check_options(&mount.options)?;
        Ok(mount)
    };
    let cannot = || format!("cannot format {}", args.image.display());
    let mut how = Format::default();
    how.label = args.label.as_deref().unwrap_or_default().as_bytes().to_vec();
    how.version = args.format;
    declaration.format(&own_context(), &mount()?, &how).with_context(cannot)?;
    if let Some((top, survey)) = args.from.as_deref().zip(survey) {
        fill::fill(declaration, &mount()?, top, survey)?;
    }
    blank.finish().with_context(cannot)
}
