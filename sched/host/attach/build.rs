//! Compiles each `src/NAME.bpf.c` into `NAME.o`. The benchmarks' BPF peer is built with this too.

use std::io::{Error, Result};
use std::{env, fs, process::Command};

const FLAGS: &str = "-target bpf -mcpu=v3 -O2 -g -Wall -Werror -nostdinc -c";

fn main() -> Result<()> {
    for entry in fs::read_dir("src")? {
        if let Some(name) = entry?.file_name().to_string_lossy().strip_suffix(".bpf.c") {
            compile(name)?;
        }
    }
    Ok(())
}

fn compile(name: &str) -> Result<()> {
    let source = format!("src/{name}.bpf.c");
    println!("cargo::rerun-if-changed={source}");
    let object = format!("{}/{name}.o", env::var("OUT_DIR").map_err(Error::other)?);
    match Command::new("clang").args(FLAGS.split(' ')).args([&source, "-o", &object]).status() {
        Ok(status) if status.success() => Ok(()),
        outcome => Err(Error::other(format!("clang: {outcome:?}; see scripts/install-deps.sh"))),
    }
}
