//! Printing for the tools. Every error is one line on standard error.

use std::fmt::Display;
use std::io::{self, Write};

/// Prints an error with its causes.
pub fn error(error: &anyhow::Error) {
    say(format!("{error:#}"));
}

/// Prints a notice on standard error.
pub fn say(text: impl Display) {
    // With standard error gone there is nobody left to tell.
    let _ = writeln!(io::stderr(), "wappa: {}", one_line(&text.to_string()));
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
