//! The server program.

fn main() -> std::process::ExitCode {
    wappa_server::main(&cryptfs::FILE_SYSTEM)
}
