//! The directory in which each recovery leaves its report.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{self, Path, PathBuf};
use std::time::SystemTime;
use std::{env, io, process};

use anyhow::{Result, ensure};

use crate::trace_file;

/// Older reports than so many are removed.
const KEPT: usize = 32;
const PREFIX: &str = "recovery-";
const SUFFIX: &str = ".trace";

/// The directory to use, if there is one. It must not be on the mount, which is down when it is needed.
pub fn choose(given: Option<&Path>, mount_point: &Path) -> Result<Option<PathBuf>> {
    let is_on_mount = |dir: &Path| {
        let existing = dir.ancestors().find_map(|it| it.canonicalize().ok());
        existing.is_some_and(|it| it.starts_with(mount_point))
    };
    let Some(given) = given else { return Ok(usual().filter(|dir| !is_on_mount(dir))) };
    let given = path::absolute(given)?;
    ensure!(!is_on_mount(&given), "reports cannot go to the mount itself; name another directory");
    Ok(Some(given))
}

fn usual() -> Option<PathBuf> {
    let absolute = |name| env::var_os(name).map(PathBuf::from).filter(|it| it.is_absolute());
    let for_root = || rustix::process::geteuid().is_root().then(|| "/var/lib".into());
    let at_home = || Some(absolute("HOME")?.join(".local/state"));
    Some(absolute("XDG_STATE_HOME").or_else(for_root).or_else(at_home)?.join("wappa"))
}

/// Begins a report. Names sort by time.
pub fn create(dir: &Path) -> io::Result<(PathBuf, File)> {
    DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let (seconds, micros) = (now.as_secs(), now.subsec_micros());
    let path = dir.join(format!("{PREFIX}{seconds}.{micros:06}-{}{SUFFIX}", process::id()));
    trace_file::create(&path).map(|file| (path, file))
}

/// Removes the oldest, as far as it can.
pub fn prune(dir: &Path) {
    let names = fs::read_dir(dir).into_iter().flatten().flatten();
    let names = names.filter_map(|entry| entry.file_name().into_string().ok());
    let mut names: Vec<_> =
        names.filter(|it| it.starts_with(PREFIX) && it.ends_with(SUFFIX)).collect();
    names.sort();
    names.iter().rev().skip(KEPT).for_each(|name| drop(fs::remove_file(dir.join(name))));
}
