//! `restore`, which exchanges a directory for a fork of a snapshot.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rustix::fs::{CWD, RenameFlags, renameat_with};
use wappa::{Ino, Subvolume};
use wappa_os::mount_table;

use crate::calls::{self, Dir, relative};
use crate::temporary::{Temporary, delete_abandoned};
use crate::{comparison::Comparison, editor::Editor};

pub fn restore(dir: &Dir, snapshot: &Path) -> Result<()> {
    let own = dir.subvolume()?;
    let is_snapshot = own.as_ref().is_some_and(|it| it.read_only);
    ensure!(
        !is_snapshot,
        "it is a snapshot, which would be lost; name first what is to be replaced"
    );
    if mount_table::holding(&dir.path)?.0.dir == dir.path {
        return restore_in_place(dir, snapshot);
    }
    calls::require_no_mounts(&dir.path)?;
    let parent = dir.path.parent().context("it has no parent")?;
    let fork = Temporary::new(parent, |path| calls::copy(snapshot, path, false, None))?;
    if let Some(bytes) = own.as_ref().and_then(|it| it.limit_bytes) {
        calls::limit(&fork.path, bytes)?;
    }
    // The old tree gets this name, and must outlast an interruption: it may hold other subvolumes.
    let old = fork.keep(".wappa-replaced-")?;
    if let Err(errno) = renameat_with(CWD, &old, CWD, &dir.path, RenameFlags::EXCHANGE) {
        return calls::delete(&old).and(Err(errno.into()));
    }
    let dispose = || {
        move_subvolumes(&Dir::open(&old)?, &dir.path)?;
        if own.is_some() { calls::delete(&old) } else { Ok(fs::remove_dir_all(&old)?) }
    };
    dispose()
        .with_context(|| format!("it is restored, but the old tree stays in {}", old.display()))?;
    dir.sync()
}

/// The top of a mount cannot be exchanged, so it gets the differences.
fn restore_in_place(dir: &Dir, snapshot: &Path) -> Result<()> {
    let number = |path| fs::metadata(path).map(|it| Subvolume::number_of(Ino(it.ino())));
    let is_apart = number(snapshot)? != number(&dir.path)?;
    ensure!(is_apart, "{} is part of the tree; take a snapshot of it first", snapshot.display());
    delete_abandoned(&dir.path)?;
    Comparison::new(Some(&dir.path), snapshot)?.apply_to(&dir.path, None)
}

/// Moves the subvolumes in `from` to the same places in `to`.
fn move_subvolumes(from: &Dir, to: &Path) -> Result<()> {
    let (old, new) = (Editor::new(&from.path)?, Editor::new(to)?);
    let (all, mut last_moved) = (from.subvolumes()?, None::<&Path>);
    for path in all.iter().map(relative).filter(|path| !path.as_os_str().is_empty()) {
        if last_moved.is_some_and(|outer| path.starts_with(outer)) {
            continue;
        }
        old.move_to(&new, path).with_context(|| format!("cannot move {}", path.display()))?;
        last_moved = Some(path);
    }
    Ok(())
}
