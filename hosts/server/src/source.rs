//! The source of a mount that is no device: backing directories, a path, or an address.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{self, Path, PathBuf};
use std::{fs, io};

use anyhow::{Result, bail, ensure};

/// The canonical paths of the at most `limit` directories that a source names. A list has colons.
pub fn directories(source: &Path, limit: usize) -> Result<Vec<PathBuf>> {
    let parts = source.as_os_str().as_bytes().split(|&byte| byte == b':' && limit > 1);
    ensure!(parts.clone().count() <= limit, "a mount takes at most {limit} directories");
    let find = |part: &[u8]| {
        let dir = Path::new(OsStr::from_bytes(part));
        match fs::canonicalize(dir) {
            Ok(found) if found.is_dir() => Ok(found),
            Ok(_) => {
                bail!("{} is not a directory; this file system is built on one", dir.display())
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                bail!("{dir:?} does not exist; name the directory to build on")
            }
            Err(error) => bail!("cannot use {}: {error}", dir.display()),
        }
    };
    parts.map(find).collect()
}

/// The source as a server sees it, which runs in `/`. What names no file stays as it is.
pub fn absolute(source: &Path, directories: &[PathBuf]) -> Result<PathBuf> {
    if !directories.is_empty() {
        let paths: Vec<_> = directories.iter().map(|dir| dir.as_os_str()).collect();
        return Ok(paths.join(OsStr::new(":")).into());
    }
    let is_path = source.starts_with(".") || source.starts_with("..");
    Ok(if is_path || source != "none" && source.exists() {
        path::absolute(source)?
    } else {
        source.into()
    })
}
