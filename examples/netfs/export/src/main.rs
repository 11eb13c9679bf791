//! Exports one of the file systems that are built into `wappa`.

fn main() -> std::process::ExitCode {
    netfs_export::main(&[&wappafs::FILE_SYSTEM, &wappafs_prov::FILE_SYSTEM, &memfs::FILE_SYSTEM])
}
