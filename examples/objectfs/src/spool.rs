//! A local directory that lies over the bucket, and outlives a server.
//!
//! It has the files that are open for writing or not yet uploaded, under their own paths. It also
//! has the directories, since a bucket has none that is empty.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File, Metadata};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use wappa::{Context, Errno, Failure, Mount, Result, Start, Timestamp};

use crate::bucket::Found;

const MARK: &str = "changing.";

/// Unlike `/tmp`, it is seldom in memory.
const DEFAULT_PLACE: &str = "/var/tmp";

pub struct Spool(PathBuf);

fn found(metadata: &Metadata) -> Found {
    let modified = Timestamp::from_parts(metadata.mtime(), 0);
    if metadata.is_dir() {
        Found::Directory
    } else {
        Found::File { size: metadata.len(), modified }
    }
}

impl Spool {
    pub fn open(cx: &Context, mount: &Mount) -> Result<Spool, Failure> {
        // A mount in the foreground has no id, and no successor either.
        let id = if mount.id == 0 { cx.random() } else { mount.id };
        let place = Path::new(mount.options.get("spool").unwrap_or(DEFAULT_PLACE));
        if place.is_relative() {
            return Err(Failure::new(Errno::EINVAL, "give spool= an absolute path"));
        }
        let dir = place.join(format!("objectfs-{id:016x}"));
        if mount.start == Start::Mounting {
            let made = DirBuilder::new()
                .mode(0o700)
                .create(&dir)
                .and_then(|()| fs::create_dir(dir.join("files")));
            let advice =
                |error| format!("cannot write to {}: {error}; give -o spool=DIR", place.display());
            made.map_err(|error| Failure::new(Errno::EIO, advice(error)))?;
        }
        Ok(Spool(dir))
    }

    /// Removes the spool, unless there has been a failure to upload something in it.
    pub fn close(&self, uploaded: Result<()>) -> Result<()> {
        uploaded.inspect_err(|_| {
            wappa::log::error!("the files that are not uploaded are in {}", self.0.display())
        })?;
        Ok(fs::remove_dir_all(&self.0)?)
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.0.join(format!("files{path}"))
    }

    /// Likewise, and makes the directories above it.
    pub fn prepared_path(&self, path: &str) -> Result<PathBuf> {
        let local = self.path(path);
        local.parent().map(fs::create_dir_all).transpose()?;
        Ok(local)
    }

    /// A place for a download, until it is complete.
    pub fn temporary_path(&self, number: u64) -> PathBuf {
        self.0.join(number.to_string())
    }

    /// Notes that a change of the bucket is under way, until the result is dropped.
    pub fn mark_change(&self, number: u64) -> Result<Mark> {
        let path = self.0.join(format!("{MARK}{number}"));
        Ok(File::create(&path).map(|_| Mark(path))?)
    }

    /// When a server has last found that its predecessor had ended during a change.
    pub fn last_interruption(&self) -> Result<Option<SystemTime>> {
        let stamp = self.0.join("interrupted");
        for entry in fs::read_dir(&self.0)? {
            let entry = entry?;
            if entry.file_name().to_string_lossy().starts_with(MARK) {
                File::create(&stamp)?.set_modified(SystemTime::now())?;
                unless_absent(fs::remove_file(entry.path()))?;
            }
        }
        Ok(fs::metadata(stamp).and_then(|it| it.modified()).ok())
    }

    pub fn find(&self, path: &str) -> Option<Found> {
        fs::metadata(self.path(path)).ok().as_ref().map(found)
    }

    pub fn list(&self, dir: &str) -> Result<BTreeMap<String, Found>> {
        let entries = match fs::read_dir(self.path(dir)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(BTreeMap::new()),
            entries => entries?,
        };
        let describe = |it: fs::DirEntry| {
            Some((it.file_name().into_string().ok()?, found(&it.metadata().ok()?)))
        };
        Ok(entries.flatten().filter_map(describe).collect())
    }

    /// The paths of all files below a directory, whose own ends in a slash.
    pub fn files(&self, dir: &str) -> Result<Vec<String>> {
        let mut files = Vec::new();
        for (name, found) in self.list(dir)? {
            match found {
                Found::Directory => files.extend(self.files(&format!("{dir}{name}/"))?),
                Found::File { .. } => files.push(format!("{dir}{name}")),
            }
        }
        Ok(files)
    }

    pub fn create(&self, path: &str) -> Result<()> {
        Ok(File::create_new(self.prepared_path(path)?).map(drop)?)
    }

    pub fn make_directory(&self, path: &str) -> Result<()> {
        Ok(fs::create_dir(self.prepared_path(path)?)?)
    }

    /// The directory above stays, even if the bucket has nothing in it any more.
    pub fn remove_directory(&self, path: &str) -> Result<()> {
        unless_absent(fs::remove_dir(self.prepared_path(path)?))
    }

    /// Likewise.
    pub fn remove(&self, path: &str) -> Result<()> {
        unless_absent(fs::remove_file(self.prepared_path(path)?))
    }
}

pub struct Mark(PathBuf);

impl Drop for Mark {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

fn unless_absent(outcome: std::io::Result<()>) -> Result<()> {
    outcome.or_else(
        |error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error.into()) },
    )
}
