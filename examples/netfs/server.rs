//! The program that runs the netfs client on FUSE. The netfs server is in `export`.

fn main() -> std::process::ExitCode {
    wappa_server::main(&netfs::FILE_SYSTEM)
}
