//! `grow`.
//!
//! The file system is asked twice. The first time it may not write, and sees the image at its
//! present length, so a refusal changes nothing and a truncated image is not padded into a valid one.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use wappa::{Declaration, Grow, Mount};
use wappa_os::process::own_context;
use wappa_os::{Image, ImageDevice, Use, report, size};

/// The arguments of `grow`.
#[derive(Debug, PartialEq, clap::Args)]
pub struct GrowArgs {
    /// The image file or the block device.
    pub image: PathBuf,

    /// The volume's new size, such as 8G [default: all of the file or the device].
    #[arg(long, value_parser = size::parse, allow_hyphen_values = true)]
    pub size: Option<u64>,
}

/// Enlarges the volume, and its image if that is a file.
pub fn run(declaration: &Declaration, args: &GrowArgs) -> Result<()> {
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
    let old = size::show(planned.old_bytes);
    if planned.new_bytes == planned.old_bytes {
        let advice = if args.size.is_none() { "; --size sets a larger one" } else { "" };
        return Ok(report::print([format!(
            "{shown}: the volume's size is {old} already{advice}"
        )])?);
    }
    if bytes > present {
        let lengthened = image.file().set_len(bytes).and_then(|()| image.file().sync_all());
        lengthened.with_context(|| format!("cannot make {shown} {} long", size::show(bytes)))?;
    }
    let new = size::show(ask(false)?.new_bytes);
    Ok(report::print([format!("{shown}: grew the volume from {old} to {new}")])?)
}
