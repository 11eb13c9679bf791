//! Building scheduling policies, whose crates export `pub static SCHEDULER`.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::kbuild::{Kbuild, Sources};
use super::wrapper::{Host, HostedCrate};
use super::{rust_object, stub_kbuild};
use crate::{Kernel, Lab, files};

pub const HOST_MODULE: &str = "wappa_sched";

pub const KERNEL: Host =
    Host { package: "wappa-sched-kernel", dir: "hosts/sched", declaration: "SCHEDULER" };
const REPLAY: Host =
    Host { package: "wappa-sched-replay", dir: "tools/sched-replay", declaration: "SCHEDULER" };

impl Lab {
    /// Builds `wappa_sched.ko`, which every policy's module needs, and returns its path.
    pub fn policy_host_module(&self, kernel: Kernel) -> Result<PathBuf> {
        let host = self.policy_host_sources(kernel)?;
        Kbuild::open(self, kernel)?.make(HOST_MODULE, HOST_MODULE, &host)
    }

    /// Builds the module of the policy in `crate_dir`, under the rules for a file system's, and
    /// returns its path.
    pub fn policy_module(&self, crate_dir: &Path, kernel: Kernel) -> Result<PathBuf> {
        let host = self.policy_host_sources(kernel)?;
        let policy = HostedCrate::at(crate_dir)?;
        let stub_dir = self.source.join(KERNEL.dir).join("stub");
        let mut sources = Sources::from_dir(&stub_dir)?;
        sources.add("rust.bin", rust_object::build(self, &policy, &KERNEL)?);
        sources.add("Kbuild", stub_kbuild(&policy.name, HOST_MODULE));
        sources.depend_on(&host);

        let kbuild = Kbuild::open(self, kernel)?;
        kbuild.make(HOST_MODULE, HOST_MODULE, &host)?;
        kbuild.make(&policy.id, &policy.name, &sources)
    }

    /// Builds the program that replays recordings of the policy in `crate_dir`, and returns its
    /// path.
    pub fn policy_replay_program(&self, crate_dir: &Path) -> Result<PathBuf> {
        self.program(crate_dir, &REPLAY, "wappa_sched_replay::main")
    }

    /// Runs clippy, with warnings denied, on a policy and its host as the kernel gets them.
    pub fn policy_clippy(&self, crate_dir: &Path) -> Result<()> {
        rust_object::clippy(self, &HostedCrate::at(crate_dir)?, &KERNEL)
    }

    fn policy_host_sources(&self, kernel: Kernel) -> Result<Sources> {
        ensure!(
            kernel.has_sched_ext(),
            "the {} kernel has no sched_ext, which schedulers need; use --kernel latest",
            kernel.name()
        );
        let mut sources = Sources::from_dir(&self.source.join(KERNEL.dir).join("module"))?;
        sources
            .add("enter.S", files::read(&self.source.join(super::HOST_SOURCES).join("enter.S"))?);
        sources.needs_btf = true;
        Ok(sources)
    }
}
