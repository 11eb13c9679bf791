//! The `wappa` command. `docs/reference/commands.md` is the user's view, and each subcommand has a file.

mod activity;
mod bench;
mod crashtest;
mod doctor;
mod facts;
mod file_systems;
mod kernel;
mod metrics;
mod modules;
mod mount;
mod mount_helper;
mod package;
mod probe;
mod project;
mod recording;
mod release;
mod remount;
mod replay;
mod run;
mod sched;
mod scrub;
#[cfg(test)]
mod snapshot;
mod status;
mod top;
mod umount;
mod upgrade;
mod upgrade_all;
mod vm;
mod volume;

use std::env;
use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use wappa_os::report;
use wappa_server::{Job, parse_arguments};
use wappa_volume::{fsck::FsckArgs, grow::GrowArgs, inspect::InspectArgs, mkfs::MkfsArgs};
use wappa_volume::{scrub::ScrubArgs, tune::TuneArgs};

/// Safe-Rust file systems and CPU schedulers, for a stock Linux kernel.
#[derive(clap::Parser)]
#[command(name = "wappa", version)]
enum Command {
    /// Format an image file or a device.
    Mkfs(volume::Args<MkfsArgs>),
    /// Check a volume, mounted or not.
    Fsck {
        #[command(flatten)]
        args: volume::Args<FsckArgs>,
        #[command(flatten)]
        _flags: volume::FsckFlags,
    },
    /// Enlarge a volume, mounted or not.
    Grow(volume::Args<GrowArgs>),
    /// Change a volume's label, UUID or format, mounted or not.
    Tune(volume::Args<TuneArgs>),
    /// Check all file data of a mount, and list the damaged files.
    Scrub(ScrubArgs),
    /// Describe an unmounted volume, or one of its inodes.
    Inspect(volume::Args<InspectArgs>),
    /// Mount a volume, and return once it is mounted.
    Mount(mount::Args),
    /// Unmount, and return once all is durable and the image is released.
    Umount(umount::Args),
    /// Snapshot, fork, compare, restore, send and limit directory trees.
    Subvolume(wappa_subvolume::Args),
    /// Run a command on a fork, show what it has changed, and keep or discard that.
    Try(wappa_subvolume::TryArgs),
    /// Run a command whose file calls on direct mounts skip the kernel.
    Run(run::Args),
    /// Show what serves a mount, its free space and its counters.
    Status(status::Args),
    /// Print counters and latencies, for Prometheus or as JSON.
    Metrics(metrics::Args),
    /// Say which hosts this machine can run, and what the others lack.
    Doctor(doctor::Args),
    /// Watch a mount's calls and their latencies, and a direct mount's workers and clients.
    Top(top::Args),
    /// Replace the code behind a mount, while applications keep running.
    Upgrade(upgrade::Args),
    /// Run a recorded mount or a recovery's report again, and stop at the first difference.
    Replay(replay::Args),
    /// Ask where a file came from, or what it affected.
    #[command(subcommand)]
    Prov(wappa_prov_commands::Command),
    /// Start, upgrade or stop a CPU scheduler.
    #[command(subcommand)]
    Sched(sched::Command),
    /// Make a project for a file system or a scheduler of your own.
    New(project::new::Args),
    /// Build the project's kernel module and server program.
    Build(project::build::Args),
    /// Run the project's tests and the crash explorer, and try it on each host.
    Test(project::test::Args),
    /// Run a command as root in a virtual machine that has Wappa installed.
    Vm(vm::Args),
    /// Cut the power of a simulated disk all through many workloads, and check what is left.
    Crashtest(crashtest::Args),
    /// Measure wappafs against ext4 and other file systems.
    Bench(bench::Args),
    /// Serve a mount for the supervisor on standard input.
    #[command(hide = true)]
    Serve(file_systems::Choice),
    /// Tell udev a device's type, label and UUID.
    #[command(hide = true)]
    Probe(probe::Args),
    /// Write the files that `make deb` cannot just copy.
    #[command(hide = true)]
    Package(package::Args),
}

fn main() -> ExitCode {
    if let Some(status) = mount_helper::run_if_called() {
        return status;
    }
    parse_arguments(arguments()).map_or_else(Ok, dispatch).unwrap_or_else(|error| {
        report::error(&error);
        ExitCode::FAILURE
    })
}

/// The subcommands that choose their own exit status return it. The others succeed or give an error.
fn dispatch(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Mkfs(args) => return Ok(args.run(Job::Mkfs)),
        Command::Fsck { args, .. } => return Ok(args.run(Job::Fsck)),
        Command::Grow(args) => return Ok(args.run(Job::Grow)),
        Command::Tune(args) => return Ok(args.run(Job::Tune)),
        Command::Scrub(args) => return scrub::run(&args),
        Command::Inspect(args) => return Ok(args.run(Job::Inspect)),
        Command::Serve(choice) => return Ok(choice.run(&Job::Serve { fs: None })),
        Command::Mount(args) => return mount::run(args),
        Command::Run(args) => return Ok(run::run(&args)),
        Command::Try(args) => return Ok(wappa_subvolume::try_command(&args)),
        Command::Replay(args) => return replay::run(args),
        Command::Sched(command) => return sched::run(&command),
        Command::Probe(args) => return probe::run(&args),
        Command::Vm(args) => return Ok(vm::run(args)),
        Command::Crashtest(args) => return crashtest::run(&args),
        Command::Subvolume(args) => wappa_subvolume::run(&args)?,
        Command::Umount(args) => umount::run(&args)?,
        Command::Status(args) => status::run(&args)?,
        Command::Metrics(args) => metrics::run(&args)?,
        Command::Doctor(args) => doctor::run(&args)?,
        Command::Top(args) => top::run(&args)?,
        Command::Upgrade(args) => upgrade::run(&args)?,
        Command::Prov(command) => wappa_prov_commands::run(&command)?,
        Command::Package(args) => package::run(&args)?,
        Command::New(args) => project::new::run(args)?,
        Command::Build(args) => project::build::run(args)?,
        Command::Test(args) => project::test::run(&args)?,
        Command::Bench(args) => bench::run(&args)?,
    }
    Ok(ExitCode::SUCCESS)
}

/// The command line, in which `mkfs.NAME` stands for `wappa mkfs --fs NAME`, and likewise `fsck`.
fn arguments() -> Vec<OsString> {
    let mut arguments: Vec<_> = env::args_os().collect();
    let program = arguments.first().and_then(|path| Path::new(path).file_name()?.to_str());
    if let Some((command @ ("mkfs" | "fsck"), name)) = program.and_then(|it| it.split_once('.')) {
        let expansion = ["wappa", command, "--fs", name].map(OsString::from);
        arguments.splice(..1, expansion);
    }
    arguments
}
