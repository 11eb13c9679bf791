//! The server program.

fn main() -> std::process::ExitCode {
    wappa_server::main(&tinyfs::FILE_SYSTEM)
}
