//! A local directory that lies over the bucket, and outlives a server.
//!
//! It has the files that are open for writing or not yet uploaded, under their own paths. It also
//! has the directories, since a bucket has none that is empty, and the notes of requests whose
//! end is not known.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File, Metadata, TryLockError};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use wappa::{Context, Errno, Failure, Mount, Result, Start, Timestamp};

use crate::bucket::Found;

/// Unlike `/tmp`, it is seldom in memory.
const DEFAULT_PLACE: &str = "/var/tmp";

pub struct Spool {
    dir: PathBuf,
    /// The server that changes the bucket has it locked.
    notes: File,
    next_note: AtomicU64,
}

/// A request that may yet change the bucket.
pub enum Note {
    Upload { path: String, id: String },
    Deletion { path: String, tag: String, moved_to: String },
}

/// Where a note is kept.
pub struct NoteFile(PathBuf);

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
        let notes = dir.join("notes");
        let notes = fs::create_dir_all(&notes).and_then(|()| File::open(notes));
        Ok(Spool { dir, notes: notes.map_err(Errno::from)?, next_note: cx.random().into() })
    }

    /// Removes the spool, unless there has been a failure to upload something in it.
    pub fn close(&self, uploaded: Result<()>) -> Result<()> {
        uploaded.inspect_err(|_| {
            wappa::log::error!("the files that are not uploaded are in {}", self.dir.display())
        })?;
        Ok(fs::remove_dir_all(&self.dir)?)
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.dir.join(format!("files{path}"))
    }

    /// Likewise, and makes the directories above it.
    pub fn prepared_path(&self, path: &str) -> Result<PathBuf> {
        let local = self.path(path);
        local.parent().map(fs::create_dir_all).transpose()?;
        Ok(local)
    }

    /// A place for a download, until it is complete.
    pub fn temporary_path(&self, number: u64) -> PathBuf {
        self.dir.join(number.to_string())
    }

    /// Waits until no other server can change the bucket. After an upgrade, the old one lives on for
    /// a moment.
    pub async fn claim(&self) -> Result<()> {
        loop {
            match self.notes.try_lock() {
                Ok(()) => return Ok(()),
                Err(TryLockError::Error(error)) => return Err(error.into()),
                Err(TryLockError::WouldBlock) => tokio::time::sleep(Duration::from_millis(5)).await,
            }
        }
    }

    pub fn add_note(&self, note: &Note) -> Result<NoteFile> {
        let text = match note {
            Note::Upload { path, id } => format!("upload\0{path}\0{id}\0"),
            Note::Deletion { path, tag, moved_to } => {
                format!("deletion\0{path}\0{tag}\0{moved_to}\0")
            }
        };
        let place = self.dir.join(format!("notes/{}", self.next_note.fetch_add(1, Relaxed)));
        File::create_new(&place)?.write_all(text.as_bytes())?;
        Ok(NoteFile(place))
    }

    pub fn notes(&self) -> Result<Vec<(NoteFile, Note)>> {
        let mut notes = Vec::new();
        for entry in fs::read_dir(self.dir.join("notes"))? {
            let place = entry?.path();
            let bytes = match fs::read(&place) {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                bytes => bytes?,
            };
            let note = match String::from_utf8_lossy(&bytes).split('\0').collect::<Vec<_>>()[..] {
                ["upload", path, id, ""] => Note::Upload { path: path.into(), id: id.into() },
                ["deletion", path, tag, moved_to, ""] => {
                    Note::Deletion { path: path.into(), tag: tag.into(), moved_to: moved_to.into() }
                }
                // No request is sent before its note is whole.
                _ => continue,
            };
            notes.push((NoteFile(place), note));
        }
        Ok(notes)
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

impl NoteFile {
    pub fn age(&self) -> Duration {
        let written = fs::metadata(&self.0).and_then(|it| it.modified());
        written.ok().and_then(|time| time.elapsed().ok()).unwrap_or_default()
    }

    pub fn remove(self) -> Result<()> {
        unless_absent(fs::remove_file(self.0))
    }
}

fn unless_absent(outcome: std::io::Result<()>) -> Result<()> {
    outcome.or_else(
        |error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error.into()) },
    )
}
