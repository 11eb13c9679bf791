//! Keeping provenance recording on across mounts. A volume has a flag that asks for the layer, until an
//! upgrade removes the layer.

use std::fs::File;
use std::path::Path;

use anyhow::{Context as _, Result, ensure};
use rustix::io::Errno;
use rustix::ioctl::{Updater, ioctl};
use wappa::{Caller, Context, Mount};
use wappa_os::mount_table::Entry;
use wappa_os::{Image, Use, report};
use wappa_provenance::protocol::{BUFFER_BYTES, COMMAND, Request};

use crate::file_systems::Choice;
use crate::status::Host;
use crate::upgrade;

/// What to mount `image` with: `choice`, or wappafs-prov in place of wappafs if the volume records.
/// If it cannot be examined, the mount will say why.
pub fn choose(choice: &Choice, image: &Path) -> Choice {
    let is_plain = choice.fs == Path::new(wappafs::FILE_SYSTEM.name());
    let needs_layer = is_plain && records(image).unwrap_or(false);
    Choice {
        fs: if needs_layer { wappafs_prov::FILE_SYSTEM.name().into() } else { choice.fs.clone() },
    }
}

fn records(image: &Path) -> Result<bool> {
    let mut mount = Mount::new(vec![Image::open(image, Use::Read)?.into_device()?])?;
    (mount.read_only, mount.background) = (true, false);
    let cx = Context::current(Caller::default());
    Ok(wappa::host::lacks_recorder(&*wappafs::FILE_SYSTEM.init(&cx, &mount)?, &cx))
}

/// Runs an upgrade to `choice`, and leaves the volume asking for the layer if that runs afterwards.
/// Only the layer can write that down, so it must do so before it goes.
pub fn around<T>(
    mount: &Entry,
    host: Host,
    choice: &Choice,
    upgrade: impl FnOnce(Host) -> Result<T>,
) -> Result<T> {
    let had_layer = has_layer(&host);
    let recorders = [wappafs_prov::FILE_SYSTEM.name(), dirfs_prov::FILE_SYSTEM.name()];
    if had_layer && recorders.map(Path::new).contains(&&*choice.fs) {
        return upgrade(host);
    }
    let switched_off = had_layer.then(|| switch(mount, false));
    let outcome = upgrade(host);
    let warn = |effect, error: anyhow::Error| {
        report::say(format!("the next mount of {} {effect}: {error:#}", mount.dir.display()));
    };
    let has_layer_now = || Host::of(mount).ok().flatten().is_some_and(|host| has_layer(&host));
    match (switched_off, outcome.is_ok()) {
        // Nothing has changed.
        (None | Some(Err(_)), false) => {}
        _ if has_layer_now() => {
            switch(mount, true).unwrap_or_else(|error| warn("may not record", error));
        }
        (Some(Err(error)), true) => warn("will record again", error),
        _ => {}
    }
    outcome
}

fn has_layer(host: &Host) -> bool {
    !host.get("counter.history_limit_bytes").is_empty()
}

fn switch(mount: &Entry, is_on: bool) -> Result<()> {
    ensure!(upgrade::is_visible(mount), "another mount covers it");
    let (top, mut buffer) = (File::open(&mount.dir)?, Box::new([0; BUFFER_BYTES]));
    postcard::to_slice(&Request::Remember(is_on), &mut buffer[..])?;
    // SAFETY: the layer's command reads and writes a buffer of this size.
    match unsafe { ioctl(&top, Updater::<COMMAND, [u8; BUFFER_BYTES]>::new(&mut buffer)) } {
        // The layer of an earlier release knows no such request, and has switched nothing off.
        Err(Errno::INVAL) if is_on => Ok(()),
        outcome => outcome.context("cannot write to the volume"),
    }
}
