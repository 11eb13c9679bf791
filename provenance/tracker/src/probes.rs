//! Loads `probes.bpf.c`, and defines the reports that it sends.

use std::fs;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result, ensure};
use libbpf_rs::{Link, Map, MapCore, MapFlags, ObjectBuilder, Program};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The inode number of the initial pid namespace. The probes see that namespace's pids.
const FIRST_PID_NAMESPACE: u64 = 0xefff_fffc;

pub const FORK: u32 = 0;
pub const PROGRAM: u32 = 1;
pub const DIRECTORY: u32 = 2;
pub const ARGUMENTS: u32 = 3;
pub const EXEC: u32 = 4;
pub const EXIT: u32 = 5;
pub const READ: u32 = 6;
pub const WRITE: u32 = 7;

pub const REGULAR: u64 = 1;
pub const PIPE: u64 = 2;
pub const TERMINAL: u64 = 3;
pub const AFRESH: u64 = 1;
pub const MAPPED: u64 = 2;
pub const IS_CUT: u64 = 8;

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Settings {
    root_ino: u64,
    own_pid: u32,
    mount_namespace: u32,
}

#[derive(Clone, Copy, Default, FromBytes)]
#[repr(C)]
pub struct Process {
    pub started_ns: u64,
    pub pid: u32,
    pub _programs: u32,
}

#[derive(Clone, Copy, Default, Hash, FromBytes)]
#[repr(C)]
pub struct Object {
    pub ino: u64,
    /// In the kernel's internal encoding, with 20 bits for the minor number.
    pub device: u32,
    pub generation: u32,
    pub kind: u64,
}

/// One report from the ring. For `PROGRAM`, `DIRECTORY` and `ARGUMENTS`, a text follows it.
#[derive(Clone, Copy, Default, FromBytes)]
#[repr(C)]
pub struct Report {
    pub at_ns: u64,
    pub process: Process,
    pub parent: Process,
    pub objects: [Object; 3],
    pub kind: u32,
    pub uid: u32,
    pub detail: u64,
    pub name: [u8; 16],
}

/// The attached probes, which run until this is dropped.
pub struct Probes {
    object: libbpf_rs::Object,
    _links: Vec<Link>,
}

impl Probes {
    pub fn attach() -> Result<Probes> {
        let inode =
            |path| fs::metadata(path).map(|metadata| metadata.ino()).context("is /proc mounted?");
        ensure!(
            inode("/proc/self/ns/pid")? == FIRST_PID_NAMESPACE,
            "it cannot run in a container's pid namespace; run it on the host"
        );
        let image = include_bytes!(concat!(env!("OUT_DIR"), "/probes.o"));
        let object = ObjectBuilder::default().open_memory(image).and_then(|it| it.load());
        let object = object
            .context("the kernel refuses the probes; it needs Linux 5.15 with BPF and BTF")?;
        let mut probes = Probes { object, _links: Vec::new() };
        let settings = Settings {
            root_ino: inode("/")?,
            own_pid: std::process::id(),
            mount_namespace: inode("/proc/self/ns/mnt")? as u32,
        };
        probes.map("settings")?.update(&[0; 4], settings.as_bytes(), MapFlags::ANY)?;
        let links = probes.object.progs_mut().map(|it| it.attach()).collect::<Result<_, _>>();
        probes._links = links.context(
            "cannot attach the probes; they need kprobes, and tracefs on /sys/kernel/tracing",
        )?;
        Ok(probes)
    }

    pub fn map(&self, name: &str) -> Result<Map<'_>> {
        self.object.maps().find(|map| map.name() == name).context("the probes lack a map")
    }

    /// How often the kernel has skipped a probe.
    pub fn skips(&self) -> Result<u64> {
        let of = |program: Program| {
            let path = format!("/proc/self/fdinfo/{}", program.as_fd().as_raw_fd());
            let fdinfo = fs::read_to_string(path)?;
            let count = fdinfo.lines().find_map(|line| line.strip_prefix("recursion_misses:"));
            Ok(count.context("the kernel does not count skipped probes")?.trim().parse::<u64>()?)
        };
        self.object.progs().map(of).sum()
    }
}

/// Whether [`Probes::skips`] is reliable. Before Linux 6.7 it stays zero for these kinds of probe.
pub fn kernel_counts_skips() -> bool {
    counts_skips(&rustix::system::uname().release().to_string_lossy())
}

fn counts_skips(release: &str) -> bool {
    let mut numbers = release.split(|it: char| !it.is_ascii_digit()).map(|it| it.parse().ok());
    (numbers.next().flatten(), numbers.next().flatten()) >= (Some(6), Some(7))
}

#[cfg(test)]
mod tests {
    #[test]
    fn skips_are_counted_from_linux_6_7() {
        let releases = ["6.7-rc1", "6.12.48+deb13-amd64", "7.0", "6.6.9", "5.15.0-9-generic", ""];
        assert_eq!(releases.map(super::counts_skips), [true, true, true, false, false, false]);
    }
}
