//! `mkfs`.
//!
//! A refusal must leave everything as it was, and the last to refuse is the file system itself. So
//! it is shown a [`Blank`] device of the new size, and only its first write changes the image.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, anyhow, bail, ensure};
use wappa::block::{BlockDevice, Geometry};
use wappa::{Declaration, Errno, Format, Mount, Span};

use crate::device::ImageDevice;
use crate::job::own_context;
use crate::{Image, Use, contents, report, size};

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

    /// Erase whatever the image holds.
    #[arg(long, short)]
    pub force: bool,
}

pub(crate) fn run(declaration: &Declaration, args: &MkfsArgs) -> Result<()> {
    let name = declaration.name();
    ensure!(
        declaration.needs_device(),
        "{name} has no disk to format; mount it with `wappa mount none DIR --fs {name}`"
    );
    let created = create_if_missing(&args.image)?;
    let bytes = format(declaration, args, created)?;
    let shown = args.image.display();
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
    let bytes = args.size.unwrap_or(if present == 0 { DEFAULT_BYTES } else { present });
    ensure!(
        !image.is_device() || bytes <= present,
        "{shown} has only {}; give a smaller --size, or none",
        size::show(present)
    );
    let device = ImageDevice::with_size(image, bytes)?;
    let blank = Arc::new(Blank { device, bytes, erase: holds.is_some(), cleared: OnceLock::new() });
    let mut mount = Mount::new(vec![blank.clone()])?;
    mount.source = args.image.as_os_str().as_bytes().to_vec();
    let mut how = Format::default();
    how.label = args.label.as_deref().unwrap_or_default().as_bytes().to_vec();

    let outcome = declaration.format(&own_context(), &mount, &how);
    if let Some(Err(error)) = blank.cleared.get() {
        bail!("cannot make {shown} a blank image of {}: {error}", size::show(bytes));
    }
    let outcome = outcome.and_then(|()| Ok(blank.flush()?));
    outcome.map(|()| bytes).map_err(|failure| anyhow!("cannot format {shown}: {failure}"))
}

/// An image that is resized and erased when it is first changed, and reads as zeros until then.
struct Blank {
    device: ImageDevice,
    bytes: u64,
    erase: bool,
    cleared: OnceLock<io::Result<()>>,
}

impl Blank {
    fn cleared(&self) -> wappa::Result<&ImageDevice> {
        let image = self.device.image();
        let outcome = self.cleared.get_or_init(|| {
            // Resizing comes first, since it is what can fail.
            if !image.is_device() {
                image.file().set_len(self.bytes)?;
            }
            if self.erase { contents::erase(image) } else { Ok(()) }
        });
        outcome.as_ref().map(|()| &self.device).map_err(|_| Errno::EIO)
    }
}

impl BlockDevice for Blank {
    fn geometry(&self) -> Geometry {
        self.device.geometry()
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> wappa::Result<()> {
        if self.cleared.get().is_some() {
            return self.cleared()?.read(offset, buffer);
        }
        buffer.fill(0);
        Ok(())
    }

    fn write(&self, offset: u64, data: &[u8]) -> wappa::Result<()> {
        self.cleared()?.write(offset, data)
    }

    fn flush(&self) -> wappa::Result<()> {
        self.device.flush()
    }

    fn discard(&self, span: Span) -> wappa::Result<()> {
        self.cleared()?.discard(span)
    }
}
