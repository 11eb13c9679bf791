//! The server program.

fn main() -> std::process::ExitCode {
    wappa_server::main(&hello::FILE_SYSTEM)
}
