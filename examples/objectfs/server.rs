//! The server program.

fn main() -> std::process::ExitCode {
    wappa_server::main(&objectfs::FILE_SYSTEM)
}
