//! `wappa run`.

use std::env;
use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, anyhow, ensure};
use wappa_lab::Lab;
use wappa_server::report;

const LIBRARY: &str = "libwappa_preload.so";

/// As with `env`, these statuses say that the command never ran.
const OWN_FAILURE: u8 = 125;
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

#[derive(clap::Args)]
pub struct Args {
    /// The program and its arguments.
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

/// Becomes the command, so it returns only if that cannot start.
pub fn run(args: &Args) -> ExitCode {
    let (status, error) = match preload_list() {
        Err(error) => (OWN_FAILURE, error),
        Ok(list) => {
            let (program, arguments) = (&args.command[0], &args.command[1..]);
            let error = Command::new(program).args(arguments).env("LD_PRELOAD", list).exec();
            let status = if error.kind() == ErrorKind::NotFound { NOT_FOUND } else { CANNOT_RUN };
            (status, anyhow!("cannot run {}: {error}", program.display()))
        }
    };
    report::error(&error);
    ExitCode::from(status)
}

/// The present list with the library at its end, where it stands in for libc and the others see
/// every call first. Two copies of it would not know of each other's descriptors.
fn preload_list() -> Result<OsString> {
    let is_separator = |byte: &u8| b" :".contains(byte);
    let library = library()?;
    ensure!(
        !library.as_os_str().as_bytes().iter().any(is_separator),
        "the loader cannot take a path with a space or a colon; move {}",
        library.display()
    );
    let mut list = OsString::new();
    for other in env::var_os("LD_PRELOAD").unwrap_or_default().as_bytes().split(is_separator) {
        if !other.is_empty() && !other.ends_with(LIBRARY.as_bytes()) {
            list.push(std::ffi::OsStr::from_bytes(other));
            list.push(":");
        }
    }
    list.push(library);
    Ok(list)
}

/// It is beside this program or in `../lib/wappa`, or else is built on first use.
pub fn library() -> Result<PathBuf> {
    ensure!(
        cfg!(all(target_arch = "x86_64", target_env = "gnu")),
        "`wappa run` needs x86-64 and glibc; run the command without it"
    );
    let program = env::current_exe().context("cannot find this program; is /proc mounted?")?;
    let in_lib = program.with_file_name("../lib/wappa").join(LIBRARY).canonicalize();
    match in_lib {
        Ok(path) if !program.with_file_name(LIBRARY).exists() => Ok(path),
        _ => Lab::helper("wappa-preload", LIBRARY),
    }
}
