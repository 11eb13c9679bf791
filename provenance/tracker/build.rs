//! Compiles the BPF programs.

use std::env;
use std::error::Error;
use std::path::Path;
use std::process::Command;

const SOURCE: &str = "src/probes.bpf.c";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={SOURCE}\ncargo::rerun-if-changed=src/kernel.h");
    let status = Command::new("clang")
        .args(["-target", "bpf", "-O2", "-g", "-Wall", "-Werror", "-nostdinc", "-c", SOURCE, "-I"])
        .arg(env::var("DEP_BPF_INCLUDE")?)
        .arg("-o")
        .arg(Path::new(&env::var("OUT_DIR")?).join("probes.o"))
        .status()
        .map_err(|error| format!("cannot run clang ({error}); run scripts/install-deps.sh"))?;
    if status.success() { Ok(()) } else { Err(format!("cannot compile {SOURCE}").into()) }
}
