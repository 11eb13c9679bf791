//! The part of each CPU that the kernel reserves for a policy's tasks under `--partial`.
//!
//! The default scheduler's tasks come before sched_ext's, except for this reservation, which is 5%
//! unless it is raised in debugfs. Either side gets the time that the other does not use.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen};
use wappa_os::process::fd_path;

/// What the reservations were before, as lines of `cpuN RUNTIME PERIOD`. No process stays behind to
/// remember them.
const SAVED: &str = "/run/wappa-sched-reservations";

/// The kernel ends a turn only at a tick, which adds up to 4 ms. So the runtime is a little under
/// half of the period, and the period is not shorter.
const HALF: [&str; 2] = ["22500000", "48000000"];
const SETTINGS: [&str; 2] = ["runtime", "period"];

/// A private mount of debugfs, since the machine may have none.
struct Servers(OwnedFd);

impl Servers {
    fn open() -> io::Result<Servers> {
        let context = fsopen("debugfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
        fsconfig_create(&context)?;
        Ok(Servers(fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?))
    }

    fn dir(&self) -> PathBuf {
        fd_path(&self.0).join("sched/ext_server")
    }
}

fn set(cpu: &Path, [runtime, period]: [&str; 2]) -> io::Result<()> {
    // The kernel refuses a step that reserves too much, so the runtime goes first if it shrinks,
    // and last if it grows.
    let _ = fs::write(cpu.join("runtime"), runtime);
    fs::write(cpu.join("period"), period)?;
    fs::write(cpu.join("runtime"), runtime)
}

/// Reserves half of each online CPU.
pub fn raise() -> Result<()> {
    let servers = Servers::open().context("cannot open debugfs")?;
    let mut saved = fs::read_to_string(SAVED).unwrap_or_default();
    for entry in fs::read_dir(servers.dir())? {
        let (name, cpu) = entry.map(|it| (it.file_name(), it.path()))?;
        let online = Path::new("/sys/devices/system/cpu").join(&name).join("online");
        if fs::read(online).is_ok_and(|it| it.starts_with(b"0")) {
            continue;
        }
        let [runtime, period] = SETTINGS.map(|it| fs::read_to_string(cpu.join(it)));
        saved += &format!("{} {} {}\n", name.display(), runtime?.trim(), period?.trim());
        fs::write(SAVED, &saved)?;
        set(&cpu, HALF).with_context(|| format!("the kernel refuses it on {}", name.display()))?;
    }
    Ok(())
}

/// Undoes [`raise`], if that is not undone yet. A CPU that is offline is left for the next time.
pub fn restore() -> Result<()> {
    let saved = match fs::read_to_string(SAVED) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        read => read?,
    };
    let servers = Servers::open()?;
    let is_left = |line: &&str| match line.split(' ').collect::<Vec<_>>()[..] {
        [cpu, runtime, period] => set(&servers.dir().join(cpu), [runtime, period]).is_err(),
        _ => false,
    };
    match saved.lines().filter(is_left).map(|line| format!("{line}\n")).collect::<String>() {
        left if left.is_empty() => Ok(fs::remove_file(SAVED)?),
        left => Ok(fs::write(SAVED, left)?),
    }
}
