//! Building programs for a guest whose architecture is not this machine's.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use wappa_os::report;

use super::{cargo, rust_src};
use crate::{Lab, tool};

impl Lab {
    /// Makes `cargo` build for the guest, and returns the directory that gets its profiles.
    ///
    /// The standard library is built too, so that the toolchain needs no further target.
    pub fn cross_compile(&self, cargo: &mut Command) -> Result<PathBuf> {
        // Otherwise a missing linker would show only after minutes.
        tool::output(self.arch.tool("gcc").arg("--version"))?;
        let (target, dir) = (self.arch.linux_target(), self.cross_dir());
        cargo.args(["--target", &target, "-Zbuild-std"]).env("RUSTC_BOOTSTRAP", "1");
        cargo.env("CARGO_TARGET_DIR", &dir);
        let linker = format!("CARGO_TARGET_{}_LINKER", target.replace('-', "_").to_uppercase());
        cargo.env(linker, self.arch.tool_name("gcc"));
        rust_src::provide(cargo, &self.cache)?;
        Ok(dir.join(target))
    }

    /// Build scripts that see `RUSTC_BOOTSTRAP` would outdate those of a native build beside them.
    pub(super) fn cross_dir(&self) -> PathBuf {
        self.build_dir().join("cross")
    }

    /// The `wappa` for the guest. That is this program, or one from the same source and profile.
    pub fn guest_program(&self) -> Result<PathBuf> {
        if self.arch.is_native() {
            return std::env::current_exe().context("cannot find this program; is /proc mounted?");
        }
        let mut cargo = cargo::command(&self.source);
        cargo.args(["build", "--locked", "--package", "wappa-cli"]);
        cargo.args((!cfg!(debug_assertions)).then_some("--release"));
        let profile = if cfg!(debug_assertions) { "debug" } else { "release" };
        let path = self.cross_compile(&mut cargo)?.join(profile).join("wappa");
        if !path.exists() {
            let arch = self.arch.debian();
            report::say(format_args!("compiling wappa for {arch}; that takes minutes, once"));
        }
        cargo::compile(&mut cargo).map(|()| path)
    }
}
