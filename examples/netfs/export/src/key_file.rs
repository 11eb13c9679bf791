//! The server's key file.

use std::env;
use std::fs::{DirBuilder, File, Metadata};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use netfs::channel::Key;
use tempfile::NamedTempFile;

/// The same limit that a host applies to a client's key file.
const MAX_FILE_BYTES: u64 = 4096;

pub fn usual_path() -> Result<PathBuf> {
    let settings = env::var_os("XDG_CONFIG_HOME").map(PathBuf::from).filter(|it| it.is_absolute());
    let settings = settings.or_else(|| Some(env::home_dir()?.join(".config")));
    Ok(settings.context("there is no home directory; give --keyfile")?.join("wappa/netfs.key"))
}

pub fn read_or_make(path: &Path) -> Result<Key> {
    let shown = path.display();
    if path.symlink_metadata().is_err_and(|error| error.kind() == ErrorKind::NotFound) {
        make(path).with_context(|| format!("cannot make the key file {shown}"))?;
    }
    let (text, file) = read(path).with_context(|| format!("cannot read the key file {shown}"))?;
    // Another user who owns the file could have chosen the key.
    ensure!(
        [0, rustix::process::geteuid().as_raw()].contains(&file.uid()),
        "the key file {shown} belongs to another user; give a --keyfile of your own"
    );
    ensure!(
        file.mode() & 0o077 == 0,
        "other users have access to the key file {shown}; run `chmod 600` on it, or remove it to \
         get a new key"
    );
    Key::parse(&text).with_context(|| {
        format!("the key file {shown} does not hold 64 hexadecimal digits; give another --keyfile")
    })
}

fn read(path: &Path) -> io::Result<(Vec<u8>, Metadata)> {
    let (file, mut text) = (File::open(path)?, Vec::new());
    (&file).take(MAX_FILE_BYTES).read_to_end(&mut text)?;
    Ok((text, file.metadata()?))
}

/// Writes a new key to a private temporary file, and gives that its name only when it is complete.
fn make(path: &Path) -> io::Result<()> {
    let dir = path::absolute(path)?.with_file_name("");
    DirBuilder::new().recursive(true).mode(0o700).create(&dir)?;
    let mut file = NamedTempFile::new_in(&dir)?;
    writeln!(file, "{}", hex::encode(Key::random().0))?;
    file.as_file().sync_all()?;
    match file.persist_noclobber(path) {
        Err(lost) if lost.error.kind() != ErrorKind::AlreadyExists => Err(lost.error),
        // If another server created the file first, its key is used.
        _ => File::open(dir)?.sync_all(),
    }
}
