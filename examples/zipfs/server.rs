//! The server program.

fn main() -> std::process::ExitCode {
    wappa_server::main(&zipfs::FILE_SYSTEM)
}
