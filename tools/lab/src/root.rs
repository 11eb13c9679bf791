//! The guest's root, and the source tarballs that come from the same archive.
//!
//! The cache holds:
//!
//! ```text
//! tree/          Debian as a directory. It only grows, and modules are compiled in it.
//! images/KEY/    The tree packed for QEMU. KEY follows the package list; the files never change.
//!     layer-KEY/ Further packages that some run asked for, to lay over that image.
//!     linux-X.Y-ARCH/  A further kernel that some run asked for.
//!     installed-KEY/   One of this machine's kernels.
//!     root-ARCH/ The same packages for another architecture.
//! sources/NAME/  One tarball.
//! ```
//!
//! Each directory gets its name only when it is complete, and the cache's lock covers every
//! change. An interrupted installation leaves no image, so the next run takes it up again.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use wappa_os::report;

use crate::privilege::as_root;
use crate::{Arch, InstalledKernel, Kernel, Lab, Series, apt, files, tool};

/// A script, after the functions that it shares with others.
macro_rules! with_images {
    ($script:literal) => {
        concat!(
            include_str!("../scripts/images.sh"),
            include_str!("../scripts/packages.sh"),
            include_str!($script)
        )
    };
}

const SUITE: &str = "trixie";
const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";
const PACKAGES: &str = include_str!("../scripts/packages.txt");
const DPKG_SETTINGS: &str = include_str!("../scripts/dpkg.cfg");
const ENTER: &str = include_str!("../scripts/enter.sh");
const INSTALL: &str = include_str!("../scripts/install.sh");
const PACK: &str = with_images!("../scripts/pack.sh");
const LAYER: &str = with_images!("../scripts/layer.sh");
const FOREIGN_ROOT: &str = with_images!("../scripts/root.sh");
const KERNEL: &str = with_images!("../scripts/kernel.sh");
const INSTALLED: &str = with_images!("../scripts/installed.sh");
const FETCH: &str = include_str!("../scripts/fetch.sh");

/// An image takes a gigabyte. Keeping two lets a user go back and forth between two branches.
const IMAGES_KEPT: usize = 2;

/// What QEMU needs to boot one kernel.
pub(crate) struct BootFiles {
    pub release: String,
    pub vmlinux: PathBuf,
    pub initrd: PathBuf,
    pub root_image: PathBuf,
    /// An image of the kernel's modules, unless they are in the root.
    pub modules: Option<PathBuf>,
}

impl BootFiles {
    fn at(kernel_dir: &Path, root_dir: &Path) -> Result<Self> {
        Ok(Self {
            release: release_in(kernel_dir)?,
            modules: Some(kernel_dir.join("layer.img")).filter(|it| it.exists()),
            vmlinux: kernel_dir.join("vmlinux"),
            initrd: kernel_dir.join("initrd"),
            root_image: root_dir.join("root.img"),
        })
    }
}

impl Lab {
    /// The `.tar.xz` in Debian's linux-source package. Guests see it at the same path.
    pub fn linux_source(&self) -> Result<PathBuf> {
        self.tarball("linux-source")
    }

    /// The `.tar.gz` of a small, real C project: bzip2. Guests see it at the same path.
    pub fn sample_source(&self) -> Result<PathBuf> {
        self.tarball("bzip2")
    }

    pub(crate) fn sources_dir(&self) -> PathBuf {
        self.cache.join("sources")
    }

    pub(crate) fn boot_files(&self, kernel: Kernel) -> Result<BootFiles> {
        let image = self.image()?;
        let series = match kernel {
            Kernel::Of(series) => series,
            usual => series_in(&image.join(usual.to_string()))?,
        };
        let dir = self.kernel_of(&image, series)?;
        let root = if self.arch.is_native() { image } else { self.foreign_root(&image)? };
        BootFiles::at(&dir, &root)
    }

    pub(crate) fn installed_boot_files(&self, kernel: &InstalledKernel) -> Result<BootFiles> {
        let (image, release) = (self.image()?, &kernel.release);
        let dir = image.join(format!("installed-{}", kernel.id()?));
        files::make_once(&dir, &self.cache, |partial| {
            report::say(format_args!("packing Linux {release} for the guest"));
            kernel.copy_to(&partial.join("files"))?;
            self.run_script("installed", INSTALLED, partial, &[release])
                .with_context(|| format!("cannot pack Linux {release}"))
        })?;
        BootFiles::at(&dir, &image)
    }

    /// Whether modules can be built for the kernel. Debian keeps older kernels longer than their
    /// headers.
    pub(crate) fn has_headers(&self, kernel: Kernel) -> Result<bool> {
        let release = self.boot_files(kernel)?.release;
        Ok(self.tree().join(format!("usr/src/linux-headers-{release}")).exists())
    }

    /// The directory with the boot files of a kernel of `series`, which is installed if need be.
    fn kernel_of(&self, image: &Path, series: Series) -> Result<PathBuf> {
        for usual in Kernel::ALL.map(|kernel| image.join(kernel.to_string())) {
            if self.arch == Arch::NATIVE && series_in(&usual)? == series {
                return Ok(usual);
            }
        }
        let dir = image.join(format!("linux-{series}-{}", self.arch));
        files::make_once(&dir, &self.cache, |partial| {
            report::say(format_args!("downloading Linux {series} for {}", self.arch));
            self.run_script(
                "kernel",
                KERNEL,
                partial,
                &[&series.to_string(), &self.arch.to_string(), self.arch.cpu()],
            )
            .with_context(|| format!("cannot add Linux {series} to the guest"))
        })?;
        Ok(dir)
    }

    fn foreign_root(&self, image: &Path) -> Result<PathBuf> {
        let arch = self.arch.debian();
        let dir = image.join(format!("root-{arch}"));
        files::make_once(&dir, &self.cache, |partial| {
            report::say(format_args!("making the guest for {arch}; this happens once"));
            self.run_script("root", FOREIGN_ROOT, partial, &[&[arch], &packages()[..]].concat())
                .with_context(|| format!("cannot make the guest for {arch}"))
        })?;
        Ok(dir)
    }

    /// An image of the files that `packages` add to the root, unless there are no packages.
    pub(crate) fn layer(&self, packages: &[String]) -> Result<Option<PathBuf>> {
        if packages.is_empty() {
            return Ok(None);
        }
        let packages: Vec<_> = packages.iter().map(String::as_str).collect();
        let args = [&[self.arch.debian()], &packages[..]].concat();
        let dir = self.image()?.join(format!("layer-{}", files::digest((&args, LAYER))));
        files::make_once(&dir, &self.cache, |partial| {
            let names = packages.join(", ");
            report::say(format_args!("downloading {names}"));
            self.run_script("layer", LAYER, partial, &args)
                .with_context(|| format!("cannot add {names} to the guest"))
        })?;
        Ok(Some(dir.join("layer.img")))
    }

    /// A command that runs the arguments added to it in the tree, with `dir` at `/mnt`.
    pub(crate) fn in_tree(&self, dir: &Path) -> Result<Command> {
        let mut command = as_root("unshare")?;
        command.args(["--mount", "sh", "-c", ENTER, "enter"]).arg(self.tree()).arg(dir);
        Ok(command)
    }

    pub(crate) fn tree(&self) -> PathBuf {
        self.cache.join("tree")
    }

    fn run_script(&self, name: &str, script: &str, dir: &Path, args: &[&str]) -> Result<()> {
        let mut command = self.in_tree(dir)?;
        command.args(["sh", "-c", script, name]).args(args);
        tool::run_logged(&mut command, &self.cache.join(format!("{name}.log")))
    }

    fn image(&self) -> Result<PathBuf> {
        let (packages, images) = (packages(), self.cache.join("images"));
        let image = images.join(files::digest((&packages, PACK)));
        files::make_once(&image, &self.cache, |partial| {
            if !self.tree().exists() {
                report::say(format_args!(
                    "making the guest in {}; this happens once and takes a few minutes",
                    self.cache.display()
                ));
                self.bootstrap().context("cannot make the guest's Debian tree")?;
            }
            report::say("installing the guest's packages and kernels");
            self.run_script("install", INSTALL, partial, &[&[SUITE], &packages[..]].concat())
                .context("cannot install the guest's packages")?;
            report::say("packing the guest's root");
            self.run_script("pack", PACK, partial, &[]).context("cannot pack the guest's root")?;
            remove_old_images(&images)
        })?;
        Ok(image)
    }

    fn bootstrap(&self) -> Result<()> {
        // This gives the usual advice if mmdebstrap is missing.
        tool::output(Command::new("mmdebstrap").arg("--version"))?;
        let partial = self.tree().with_extension("partial");
        tool::output(as_root("rm")?.args(["-rf", "--one-file-system"]).arg(&partial))?;

        let (dpkg_settings, apt_settings) =
            (self.cache.join("dpkg.cfg"), self.cache.join("apt.conf"));
        files::update(&dpkg_settings, DPKG_SETTINGS)?;
        files::update(&apt_settings, apt::proxy_settings() + "Acquire::Languages \"none\";\n")?;

        let mut command = as_root("mmdebstrap")?;
        command.args([
            "--mode=root",
            // Mounting would take a mount namespace, which keeps all the machine's volumes in use.
            "--skip=chroot/mount",
            "--variant=apt",
            "--keyring",
            KEYRING,
        ]);
        command.arg("--dpkgopt").arg(dpkg_settings).arg("--aptopt").arg(apt_settings);
        command.arg(SUITE).arg(&partial).args(apt::mirror());
        tool::run_logged(&mut command, &self.cache.join("bootstrap.log"))?;
        files::rename(&partial, &self.tree())
    }

    fn tarball(&self, package: &str) -> Result<PathBuf> {
        self.image()?;
        let dir = self.sources_dir().join(package);
        files::make_once(&dir, &self.cache, |partial| {
            report::say(format_args!("downloading {package}"));
            self.run_script("fetch", FETCH, partial, &[package])
                .with_context(|| format!("cannot download {package}"))
        })?;
        let tarball = files::list(&dir)?.pop();
        tarball.with_context(|| format!("{} is empty; remove it and try again", dir.display()))
    }
}

fn packages() -> Vec<&'static str> {
    PACKAGES.lines().filter(|line| !line.is_empty() && !line.starts_with('#')).collect()
}

fn series_in(dir: &Path) -> Result<Series> {
    let release = release_in(dir)?;
    Series::of(&release).with_context(|| format!("{release} is no release of Linux"))
}

fn release_in(dir: &Path) -> Result<String> {
    Ok(String::from_utf8_lossy(&files::read(&dir.join("release"))?).trim().to_owned())
}

/// A guest that runs from a removed image keeps it open, and is not disturbed.
fn remove_old_images(images: &Path) -> Result<()> {
    let mut newest_first = files::list(images)?;
    newest_first.sort_by_key(|image| Reverse(image.metadata().and_then(|it| it.modified()).ok()));
    newest_first.iter().skip(IMAGES_KEPT).try_for_each(|image| files::remove(image))
}
