//! The lab: a stock Debian kernel in QEMU, and the builder of the modules that run in it.
//!
//! Everything starts from a [`Lab`], which makes what a call needs on first use and keeps it:
//!
//! - in the user's cache, a Debian tree with a compiler and two kernels, and the image packed from
//!   it that guests boot;
//! - modules and programs: under a checkout's target directory, or else in the cache too.
//!
//! Any number of processes may use both at once. `docs/guides/lab.md` is the user's view.

mod apt;
mod arch;
mod build;
mod files;
mod installed_kernel;
mod kernel;
mod manifest;
mod privilege;
mod project;
mod root;
mod source;
mod template;
mod tool;
mod vm;

use std::env;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result};

use self::source::Source;

pub use arch::Arch;
pub use build::{Headers, admission_file, is_admitted, packaged_module};
pub use installed_kernel::InstalledKernel;
pub use kernel::{Kernel, Series};
pub use project::{Facts, Kind, Project};
pub use template::{Dependency, Template};
pub use vm::{DiskCache, Payload, VmOptions};

/// The places where the lab finds Wappa's source and keeps what it makes.
#[derive(Clone, Debug)]
pub struct Lab {
    source: PathBuf,
    /// Whether the source never changes.
    is_installed: bool,
    target: PathBuf,
    cache: PathBuf,
    /// That of the guests, and of what is built for them.
    arch: Arch,
}

impl Lab {
    /// Finds those places, heeding `WAPPA_CACHE` and, in a checkout, `CARGO_TARGET_DIR`.
    pub fn new() -> Result<Self> {
        let cache = path_from_env("WAPPA_CACHE")
            .or_else(|| Some(path_from_env("XDG_CACHE_HOME")?.join("wappa")))
            .or_else(|| Some(env::home_dir()?.join(".cache/wappa")))
            .context("there is no home directory to keep the guest in; set WAPPA_CACHE")?;
        let (cache, arch) = (path::absolute(cache)?, Arch::NATIVE);
        Ok(match source::find(&cache)? {
            Source::Checkout(source) => {
                let target = path_from_env("CARGO_TARGET_DIR").unwrap_or(source.join("target"));
                Self { source, is_installed: false, target: path::absolute(target)?, cache, arch }
            }
            Source::Installed(source) => {
                let target = cache.join("builds").join(files::digest(&source));
                Self { source, is_installed: true, target, cache, arch }
            }
        })
    }

    /// The same lab, for guests of another architecture.
    pub fn for_arch(&self, arch: Arch) -> Self {
        Self { arch, ..self.clone() }
    }

    /// The architecture of its guests.
    pub fn arch(&self) -> Arch {
        self.arch
    }

    /// The top of Wappa's source tree.
    pub fn source_dir(&self) -> &Path {
        &self.source
    }
}

fn path_from_env(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}
