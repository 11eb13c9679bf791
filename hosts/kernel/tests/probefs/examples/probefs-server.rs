//! probefs as a program, with which the tests replay the kernel's reports.

use std::process::ExitCode;

fn main() -> ExitCode {
    wappa_server::main(&probefs::FILE_SYSTEM)
}
