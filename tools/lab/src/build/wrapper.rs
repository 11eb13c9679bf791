//! The generated crates that join a file system or a scheduling policy to a host.
//!
//! Each is a workspace of its own, since the kernel needs its own profile and features.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use toml::Value;

use super::hosted::HostedCrate;
use super::{SERVER_HOST, cargo, versions};
use crate::{Lab, files, manifest};

/// One of Wappa's crates that runs a hosted one.
pub struct Host {
    pub package: &'static str,
    /// From the top of the source tree.
    pub dir: &'static str,
    /// The static that the hosted crate must export.
    pub declaration: &'static str,
    /// Whether each call in the kernel has a budget of steps and stack.
    pub has_budget: bool,
}

/// A program made of a host and a hosted crate.
pub struct Program {
    /// Tells it from the crate's other programs.
    pub kind: &'static str,
    pub host: Host,
    /// The body of `main`, which finds `declaration` and returns an `ExitCode`.
    pub main: &'static str,
    /// The hosted crate's. All others are optimized, and so are built once for all programs.
    pub opt_level: u8,
}

/// Fat LTO leaves one object with only the code that is used.
const MODULE_SETTINGS: &str = r#"
[lib]
path = "root.rs"
crate-type = ["staticlib"]

[profile.release]
panic = "abort"
lto = "fat"
codegen-units = 1
overflow-checks = true
"#;

/// The same as the workspace's, so that their dependencies are built once.
const PROGRAM_SETTINGS: &str = r#"
[profile.release]
debug = "line-tables-only"
overflow-checks = true
"#;

/// wappafs shares no code with its shadow, so whatever runs it has to join the two.
const WAPPAFS_WITH_SHADOW: &str = "static DECLARATION: wappa::Declaration =
    hosted::FILE_SYSTEM.with_shadow::<wappa_shadow::Shadow>();\n";
const CRATES_FOR_SHADOW: [(&str, &str); 2] =
    [("wappa", "api/wappa"), ("wappa-shadow", "fs/shadow")];

/// A generated crate, locked against other builds.
pub struct Wrapper {
    pub dir: PathBuf,
    pub name: String,
    hosted_dir: PathBuf,
    _lock: File,
}

impl HostedCrate {
    pub fn module_wrapper(&self, lab: &Lab, host: &Host) -> Result<Wrapper> {
        let (krate, declaration) = (host.package.replace('-', "_"), host.declaration);
        let mut crates = vec![(host.package, host.dir)];
        let source = if self.is_built_in() && self.name == "wappafs" {
            crates.extend(CRATES_FOR_SHADOW);
            format!("#![no_std]\n{WAPPAFS_WITH_SHADOW}{krate}::module!(DECLARATION);\n")
        } else {
            format!("#![no_std]\n{krate}::module!(hosted::{declaration});\n")
        };
        let mut settings = MODULE_SETTINGS.to_owned();
        // The first holds even if the author takes the attribute out. A refusal names a line by the second.
        if !self.is_built_in() {
            settings +=
                &self.own_profile("rustflags = [\"-Funsafe-code\"]\ndebug = \"line-tables-only\"");
        } else if host.has_budget {
            settings += &self.own_profile("debug = \"line-tables-only\"");
        }
        self.wrap(lab, "module", &crates, &source, |packages, _| {
            format!("cargo-features = [\"profile-rustflags\"]\n{packages}{settings}")
        })
    }

    pub fn program_wrapper(&self, lab: &Lab, program: &Program) -> Result<Wrapper> {
        let Program { kind, host, main, opt_level } = program;
        let source = format!(
            "fn main() -> std::process::ExitCode {{\n    let declaration = &hosted::{};\n    {main}\n}}\n",
            host.declaration
        );
        let own = self.own_profile(&format!("debug = true\nopt-level = {opt_level}"));
        // With the server's crates in each program, their features agree, and they are built once.
        let hosts =
            if host.package == SERVER_HOST.package { &[host][..] } else { &[host, &SERVER_HOST] };
        let crates: Vec<_> = hosts.iter().map(|host| (host.package, host.dir)).collect();
        self.wrap(lab, kind, &crates, &source, |packages, name| {
            format!("{packages}\n[[bin]]\nname = \"{name}\"\npath = \"root.rs\"\n{PROGRAM_SETTINGS}{own}")
        })
    }

    fn own_profile(&self, settings: &str) -> String {
        format!("\n[profile.release.package.\"{}\"]\n{settings}\n", self.name)
    }

    /// `crates` are the packages and directories in Wappa that it needs besides the hosted one.
    /// `complete` makes the manifest from its part about packages, and the generated crate's name.
    fn wrap(
        &self,
        lab: &Lab,
        kind: &str,
        crates: &[(&str, &str)],
        source: &str,
        complete: impl Fn(&str, &str) -> String,
    ) -> Result<Wrapper> {
        let name = format!("{}-{kind}", self.id);
        let dir = lab.build_dir().join("crates").join(&name);
        let lock = files::lock(&dir)?;
        let mut packages = format!(
            "[workspace]\n\n\
             [package]\nname = \"{name}\"\nedition = \"2024\"\n\n\
             [dependencies]\n\
             hosted = {{ package = \"{}\", path = {} }}\n",
            self.name,
            manifest::path_value(&self.dir)?,
        );
        for (package, dir) in crates {
            packages += &format!("{package} = {}\n", Value::from(versions::dependency(self, dir)?));
        }
        packages += &versions::patches(self)?;
        files::update(&dir.join("Cargo.toml"), complete(&packages, &name))?;
        files::update(&dir.join("root.rs"), source)?;

        // Cargo rewrites its lock file, so a second copy remembers where that started.
        let (seed, versions) = (dir.join("seed.lock"), versions::lock_file(self)?);
        if !files::holds(&seed, &versions) {
            files::update(&dir.join("Cargo.lock"), &versions)?;
            files::update(&seed, &versions)?;
        }
        Ok(Wrapper { dir, name, hosted_dir: self.dir.clone(), _lock: lock })
    }
}

impl Wrapper {
    /// A Cargo command for this crate's release build, with the hosted crate's registries.
    pub fn cargo(&self, subcommand: &str, target_dir: &Path) -> Command {
        let mut command = cargo::command(&self.hosted_dir);
        command.args([subcommand, "--release", "--target-dir"]).arg(target_dir);
        command.arg("--manifest-path").arg(self.dir.join("Cargo.toml"));
        command.env_remove("CARGO_BUILD_TARGET");
        command
    }
}
