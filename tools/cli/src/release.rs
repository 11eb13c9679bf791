//! Comparing what a mount runs with the release of this program.

use serde::Serialize;
use wappa_lab::packaged_module;

use crate::file_systems::Choice;
use crate::status::Host;
use crate::{kernel, modules};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Whether the mount runs a built-in file system, as some release has it. A fork may have the same
/// name, but not the same module or program.
pub fn is_ours(host: &Host) -> bool {
    let name = host.get("fs");
    let is_from_release = || match host {
        Host::Kernel(_) => [name.replace('-', "_"), packaged_module(&name, &host.get("version"))]
            .contains(&host.get("module")),
        Host::Server(_) => is_wappa(&host.get("server_pid")),
    };
    Choice { fs: name.clone().into() }.built_in().is_some() && is_from_release()
}

pub fn is_in_foreground(host: &Host) -> bool {
    matches!(host, Host::Server(_)) && host.get("server_pid") == host.get("supervisor_pid")
}

fn is_wappa(pid: &str) -> bool {
    pid.parse().ok().and_then(wappa_os::process::name).is_some_and(|name| name == "wappa")
}

/// The releases that are installed, but that a mount does not run yet.
#[derive(Serialize)]
pub struct Pending {
    /// Of the file system. `upgrade --all` brings it.
    pub upgrade: Option<&'static str>,
    /// Of `wappa.ko`, or of a supervisor that an upgrade does not replace.
    pub remount: Option<String>,
    #[serde(skip)]
    is_in_kernel: bool,
}

impl Pending {
    pub fn of(host: &Host) -> Pending {
        let can_move = is_ours(host) && !is_in_foreground(host);
        let upgrade = (can_move && host.get("version") != VERSION).then_some(VERSION);
        let is_in_kernel = matches!(host, Host::Kernel(_));
        let remount = if is_in_kernel {
            modules::waiting_release(kernel::HOST)
        } else {
            let is_other =
                is_wappa(&host.get("supervisor_pid")) && host.get("host_version") != VERSION;
            let follows_upgrade =
                upgrade.is_some() && !host.get("standby_supervisor_pid").is_empty();
            (is_other && !follows_upgrade).then(|| VERSION.to_owned())
        };
        Pending { upgrade, remount, is_in_kernel }
    }

    /// A phrase for each.
    pub fn advice(&self) -> Vec<String> {
        let upgrade =
            self.upgrade.map(|it| format!("release {it} waits for `wappa upgrade --all`"));
        let remount = self.remount.as_ref().map(|it| match self.is_in_kernel {
            true => format!("wappa.ko {it} waits for a remount of all kernel mounts at once"),
            false => format!("supervisor {it} waits for a remount"),
        });
        upgrade.into_iter().chain(remount).collect()
    }
}
