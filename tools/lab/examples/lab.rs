//! Drives the lab from a shell.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use wappa_lab::{Kernel, Lab, Payload, VmOptions};

#[derive(Parser)]
enum Action {
    /// Runs a command in the guest.
    Vm {
        /// Builds and installs this file system crate's module, and wappa.ko.
        #[arg(long)]
        fs: Vec<PathBuf>,
        /// Installs this module.
        #[arg(long)]
        ko: Vec<PathBuf>,
        /// Installs this program as `wappa`.
        #[arg(long)]
        wappa: Option<PathBuf>,
        #[command(flatten)]
        options: Box<VmOptions>,
    },
    /// Builds a file system crate's module, or wappa.ko alone.
    Module {
        #[arg(long, value_enum, default_value_t)]
        kernel: Kernel,
        fs: Option<PathBuf>,
    },
    /// Builds a file system crate's server.
    Server { fs: PathBuf },
    /// Lints a file system crate for the kernel target.
    Clippy { fs: PathBuf },
    /// Builds a scheduling policy's module.
    Policy { dir: PathBuf },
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
        Action::Vm { fs, ko: mut modules, wappa, options } => {
            for dir in fs {
                modules.extend(lab.file_system_modules(&dir, options.kernel)?);
            }
            return lab.run(&options, &Payload { wappa, helpers: Vec::new(), modules });
        }
        Action::Clippy { fs } => return lab.kernel_clippy(&fs).map(|()| 0),
        Action::Module { kernel, fs: Some(fs) } => {
            let [_, own] = lab.file_system_modules(&fs, kernel)?;
            own
        }
        Action::Module { kernel, fs: None } => lab.host_module(kernel)?,
        Action::Server { fs } => lab.server_program(&fs)?,
        Action::Policy { dir } => {
            let [_, own] = lab.policy_modules(&dir, Kernel::Latest)?;
            own
        }
        Action::PolicyClippy { dir } => return lab.policy_clippy(&dir).map(|()| 0),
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
