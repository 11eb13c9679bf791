//! Building scheduling policies, whose crates export `pub static SCHEDULER`.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::Headers;
use super::hosted::HostedCrate;
use super::kbuild::Sources;
use super::module::KernelHost;
use super::wrapper::{Host, Program};
use crate::Lab;

const fn policy_host(package: &'static str, dir: &'static str) -> Host {
    Host { package, dir, declaration: "SCHEDULER", has_budget: true }
}

pub const KERNEL: KernelHost = KernelHost {
    module: "wappa_sched",
    rust: policy_host("wappa-sched-kernel", "sched/host"),
    sources: host_sources,
};

const REPLAY: Program = Program {
    kind: "replayer",
    host: policy_host("wappa-sched-replay", "sched/replay"),
    main: "wappa_sched_replay::main(declaration)",
    opt_level: 3,
};

impl Lab {
    /// Builds the policy in `crate_dir`, under the rules for a file system. Returns the paths of
    /// the `wappa_sched.ko` that it needs, and of its module.
    pub fn policy_modules(
        &self,
        crate_dir: &Path,
        headers: impl Into<Headers>,
    ) -> Result<[PathBuf; 2]> {
        let headers = headers.into();
        headers.require_sched_ext()?;
        KERNEL.make(self, &HostedCrate::at(crate_dir)?, headers)
    }

    /// Builds the program that replays recordings of the policy in `crate_dir`, and returns its
    /// path.
    pub fn policy_replay_program(&self, crate_dir: &Path) -> Result<PathBuf> {
        self.program(crate_dir, &REPLAY)
    }
}

fn host_sources(top: &Path) -> Result<Sources> {
    let mut sources = Sources::from_dir(&top.join("sched/host/module"))?;
    sources.needs_btf = true;
    Ok(sources)
}
