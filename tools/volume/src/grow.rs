//! `grow`, which enlarges a volume whether it is mounted or not.
//!
//! For an image, the file system is asked twice. The first time it may not write, and sees the image
//! at its present length, so a refusal changes nothing and a truncated image is not padded into a
//! valid one.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use wappa::host::{Maintenance, unpack};
use wappa::{Declaration, Errno, Grow, Grown, Mount};
use wappa_os::loop_device::{LOOP_SECTOR_BYTES, LoopedImage};
use wappa_os::process::own_context;
use wappa_os::{Image, ImageDevice, Use, lengthen, report, size};

use crate::mounted::Mounted;
use crate::scrub::explain;

/// The arguments of `grow`.
#[derive(Debug, PartialEq, clap::Args)]
pub struct GrowArgs {
    /// The image file or the block device, or the directory of a mount.
    pub image: PathBuf,

    /// The volume's new size, such as 8G [default: all of the file or the device].
    #[arg(long, value_parser = size::parse, allow_hyphen_values = true)]
    pub size: Option<u64>,
}

/// Enlarges the volume, and its image if that is a file.
pub fn run(declaration: &Declaration, args: &GrowArgs) -> Result<()> {
    let shown = args.image.display();
    let Grown { old_bytes, new_bytes, .. } = match args.image.is_dir() {
        true => grow_mounted(&Mounted::at(&args.image)?, args.size)
            .with_context(|| format!("cannot grow {shown}"))?,
        false => grow_image(declaration, args)?,
    };
    let [old, new] = [old_bytes, new_bytes].map(size::show);
    let advice = if args.size.is_none() { "; --size sets a larger one" } else { "" };
    Ok(report::print([match new_bytes == old_bytes {
        true => format!("{shown}: the volume's size is {old} already{advice}"),
        false => format!("{shown}: grew the volume from {old} to {new}"),
    }])?)
}

/// A server lengthens its image itself. For the kernel that is done here, once the file system has
/// shown that nothing else is in the way.
fn grow_mounted(mount: &Mounted, size: Option<u64>) -> Result<Grown> {
    let enlarge = |bytes| unpack::<u64>(&mount.maintain(Maintenance::Enlarge { bytes })?);
    let refusal = |errno| match errno {
        Errno::ENOSPC => {
            anyhow!("its device is too small; enlarge that first, or give a smaller --size")
        }
        Errno::EFBIG => {
            anyhow!("its format or its image file cannot be that large; give a smaller --size")
        }
        _ => anyhow!(explain(errno)),
    };
    let old = enlarge(0).map_err(refusal)?;
    ensure!(
        size.is_none_or(|bytes| bytes >= old),
        "the volume has {old} bytes and cannot shrink; give a larger size, or copy to a new volume"
    );
    // The call takes the largest number to mean the whole device.
    let wanted = size.map_or(u64::MAX, |bytes| bytes.min(u64::MAX - 1));
    let mut outcome = enlarge(wanted);
    let may_need_image = outcome == Err(Errno::ENOSPC) || outcome.is_ok() && size.is_none();
    if may_need_image
        && mount.entry.fuse_owner.is_none()
        && let Some(image) = LoopedImage::behind(&mount.entry.device)?
    {
        // The kernel host serves a last, partial sector itself, and cannot move that.
        if image.file.metadata()?.len().is_multiple_of(LOOP_SECTOR_BYTES) {
            let bytes = size.map_or(0, |bytes| bytes - bytes % LOOP_SECTOR_BYTES);
            lengthen(&image.file, bytes).context("cannot lengthen its image")?;
            image.resize_device().context("cannot resize its loop device")?;
            outcome = enlarge(wanted);
        }
        ensure!(
            outcome != Err(Errno::ENOSPC),
            "the kernel keeps this mount's image at its first size; unmount it, and grow the image"
        );
    }
    Ok(Grown::new(old, outcome.map_err(refusal)?))
}

fn grow_image(declaration: &Declaration, args: &GrowArgs) -> Result<Grown> {
    let shown = args.image.display();
    ensure!(declaration.needs_device(), "{} has no disk to grow", declaration.name());
    let image = Image::open(&args.image, Use::Write)?;
    let present = image.bytes()?;
    let bytes = args.size.unwrap_or(present);
    ensure!(
        !image.is_device() || bytes <= present,
        "{shown} has only {}; enlarge the device first, or give a smaller --size",
        size::show(present)
    );
    let ask = |read_only: bool| {
        let device = ImageDevice::new(Image::inherit(image.file().try_clone()?, read_only)?)?;
        device.set_fenced(read_only);
        let mut mount = Mount::new(vec![Arc::new(device)])?;
        mount.read_only = read_only;
        let grown = declaration.grow(&own_context(), &mount, &Grow::to(bytes));
        grown.map_err(|failure| anyhow!("cannot grow {shown}: {failure}"))
    };

    let planned = ask(true)?;
    if planned.new_bytes == planned.old_bytes {
        return Ok(planned);
    }
    if bytes > present {
        lengthen(image.file(), bytes)
            .with_context(|| format!("cannot make {shown} {} long", size::show(bytes)))?;
    }
    ask(false)
}
