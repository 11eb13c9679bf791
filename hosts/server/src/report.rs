//! How the tools speak: every error is one line on standard error.

use std::ffi::OsString;
use std::io::{self, Write};
use std::process::ExitCode;

use clap::error::ErrorKind;

use crate::FsckStatus;

const USAGE_STATUS: u8 = 2;

/// Prints an error with its causes.
pub fn error(error: &anyhow::Error) {
    say(&format!("{error:#}"));
}

pub(crate) fn say(text: &str) {
    // With standard error gone there is nobody left to tell.
    let _ = writeln!(io::stderr(), "wappa: {}", one_line(text));
}

/// Spells out the control characters in `text`, such as a newline in a path.
pub fn one_line(text: &str) -> String {
    let mut line = String::new();
    for character in text.chars() {
        if character.is_control() {
            line.extend(character.escape_default());
        } else {
            line.push(character);
        }
    }
    line
}

/// Prints lines on standard output. A reader that has left is no error.
pub fn print(lines: impl IntoIterator<Item = impl AsRef<str>>) -> io::Result<()> {
    let mut out = io::stdout().lock();
    match lines.into_iter().try_for_each(|line| writeln!(out, "{}", one_line(line.as_ref()))) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome,
    }
}

/// Parses a command line that has subcommands. If it is wrong, or asks for help, this prints the
/// answer and returns the status to exit with.
pub fn parse_arguments<T: clap::Parser>(arguments: Vec<OsString>) -> Result<T, ExitCode> {
    let subcommand = arguments.get(1).and_then(|word| word.to_str()).unwrap_or_default();
    T::try_parse_from(&arguments).map_err(|error| {
        if !error.use_stderr()
            || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand
        {
            error.exit();
        }
        let text = error.to_string();
        let cause = text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
        let cause = cause.lines().map(str::trim).collect::<Vec<_>>().join(" ");
        match T::command().find_subcommand(subcommand) {
            Some(_) => say(&format!("{cause}; see `wappa {subcommand} --help`")),
            None => say(&format!("{cause}; see `wappa --help`")),
        }
        if subcommand == "fsck" { FsckStatus::Usage.into() } else { USAGE_STATUS.into() }
    })
}
