//! The generated crates that join a file system or a scheduling policy to a host.
//!
//! Each is a workspace of its own, since the kernel needs its own profile and features. It starts
//! from Wappa's `Cargo.lock`, so it gets the versions that Wappa is tested with.

use std::env;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::{Lab, files, tool};

/// One of Wappa's crates that runs a hosted one.
pub struct Host {
    pub package: &'static str,
    /// From the top of the source tree.
    pub dir: &'static str,
    /// The static that the hosted crate must export.
    pub declaration: &'static str,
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

/// A crate that exports `FILE_SYSTEM` or `SCHEDULER`.
pub struct HostedCrate {
    pub dir: PathBuf,
    /// The name of the package, and so of the module.
    pub name: String,
    /// Tells this crate from another of the same name.
    pub id: String,
}

/// A generated crate, locked against other builds.
pub struct Wrapper {
    pub dir: PathBuf,
    pub name: String,
    _lock: File,
}

impl HostedCrate {
    pub fn at(path: &Path) -> Result<Self> {
        let shown = path.display();
        let dir = path.canonicalize().ok().filter(|dir| dir.join("Cargo.toml").is_file());
        let dir = dir
            .with_context(|| format!("{shown} has no Cargo.toml; name the directory of a crate"))?;
        let manifest = dir.join("Cargo.toml");
        let metadata = tool::output(
            cargo()
                .args(["metadata", "--no-deps", "--format-version=1", "--manifest-path"])
                .arg(&manifest),
        )?;
        let name =
            package_name(&serde_json::from_str(&metadata)?, &manifest).with_context(|| {
                format!("{shown} is a workspace; name the directory of a crate in it")
            })?;
        ensure!(
            !["wappa", "wappa_sched", "wappa-sched", "stub", "rust"].contains(&name.as_str()),
            "a module cannot be called {name}; rename the package in {shown}"
        );
        Ok(Self { id: format!("{name}-{}", files::digest(&dir)), name, dir })
    }

    pub fn module_wrapper(&self, lab: &Lab, host: &Host) -> Result<Wrapper> {
        let (krate, declaration) = (host.package.replace('-', "_"), host.declaration);
        let source = format!("#![no_std]\n{krate}::module!(hosted::{declaration});\n");
        self.wrap(lab, "module", host, &source, |_| MODULE_SETTINGS.to_owned())
    }

    /// A program that passes the declaration to `main`, a function of `host`.
    pub fn program_wrapper(&self, lab: &Lab, host: &Host, main: &str) -> Result<Wrapper> {
        let declaration = host.declaration;
        let source = format!(
            "fn main() -> std::process::ExitCode {{\n    {main}(&hosted::{declaration})\n}}\n"
        );
        self.wrap(lab, last_part(host.dir), host, &source, |name| {
            format!("\n[[bin]]\nname = \"{name}\"\npath = \"root.rs\"\n{PROGRAM_SETTINGS}")
        })
    }

    fn wrap(
        &self,
        lab: &Lab,
        kind: &str,
        host: &Host,
        source: &str,
        settings: impl Fn(&str) -> String,
    ) -> Result<Wrapper> {
        let name = format!("{}-{kind}", self.id);
        let dir = lab.build_dir().join("crates").join(&name);
        let lock = files::lock(&dir)?;
        let manifest = format!(
            "[workspace]\n\n\
             [package]\nname = \"{name}\"\nedition = \"2024\"\n\n\
             [dependencies]\n\
             hosted = {{ package = \"{}\", path = {} }}\n\
             {} = {{ path = {} }}\n{}",
            self.name,
            toml_string(&self.dir)?,
            host.package,
            toml_string(&lab.source.join(host.dir))?,
            settings(&name),
        );
        files::update(&dir.join("Cargo.toml"), manifest)?;
        files::update(&dir.join("root.rs"), source)?;

        // Cargo rewrites its lock file, so a second copy remembers where that started.
        let (seed, versions) =
            (dir.join("seed.lock"), files::read(&lab.source.join("Cargo.lock"))?);
        if !files::holds(&seed, &versions) {
            files::update(&dir.join("Cargo.lock"), &versions)?;
            files::update(&seed, &versions)?;
        }
        Ok(Wrapper { dir, name, _lock: lock })
    }
}

impl Wrapper {
    /// A Cargo command for this crate's release build.
    pub fn cargo(&self, subcommand: &str, target_dir: &Path) -> Command {
        let mut command = cargo();
        command.args([subcommand, "--release", "--quiet", "--target-dir"]).arg(target_dir);
        command.current_dir(&self.dir).env_remove("CARGO_BUILD_TARGET");
        command
    }
}

fn last_part(path: &str) -> &str {
    path.rsplit_once('/').map_or(path, |(_, last)| last)
}

pub fn cargo() -> Command {
    Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()))
}

fn package_name(metadata: &Value, manifest: &Path) -> Option<String> {
    let packages = metadata["packages"].as_array()?;
    let package = packages.iter().find(|it| it["manifest_path"].as_str() == manifest.to_str())?;
    Some(package["name"].as_str()?.to_owned())
}

/// TOML reads JSON's strings.
fn toml_string(path: &Path) -> Result<String> {
    let text = path.to_str().with_context(|| {
        format!("Cargo cannot build in {}, which is not UTF-8; move it", path.display())
    })?;
    Ok(Value::from(text).to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_crate_is_known_by_its_package_and_its_path() {
        let top = tempfile::tempdir().unwrap();
        let [old, new] = ["old, \"ü\"", "new"].map(|name| {
            let dir = top.path().join(name);
            let manifest = "[workspace]\n[package]\nname = \"my-fs\"\nedition = \"2024\"\n";
            files::update(&dir.join("Cargo.toml"), manifest).unwrap();
            files::update(&dir.join("src/lib.rs"), "").unwrap();
            HostedCrate::at(&dir).unwrap()
        });
        assert_eq!([&old.name, &new.name], ["my-fs"; 2]);
        assert_ne!(old.id, new.id);
        assert!(HostedCrate::at(top.path()).is_err());
    }

    #[test]
    fn a_path_is_quoted_for_toml() {
        assert_eq!(toml_string(Path::new(r#"/a "b"\ü"#)).unwrap(), r#""/a \"b\"\\ü""#);
    }
}
