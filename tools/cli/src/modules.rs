//! Loading and unloading the kernel modules of file systems and schedulers.

use std::ffi::CString;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail};
use object::{Object, ObjectSection};
use rustix::io::Errno;
use rustix::system::{delete_module, init_module};

/// Where the name lies in the kernel's `struct module`, and how long it may be.
const NAME_OFFSET: usize = 24;
const NAME_BYTES: usize = 56;

pub fn is_loaded(name: &str) -> bool {
    Path::new("/sys/module").join(name).exists()
}

/// Loads a file system's installed module.
pub fn probe(name: &str) -> Result<()> {
    probe_or_advise(name, "try it inside `wappa vm`, or use --host fuse")
}

/// Loads an installed module.
pub fn probe_or_advise(name: &str, advice: &str) -> Result<()> {
    let output = Command::new("modprobe").args(["--", name]).output();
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
/// its checksum added to its name.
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
    }
    if !is_loaded(host) {
        probe(host)?;
    }
    match init_module(&image, c"") {
        Ok(()) | Err(Errno::EXIST) => Ok(name),
        Err(Errno::PROTO) => bail!("{shown} was built for another {host}.ko; rebuild it"),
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
