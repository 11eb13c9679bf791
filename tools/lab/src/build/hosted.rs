//! What Cargo knows of a file system's or a policy's crate, and which Wappa that depends on.
//!
//! The host must come from the same Wappa, whichever this program is. Otherwise a build would have
//! two `wappa` crates, whose types do not mix.

use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::cargo;
use crate::{Arch, files, source, tool};

/// The crates of which a hosted one needs one.
const APIS: [&str; 2] = ["wappa", "wappa-sched"];

/// A crate that exports `FILE_SYSTEM` or `SCHEDULER`.
pub struct HostedCrate {
    pub dir: PathBuf,
    /// The name of the package, and so of the module.
    pub name: String,
    /// Tells this crate from another of the same name.
    pub id: String,
    /// Where its `Cargo.lock` is.
    pub workspace: PathBuf,
    /// The top of the Wappa source that it depends on.
    pub wappa: PathBuf,
    /// If that is a checkout of Cargo's: `git+URL?QUERY#COMMIT`, as in `Cargo.lock`.
    pub git: Option<String>,
}

impl HostedCrate {
    pub fn at(path: &Path) -> Result<Self> {
        let shown = path.display();
        let dir = path.canonicalize().ok().filter(|dir| dir.join("Cargo.toml").is_file());
        let dir = dir
            .with_context(|| format!("{shown} has no Cargo.toml; name the directory of a crate"))?;
        let members = metadata(&dir, "--no-deps")?;
        let package = packages(&members).find(|it| package_dir(it) == Some(&dir));
        let name = package.and_then(|it| it["name"].as_str()).with_context(|| {
            format!("{shown} is a workspace; name the directory of a crate in it")
        })?;
        ensure!(
            !["wappa", "wappa_sched", "wappa-sched", "stub", "rust"].contains(&name),
            "a module cannot be called {name}; rename the package in {shown}"
        );
        let workspace = PathBuf::from(members["workspace_root"].as_str().unwrap_or_default());
        let (wappa, git) = if source::is_tree(&workspace) {
            (workspace.clone(), None)
        } else {
            wappa_in(&metadata(
                &dir,
                &format!("--filter-platform={}", Arch::NATIVE.linux_target()),
            )?)
            .with_context(|| format!("cannot build {name}"))?
        };
        let id = format!("{name}-{}", files::digest(&dir));
        Ok(Self { id, name: name.to_owned(), dir, workspace, wappa, git })
    }

    /// Whether it is one of Wappa's own.
    pub fn is_built_in(&self) -> bool {
        self.workspace == self.wappa
    }
}

fn metadata(dir: &Path, extent: &str) -> Result<Value> {
    let mut cargo = cargo::command(dir);
    cargo.args(["metadata", "--quiet", "--format-version=1", extent]).stderr(Stdio::inherit());
    let output = cargo.output().map_err(|error| tool::not_started(&cargo, error))?;
    ensure!(
        output.status.success(),
        "Cargo cannot make sense of {}; fix the errors above",
        dir.join("Cargo.toml").display()
    );
    Ok(serde_json::from_slice(&output.stdout)?)
}

fn packages(metadata: &Value) -> impl Iterator<Item = &Value> {
    metadata["packages"].as_array().into_iter().flatten()
}

fn package_dir(package: &Value) -> Option<&Path> {
    Path::new(package["manifest_path"].as_str()?).parent()
}

fn wappa_in(metadata: &Value) -> Result<(PathBuf, Option<String>)> {
    let apis = packages(metadata).filter(|it| APIS.iter().any(|api| it["name"] == *api));
    let mut trees = apis.filter_map(|api| {
        let top = package_dir(api)?.ancestors().nth(2).filter(|top| source::is_tree(top))?;
        Some((top.to_owned(), api["source"].as_str().map(String::from)))
    });
    let first = trees.next().context("it does not depend on Wappa by path or by git URL")?;
    if let Some(other) = trees.find(|other| *other != first) {
        let [first, other] =
            [first, other].map(|(top, git)| git.unwrap_or_else(|| top.display().to_string()));
        bail!("it depends on two Wappas, {first} and {other}; take all their crates from one");
    }
    Ok(first)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn write_crate(dir: &Path, name: &str, version: u8, dependencies: &str) {
        let manifest = format!(
            "[workspace]\n[package]\nname = '{name}'\nversion = '{version}.0.0'\n\
             edition = '2024'\n[dependencies]\n{dependencies}"
        );
        files::update(&dir.join("Cargo.toml"), manifest).unwrap();
        files::update(&dir.join("src/lib.rs"), "").unwrap();
    }

    #[test]
    fn a_crate_is_known_by_its_package_its_path_and_its_wappa() {
        let scratch = tempfile::tempdir().unwrap();
        let top = scratch.path().canonicalize().unwrap();
        write_crate(&top.join("one/api/wappa"), "wappa", 1, "");
        write_crate(&top.join("two/api/wappa"), "wappa", 2, "");
        let one = "wappa = { path = '../one/api/wappa' }\n";
        let two = "other = { package = 'wappa', path = '../two/api/wappa' }\n";
        let hosted = |dir: &str, dependencies: &str| {
            write_crate(&top.join(dir), "my-fs", 1, dependencies);
            HostedCrate::at(&top.join(dir)).map_err(|error| format!("{error:#}"))
        };

        let [old, new] = [hosted("old, \"ü\"", one), hosted("new", two)].map(Result::unwrap);
        assert_eq!([&old.name, &new.name], ["my-fs"; 2]);
        assert_ne!(old.id, new.id);
        assert_eq!([old.wappa, new.wappa], [top.join("one"), top.join("two")]);
        assert!(hosted("both", &[one, two].concat()).is_err_and(|it| it.contains("two Wappas")));
        assert!(hosted("none", "").is_err_and(|it| it.contains("does not depend on Wappa")));
        assert!(HostedCrate::at(&top).is_err());
    }
}
