//! Compiles the BPF program.

use std::io::{Error, Result};
use std::{env, process::Command};

fn main() -> Result<()> {
    println!("cargo::rerun-if-changed=src/wfq.bpf.c");
    let object = format!("{}/wfq.o", env::var("OUT_DIR").map_err(Error::other)?);
    let flags = "-target bpf -mcpu=v3 -O2 -g -Wall -Werror -nostdinc -c src/wfq.bpf.c -o";
    match Command::new("clang").args(flags.split(' ')).arg(object).status() {
        Ok(status) if status.success() => Ok(()),
        outcome => Err(Error::other(format!("clang: {outcome:?}; see scripts/install-deps.sh"))),
    }
}
