//! `wappa bench --report`: the main workloads on every host that this user can run, beside the peers.
//!
//! Each host is an ordinary run in a child process, so it keeps that run's checks.

use std::io::Write;
use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use tempfile::NamedTempFile;
use wappa_os::report;

use crate::device::Device;
use crate::options::{Host, Medium, Options};
use crate::page::{self, Section};
use crate::results::Report;
use crate::{program, subject};

/// None needs more than `wappa` itself.
const WORKLOADS: &str = "create,create-500,rename,unlink,list,first-stat,stat,append-fsync,\
                         seq-write,cold-read,cached-read,direct-read,varmail,fileserver";

pub fn run(options: &Options, path: &Path) -> Result<()> {
    let shown = path.display();
    ensure!(!path.exists(), "{shown} exists already; remove it, or name another file");
    let mut file = NamedTempFile::new_in(path.with_file_name("."))
        .with_context(|| format!("cannot write {shown}"))?;
    if let Some(path) = &options.device {
        // This asks once for all the runs.
        Device::prepare(Medium::Device { path, is_confirmed: false }, 0)?;
    }
    let mut sections = Vec::new();
    for host in [Host::Kernel, Host::Fuse, Host::Direct] {
        let runs = measure(options, host).map_err(|error| format!("{error:#}"));
        if let Err(reason) = &runs {
            report::say(format_args!("the {} host is left out: {reason}", name_of(host)));
        }
        sections.push(Section { host, runs: runs.map(|report| report.runs) });
    }
    ensure!(sections.iter().any(|it| it.runs.is_ok()), "no host could be measured; see above");
    file.write_all(page::html(&sections)?.as_bytes())?;
    file.as_file().set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o644))?;
    file.persist_noclobber(path).with_context(|| format!("cannot write {shown}"))?;
    Ok(report::print([shown.to_string()])?)
}

fn measure(options: &Options, host: Host) -> Result<Report> {
    let is_in_guest = host == Host::Kernel && options.device.is_none();
    ensure!(
        is_in_guest || rustix::process::geteuid().is_root(),
        "it needs root to format a device"
    );
    report::say(format_args!("measuring the {} host", name_of(host)));

    let peers: &[&str] = match host {
        Host::Kernel => &["xfs", "btrfs"],
        Host::Fuse => &["bindfs"],
        _ => &[],
    };
    let peers = subject::ALL.iter().filter(|it| peers.contains(&it.name));
    let peers = peers.filter(|it| is_in_guest || it.check_installed().is_ok()).map(|it| it.name);
    let subjects: Vec<_> = ["ext4"].into_iter().chain(peers).chain(["wappafs"]).collect();
    let workloads = if options.only.is_empty() { WORKLOADS.into() } else { options.only.join(",") };

    let mut bench = program::wappa()?;
    bench.args(["bench", "--json", "--host", &name_of(host)]);
    bench.arg(format!("--only={},{workloads}", subjects.join(",")));
    bench.arg(format!("--rounds={}", options.rounds));
    if is_in_guest {
        bench.arg("--clock=wall").args(options.kernel.map(|it| format!("--kernel={it}")));
    } else {
        bench.args(options.scale.map(|it| format!("--scale={}", name_of(it))));
    }
    if let Some(device) = &options.device {
        bench.arg("--device").arg(device).arg("--confirmed");
    }
    let output = bench.stdin(Stdio::null()).stderr(Stdio::inherit()).output()?;
    ensure!(output.status.success(), "its run failed, for the reason that the command printed");
    Ok(serde_json::from_slice(&output.stdout)?)
}

/// As the command line spells it.
fn name_of(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|it| it.get_name().to_owned()).unwrap_or_default()
}
