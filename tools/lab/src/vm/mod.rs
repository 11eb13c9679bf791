//! Running one command in a fresh guest.
//!
//! `guest` decides what the guest finds when it boots, `qemu` describes the machine, `boot` sees it
//! start, `session` carries the streams while it runs, and `kernel_log` judges the kernel afterwards.
//! A run makes no file on the host and QEMU dies with its caller, so killing the caller is a clean
//! power cut.

mod boot;
mod cpio;
mod disk;
mod guest;
mod kernel_log;
mod qemu;
mod session;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use clap::builder::FalseyValueParser;
use wappa_os::report;

use self::boot::Boot;
use self::disk::Disk;
use self::guest::Guest;
use self::qemu::{Accelerator, Machine};
use self::session::{Ending, Report};
use crate::root::BootFiles;
use crate::{Arch, InstalledKernel, Kernel, Lab, tool};

const DEFAULT_MEMORY_MIB: u32 = 2048;
const DEFAULT_CPUS: u32 = 2;

/// The machine to boot and the command to run in it: the arguments of `wappa vm`.
#[derive(Clone, Debug, clap::Args)]
pub struct VmOptions {
    /// The kernel to boot, which may also be a series such as 7.2. In a scheduler's project, the
    /// default is `latest`.
    #[arg(long, default_value_t)]
    pub kernel: Kernel,

    /// Boot one of this machine's kernels, by its release or the directory of its modules.
    #[arg(long, value_name = "RELEASE", value_parser = InstalledKernel::find)]
    #[arg(conflicts_with_all = ["kernel", "arch"])]
    pub installed_kernel: Option<InstalledKernel>,

    /// The guest's architecture. Another than this machine's is always emulated.
    #[arg(long, value_enum, default_value_t = Arch::NATIVE)]
    pub arch: Arch,

    /// A file or device to attach. The first is /dev/vda, the second /dev/vdb, and so on.
    #[arg(long = "disk", value_name = "IMAGE")]
    pub disks: Vec<PathBuf>,

    /// A file or device to attach as an NVMe drive. It is /dev/nvme0n1 after `modprobe nvme`.
    #[arg(long, value_name = "IMAGE")]
    pub nvme: Option<PathBuf>,

    /// How the host caches the disks.
    #[arg(long, value_enum, default_value_t, value_name = "MODE")]
    pub disk_cache: DiskCache,

    /// Another directory to share, writable, at the same path.
    #[arg(long = "share", value_name = "DIR")]
    pub shares: Vec<PathBuf>,

    /// A Debian package whose files to add to the guest, with those of the packages it needs.
    #[arg(long = "package", value_name = "NAME")]
    pub packages: Vec<String>,

    /// Emulate with a clock that counts instructions, so that timings repeat. It implies one CPU,
    /// unless --cpus is given.
    #[arg(long)]
    pub icount: bool,

    /// When emulating, run the CPUs in turns on one thread.
    #[arg(long, env = "WAPPA_TAKE_TURNS", value_parser = FalseyValueParser::new())]
    pub take_turns: bool,

    /// The guest's memory, such as 512M or 4G.
    #[arg(long = "memory", value_name = "SIZE", value_parser = parse_memory)]
    #[arg(default_value_t = DEFAULT_MEMORY_MIB)]
    pub memory_mib: u32,

    /// The number of CPUs.
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=64))]
    #[arg(default_value_t = DEFAULT_CPUS, default_value_if("icount", "true", "1"))]
    pub cpus: u32,

    /// Stop the guest and fail after this long, such as 90, 90s, 10m or 2h.
    #[arg(long, value_name = "TIME", value_parser = parse_timeout)]
    pub timeout: Option<Duration>,

    /// More words for the kernel's command line.
    #[arg(long, value_name = "WORDS")]
    pub append: Vec<String>,

    /// The command and its arguments. No shell reads them.
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    pub command: Vec<OsString>,
}

impl VmOptions {
    /// The default machine, running `command`.
    pub fn new(command: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        Self {
            kernel: Kernel::default(),
            installed_kernel: None,
            arch: Arch::NATIVE,
            disks: Vec::new(),
            nvme: None,
            disk_cache: DiskCache::default(),
            shares: Vec::new(),
            packages: Vec::new(),
            icount: false,
            take_turns: false,
            memory_mib: DEFAULT_MEMORY_MIB,
            cpus: DEFAULT_CPUS,
            timeout: None,
            append: Vec::new(),
            command: command.into_iter().map(Into::into).collect(),
        }
    }
}

/// How the host caches a guest's disks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum DiskCache {
    /// Use the host's page cache, and pass the guest's flushes on.
    #[default]
    Writeback,
    /// Bypass the host's page cache, and pass the guest's flushes on.
    None,
    /// Ignore flushes: the image survives a crash of the guest, but not of the host.
    Unsafe,
}

/// What to install in the guest.
#[derive(Clone, Debug, Default)]
pub struct Payload {
    /// The program to install as `wappa`, `mkfs.wappafs` and `fsck.wappafs`.
    pub wappa: Option<PathBuf>,
    /// Programs and libraries that `wappa` needs, to install where it looks for them.
    pub helpers: Vec<PathBuf>,
    /// Modules built for the guest's kernel. They load by `modprobe` or by their aliases.
    pub modules: Vec<PathBuf>,
}

/// Ten times what a boot takes under emulation.
const BOOT_TIMEOUT: Duration = Duration::from_secs(75);
const BOOT_ATTEMPTS: u32 = 3;

impl Lab {
    /// Makes the guest and its kernel, unless the cache has them.
    pub fn prepare(&self, options: &VmOptions) -> Result<()> {
        self.for_arch(options.arch).boot_files_for(options).map(drop)
    }

    fn boot_files_for(&self, options: &VmOptions) -> Result<BootFiles> {
        match &options.installed_kernel {
            Some(kernel) => self.installed_boot_files(kernel),
            None => self.boot_files(options.kernel),
        }
    }

    /// Runs a command in a fresh guest, on this process's standard streams, and returns its status.
    ///
    /// It is an error if the kernel reports a fault, the time runs out or the guest stops early.
    /// The telling part of the kernel's log then goes to standard error first.
    pub fn run(&self, options: &VmOptions, payload: &Payload) -> Result<u8> {
        ensure!(!options.command.is_empty(), "no command to run in the guest; name one after --");
        let images = options.disks.iter().chain(&options.nvme);
        let disks = images.map(|path| Disk::claim(path)).collect::<Result<_>>()?;
        let shares = guest::shares(self, options)?;
        let lab = self.for_arch(options.arch);
        let boot = lab.boot_files_for(options)?;
        let layers =
            Vec::from_iter(boot.modules.clone().into_iter().chain(lab.layer(&options.packages)?));
        let guest = Guest::plan(shares, options, layers.len())?;
        let accelerator = Accelerator::choose(options, &boot, &self.cache)?;
        let initrd = guest.initrd(options.arch, &boot, payload)?;
        let shares = guest.shares;
        let machine = Machine { options, boot, layers, accelerator, initrd, disks, shares };
        let began = Instant::now();
        let time_left = || options.timeout.map(|it| it.saturating_sub(began.elapsed()));
        let (mut running, mut boot_log) = (machine.start()?, Vec::new());
        for attempt in 1..=BOOT_ATTEMPTS {
            let patience = time_left().map_or(BOOT_TIMEOUT, |it| it.min(BOOT_TIMEOUT));
            let boot = boot::watch(&running.control, &running.console, &mut boot_log, patience)?;
            if boot == Boot::Over || attempt == BOOT_ATTEMPTS || time_left() == Some(Duration::ZERO)
            {
                break;
            }
            report::say("the emulator has spoilt the boot; starting it again");
            running.qemu.kill().and_then(|()| running.qemu.wait())?;
            (running, boot_log) = (machine.start()?, Vec::new());
        }
        drop(machine);
        check_outcome(&session::run_to_end(running, &boot_log, time_left())?)
    }
}

fn check_outcome(report: &Report) -> Result<u8> {
    let show = |lines: &[&str]| lines.iter().try_for_each(|line| writeln!(io::stderr(), "{line}"));
    let log: Vec<_> = report.kernel_log.lines().collect();
    if let Some(fault) = kernel_log::first_fault(&log) {
        show(fault.excerpt)?;
        bail!("the guest's kernel reported a fault, shown above: {}", fault.headline);
    }
    let problem = match report.ending {
        Ending::Exited(status) => return Ok(status),
        Ending::TimedOut => "the guest ran out of time; allow more with --timeout",
        Ending::Stopped if !report.qemu_status.success() => {
            bail!("QEMU failed ({}): {}", report.qemu_status, tool::cause(&report.qemu_log))
        }
        Ending::Stopped => "the guest stopped before the command ended",
    };
    show(kernel_log::tail(&log))?;
    bail!(problem)
}

/// A bare number is in MiB.
fn parse_memory(text: &str) -> Result<u32, &'static str> {
    let with_unit = || u32::try_from(wappa::host::parse_size(text).ok()? >> 20).ok();
    let mib = text.trim().parse().ok().or_else(with_unit);
    mib.filter(|&mib| mib >= 256).ok_or("give a size of at least 256M, such as 512M or 4G")
}

/// A bare number is in seconds. The case does not matter, so `10M` is minutes and not months.
fn parse_timeout(text: &str) -> Result<Duration, &'static str> {
    let with_unit = || humantime::parse_duration(&text.to_ascii_lowercase()).ok();
    let timeout = text.trim().parse().ok().map(Duration::from_secs).or_else(with_unit);
    timeout.filter(|it| !it.is_zero()).ok_or("give a time such as 90s, 10m or 2h")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_takes_the_usual_spellings() {
        for text in ["4096", "4096M", "4g", "4GiB", "4 GB"] {
            assert_eq!(parse_memory(text), Ok(4096), "{text}");
        }
        assert_eq!(parse_memory("1.5G"), Ok(1536));
        for text in ["", "G", "4", "-1G", "4X", "99999999G"] {
            assert!(parse_memory(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_timeout_is_in_seconds_unless_it_says_otherwise() {
        assert_eq!(parse_timeout("90"), Ok(Duration::from_secs(90)));
        for text in ["10m", "10M", "10 min", "600s"] {
            assert_eq!(parse_timeout(text), Ok(Duration::from_secs(600)), "{text}");
        }
        assert!(parse_timeout("0").is_err() && parse_timeout("soon").is_err());
    }
}
