//! The `wappa` command. `docs/reference/commands.md` is the user's view, and each subcommand has a file.

mod activity;
mod bench;
mod crashtest;
mod doctor;
mod file_systems;
mod fsck;
mod grow;
mod inspect;
mod kernel;
mod metrics;
mod mkfs;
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
#[cfg(test)]
mod snapshot;
mod status;
mod top;
mod umount;
mod upgrade;
mod upgrade_all;
mod vm;

use std::env;
use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use wappa_server::{Job, report};

/// Safe-Rust file systems and CPU schedulers, for a stock Linux kernel.
#[derive(clap::Parser)]
#[command(name = "wappa", version)]
enum Command {
    /// Format an image file or a device.
    Mkfs(mkfs::Args),
    /// Check an unmounted volume.
    Fsck(fsck::Args),
    /// Enlarge an unmounted volume.
    Grow(grow::Args),
    /// Describe an unmounted volume, or one of its inodes.
    Inspect(inspect::Args),
    /// Mount a volume, and return once it is mounted.
    Mount(mount::Args),
    /// Unmount, and return once all is durable and the image is released.
    Umount(umount::Args),
    /// Run a command whose file calls on direct mounts skip the kernel.
    Run(run::Args),
    /// Show what serves a mount, and its counters.
    Status(status::Args),
    /// Print counters and latencies, for Prometheus or as JSON.
    Metrics(metrics::Args),
    /// Say which hosts this machine can run, and what the others lack.
    Doctor(doctor::Args),
    /// Watch the workers and the clients of a direct mount.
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
    let outcome = match report::parse_arguments(arguments()) {
        Err(status) => Ok(status),
        Ok(Command::Mkfs(args)) => Ok(mkfs::run(args)),
        Ok(Command::Fsck(args)) => Ok(fsck::run(args)),
        Ok(Command::Grow(args)) => Ok(grow::run(args)),
        Ok(Command::Inspect(args)) => Ok(inspect::run(args)),
        Ok(Command::Mount(args)) => mount::run(args),
        Ok(Command::Umount(args)) => umount::run(&args).map(|()| ExitCode::SUCCESS),
        Ok(Command::Run(args)) => Ok(run::run(&args)),
        Ok(Command::Status(args)) => status::run(&args).map(|()| ExitCode::SUCCESS),
        Ok(Command::Metrics(args)) => metrics::run(&args).map(|()| ExitCode::SUCCESS),
        Ok(Command::Doctor(args)) => doctor::run(&args).map(|()| ExitCode::SUCCESS),
        Ok(Command::Top(args)) => top::run(&args).map(|()| ExitCode::SUCCESS),
        Ok(Command::Upgrade(args)) => upgrade::run(&args).map(|()| ExitCode::SUCCESS),
        Ok(Command::Replay(args)) => replay::run(args),
        Ok(Command::Prov(command)) => {
            wappa_prov_commands::run(&command).map(|()| ExitCode::SUCCESS)
        }
        Ok(Command::Sched(command)) => sched::run(&command),
        Ok(Command::Serve(choice)) => Ok(choice.run(&Job::Serve { fs: None })),
        Ok(Command::Probe(args)) => probe::run(&args),
        Ok(Command::Package(args)) => package::run(&args).map(|()| ExitCode::SUCCESS),
        Ok(Command::New(args)) => project::new::run(args).map(|()| ExitCode::SUCCESS),
        Ok(Command::Build(args)) => project::build::run(args).map(|()| ExitCode::SUCCESS),
        Ok(Command::Test(args)) => project::test::run(&args).map(|()| ExitCode::SUCCESS),
        Ok(Command::Vm(args)) => Ok(vm::run(args)),
        Ok(Command::Crashtest(args)) => crashtest::run(&args),
        Ok(Command::Bench(args)) => bench::run(&args).map(|()| ExitCode::SUCCESS),
    };
    outcome.unwrap_or_else(|error| {
        report::error(&error);
        ExitCode::FAILURE
    })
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
