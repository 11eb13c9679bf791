//! The parts of the lab that the test scripts need and `wappa` does not offer.

use std::path::PathBuf;
use std::process::{Command, ExitCode};

use anyhow::{Result, ensure};
use clap::Parser;
use wappa_lab::{Arch, Kind, Lab, Payload, VmOptions};

#[derive(Parser)]
enum Action {
    /// Runs a command in a guest that has nothing of Wappa installed.
    Vm(Box<VmOptions>),
    /// Lints a file system crate for the kernel target.
    Clippy { fs: PathBuf },
    /// Lints a scheduling policy for the kernel target.
    PolicyClippy { dir: PathBuf },
    /// Runs Cargo to build for another architecture, and prints the directory of its profiles.
    Cross {
        arch: Arch,
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        args: Vec<String>,
    },
    /// Prints the path of the Linux source tarball.
    LinuxSource,
    /// Prints the path of a small source tarball.
    SampleSource,
}

fn run() -> Result<u8> {
    let lab = Lab::new()?;
    let path = match Action::parse() {
        Action::Vm(options) => return lab.run(&options, &Payload::default()),
        Action::Clippy { fs } => return lab.clippy(Kind::Fs, &fs).map(|()| 0),
        Action::PolicyClippy { dir } => return lab.clippy(Kind::Sched, &dir).map(|()| 0),
        Action::Cross { arch, args } => {
            let mut cargo = Command::new("cargo");
            let dir = lab.for_arch(arch).cross_compile(cargo.args(args))?;
            ensure!(cargo.status()?.success(), "cargo failed");
            dir
        }
        Action::LinuxSource => lab.linux_source()?,
        Action::SampleSource => lab.sample_source()?,
    };
    println!("{}", path.display());
    Ok(0)
}

fn main() -> ExitCode {
    ExitCode::from(run().unwrap_or_else(|error| {
        eprintln!("lab: {error:#}");
        125
    }))
}
