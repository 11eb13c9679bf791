//! `wappa new`, `build` and `test`. `docs/guides/projects.md` is the user's view.

pub mod build;
pub mod new;
pub mod test;

use std::env;
use std::path::{Path, PathBuf};

use anyhow::Result;
use wappa_lab::{Lab, Project};

/// The server program of the crate in `dir`. The guest has no Rust, and takes the last build.
pub fn server(dir: &Path) -> Result<PathBuf> {
    if env::var_os("WAPPA_VM").is_some() {
        return Project::around(dir)?.last_server();
    }
    Lab::new()?.server_program(dir)
}

/// For the path of a project, the module that was last built there for the running kernel. A bare
/// name stays that of an installed module, even if a directory has it too.
pub fn module_or_name(given: &Path) -> Result<PathBuf> {
    if given.file_name() == Some(given.as_os_str()) || !given.is_dir() {
        return Ok(given.to_owned());
    }
    Project::around(given)?.last_module(&rustix::system::uname().release().to_string_lossy())
}
