//! The statuses by which a command that runs another says, as `env` does, that the fault is not the
//! other's.

use std::io;

/// The command itself has failed.
pub const OWN_FAILURE: u8 = 125;

/// The status for a program that could not be started.
pub fn not_started(error: &io::Error) -> u8 {
    if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 }
}
