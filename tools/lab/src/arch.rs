//! The guest's architectures, as `--arch` names them.

use std::fmt;
use std::process::Command;

/// An architecture for the guest. The names are those of Debian's kernel flavours.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Arch {
    /// x86-64.
    #[value(alias = "x86_64", alias = "x86-64")]
    Amd64,
    /// With pages of 4 KiB.
    #[value(alias = "aarch64")]
    Arm64,
    /// With pages of 16 KiB, on which only the servers run.
    #[value(name = "arm64-16k")]
    Arm64Pages16k,
}

impl Arch {
    /// This machine's.
    pub const NATIVE: Arch = if cfg!(target_arch = "aarch64") { Arch::Arm64 } else { Arch::Amd64 };

    /// Whether this machine's programs run on it.
    pub fn is_native(self) -> bool {
        self.cpu() == Arch::NATIVE.cpu()
    }

    /// Its name in GCC, Rust and QEMU.
    pub fn cpu(self) -> &'static str {
        if self == Arch::Amd64 { "x86_64" } else { "aarch64" }
    }

    /// Its name in Debian's packages.
    pub(crate) fn debian(self) -> &'static str {
        if self == Arch::Amd64 { "amd64" } else { "arm64" }
    }

    /// Rust's target for its programs.
    pub(crate) fn linux_target(self) -> String {
        format!("{}-unknown-linux-gnu", self.cpu())
    }

    /// The name of a program of GCC or binutils that makes code for it.
    pub(crate) fn tool_name(self, name: &str) -> String {
        if self.is_native() { name.into() } else { format!("{}-linux-gnu-{name}", self.cpu()) }
    }

    pub(crate) fn tool(self, name: &str) -> Command {
        Command::new(self.tool_name(name))
    }
}

impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(if *self == Arch::Arm64Pages16k { "arm64-16k" } else { self.debian() })
    }
}
