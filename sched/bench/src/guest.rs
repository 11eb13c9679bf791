//! Runs this program again inside `wappa vm`.

use std::env;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};

use crate::Options;
use crate::workloads::Workload;

/// Runs a local copy of the program, and of the BPF peer. A page fault on a file that is shared with the host waits for
/// the host, which would distort the figures.
const COPY_AND_RUN: &str = r#"cp "$0" /tmp/sched-bench && cd /tmp &&
    { cp "${0%/*}/wappa-sched-peer" . 2>/dev/null; exec ./sched-bench "$@"; }"#;

/// Returns only if `wappa` cannot be started.
pub fn measure(options: &Options) -> Result<()> {
    let workloads = Workload::choose(&options.workloads, options.cpus.unwrap_or(1) as usize)?;
    let program = env::current_exe()?;
    let sibling = Some(program.with_file_name("wappa")).filter(|path| path.is_file());
    let mut vm = Command::new(sibling.unwrap_or_else(|| "wappa".into()));

    vm.args(["vm", "--kernel=latest"]);
    vm.args(options.cpus.map(|cpus| format!("--cpus={cpus}")));
    vm.args((options.icount || options.cpus.is_none()).then_some("--icount"));
    vm.args(options.take_turns.then_some("--take-turns"));
    let packages = workloads.iter().flat_map(|workload| workload.packages());
    vm.args(packages.map(|name| format!("--package={name}")));

    vm.args(["--", "sh", "-c", COPY_AND_RUN]).arg(&program).arg("--here");
    vm.args((options.icount && options.cpus > Some(1)).then_some("--shared-clock"));
    vm.args(workloads.iter().map(Workload::to_string));
    vm.args(options.policies.iter().map(|name| format!("--policies={name}")));
    vm.args([format!("--rounds={}", options.rounds), format!("--stretch={}", options.stretch)]);
    vm.args(options.quick.then_some("--quick")).args(options.json.then_some("--json"));
    Err(vm.exec()).context("cannot run `wappa`; build it, or put it on the PATH")
}
