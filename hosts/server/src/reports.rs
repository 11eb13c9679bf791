//! The directory in which each death of a server leaves its report.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{self, Path, PathBuf};
use std::time::SystemTime;
use std::{env, io, process};

use anyhow::{Result, ensure};
use linux_raw_sys::general::STATX_MNT_ID_UNIQUE;
use rustix::fs::{AtFlags, CWD, StatxFlags, statx};
use wappa::op::trace::Entry;
use wappa_os::{TraceReader, trace_file};

/// How many reports are kept. Older ones are removed.
const KEPT: usize = 32;
const PREFIX: &str = "recovery-";
const SUFFIX: &str = ".trace";

/// The directory to use, if there is one. It must not be on the mount, which is down when it is needed.
pub(crate) fn choose(given: Option<&Path>, mount_point: &Path) -> Result<Option<PathBuf>> {
    let is_on_mount = |dir: &Path| {
        let existing = dir.ancestors().find_map(|it| it.canonicalize().ok());
        existing.is_some_and(|it| it.starts_with(mount_point))
    };
    let Some(given) = given else { return Ok(usual().filter(|dir| !is_on_mount(dir))) };
    let given = path::absolute(given)?;
    ensure!(!is_on_mount(&given), "reports cannot go to the mount itself; name another directory");
    Ok(Some(given))
}

/// Where this user's reports go by default, with the rest of what Wappa remembers of mounts.
pub fn usual() -> Option<PathBuf> {
    let absolute = |name| env::var_os(name).map(PathBuf::from).filter(|it| it.is_absolute());
    let for_root = || rustix::process::geteuid().is_root().then(|| "/var/lib".into());
    let at_home = || Some(absolute("HOME")?.join(".local/state"));
    Some(absolute("XDG_STATE_HOME").or_else(for_root).or_else(at_home)?.join("wappa"))
}

/// Makes a directory for reports or for other notes, which only this user may read.
pub fn create_dir(dir: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(dir)
}

/// Begins a report. Names sort by time.
pub(crate) fn create(dir: &Path) -> io::Result<(PathBuf, File)> {
    create_dir(dir)?;
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let (seconds, micros) = (now.as_secs(), now.subsec_micros());
    let path = dir.join(format!("{PREFIX}{seconds}.{micros:06}-{}{SUFFIX}", process::id()));
    trace_file::create(&path).map(|file| (path, file))
}

/// Removes all but the newest reports, and ignores errors.
pub(crate) fn prune(dir: &Path) {
    newest_first(dir).skip(KEPT).for_each(|path| drop(fs::remove_file(path)));
}

fn newest_first(dir: &Path) -> impl Iterator<Item = PathBuf> {
    let names = fs::read_dir(dir).into_iter().flatten().flatten();
    let names = names.filter_map(|entry| entry.file_name().into_string().ok());
    let mut names: Vec<_> =
        names.filter(|it| it.starts_with(PREFIX) && it.ends_with(SUFFIX)).collect();
    names.sort();
    names.into_iter().rev().map(|name| dir.join(name))
}

/// A unique id of the mount on `dir`, found without asking its server. Before Linux 6.8 a later mount
/// may get the same id.
pub(crate) fn mount_id(dir: &Path) -> String {
    let boot = procfs::sys::kernel::random::boot_id().unwrap_or_default();
    let wanted = StatxFlags::from_bits_retain(STATX_MNT_ID_UNIQUE);
    let number = statx(CWD, dir, AtFlags::STATX_DONT_SYNC, wanted).map_or(0, |it| it.stx_mnt_id);
    format!("{boot}/{number}")
}

/// The last note in the report of a mount that has failed.
pub(crate) fn failure_note(mount_id: &str, cause: &str) -> String {
    format!("mount {mount_id} has failed: {cause}")
}

/// Why the mount on `dir` has failed, and the report that says so, if that is in the usual directory.
pub fn find_failure(dir: &Path) -> Option<(String, PathBuf)> {
    let (start, mut buffer) = (failure_note(&mount_id(dir), ""), Vec::new());
    newest_first(&usual()?).find_map(|path| {
        let mut reader = TraceReader::open(&path).ok()?;
        loop {
            if let Entry::Note(note) = reader.next_entry(&mut buffer).ok()??
                && let Some(cause) = note.strip_prefix(&start)
            {
                return Some((cause.to_owned(), path));
            }
        }
    })
}
