//! Puts the machine under a BPF scheduler with the policy of `wfq`, until standard input closes. It
//! prints one line once it is attached. `wappa-sched-bench` runs it as `bpf-wfq`.

use std::io::{self, Write};

use anyhow::{Context, Result};
use libbpf_rs::{MapCore, ObjectBuilder};

const PROGRAM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/wfq.o"));

fn main() -> Result<()> {
    let mut program = ObjectBuilder::default().open_memory(PROGRAM)?.load()?;
    let operations = program.maps_mut().find(|map| map.name() == "bpf_wfq");
    let _link = operations.context("the program has no operations")?.attach_struct_ops()?;
    writeln!(io::stdout(), "attached")?;
    io::copy(&mut io::stdin(), &mut io::sink())?;
    Ok(())
}
