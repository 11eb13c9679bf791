//! `wappa doctor`. Without `--test-kernel` it loads, mounts, builds and writes nothing.

mod machine;
mod trial;

use std::io::{self, Write};

use anyhow::Result;
use serde::Serialize;
use wappa_lab::{Arch, Series, is_admitted};
use wappa_os::{packages, report};

use self::machine::{Machine, exists, has_helper, has_module, has_program, may_use};

const IS_X86_64: bool = cfg!(target_arch = "x86_64");
const IS_PORTED: bool = IS_X86_64 || cfg!(target_arch = "aarch64");
const NEEDS_PORT: &str = "it runs only on x86-64 and arm64";
const NEEDS_ADMIN: &str = "this root lacks CAP_SYS_ADMIN; give the container that";

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object.
    #[arg(long)]
    json: bool,
    /// Check the kernel host in a VM with this kernel, by default the running one, and let DKMS build for its series.
    #[arg(long, value_name = "RELEASE", conflicts_with = "json")]
    test_kernel: Option<Option<String>>,
}

#[derive(Clone, Default, Serialize)]
struct Verdict {
    name: &'static str,
    ready: bool,
    /// What keeps it from running, each with its remedy.
    missing: Vec<String>,
    /// What only limits it.
    notes: Vec<String>,
}

impl Verdict {
    fn on(name: &'static str) -> Verdict {
        Verdict { name, ready: true, ..Verdict::default() }
    }

    /// For something that needs all that this one does.
    fn extended(&self, name: &'static str) -> Verdict {
        Verdict::on(name).needs(self.ready, format!("it needs what {} lacks", self.name))
    }

    fn needs(mut self, is_met: bool, otherwise: impl Into<String>) -> Verdict {
        self.ready &= is_met;
        self.missing.extend((!is_met).then(|| otherwise.into()));
        self
    }

    fn recommends(mut self, is_met: bool, otherwise: &str) -> Verdict {
        self.notes.extend((!is_met).then(|| otherwise.into()));
        self
    }

    fn needs_linux(self, machine: &Machine, major: u32, minor: u32) -> Verdict {
        let advice = format!("it needs Linux {major}.{minor}; install a newer kernel");
        self.needs(machine.has_linux(major, minor), advice)
    }

    fn needs_program(self, name: &str, package: &str) -> Verdict {
        let package = packages::name(package);
        self.needs(has_program(name), format!("{name} is not installed; install {package}"))
    }

    fn needs_module(self, machine: &Machine, name: &str) -> Verdict {
        let release = &machine.release;
        let advice = if has_program("dpkg") {
            format!("install wappa-dkms and linux-headers-{release}")
        } else {
            let headers = packages::name("linux-headers");
            format!("install {headers}, and build it with `wappa build --headers`")
        };
        let signing = "only signed modules load here; enrol DKMS's key with `mokutil --import`";
        self.needs(has_module(name), format!("this kernel has no {name}.ko; {advice}"))
            .needs(machine.is_root, "it is for root; use sudo")
            .needs(!machine.is_root || machine::may_administer(), NEEDS_ADMIN)
            .recommends(!machine::demands_signatures() || crate::modules::is_loaded(name), signing)
    }

    fn lines(&self) -> impl Iterator<Item = String> {
        let head = format!("{:11} {}", self.name, if self.ready { "ready" } else { "not ready" });
        let missing = self.missing.iter().map(|line| format!("  missing: {line}"));
        let notes = self.notes.iter().map(|line| format!("  note: {line}"));
        [head].into_iter().chain(missing).chain(notes)
    }
}

pub fn run(args: &Args) -> Result<()> {
    let machine = &Machine::new();
    if let Some(release) = &args.test_kernel {
        return trial::run(release.as_ref().unwrap_or(&machine.release));
    }
    let fuse = fuse(machine);
    let (recovery, direct) = (recovery(machine, &fuse), direct(machine, &fuse));
    let hosts = [fuse, recovery, direct, kernel(machine), schedulers(machine), lab(machine)];
    if args.json {
        let all = serde_json::json!({ "linux": machine.release, "hosts": hosts });
        return Ok(writeln!(io::stdout(), "{all}")?);
    }
    let head = format!("Wappa {} on Linux {}", env!("CARGO_PKG_VERSION"), machine.release);
    Ok(report::print([head].into_iter().chain(hosts.iter().flat_map(Verdict::lines)))?)
}

fn fuse(machine: &Machine) -> Verdict {
    let has_device = exists("/dev/fuse");
    let verdict = Verdict::on("fuse")
        .needs_linux(machine, 5, 14)
        .needs(exists("/proc/self/mountinfo"), "/proc is not mounted; mount it")
        .needs(has_device, "there is no /dev/fuse; run `modprobe fuse`, or give the container it")
        .needs(!has_device || may_use("/dev/fuse"), "you may not open /dev/fuse; give it mode 0666")
        .recommends(
            exists("/dev/log"),
            "there is no /dev/log, so only --foreground mounts have a log",
        );
    if !machine.is_root {
        return verdict.needs_program("fusermount3", "fuse3");
    }
    let no_loops = "there are no loop devices, so sync(2) does not reach an image file's server";
    verdict
        .needs(machine::may_administer(), NEEDS_ADMIN)
        .recommends(may_use("/dev/loop-control"), no_loops)
}

fn recovery(machine: &Machine, fuse: &Verdict) -> Verdict {
    fuse.extended("recovery").needs_linux(machine, 6, 9)
}

fn direct(machine: &Machine, fuse: &Verdict) -> Verdict {
    let library =
        "libwappa_preload.so is not beside wappa; install the package, or Rust to build it";
    fuse.extended("direct")
        .needs_linux(machine, 6, 5)
        .needs(IS_X86_64 && cfg!(target_env = "gnu"), "`wappa run` needs x86-64 and glibc")
        .needs(has_helper("libwappa_preload.so", &["cargo"]), library)
}

fn kernel(machine: &Machine) -> Verdict {
    let is_tested = Series::of(&machine.release).is_some_and(is_admitted);
    Verdict::on("kernel")
        .needs(IS_PORTED, NEEDS_PORT)
        .needs(rustix::param::page_size() == 4096, "it needs pages of 4 KiB; use FUSE")
        .needs_linux(machine, 6, 12)
        .needs_module(machine, "wappa")
        .recommends(is_tested, "this series of Linux is untested; run `wappa doctor --test-kernel`")
        .recommends(exists("/dev/loop-control"), "there are no loop devices, so no image files")
}

fn schedulers(machine: &Machine) -> Verdict {
    let sched_ext = "this kernel has no sched_ext; Debian's in backports has it";
    let attach = "wappa-sched-attach is not beside wappa; install the package, or Rust and clang";
    Verdict::on("schedulers")
        .needs(IS_X86_64, "they run only on x86-64")
        .needs(exists("/sys/kernel/sched_ext"), sched_ext)
        .needs(exists("/sys/kernel/btf/vmlinux"), "this kernel has no BTF; use a stock one")
        .needs_module(machine, "wappa_sched")
        .needs(has_helper("wappa-sched-attach", &["cargo", "clang"]), attach)
}

fn lab(machine: &Machine) -> Verdict {
    let may_chroot = has_program("newuidmap") || has_program("sudo");
    let no_chroot = format!("it cannot make its chroot; install {}", packages::name("uidmap"));
    let qemu = if IS_X86_64 { "qemu-system-x86" } else { "qemu-system-arm" };
    Verdict::on("lab")
        .needs(IS_PORTED, NEEDS_PORT)
        .needs_program("cargo", "Rust")
        .needs_program("objcopy", "binutils")
        .needs_program(&format!("qemu-system-{}", Arch::NATIVE.cpu()), qemu)
        .needs_program("mmdebstrap", "mmdebstrap")
        .needs(machine.is_root || may_chroot, no_chroot)
        .needs(!machine.is_root || machine::may_administer(), NEEDS_ADMIN)
        .recommends(
            may_use("/dev/kvm"),
            "you cannot use /dev/kvm, so guests are emulated, and slow",
        )
}
