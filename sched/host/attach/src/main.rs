//! `wappa-sched-attach all|partial TIMEOUT_MS` attaches the BPF shim, and hands its link to
//! `wappa_sched.ko`. Standard input must be that module's control device.
//!
//! It is a separate program, so that `wappa` builds and runs without clang and libelf.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::{env, process::ExitCode};

use anyhow::{Context, Result, bail};
use libbpf_rs::{MapCore, ObjectBuilder};

const SHIM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/shim.o"));
const OPERATIONS: &str = "wappa";

/// `SCX_OPS_ENQ_LAST`: a task does not keep its CPU just because the policy picks no other.
const MAY_IDLE: u64 = 1 << 1;
/// `SCX_OPS_SWITCH_PARTIAL`
const PARTIAL: u64 = 1 << 3;

fn main() -> ExitCode {
    let Err(error) = attach() else { return ExitCode::SUCCESS };
    eprintln!("{error:#}");
    ExitCode::FAILURE
}

fn attach() -> Result<()> {
    let arguments: Vec<_> = env::args_os().map(|it| it.to_string_lossy().into_owned()).collect();
    let (scope, timeout_ms): (u64, u32) = match &arguments[..] {
        [_, scope, timeout] if scope == "all" => (0, timeout.parse()?),
        [_, scope, timeout] if scope == "partial" => (PARTIAL, timeout.parse()?),
        _ => bail!("this is a part of `wappa sched start`; use that"),
    };

    let mut shim = ObjectBuilder::default().open_memory(SHIM)?;
    let mut operations = shim.maps_mut().find(|map| map.name() == OPERATIONS);
    let fields = operations.as_mut().and_then(|map| map.initial_value_mut());
    let flags = MAY_IDLE | scope;
    let settings = [&flags.to_ne_bytes()[..], &timeout_ms.to_ne_bytes()].concat();
    fields.context("the shim has no operations")?.write_all(&settings)?;

    let mut shim = shim.load().context("the kernel refuses the shim")?;
    let operations = shim.maps_mut().find(|map| map.name() == OPERATIONS);
    let link = operations.context("the shim has no operations")?.attach_struct_ops();
    let link = link.context("sched_ext refuses the shim")?;

    let mut control = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let command = format!("adopt {} {}", link.as_fd().as_raw_fd(), arguments[1]);
    control.write_all(command.as_bytes()).context("the host does not take the shim")
}
