//! Running Cargo, and saying what to do about the mistakes that newcomers make.

use std::env;
use std::io::{self, BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Result, bail};

use crate::tool;

const MIN_COLUMNS: u16 = 40;

pub const NO_STD: &str = "the kernel has no `std`, so keep #![no_std], use `core`, `alloc` and Wappa's \
                      services in its place, and give dependencies `default-features = false`; or \
                      remove #![no_std], for a file system that runs only in a server";

/// What the compiler says, and the remedy. The first that fits is given.
const REMEDIES: &[(&[&str], &str)] = &[
    (&["linker `cc` not found"], "there is no linker; install the package gcc"),
    (
        &["crate for `std`", "crate `std`", "import `std`", "import `std::", "macro `println`"],
        NO_STD,
    ),
    (
        &["of an `unsafe` ", "unsafe-code"],
        "Wappa runs only safe Rust, so remove the `unsafe` above; `wappa::sync` or \
         `wappa_sched::SpinLock` can share state, and the zerocopy crate can cast bytes",
    ),
    (&["cannot run clang", "clang: Err"], "clang is not installed; install the package clang"),
    (&["libelf.h", "gelf.h"], "install the packages libelf-dev, zlib1g-dev and pkg-config"),
];

/// Cargo, with the configuration and the toolchain that hold in `dir`.
pub fn command(dir: &Path) -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    command.current_dir(dir).stdin(Stdio::null());
    command
}

/// Runs a build and shows its messages, on a terminal with its progress. If it fails, the error is
/// the remedy.
pub fn compile(cargo: &mut Command) -> Result<()> {
    compile_with(cargo, &[])
}

/// The same for `cargo rustc`, which passes `for_rustc` to the compiler of the last crate.
pub fn compile_with(cargo: &mut Command, for_rustc: &[String]) -> Result<()> {
    match rustix::termios::tcgetwinsize(io::stderr()) {
        Ok(terminal) => {
            cargo.env("CARGO_TERM_PROGRESS_WHEN", "always");
            cargo.env("CARGO_TERM_PROGRESS_WIDTH", terminal.ws_col.max(MIN_COLUMNS).to_string());
            cargo.args(env::var_os("NO_COLOR").is_none().then_some("--color=always"))
        }
        Err(_) => cargo.arg("--quiet"),
    };
    cargo.args((!for_rustc.is_empty()).then_some("--")).args(for_rustc);
    let mut child =
        cargo.stderr(Stdio::piped()).spawn().map_err(|error| tool::not_started(cargo, error))?;
    let mut messages = Vec::new();
    // The progress bar ends with a carriage return, and other lines with a line feed.
    for part in child.stderr.take().into_iter().flat_map(|it| BufReader::new(it).split(b'\r')) {
        let part = [&part?[..], b"\r"].concat();
        let lines = part.split_inclusive(|&byte| byte == b'\n');
        for line in lines.filter(|line| !is_routine(line) && *line != b"\r") {
            io::stderr().write_all(line)?;
            messages.extend_from_slice(line);
        }
    }
    if !child.wait()?.success() {
        bail!(remedy(&String::from_utf8_lossy(&messages)));
    }
    Ok(())
}

/// Whether Cargo says this even when it has nothing to do.
fn is_routine(line: &[u8]) -> bool {
    let line = String::from_utf8_lossy(line);
    ["    Finished", "     Locking", "      Adding"].iter().any(|word| line.contains(word))
}

fn remedy(messages: &str) -> &'static str {
    // The compiler quotes the source, whose words must not count.
    let is_quote = |line: &&str| line.contains(" | ") || line.contains("|\x1b");
    let said = |words: &&str| messages.lines().any(|it| !is_quote(&it) && it.contains(words));
    let fitting = REMEDIES.iter().find(|(symptoms, _)| symptoms.iter().any(said));
    fitting.map_or("fix the errors above", |(_, remedy)| remedy)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::files;

    fn remedy_for(source: &str, flags: &[&str]) -> &'static str {
        let dir = tempfile::tempdir().unwrap();
        files::update(&dir.path().join("lib.rs"), source).unwrap();
        let [plain, coloured] = ["--color=never", "--color=always"].map(|colour| {
            let mut rustc = Command::new("rustc");
            rustc.current_dir(&dir).args(["lib.rs", "--edition=2024", "--crate-type=lib", colour]);
            remedy(&String::from_utf8_lossy(&rustc.args(flags).output().unwrap().stderr))
        });
        assert_eq!(plain, coloured);
        plain
    }

    #[test]
    fn this_compilers_messages_get_their_remedies() {
        for source in [
            "#![no_std] pub use std::fs;",
            "#![no_std] pub use std::fs::File;",
            "#![no_std] pub fn f() { std::process::exit(0) }",
            "#![no_std] pub fn f() { println!() }",
        ] {
            assert_eq!(remedy_for(source, &[]), NO_STD, "{source}");
        }
        for source in ["pub fn f() { unsafe {} }", "pub unsafe fn f() {}"] {
            let declared = format!("#![forbid(unsafe_code)]\n{source}");
            assert!(remedy_for(&declared, &[]).contains("only safe Rust"), "{source}");
            assert!(remedy_for(source, &["-Funsafe-code"]).contains("only safe Rust"), "{source}");
        }
        let other = "#![forbid(unsafe_code)] pub fn f() -> u8 { \"crate `std`\" }";
        assert_eq!(remedy_for(other, &[]), "fix the errors above");
    }
}
