//! A trace or a report, as a file to append to.

use std::fs::{self, File};
use std::io::{self, BufReader, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::anyhow;
use wappa::op::trace::{Entry, FRAME_BYTES, MAGIC, Sink};

/// The [`Sink`] through which a server appends entries.
pub struct TraceFile {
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

    /// Keeps the file, once the mount has succeeded.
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
pub fn create(path: &Path) -> io::Result<File> {
    let mut file = File::options().append(true).create_new(true).mode(0o600).open(path)?;
    file.write_all(MAGIC).map(|()| file)
}

/// Appends a note for human readers, and ignores errors.
pub fn note(mut file: &File, text: &str) {
    let _ = file.write_all(&Entry::Note(text).framed().unwrap_or_default());
}

/// Truncates the entry that a dead server was writing, which would make all later ones unreadable.
pub fn cut_torn_entry(file: &File) {
    let cut = || -> io::Result<()> {
        let mut reader = BufReader::new(File::open(crate::process::fd_path(file))?);
        let (len, mut whole, mut frame) = (file.metadata()?.len(), 0, [0; FRAME_BYTES]);
        let mut end = MAGIC.len() as u64;
        reader.seek_relative(end as i64)?;
        while end <= len {
            whole = end;
            if reader.read_exact(&mut frame).is_err() {
                break;
            }
            end += FRAME_BYTES as u64 + u64::from(Entry::length(frame));
            reader.seek_relative(Entry::length(frame).into())?;
        }
        if whole < len { file.set_len(whole) } else { Ok(()) }
    };
    cut().unwrap_or_else(|error| log::warn!("cannot check the end of a trace: {error}"));
}

impl TraceFile {
    /// Appends to `file`, which [`create`] has made.
    pub fn new(file: impl Into<File>) -> Arc<TraceFile> {
        Arc::new(TraceFile { file: file.into(), is_open: true.into() })
    }

    /// Ends the recording.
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
