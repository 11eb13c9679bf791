//! Finding the standard library's source, from which the kernel's `core` and `alloc` are built.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use wappa_os::report;

use crate::{files, tool};

const LIBRARY: &str = "lib/rustlib/src/rust/library";
const RUSTUP_SECONDS: &str = "60";
const MICROMAMBA_SECONDS: &str = "300";

/// Points `cargo` at the source that matches the compiler, fetching it if need be.
pub fn provide(cargo: &mut Command, cache: &Path) -> Result<()> {
    if let Some(library) = outside_sysroot(cargo.get_current_dir().unwrap_or(cache), cache)? {
        // Cargo has no supported way to look elsewhere.
        cargo.env("__CARGO_TESTS_ONLY_SRC_ROOT", library);
    }
    Ok(())
}

/// rustup chooses the compiler by the directory, which is `project`.
fn outside_sysroot(project: &Path, cache: &Path) -> Result<Option<PathBuf>> {
    let rustc = |arg| tool::output(Command::new("rustc").arg(arg).current_dir(project));
    let in_sysroot = Path::new(rustc("--print=sysroot")?.trim()).join(LIBRARY);
    if in_sysroot.exists() {
        return Ok(None);
    }
    let version = rustc("--version")?;
    let version = version.split(' ').nth(1).context("rustc does not tell its version")?;
    let dir = cache.join("rust-src");
    let fetched = dir.join(version);
    if !fetched.exists() {
        report::say("fetching rust-src");
        let mut rustup = Command::new("timeout");
        rustup
            .args([RUSTUP_SECONDS, "rustup", "component", "add", "rust-src"])
            .current_dir(project);
        if tool::output(&mut rustup).is_ok() && in_sysroot.exists() {
            return Ok(None);
        }
        files::make_once(&fetched, &dir, |partial| from_conda_forge(version, partial)).context(
            "cannot get rust-src; run `rustup component add rust-src`, or install micromamba",
        )?;
    }
    Ok(Some(fetched.join("library")))
}

fn from_conda_forge(version: &str, dir: &Path) -> Result<()> {
    let prefix = dir.join("prefix");
    let mut micromamba = Command::new("timeout");
    micromamba.args([MICROMAMBA_SECONDS, "micromamba", "create", "--yes", "--quiet", "--no-deps"]);
    micromamba.args(["--override-channels", "--channel=conda-forge", "--always-copy"]);
    micromamba.arg("--prefix").arg(&prefix).arg(format!("rust-src={version}"));
    tool::output(&mut micromamba)?;
    files::rename(&prefix.join(LIBRARY), &dir.join("library"))?;
    files::remove(&prefix)
}
