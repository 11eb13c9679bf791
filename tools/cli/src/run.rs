//! `wappa run`.

use std::ffi::OsString;
use std::fs::{self, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::{env, io};

use anyhow::{Context, Result, anyhow, ensure};
use wappa_lab::Lab;
use wappa_os::exit_status::{OWN_FAILURE, not_started};
use wappa_os::report;

const LIBRARY: &str = "libwappa_preload.so";

#[derive(clap::Args)]
pub struct Args {
    /// The program and its arguments.
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

/// Becomes the command, so it returns only if that cannot start.
pub fn run(args: &Args) -> ExitCode {
    let (status, error) = match preload_list() {
        Err(error) => (OWN_FAILURE, error),
        Ok(list) => {
            let (program, arguments) = (&args.command[0], &args.command[1..]);
            let mut command = Command::new(program);
            command.args(arguments).env("LD_PRELOAD", list).env("ASAN_OPTIONS", asan_options());
            let error = command.exec();
            (not_started(&error), anyhow!("cannot run {}: {error}", program.display()))
        }
    };
    report::error(&error);
    ExitCode::from(status)
}

/// The library tells AddressSanitizer the same, but a program's own defaults replace the library's.
fn asan_options() -> OsString {
    let mut options = OsString::from("verify_asan_link_order=0:");
    options.extend(env::var_os("ASAN_OPTIONS"));
    options
}

/// The present list with the library at its end. Two copies of it would intercept each other.
fn preload_list() -> Result<OsString> {
    let is_separator = |byte: &u8| b" :".contains(byte);
    let library = library()?;
    ensure!(
        !library.as_os_str().as_bytes().iter().any(is_separator),
        "the loader cannot take a path with a space or a colon; move {}",
        library.display()
    );
    let mut list = OsString::new();
    for other in env::var_os("LD_PRELOAD").unwrap_or_default().as_bytes().split(is_separator) {
        if !other.is_empty() && !other.ends_with(LIBRARY.as_bytes()) {
            list.push(std::ffi::OsStr::from_bytes(other));
            list.push(":");
        }
    }
    list.push(for_every_platform(&library).unwrap_or(library));
    Ok(list)
}

/// A path that leads a 64-bit loader to the library, and a 32-bit one to an empty library, where it
/// would otherwise print an error. What is missing for that is made beside the library.
fn for_every_platform(library: &Path) -> io::Result<PathBuf> {
    let dir = library.with_file_name("preload");
    if !dir.exists() {
        let new = tempfile::tempdir_in(library.with_file_name(""))?;
        let make_public =
            |path: &Path, mode| fs::set_permissions(path, Permissions::from_mode(mode));
        // The empty name is for a shell that has expanded the loader's variable.
        for platform in ["", "x86_64", "haswell", "xeon_phi", "i586", "i686"] {
            let file = new.path().join(platform).join(LIBRARY);
            fs::create_dir_all(new.path().join(platform))?;
            make_public(&new.path().join(platform), 0o755)?;
            match platform {
                "" => symlink(Path::new("..").join(LIBRARY), file)?,
                "i586" | "i686" => {
                    fs::write(&file, empty_library()).and_then(|()| make_public(&file, 0o644))?
                }
                _ => symlink(Path::new("../..").join(LIBRARY), file)?,
            }
        }
        // Another `wappa run` may have been first.
        fs::rename(new.path(), &dir)
            .or_else(|error| if dir.exists() { Ok(()) } else { Err(error) })?;
    }
    Ok(dir.join("$PLATFORM").join(LIBRARY))
}

/// The least that the loader for i386 accepts as a shared object.
fn empty_library() -> Vec<u8> {
    const HEADERS: u32 = 52;
    const DYNAMIC: u32 = HEADERS + 3 * 32;
    const ZEROS: u32 = DYNAMIC + 3 * 8;
    const END: u32 = ZEROS + 16;
    let halves = |low: u32, high: u32| low | high << 16;
    let words: [&[u32]; 7] = [
        // 32 bits, little-endian, ET_DYN for EM_386, with three program headers.
        &[u32::from_le_bytes(*b"\x7fELF"), 0x01_01_01, 0, 0, halves(3, 3), 1, 0, HEADERS, 0, 0],
        &[halves(HEADERS, 32), halves(3, 0), 0],
        // PT_LOAD, PT_DYNAMIC and PT_GNU_STACK, each to be read and written.
        &[1, 0, 0, 0, END, END, 6, 4096],
        &[2, DYNAMIC, DYNAMIC, DYNAMIC, ZEROS - DYNAMIC, ZEROS - DYNAMIC, 6, 4],
        &[0x6474_e551, 0, 0, 0, 0, 0, 6, 16],
        // DT_STRTAB and DT_SYMTAB, both empty.
        &[5, ZEROS, 6, ZEROS, 0, 0],
        &[0; 4],
    ];
    words.concat().into_iter().flat_map(u32::to_le_bytes).collect()
}

/// It is beside this program or in `../lib/wappa`, or else is built on first use.
pub fn library() -> Result<PathBuf> {
    ensure!(
        cfg!(all(target_arch = "x86_64", target_env = "gnu")),
        "`wappa run` needs x86-64 and glibc; run the command without it"
    );
    let program = env::current_exe().context("cannot find this program; is /proc mounted?")?;
    let in_lib = program.with_file_name("../lib/wappa").join(LIBRARY).canonicalize();
    match in_lib {
        Ok(path) if !program.with_file_name(LIBRARY).exists() => Ok(path),
        _ => Lab::helper("wappa-preload", LIBRARY),
    }
}
