//! The virtual machine, as a QEMU command line.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, PipeReader};
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::Result;
use rustix::io::{Errno, FdFlags, fcntl_setfd};
use rustix::process::{Signal, getpid, getppid, set_parent_process_death_signal};

use super::disk::Disk;
use super::guest::Share;
use super::{DiskCache, VmOptions};
use crate::root::BootFiles;
use crate::{Arch, files, tool};

const BARE_MACHINE: &[&str] = &["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none"];

/// What differs between the architectures' machines.
struct Board {
    machine: &'static str,
    console: &'static str,
    /// The CPU to emulate when the time that counts is the host's, and when it is instructions.
    quick_cpu: &'static str,
    counted_cpu: &'static str,
}

/// Five-level page tables and copying by `rep movsb` are slow to emulate. QEMU 7.2 gets the upper
/// half of a 256-bit AES instruction wrong.
const X86: Board = Board {
    machine: "q35",
    console: "console=ttyS0",
    quick_cpu: "max,vaes=off,la57=off,erms=off,fsrm=off",
    counted_cpu: "max,vaes=off,la57=off",
};

/// Scalable vectors and the standard cipher for pointer authentication are slow to emulate.
const ARM: Board = Board {
    machine: "virt,gic-version=max",
    console: "console=ttyAMA0",
    quick_cpu: "max,sve=off,sme=off,pauth-impdef=on",
    counted_cpu: "max,sve=off,sme=off,pauth-impdef=on",
};

impl Board {
    fn of(arch: Arch) -> Board {
        if arch == Arch::Amd64 { X86 } else { ARM }
    }
}

fn qemu(arch: Arch) -> String {
    format!("qemu-system-{}", arch.cpu())
}

/// Warnings reach the console, and an oops or a panic ends QEMU. The timer check and the
/// self-tests only take time, and the former fails on a busy host.
const KERNEL_WORDS: &str = "loglevel=5 oops=panic panic=-1 no_timer_check cryptomgr.notests";

/// QEMU translates a program anew at each address, which triples the cost of starting one.
const EMULATION_WORDS: &str = "norandmaps";

/// A counted clock leaps ahead while the guest waits for the host, which looks like a hang.
const ICOUNT_WORDS: &str = "nowatchdog sysctl.kernel.hung_task_timeout_secs=0";

const VIRTIO: &str = "virtio-blk-pci";
/// Like many real drives, it transfers at most 128 KiB at a time.
const NVME: &str = "nvme,mdts=5";

const KVM_PROBE_SECONDS: &str = "8";

#[derive(Clone, Copy, PartialEq)]
pub enum Accelerator {
    Kvm,
    Emulation,
    /// With a thread for each CPU, QEMU 7.2 may run code that another CPU has just patched away.
    SerialEmulation,
    CountedEmulation,
}

impl Accelerator {
    pub fn choose(options: &VmOptions, boot: &BootFiles, cache: &Path) -> Result<Self> {
        if options.icount {
            return Ok(Self::CountedEmulation);
        }
        let emulation = if options.take_turns { Self::SerialEmulation } else { Self::Emulation };
        let has_kvm = File::options().read(true).write(true).open("/dev/kvm").is_ok();
        if !has_kvm || options.arch != Arch::NATIVE {
            return Ok(emulation);
        }
        let answer = cache.join("kvm-boots");
        if !answer.exists() {
            files::update(&answer, if kvm_boots(boot) { "yes\n" } else { "no\n" })?;
        }
        Ok(if files::holds(&answer, "yes\n") { Self::Kvm } else { emulation })
    }

    /// QEMU's arguments for a machine with no devices.
    fn args(self, board: &Board) -> Vec<&'static str> {
        let accelerator: &[&str] = match self {
            Self::Kvm => &["-accel", "kvm", "-cpu", "host"],
            Self::Emulation => &["-accel", "tcg", "-cpu", board.quick_cpu],
            Self::SerialEmulation => &["-accel", "tcg,thread=single", "-cpu", board.quick_cpu],
            Self::CountedEmulation => {
                &["-accel", "tcg", "-cpu", board.counted_cpu, "-icount", "shift=0,sleep=off"]
            }
        };
        [BARE_MACHINE, &["-machine", board.machine], accelerator].concat()
    }
}

/// Nested KVM may open and then hang. A kernel that gets as far as missing its root has booted.
fn kvm_boots(boot: &BootFiles) -> bool {
    let (mut probe, board) = (Command::new("timeout"), Board::of(Arch::NATIVE));
    probe.args(["--signal=KILL", KVM_PROBE_SECONDS, &qemu(Arch::NATIVE)]);
    probe.args(Accelerator::Kvm.args(&board)).args(["-m", "512", "-smp", "2", "-serial", "stdio"]);
    probe
        .args(["-append", &format!("{} {KERNEL_WORDS}", board.console), "-kernel"])
        .arg(&boot.vmlinux);
    tool::output(&mut probe).is_ok_and(|console| console.contains("Unable to mount root fs"))
}

pub struct Machine<'a> {
    pub options: &'a VmOptions,
    pub boot: BootFiles,
    /// Images to lay over the root.
    pub layers: Vec<PathBuf>,
    pub accelerator: Accelerator,
    pub initrd: File,
    pub disks: Vec<Disk>,
    pub shares: Vec<Share>,
}

/// A running QEMU and our ends of its channels, which all close when it exits.
pub struct Running {
    pub qemu: Child,
    pub qemu_log: PipeReader,
    pub console: UnixStream,
    pub stdin: UnixStream,
    pub stdout: UnixStream,
    pub stderr: UnixStream,
    pub control: UnixStream,
}

impl Machine<'_> {
    /// Starts QEMU, which is killed when the calling thread ends.
    pub fn start(&self) -> Result<Running> {
        let mut command = self.command();
        let mut far_ends = Vec::new();
        let mut channel = |name: &str| -> io::Result<UnixStream> {
            let (near, far) = UnixStream::pair()?;
            command.arg("-chardev").arg(format!("socket,id={name},fd={}", far.as_raw_fd()));
            match name {
                "console" => command.args(["-serial", "chardev:console"]),
                _ => {
                    command.arg("-device").arg(format!("virtserialport,chardev={name},name={name}"))
                }
            };
            far_ends.push(far);
            Ok(near)
        };
        let (console, stdin) = (channel("console")?, channel("stdin")?);
        let (stdout, stderr) = (channel("stdout")?, channel("stderr")?);
        // Ports connect in this order, so a guest that can write to the last one has them all.
        let control = channel("control")?;

        // QEMU inherits the locks so that they last until its last write, even if we are killed.
        let mut inherited: Vec<_> = self.disks.iter().map(|disk| disk.lock.as_raw_fd()).collect();
        inherited.extend(far_ends.iter().map(AsRawFd::as_raw_fd));
        inherited.push(self.initrd.as_raw_fd());

        let (qemu_log, log_writer) = io::pipe()?;
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log_writer);
        let parent = getpid();
        let prepare = move || {
            set_parent_process_death_signal(Some(Signal::KILL))?;
            if getppid() != Some(parent) {
                return Err(Errno::SRCH.into());
            }
            inherited.iter().try_for_each(|&descriptor: &RawFd| {
                // SAFETY: `self` and `far_ends` keep these open until `spawn` has returned.
                let descriptor = unsafe { BorrowedFd::borrow_raw(descriptor) };
                Ok(fcntl_setfd(descriptor, FdFlags::empty())?)
            })
        };
        // SAFETY: `prepare` only makes system calls; it neither allocates nor takes a lock.
        unsafe { command.pre_exec(prepare) };
        let qemu = command.spawn().map_err(|error| tool::not_started(&command, error))?;
        Ok(Running { qemu, qemu_log, console, stdin, stdout, stderr, control })
    }

    fn command(&self) -> Command {
        let (options, board) = (self.options, Board::of(self.options.arch));
        let mut words = vec![board.console, KERNEL_WORDS];
        words.extend((self.accelerator != Accelerator::Kvm).then_some(EMULATION_WORDS));
        words.extend(options.icount.then_some(ICOUNT_WORDS));
        words.extend(options.append.iter().map(String::as_str));

        let mut command = Command::new(qemu(options.arch));
        command.args(self.accelerator.args(&board));
        command.args(["-smp", &options.cpus.to_string(), "-m", &options.memory_mib.to_string()]);
        command.arg("-kernel").arg(&self.boot.vmlinux).arg("-append").arg(words.join(" "));
        command.arg("-initrd").arg(format!("/proc/self/fd/{}", self.initrd.as_raw_fd()));
        command.args(["-device", "virtio-serial-pci,max_ports=5"]);

        // The guest names disks in this order, so the root comes last.
        let cache = match options.disk_cache {
            DiskCache::Writeback => "writeback",
            DiskCache::None => "none",
            DiskCache::Unsafe => "unsafe",
        };
        for (index, disk) in self.disks.iter().enumerate() {
            let settings = format!("cache={cache},discard=unmap,werror=report");
            let model = if index < options.disks.len() { VIRTIO } else { NVME };
            add_disk(&mut command, model, &format!("disk{index}"), &settings, &disk.path);
        }
        add_disk(&mut command, VIRTIO, "wappa-root", "readonly=on", &self.boot.root_image);
        for (number, layer) in (1..).zip(&self.layers) {
            add_disk(&mut command, VIRTIO, &format!("wappa-layer{number}"), "readonly=on", layer);
        }

        for (index, share) in self.shares.iter().enumerate() {
            let read_only = if share.writable { "off" } else { "on" };
            let settings = format!(
                "local,mount_tag=share{index},security_model=none,multidevs=remap,\
                 readonly={read_only},path="
            );
            command.arg("-virtfs").arg(ending_in_path(&settings, &share.path));
        }
        command
    }
}

fn add_disk(command: &mut Command, model: &str, name: &str, settings: &str, path: &Path) {
    let drive = format!("if=none,id={name},format=raw,file.locking=off,{settings},file=");
    command.arg("-drive").arg(ending_in_path(&drive, path));
    command.arg("-device").arg(format!("{model},drive={name},serial={name}"));
}

/// Appends a path to a list of QEMU options, where a comma is written twice.
fn ending_in_path(options: &str, path: &Path) -> OsString {
    let parts: Vec<_> = path.as_os_str().as_bytes().split(|&byte| byte == b',').collect();
    OsString::from_vec([options.as_bytes(), &parts.join(&b",,"[..])].concat())
}

#[cfg(test)]
mod tests {
    use std::ffi::OsStr;

    use super::*;

    #[test]
    fn a_path_cannot_add_options() {
        let path = Path::new(OsStr::from_bytes(b"/a b,readonly=on,,\xff"));
        assert_eq!(ending_in_path("file=", path).as_bytes(), b"file=/a b,,readonly=on,,,,\xff");
    }
}
