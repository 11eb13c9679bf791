//! What other programs would lose if a directory got its changes now.

use std::fs;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use wappa::Ino;

use crate::calls;
use crate::comparison::Comparison;

/// A FUSE server hears of a `close` only after it has returned.
const CLOSE_DELAY: Duration = Duration::from_millis(500);

/// The first of these files in `dir` that is open for writing.
pub fn being_written<'a>(
    dir: &Path,
    paths: impl Iterator<Item = &'a Path>,
) -> Result<Option<&'a Path>> {
    let dir = calls::Dir::open(dir)?;
    for path in paths {
        if dir.has_writer(path)? {
            thread::sleep(CLOSE_DELAY);
            if dir.has_writer(path)? {
                return Ok(Some(path));
            }
        }
    }
    Ok(None)
}

/// Fails if `dir` differs from its snapshot `before`, outside `staging`.
pub fn require_unchanged(before: &Path, dir: &Path, staging: &Path) -> Result<()> {
    let (comparison, outputs) = (Comparison::new(Some(before), dir)?, own_outputs(dir)?);
    let mut changes = comparison.changes();
    changes.retain(|it| !it.path.starts_with(staging) && !outputs.contains(&it.ino));
    let shown: Vec<_> = changes.iter().take(3).map(ToString::to_string).collect();
    ensure!(changes.is_empty(), "{} has changed meanwhile ({})", dir.display(), shown.join(", "));
    Ok(())
}

/// The first name in `staging` that was made or written since the snapshot `before` of `dir`.
pub fn written_since(before: &Path, dir: &Path, staging: &Path) -> Result<Option<PathBuf>> {
    let (comparison, outputs) = (Comparison::new(Some(before), dir)?, own_outputs(dir)?);
    let own = [staging, &staging.join(calls::MOVED_MARKER)];
    let displaced = comparison.new.iter().filter(|it| it.path.starts_with(staging));
    Ok(displaced
        .filter(|it| !own.contains(&&*it.path) && !outputs.contains(&it.ino))
        .find(|node| comparison.difference(node).is_none() || comparison.is_rewritten(node))
        .map(|node| node.path.clone()))
}

/// The files on the mount of `dir` to which the shell has sent this command's output.
fn own_outputs(dir: &Path) -> Result<Vec<Ino>> {
    let device = fs::metadata(dir)?.dev();
    let inode = |output: BorrowedFd| {
        rustix::fs::fstat(output).ok().filter(|it| it.st_dev == device).map(|it| Ino(it.st_ino))
    };
    Ok([io::stdout().as_fd(), io::stderr().as_fd()].into_iter().filter_map(inode).collect())
}
