//! `mount -o remount`, as it reaches the helper.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use wappa_os::report;
use wappa_server::MountOptions;

use crate::mount;
use crate::status::{self, Host};

pub fn run(dir: &Path, wanted: Option<mount::Host>, options: &MountOptions) -> Result<()> {
    let (shown, (_, host)) = (dir.display(), status::find(dir)?);
    let present = match host {
        Host::Kernel(_) => mount::Host::Kernel,
        Host::Server(_) if host.get("host") == "direct" => mount::Host::Direct,
        Host::Server(_) => mount::Host::Fuse,
    };
    // mount(8) repeats fstab's `host=kernel`, also where FUSE has had to stand in.
    let stands_in = wanted == Some(mount::Host::Kernel) && present == mount::Host::Fuse;
    ensure!(
        stands_in || wanted.is_none_or(|wanted| wanted == present),
        "a remount cannot move {shown} to another host; unmount it first"
    );
    let mut own = Vec::from_iter(options.for_kernel().map(|option| match option {
        (name, "") => name.to_owned(),
        (name, value) => format!("{name}={value}"),
    }));
    if present == mount::Host::Kernel {
        if let Some(name) = options.first_for_server() {
            bail!("the option {name} is not for the kernel host; leave it out");
        }
    } else {
        // The kernel would agree, and every write would then fail in the server.
        ensure!(
            options.read_only() || host.get("access") != "ro",
            "the server of {shown} was started read-only; unmount it, and mount it anew"
        );
        if !own.is_empty() || options.first_for_server().is_some_and(|name| name != "host") {
            report::say("a server keeps its options; only the flags change");
        }
        own.clear();
    }
    rustix::mount::mount_remount(dir, options.flags, own.join(","))
        .with_context(|| format!("cannot remount {shown} (`dmesg` may say more)"))
}
