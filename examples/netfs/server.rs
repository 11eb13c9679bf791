//! The program that runs the client on FUSE. The other end of the network is in `export`.

fn main() -> std::process::ExitCode {
    wappa_server::main(&netfs::FILE_SYSTEM)
}
