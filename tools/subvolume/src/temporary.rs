//! Subvolumes that a command needs only while it runs.
//!
//! Each is locked by its command. So the next command in the same directory can tell one that a
//! killed command has left, and deletes it.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use wappa_os::report;

use crate::{calls, staging};

const PREFIX: &str = ".wappa-temporary-";

/// It is deleted when this is dropped.
pub struct Temporary {
    pub path: PathBuf,
    lock: Option<File>,
}

impl Temporary {
    /// Makes one in `dir`, by giving its path to `make`.
    pub fn new(dir: &Path, make: impl FnOnce(&Path) -> Result<()>) -> Result<Temporary> {
        delete_abandoned(dir)?;
        // No other command can take it for abandoned until it has this name, and then it is locked.
        let new = dir.join(unique_name(".wappa-new-"));
        make(&new)?;
        let lock = Some(File::open(&new)?);
        let mut temporary = Temporary { path: new, lock };
        temporary.lock.iter().try_for_each(File::lock)?;
        temporary.rename(PREFIX).map(|()| temporary)
    }

    /// Gives it a name with this prefix, under which it stays.
    pub fn keep(mut self, prefix: &str) -> Result<PathBuf> {
        self.rename(prefix)?;
        self.lock = None;
        Ok(self.path.clone())
    }

    fn rename(&mut self, prefix: &str) -> Result<()> {
        let path = self.path.with_file_name(unique_name(prefix));
        fs::rename(&self.path, &path)
            .with_context(|| format!("cannot rename {}", self.path.display()))?;
        self.path = path;
        Ok(())
    }
}

impl Drop for Temporary {
    fn drop(&mut self) {
        if let Some(Err(error)) = self.lock.is_some().then(|| calls::delete(&self.path)) {
            report::say(format!("cannot delete {}: {error:#}", self.path.display()));
        }
    }
}

pub fn unique_name(prefix: &str) -> String {
    let seconds = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    format!("{prefix}{seconds}-{:08x}", fastrand::u32(..))
}

/// Also deletes the staging directories that killed commands have left.
pub fn delete_abandoned(dir: &Path) -> Result<()> {
    for entry in fs::read_dir(dir).with_context(|| format!("cannot list {}", dir.display()))? {
        let entry = entry?;
        let has =
            |prefix: &str| entry.file_name().as_encoded_bytes().starts_with(prefix.as_bytes());
        if (has(PREFIX) || has(staging::PREFIX))
            && entry.file_type()?.is_dir()
            && File::open(entry.path()).is_ok_and(|it| it.try_lock().is_ok())
        {
            // It may be another user's.
            let _ = match has(PREFIX) {
                true => calls::delete(&entry.path()),
                false => staging::delete(dir, entry.file_name().as_ref()),
            };
        }
    }
    Ok(())
}
