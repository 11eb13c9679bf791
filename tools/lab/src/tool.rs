//! Running other programs, and turning their failures into one line.

use std::fs::File;
use std::io;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Error, Result, anyhow, bail};

use crate::files;

/// Explains why `command` did not start.
pub fn not_started(command: &Command, error: io::Error) -> Error {
    let program = command.get_program().display();
    match error.kind() {
        io::ErrorKind::NotFound => {
            anyhow!("{program} is not installed; install {}", provider(&program.to_string()))
        }
        _ => anyhow!("cannot run {program}: {error}"),
    }
}

fn provider(program: &str) -> String {
    let package = match program {
        "cargo" | "rustc" => {
            let version = env!("CARGO_PKG_RUST_VERSION");
            return format!("Rust {version} or later with rustup, and put it on the PATH");
        }
        "ld" | "objcopy" => "binutils",
        "qemu-system-x86_64" => "qemu-system-x86",
        "qemu-system-aarch64" => "qemu-system-arm",
        cross if cross.starts_with("aarch64-linux-gnu-") => "gcc-aarch64-linux-gnu",
        cross if cross.starts_with("x86_64-linux-gnu-") => "gcc-x86-64-linux-gnu",
        "timeout" => "coreutils",
        "unshare" => "util-linux",
        other => other,
    };
    format!("the package {}", wappa_os::packages::name(package))
}

/// Runs `command` and returns what it printed.
pub fn output(command: &mut Command) -> Result<String> {
    let output = command.output().map_err(|error| not_started(command, error))?;
    if !output.status.success() {
        let said = String::from_utf8_lossy(&output.stderr);
        bail!("{} failed: {}", command.get_program().display(), cause(&said));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// Runs a compiler, whose messages are for the user, and returns whether it succeeded.
pub fn succeeds(command: &mut Command) -> Result<bool> {
    let status = command.stdin(Stdio::null()).stdout(io::stderr()).status();
    Ok(status.map_err(|error| not_started(command, error))?.success())
}

/// Runs a talkative `command` with its output in the file `log`.
pub fn run_logged(command: &mut Command, log: &Path) -> Result<()> {
    let file = File::create(log).with_context(|| format!("cannot write {}", log.display()))?;
    let status = command.stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file).status();
    if !status.map_err(|error| not_started(command, error))?.success() {
        let said = files::read(log)?;
        bail!("{} (more in {})", cause(&String::from_utf8_lossy(&said)), log.display());
    }
    Ok(())
}

/// The line of a failed program's output that most likely says why: its first error, or its last.
pub fn cause(output: &str) -> &str {
    let mut lines = output.lines().map(str::trim).filter(|line| !line.is_empty());
    let first_error = lines
        .clone()
        .find_map(|line| ["E: ", "error: "].iter().find_map(|prefix| line.strip_prefix(prefix)));
    first_error.or_else(|| lines.next_back()).unwrap_or("it gave no reason")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cause_is_the_first_error_or_else_the_last_line() {
        assert_eq!(cause("I: start\nE: no mirror\nE: giving up\nI: done\n"), "no mirror");
        assert_eq!(cause("working\ndisk full\n\n"), "disk full");
        assert_eq!(cause(""), "it gave no reason");
    }

    #[test]
    fn a_missing_program_names_the_remedy() {
        let error = output(Command::new("ld").env("PATH", "/nowhere")).unwrap_err();
        assert_eq!(error.to_string(), "ld is not installed; install the package binutils");
    }
}
