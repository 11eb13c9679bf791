//! The kernel for which a module is made, and how make is run for it.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::Flavor;
use crate::{Arch, Kernel, Lab, files};

/// The kernel to build a module for.
#[derive(Clone, Debug)]
pub enum Headers {
    /// One of the guest's, with the guest's compiler.
    Guest(Kernel),
    /// The one whose build directory this is, such as `/lib/modules/RELEASE/build`, with this
    /// machine's compiler.
    At(PathBuf),
}

impl From<Kernel> for Headers {
    fn from(kernel: Kernel) -> Self {
        Self::Guest(kernel)
    }
}

impl Headers {
    /// The kernel's release, as `uname -r` prints it.
    pub(crate) fn release(&self, lab: &Lab) -> Result<String> {
        match self {
            Self::Guest(kernel) => Ok(lab.boot_files(*kernel)?.release),
            Self::At(dir) => {
                let line = generated(dir, "utsrelease.h")?;
                let release = line.split('"').nth(1).filter(|it| !it.contains('/'));
                release.map(String::from).with_context(|| no_headers(dir))
            }
        }
    }

    /// Fails, with the reason, if no module can be made for this kernel.
    pub fn require_usable(&self, lab: &Lab) -> Result<()> {
        ensure!(lab.arch != Arch::Arm64Pages16k, "the kernel host needs pages of 4 KiB");
        if let Self::Guest(kernel) = self {
            ensure!(lab.has_headers(*kernel)?, "Debian has no headers for Linux {kernel}");
        }
        Ok(())
    }

    pub(super) fn flavor(&self) -> Result<Flavor> {
        let Self::At(dir) = self else { return Ok(Flavor::Any) };
        let has_lockdep = generated(dir, "autoconf.h")?.contains("#define CONFIG_LOCKDEP 1");
        Ok(if has_lockdep { Flavor::Lockdep } else { Flavor::Any })
    }

    /// Names the directory for this kernel's modules. Two kernels may have one release.
    pub(super) fn id(&self, release: &str) -> Result<String> {
        let Self::At(dir) = self else { return Ok(release.to_owned()) };
        let symbols = files::read(&dir.join("Module.symvers")).with_context(|| no_headers(dir))?;
        Ok(format!("{release}-{}", files::digest((symbols, generated(dir, "autoconf.h")?))))
    }

    /// Refuses the name of one of the kernel's own modules, which `modprobe` would take in its place.
    pub(super) fn require_free_name(&self, lab: &Lab, name: &str) -> Result<()> {
        let installed = match self {
            Self::Guest(_) => lab.tree().join("usr/lib/modules").join(self.release(lab)?),
            Self::At(dir) => dir.with_file_name(""),
        };
        let file = format!("/{name}.ko").replace('-', "_");
        for list in ["modules.order", "modules.builtin"] {
            let paths = std::fs::read_to_string(installed.join(list)).unwrap_or_default();
            ensure!(
                !paths.replace('-', "_").lines().any(|path| path.ends_with(&file)),
                "Linux has a module called {name} already; rename the package"
            );
        }
        Ok(())
    }

    pub(super) fn require_sched_ext(&self) -> Result<()> {
        match self {
            Self::Guest(kernel) => ensure!(
                kernel.has_sched_ext(),
                "the {kernel} kernel has no sched_ext that schedulers can use; use --kernel latest"
            ),
            Self::At(dir) => ensure!(
                generated(dir, "autoconf.h")?.contains("#define CONFIG_SCHED_CLASS_EXT 1"),
                "the kernel in {} has no sched_ext, which schedulers need; name another",
                dir.display()
            ),
        }
        Ok(())
    }

    /// make, in the kernel's build directory, and the path at which that finds `modules`.
    pub(super) fn make(&self, lab: &Lab, modules: &Path) -> Result<(Command, PathBuf)> {
        match self {
            Self::Guest(_) => {
                self.require_usable(lab)?;
                let mut make = lab.in_tree(modules)?;
                let dir = format!("/usr/lib/modules/{}/build", self.release(lab)?);
                make.args(["make", "--directory", &dir]);
                Ok((make, "/mnt".into()))
            }
            Self::At(dir) => {
                ensure!(
                    !modules.to_string_lossy().contains([' ', ':']),
                    "the kernel cannot build in {}, which has a space or a colon; move it",
                    modules.display()
                );
                let mut make = Command::new("make");
                make.arg("--directory").arg(dir).env_remove("MAKEFLAGS");
                Ok((make, modules.to_owned()))
            }
        }
    }
}

fn generated(dir: &Path, name: &str) -> Result<String> {
    std::fs::read_to_string(dir.join("include/generated").join(name))
        .ok()
        .with_context(|| no_headers(dir))
}

fn no_headers(dir: &Path) -> String {
    format!(
        "{} has no kernel's headers; install linux-headers-RELEASE, and name \
         /lib/modules/RELEASE/build",
        dir.display()
    )
}
