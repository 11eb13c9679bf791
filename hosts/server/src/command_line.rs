//! Parsing a command line, so that a mistake in it is reported in one line like any other error.

use std::ffi::OsString;
use std::process::ExitCode;

use clap::error::ErrorKind;
use wappa_os::report::say;
use wappa_volume::fsck::FsckStatus;

const USAGE_STATUS: u8 = 2;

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
            Some(_) => say(format!("{cause}; see `wappa {subcommand} --help`")),
            None => say(format!("{cause}; see `wappa --help`")),
        }
        if subcommand == "fsck" { FsckStatus::Usage.into() } else { USAGE_STATUS.into() }
    })
}
