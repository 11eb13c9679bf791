//! The server program.

fn main() -> std::process::ExitCode {
    wappa_server::main(&livefs::FILE_SYSTEM)
}
