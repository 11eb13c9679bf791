//! Finding and running other programs.

use std::env;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use wappa_os::installed;

/// An absolute path stands for any file, such as a header.
pub fn find(name: &str) -> Result<PathBuf> {
    let found = match name.starts_with('/') {
        true => Some(PathBuf::from(name)).filter(|file| file.exists()),
        false => installed::program(name),
    };
    found.with_context(|| format!("{name} is not installed; install it and try again"))
}

pub fn command(name: &str) -> Result<Command> {
    Ok(Command::new(find(name)?))
}

/// This very program, without the library that `wappa run` may have given this process.
pub fn wappa() -> Result<Command> {
    let mut command = Command::new(env::current_exe()?);
    command.env_remove("LD_PRELOAD");
    Ok(command)
}

/// Runs `command` and returns what it printed.
pub fn run(command: &mut Command) -> Result<String> {
    let output = command.stdin(Stdio::null()).output();
    let program = command.get_program().display();
    let output = output.with_context(|| format!("cannot run {program}"))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{program} failed ({}): {}", output.status, complaint.trim());
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
