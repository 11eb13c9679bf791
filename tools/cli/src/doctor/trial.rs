//! `wappa doctor --test-kernel`: the kernel host's own checks, in a guest with one of this machine's kernels.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use wappa_lab::{DiskCache, InstalledKernel, Lab, VmOptions, admission_file};
use wappa_os::report;

use crate::vm;

/// The scripts in `tests/guest` that need nothing but `wappa` and the built-in modules.
const CHECKS: [&str; 3] = ["kernel-files", "checksums", "subvolumes"];
const DISK_BYTES: u64 = 1 << 30;
const TIMEOUT: Duration = Duration::from_secs(20 * 60);

pub fn run(name: &str) -> Result<()> {
    ensure!(rustix::process::geteuid().is_root(), "only root can admit a kernel; use sudo");
    let (lab, kernel) = (Lab::new()?, InstalledKernel::find(name)?);
    let InstalledKernel { release, series, .. } = &kernel;
    let refusal = || format!("Linux {release} is not admitted; FUSE works on it as before");
    let headers = kernel.headers().context("install the kernel's headers first")?;
    let payload = vm::payload(&lab, headers).with_context(refusal)?;

    // A guest sees an installed source tree at another path.
    let scratch = tempfile::tempdir()?;
    let dir = scratch.path().canonicalize()?;
    let copied =
        Command::new("cp").arg("-R").arg(lab.source_dir().join("tests")).arg(&dir).status();
    ensure!(copied?.success(), "cannot copy the checks to {}", dir.display());
    for check in CHECKS {
        report::say(format_args!("checking Linux {release}: {check}"));
        let status = lab.run(&machine(&kernel, &dir, check)?, &payload).with_context(refusal)?;
        ensure!(status == 0, "{}: the check {check} has failed", refusal());
    }

    let file = admission_file(*series);
    fs::create_dir_all(file.with_file_name(""))
        .and_then(|()| fs::write(&file, format!("{release}\n")))
        .with_context(|| format!("cannot write {}", file.display()))?;
    let advice = format!("to build its modules, run: dkms autoinstall -k {release}");
    Ok(report::print([format!("Linux {series} has passed, and is admitted; {advice}")])?)
}

fn machine(kernel: &InstalledKernel, dir: &Path, check: &str) -> Result<VmOptions> {
    let script = format!("tests/guest/{check}.sh");
    let mut machine = VmOptions::new([
        Path::new("env"),
        Path::new("-C"),
        dir,
        Path::new("bash"),
        Path::new(&script),
    ]);
    for disk in ["vda", "vdb"].map(|name| dir.join(name)) {
        File::create(&disk)?.set_len(DISK_BYTES)?;
        machine.disks.push(disk);
    }
    machine.shares.push(dir.to_owned());
    machine.append.push("slab_debug=FZP".into());
    (machine.disk_cache, machine.timeout) = (DiskCache::Unsafe, Some(TIMEOUT));
    machine.installed_kernel = Some(kernel.clone());
    Ok(machine)
}
