//! A trace or a report, as a file to append to.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::anyhow;
use wappa::op::trace::{Entry, MAGIC, Sink};

pub(crate) struct TraceFile {
    file: File,
    is_open: AtomicBool,
}

/// The trace of a mount that is being made. It is removed again unless that succeeds.
pub struct NewTrace {
    file: File,
    path: Option<PathBuf>,
}

impl NewTrace {
    /// Makes the file, which must not exist.
    pub fn create(path: &Path) -> anyhow::Result<NewTrace> {
        let file = create(path).map_err(|error| match error.kind() {
            io::ErrorKind::AlreadyExists => anyhow!("{} exists; name a new file", path.display()),
            _ => anyhow!("cannot record to {}: {error}", path.display()),
        })?;
        Ok(NewTrace { file, path: Some(path.into()) })
    }

    /// The file, open for appending.
    pub fn file(&self) -> &File {
        &self.file
    }

    /// Says that the mount has been made.
    pub fn keep(mut self) -> io::Result<File> {
        self.path = None;
        self.file.try_clone()
    }
}

impl Drop for NewTrace {
    fn drop(&mut self) {
        self.path.iter().for_each(|path| drop(fs::remove_file(path)));
    }
}

/// Makes an empty trace that only its owner can read, since it holds all the names that it meets.
pub(crate) fn create(path: &Path) -> io::Result<File> {
    let mut file = File::options().append(true).create_new(true).mode(0o600).open(path)?;
    file.write_all(MAGIC).map(|()| file)
}

/// Appends a line for people, if that can be done.
pub(crate) fn note(mut file: &File, text: &str) {
    let _ = file.write_all(&Entry::Note(text).framed().unwrap_or_default());
}

impl TraceFile {
    pub fn new(file: impl Into<File>) -> Arc<TraceFile> {
        Arc::new(TraceFile { file: file.into(), is_open: true.into() })
    }

    pub fn close(&self) {
        self.is_open.store(false, Relaxed);
    }
}

impl Sink for TraceFile {
    fn is_open(&self) -> bool {
        self.is_open.load(Relaxed)
    }

    fn append(&self, bytes: &[u8]) {
        if let Err(error) = (&self.file).write_all(bytes) {
            log::error!("the trace ends here: {error}");
            self.close();
        }
    }

    fn abandon(&self) {
        log::error!("the trace ends here, for want of memory");
        self.close();
    }
}
