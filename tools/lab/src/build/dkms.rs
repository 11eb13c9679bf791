//! The source trees from which DKMS builds the modules, with no Rust and no network.
//!
//! A tree has a directory for a host's C, and one for each hosted module's stub and Rust object:
//!
//! ```text
//! wappa-1.2.3/                wappa.ko
//! wappa-fs-1.2.3-1.2.3/       wappafs_1_2_3.ko, ...
//! wappa-sched-1.2.3/          wappa_sched.ko
//! wappa-policies-1.2.3-1.2.3/ wfq_1_2_3.ko, ...
//! ```
//!
//! DKMS installs one version of each name. That suits the hosts, of which a kernel can load only
//! one. The other trees and their modules have the version in their names, so releases can stand
//! side by side, and be loaded side by side with their signatures intact. Those trees build the
//! host too, but only for its symbols.
//!
//! When DKMS's own hook fails to build a module, it fails the kernel's package. So beneath dpkg the
//! trees opt out of that hook, and `packaging/dkms.hook.sh` builds them.

use std::fmt::Write;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::module::{KernelHost, stub_kbuild};
use super::{HostedCrate, rust_object};
use crate::{Arch, Lab, Series, files};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const ADMITTED: &str = "/var/lib/wappa/admitted";

/// A host's module, and what the modules on it have in common.
struct Family {
    host: KernelHost,
    /// What DKMS calls the host's tree, and that of the hosted modules.
    trees: [&'static str; 2],
    /// What the kernel puts before a name when it asks for the module, if it ever does.
    alias_prefix: Option<&'static str>,
    /// Lines of `dkms.conf` that name the kernels that the host was written for. On another,
    /// even a host that compiles may break a rule that has changed.
    kernels: &'static str,
    /// Whether `wappa doctor --test-kernel` can add to those.
    admits_kernels: bool,
    /// Whether BPF programs call into the host.
    needs_btf: bool,
}

const FILE_SYSTEMS: Family = Family {
    host: super::KERNEL,
    trees: ["wappa", "wappa-fs"],
    alias_prefix: Some("fs-"),
    kernels: r"BUILD_EXCLUSIVE_KERNEL='^(6\.12|7\.2|7\.3)([^0-9]|$)'",
    admits_kernels: true,
    needs_btf: false,
};

const POLICIES: Family = Family {
    host: super::policy::KERNEL,
    trees: ["wappa-sched", "wappa-policies"],
    alias_prefix: None,
    kernels: "BUILD_EXCLUSIVE_KERNEL='^7\\.3([^0-9]|$)'\n\
              BUILD_EXCLUSIVE_CONFIG=CONFIG_SCHED_CLASS_EXT",
    admits_kernels: false,
    needs_btf: true,
};

/// While this file exists, DKMS builds this release's file systems for a series that is untested.
pub fn admission_file(series: Series) -> PathBuf {
    format!("{ADMITTED}/{VERSION}/{series}").into()
}

/// Whether the kernel host has been tested on `series`, by its makers or on this machine.
pub fn is_admitted(series: Series) -> bool {
    Series::TESTED.contains(&series) || admission_file(series).exists()
}

/// The name that packages give to the module of the crate `name`, in the release `version`.
pub fn packaged_module(name: &str, version: &str) -> String {
    format!("{name}_{version}").replace(|it: char| !it.is_ascii_alphanumeric(), "_")
}

impl Lab {
    /// Lays out the DKMS trees for these crates, as files of two packages.
    ///
    /// Under `hosts` come the hosts' trees, and the aliases by which plain names mean this release.
    /// Under `hosted` comes what can stay when another release is installed.
    pub fn dkms_trees(
        &self,
        file_systems: &[PathBuf],
        policies: &[PathBuf],
        hosts: &Path,
        hosted: &Path,
    ) -> Result<()> {
        let mut aliases = String::new();
        for (family, crate_dirs) in [(FILE_SYSTEMS, file_systems), (POLICIES, policies)] {
            let name = family.trees[0];
            let tree = self.start_tree(&family, hosts, name)?;
            family.describe(&tree, name, &[family.host.module.to_owned()])?;

            let name = format!("{}-{VERSION}", family.trees[1]);
            let (tree, mut modules) = (self.start_tree(&family, hosted, &name)?, Vec::new());
            for crate_dir in crate_dirs {
                let krate = HostedCrate::at(crate_dir)?;
                let module = packaged_module(&krate.name, VERSION);
                let dir = tree.join(&module);
                copy_files(&self.source.join(family.host.rust.dir).join("stub"), &dir)?;
                files::update(&dir.join("Kbuild"), stub_kbuild(&module, family.host.module))?;
                let object =
                    rust_object::build(self, &krate, &family.host.rust, super::Flavor::Any)?;
                files::update(&dir.join("rust.bin"), object)?;
                for prefix in [""].into_iter().chain(family.alias_prefix) {
                    writeln!(aliases, "alias {prefix}{} {module}", krate.name)?;
                }
                modules.push(module);
            }
            family.describe(&tree, &name, &modules)?;
        }
        files::update(&hosts.join("usr/lib/modprobe.d/wappa.conf"), aliases)
    }

    /// Begins the tree `name` with the host's sources, and returns its path.
    fn start_tree(&self, family: &Family, root: &Path, name: &str) -> Result<PathBuf> {
        let tree = root.join(format!("usr/src/{name}-{VERSION}"));
        let dir = tree.join(family.host.module);
        copy_files(&self.source.join(family.host.rust.dir).join("module"), &dir)?;

        // By this the tools tell that the loaded host is not the installed one.
        let stamp = format!("#include <linux/module.h>\n\nMODULE_VERSION(\"{VERSION}\");\n");
        files::update(&dir.join("version.c"), stamp)?;
        let mut kbuild = files::read(&dir.join("Kbuild"))?;
        kbuild.extend(format!("\n{}-y += version.o\n", family.host.module).bytes());
        files::update(&dir.join("Kbuild"), kbuild)?;
        Ok(tree)
    }
}

impl Family {
    /// Completes a tree, which is to install `modules`.
    fn describe(&self, tree: &Path, name: &str, modules: &[String]) -> Result<()> {
        let hosted = modules.iter().filter(|module| *module != self.host.module);
        let dirs: String = hosted.map(|module| format!(" {module}/")).collect();
        files::update(&tree.join("Kbuild"), format!("obj-m := {}/{dirs}\n", self.host.module))?;

        let btf = if self.needs_btf { "" } else { " CONFIG_DEBUG_INFO_BTF_MODULES=" };
        let mut settings = format!(
            "PACKAGE_NAME={name}\nPACKAGE_VERSION={VERSION}\n\
             [ -n \"$DPKG_MAINTSCRIPT_PACKAGE\" ] || AUTOINSTALL=yes\n\
             BUILD_EXCLUSIVE_ARCH='^({}|{})$'\n{}\n\
             MAKE[0]=\"make -C $kernel_source_dir M=$dkms_tree/{name}/{VERSION}/build modules{btf}\"\n",
            Arch::NATIVE.cpu(),
            Arch::NATIVE.debian(),
            self.kernels
        );
        if self.admits_kernels {
            let file = format!(
                r#"{ADMITTED}/{VERSION}/$(echo "$kernelver" | grep -Eo '^[0-9]+\.[0-9]+')"#
            );
            writeln!(settings, r#"[ ! -f "{file}" ] || BUILD_EXCLUSIVE_KERNEL=."#)?;
        }
        for (index, module) in modules.iter().enumerate() {
            writeln!(settings, "BUILT_MODULE_NAME[{index}]={module}")?;
            writeln!(settings, "BUILT_MODULE_LOCATION[{index}]={module}")?;
            writeln!(settings, "DEST_MODULE_LOCATION[{index}]=/updates/dkms")?;
        }
        files::update(&tree.join("dkms.conf"), settings)
    }
}

fn copy_files(from: &Path, to: &Path) -> Result<()> {
    files::list(from)?.iter().try_for_each(|file| copy(file, to))
}

fn copy(file: &Path, dir: &Path) -> Result<()> {
    files::update(&dir.join(file.file_name().unwrap_or_default()), files::read(file)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dkms_builds_for_exactly_the_tested_series() {
        let tested = Series::TESTED.map(|it| it.to_string().replace('.', r"\.")).join("|");
        assert!(FILE_SYSTEMS.kernels.contains(&format!("^({tested})")));
    }
}
