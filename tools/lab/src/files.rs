//! Files that several processes make and use at once: locks, digests and atomic replacement.
//!
//! The plain operations are here too, because an error must name its path.

use std::fs::{self, File, TryLockError};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use wappa_os::report;

/// A short name for `value`. It may change with the compiler, which costs one rebuild.
pub fn digest(value: impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    format!("{:012x}", hasher.finish() >> 16)
}

pub fn read(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

/// Whether the file exists with exactly these contents.
pub fn holds(path: &Path, contents: impl AsRef<[u8]>) -> bool {
    fs::read(path).is_ok_and(|found| found == contents.as_ref())
}

/// Replaces a file in one step, unless it is right already: make and Cargo go by its time.
pub fn update(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    if holds(path, &contents) {
        return Ok(());
    }
    if let Some(parent) = path.parent() {
        create_dir(parent)?;
    }
    let partial = path.with_added_extension(format!("{}.partial", std::process::id()));
    fs::write(&partial, contents).with_context(|| format!("cannot write {}", path.display()))?;
    rename(&partial, path)
}

pub fn create_dir(path: &Path) -> Result<()> {
    fs::create_dir_all(path).with_context(|| format!("cannot create {}", path.display()))
}

pub fn rename(from: &Path, to: &Path) -> Result<()> {
    fs::rename(from, to).with_context(|| format!("cannot create {}", to.display()))
}

/// Removes a file or a whole directory, if there is one.
pub fn remove(path: &Path) -> Result<()> {
    match path.symlink_metadata() {
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(_) => Ok(()),
    }
    .with_context(|| format!("cannot remove {}", path.display()))
}

/// The entries of a directory, sorted.
pub fn list(dir: &Path) -> Result<Vec<PathBuf>> {
    let mut paths = fs::read_dir(dir)
        .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>, _>>())
        .with_context(|| format!("cannot list {}", dir.display()))?;
    paths.sort();
    Ok(paths)
}

/// Waits for the lock on `dir`, which is made if need be. Dropping the file releases it.
pub fn lock(dir: &Path) -> Result<File> {
    create_dir(dir)?;
    let context = || format!("cannot lock {}", dir.display());
    let file = File::create(dir.join("lock")).with_context(context)?;
    match file.try_lock() {
        Ok(()) => {}
        Err(TryLockError::WouldBlock) => {
            report::say(format_args!("waiting for another build in {}", dir.display()));
            file.lock().with_context(context)?;
        }
        Err(TryLockError::Error(error)) => return Err(error).with_context(context),
    }
    Ok(file)
}

/// Has `fill` make the directory `dir` unless it exists, holding the lock on `guard`.
/// The directory appears whole or not at all.
pub fn make_once(dir: &Path, guard: &Path, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    if dir.exists() {
        return Ok(());
    }
    let _lock = lock(guard)?;
    if dir.exists() {
        return Ok(());
    }
    let partial = dir.with_added_extension("partial");
    remove(&partial)?;
    create_dir(&partial)?;
    fill(&partial)?;
    rename(&partial, dir)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    #[test]
    fn an_equal_file_is_left_alone() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("new/file");
        update(&path, "one").unwrap();
        let inode = path.metadata().unwrap().ino();
        update(&path, "one").unwrap();
        assert_eq!(path.metadata().unwrap().ino(), inode);
        update(&path, "two").unwrap();
        assert!(holds(&path, "two"));
    }

    #[test]
    fn a_failed_attempt_leaves_nothing_in_the_result() {
        let cache = tempfile::tempdir().unwrap();
        let dir = cache.path().join("lua5.4");
        let failed = make_once(&dir, cache.path(), |partial| {
            update(&partial.join("half"), "")?;
            anyhow::bail!("interrupted")
        });
        assert!(failed.is_err() && !dir.exists());

        make_once(&dir, cache.path(), |partial| update(&partial.join("whole"), "")).unwrap();
        make_once(&dir, cache.path(), |_| anyhow::bail!("made twice")).unwrap();
        assert_eq!(list(&dir).unwrap(), [dir.join("whole")]);
    }
}
