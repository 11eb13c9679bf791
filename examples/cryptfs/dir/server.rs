//! The server program.

fn main() -> std::process::ExitCode {
    wappa_server::main(&cryptfs::ON_DIRECTORY)
}
