//! The parts of the lab that the test scripts need and `wappa` does not offer.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use wappa_lab::{Kind, Lab, Payload, VmOptions};

#[derive(Parser)]
enum Action {
    /// Runs a command in a guest that has nothing of Wappa installed.
    Vm(Box<VmOptions>),
    /// Lints a file system crate for the kernel target.
    Clippy { fs: PathBuf },
    /// Lints a scheduling policy for the kernel target.
    PolicyClippy { dir: PathBuf },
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
