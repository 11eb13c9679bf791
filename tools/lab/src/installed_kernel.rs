//! A kernel that is installed on this machine, for a guest to boot.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::{Headers, Series, files, tool};

/// One of this machine's kernels.
#[derive(Clone, Debug)]
pub struct InstalledKernel {
    /// As `uname -r` prints it.
    pub release: String,
    /// The series of that release.
    pub series: Series,
    modules: PathBuf,
    image: PathBuf,
}

impl InstalledKernel {
    /// Finds it by its release, or by the directory of its modules.
    pub fn find(name: &str) -> Result<Self> {
        let dir = Path::new(if name.contains('/') { "." } else { "/lib/modules" }).join(name);
        let modules = dir.canonicalize().ok().filter(|dir| dir.join("modules.order").exists());
        let modules = modules.with_context(|| {
            format!("{} has no kernel's modules; name a release in /lib/modules", dir.display())
        })?;
        let release = modules.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let series = Series::of(&release).with_context(|| format!("{release} is no release"))?;
        // Fedora and Arch keep it beside the modules, and Debian in /boot.
        let in_boot = modules.ancestors().map(|top| top.join(format!("boot/vmlinuz-{release}")));
        let image = [modules.join("vmlinuz")].into_iter().chain(in_boot).find(|it| it.exists());
        let image = image.with_context(|| format!("there is no /boot/vmlinuz-{release}"))?;
        Ok(Self { release, series, modules, image })
    }

    /// Its headers, if they are installed.
    pub fn headers(&self) -> Result<Headers> {
        let dir = self.modules.join("build");
        ensure!(dir.exists(), "Linux {} has no headers here", self.release);
        Ok(Headers::At(dir))
    }

    /// It changes when the kernel is installed again.
    pub(crate) fn id(&self) -> Result<String> {
        Ok(files::digest((&self.modules, self.image.metadata()?.modified()?)))
    }

    /// Lays it out below `root` as a Debian package would.
    pub(crate) fn copy_to(&self, root: &Path) -> Result<()> {
        let image = root.join(format!("boot/vmlinuz-{}", self.release));
        files::update(&image, files::read(&self.image)?)?;
        let modules = root.join("usr/lib/modules");
        std::fs::create_dir_all(&modules)?;
        tool::output(Command::new("cp").arg("-RP").arg(&self.modules).arg(modules)).map(drop)
    }
}
