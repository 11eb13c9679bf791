//! Loading and unloading the kernel modules of file systems and schedulers.

use std::ffi::CString;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail};
use object::{Object, ObjectSection};
use rustix::io::Errno;
use rustix::system::{delete_module, init_module};
use wappa_lab::packaged_module;
use wappa_os::installed;

use crate::release::VERSION;

/// Where the name lies in the kernel's `struct module`, and how long it may be.
const NAME_OFFSET: usize = 24;
const NAME_BYTES: usize = 56;
/// The end of a module that is signed.
const SIGNED: &[u8] = b"~Module signature appended~\n";

pub fn is_loaded(name: &str) -> bool {
    Path::new("/sys/module").join(name).exists()
}

/// The module that `name` stands for: this release's if a package has brought it, and otherwise
/// the one with that name or alias.
pub fn resolve(name: &str) -> String {
    let plain = name.replace('-', "_");
    let find = |name: &str| if is_loaded(name) { Some(name.to_owned()) } else { installed(name) };
    find(&packaged_module(name, VERSION)).or_else(|| find(&plain)).unwrap_or(plain)
}

/// The module that `modprobe` would load for this name or alias.
pub fn installed(name: &str) -> Option<String> {
    first_line(kmod("modprobe").args(["--resolve-alias", "--", name]))
}

/// Whether the name ends in a release, as those of packaged modules do.
pub fn is_packaged(module: &str) -> bool {
    module.rsplitn(4, '_').take(3).filter(|part| part.parse::<u32>().is_ok()).count() == 3
}

/// The release of a loaded host. Only one from a package knows it.
pub fn loaded_release(host: &str) -> Option<String> {
    Some(fs::read_to_string(format!("/sys/module/{host}/version")).ok()?.trim_end().to_owned())
}

/// The release of the installed host, if another one is loaded.
pub fn waiting_release(host: &str) -> Option<String> {
    let loaded = loaded_release(host)?;
    first_line(kmod("modinfo").args(["--field=version", host])).filter(|it| *it != loaded)
}

/// Unloads the host if another release is installed, unless it is in use or a user's own module depends
/// on it.
pub fn unload_outdated(host: &str) {
    if waiting_release(host).is_some() {
        let holders = fs::read_dir(format!("/sys/module/{host}/holders")).into_iter().flatten();
        let names: Vec<_> =
            holders.filter_map(|it| it.ok()?.file_name().into_string().ok()).collect();
        names.iter().filter(|name| is_packaged(name)).for_each(|name| unload_if_unused(name));
        unload_if_unused(host);
    }
}

/// One of kmod's programs, which an ordinary user's path lacks.
fn kmod(program: &str) -> Command {
    Command::new(installed::program(program).unwrap_or_else(|| program.into()))
}

fn first_line(command: &mut Command) -> Option<String> {
    let output = command.output().ok().filter(|output| output.status.success())?;
    String::from_utf8_lossy(&output.stdout).lines().next().map(str::to_owned)
}

/// Loads a file system's installed module.
pub fn probe(name: &str) -> Result<()> {
    probe_or_advise(name, "install wappa-dkms, try it inside `wappa vm`, or use --host fuse")
}

/// Loads an installed module.
pub fn probe_or_advise(name: &str, advice: &str) -> Result<()> {
    let output = kmod("modprobe").args(["--", name]).output();
    let cause = match output {
        Ok(output) if output.status.success() => return Ok(()),
        Ok(output) => String::from_utf8_lossy(&output.stderr).trim().replace('\n', "; "),
        Err(error) => format!("modprobe: {error}"),
    };
    bail!("cannot load the module {name} ({cause}); {advice}")
}

/// Loads a module's file, after the `host` module, and returns the name under which it is loaded.
///
/// Two builds of one crate have the same name, which the kernel allows only once. The second gets
/// its checksum added to its name, and loses its signature, which would now be refused as forged.
pub fn insert(path: &Path, host: &str) -> Result<String> {
    let shown = path.display();
    let mut image = fs::read(path).with_context(|| format!("cannot read {shown}"))?;
    let checksum = wappa::crc32c(0, &image);
    let field =
        name_field(&mut image).with_context(|| format!("{shown} is not a kernel module"))?;
    let mut name = String::from_utf8_lossy(field).trim_end_matches('\0').to_owned();
    if is_loaded(&name) {
        name = format!("{name:.40}_{checksum:08x}");
        field.fill(0);
        field.iter_mut().zip(name.bytes()).for_each(|(to, from)| *to = from);
        image.truncate(image.strip_suffix(SIGNED).unwrap_or(&image).len());
    }
    if !is_loaded(host) {
        probe(host)?;
    }
    match init_module(&image, c"") {
        Ok(()) | Err(Errno::EXIST) => Ok(name),
        Err(Errno::PROTO) => bail!("{shown} was built for another {host}.ko; rebuild it"),
        Err(Errno::KEYREJECTED) => {
            bail!(
                "the kernel takes only signed modules; sign {shown}, and give each version its own name"
            )
        }
        Err(errno) => bail!("cannot load {shown}: {errno}; see `dmesg`"),
    }
}

fn name_field(image: &mut [u8]) -> Option<&mut [u8]> {
    let file = object::File::parse(&*image).ok()?;
    let (start, _) = file.section_by_name(".gnu.linkonce.this_module")?.file_range()?;
    image.get_mut(start as usize + NAME_OFFSET..)?.get_mut(..NAME_BYTES)
}

/// Does nothing if it is still in use.
pub fn unload_if_unused(name: &str) {
    if let Ok(name) = CString::new(name) {
        let _ = delete_module(&name, 0);
    }
}
