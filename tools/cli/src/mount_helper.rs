//! `mount.NAME`, which mount(8) runs for `-t NAME`, for a line of fstab and for a mount unit.
//!
//! It picks a host, and leaves the rest to `wappa mount`. No `umount.NAME` is needed: root's mounts
//! name a block device, and so the system call waits for the final sync on every host.

use std::env;
use std::ffi::OsString;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Context, Result, anyhow, ensure};
use clap::{Parser, ValueEnum};
use procfs::process::Process;
use wappa::Options;
use wappa_os::report;
use wappa_server::{MountOptions, split_options};

use crate::file_systems::Choice;
use crate::mount::Host;
use crate::{kernel, modules, recording, remount};

/// The statuses of mount(8).
const USAGE: u8 = 1;
const MOUNT_FAILURE: u8 = 32;

/// The options that are for mount(8) and systemd, besides those that start with `x-`.
const NOT_OURS: [&str; 15] = [
    "auto", "noauto", "nofail", "_netdev", "comment", "user", "nouser", "users", "nousers",
    "owner", "noowner", "group", "nogroup", "helper", "uhelper",
];

/// Mount a Wappa volume for mount(8).
///
/// The option host=kernel, host=fuse or host=direct says where the file system's code runs. Without
/// it, that is the kernel unless an option needs a server. If the module does not load, FUSE takes
/// the kernel's place. The other options are those of wappa-mount(1), and `remount`.
///
/// The status is 0 on success, 1 for a wrong command line and 32 for any other failure.
#[derive(Parser)]
#[command(name = "mount.wappafs", version)]
pub struct Args {
    /// The image file or the block device.
    source: PathBuf,
    /// The directory to mount on.
    dir: PathBuf,
    /// Mount options, separated by commas.
    #[arg(short, value_name = "OPTS")]
    options: Vec<String>,
    /// Leave out the options that the file system does not know.
    #[arg(short)]
    sloppy: bool,
    /// Check the options, and mount nothing.
    #[arg(short)]
    fake: bool,
    #[arg(short = 'N', hide = true)]
    namespace: Option<OsString>,
    #[arg(short = 'n', short_alias = 'v', hide = true, action = clap::ArgAction::Count)]
    _ignored: u8,
    #[arg(short = 't', hide = true)]
    _subtype: Option<OsString>,
}

/// Does the helper's work, if this program was run under such a name.
pub fn run_if_called() -> Option<ExitCode> {
    let program = PathBuf::from(env::args_os().next()?);
    let choice = Choice { fs: program.file_name()?.to_str()?.strip_prefix("mount.")?.into() };
    let status = match Args::try_parse().map(|args| run(&args, &choice)) {
        Ok(Ok(true)) => 0,
        Ok(Ok(false)) => MOUNT_FAILURE,
        Ok(Err(error)) => {
            report::error(&error);
            MOUNT_FAILURE
        }
        Err(error) if error.print().is_ok() && !error.use_stderr() => 0,
        Err(_) => USAGE,
    };
    Some(status.into())
}

/// Returns whether it succeeded. If not, `wappa mount` has said why.
fn run(args: &Args, choice: &Choice) -> Result<bool> {
    ensure!(args.namespace.is_none(), "cannot mount in another namespace; use `nsenter --mount`");
    let Request { host, is_remount, mut options } = Request::parse(&args.options)?;
    let parsed = MountOptions::parse(&options)?;
    if let Some(declaration) = choice.built_in() {
        let is_unknown = |option: &str| {
            let option = Options::new(option);
            option.iter().any(|(name, _)| parsed.own.get(name).is_some())
                && declaration.check_options(&option).is_err()
        };
        options.retain(|option| !(args.sloppy && is_unknown(option)));
        declaration.check_options(&MountOptions::parse(&options)?.own)?;
    }
    if args.fake {
        return Ok(true);
    } else if is_remount {
        return remount::run(&args.dir, host, &MountOptions::parse(&options)?).map(|()| true);
    }

    let choice = &recording::choose(choice, &args.source);
    let suits_kernel = rustix::process::geteuid().is_root() && parsed.first_for_server().is_none();
    let is_for_kernel = match host {
        // Asking for a standby, or for none, has always chosen a server.
        None if parsed.for_kernel().any(|(name, _)| name == "standby") => false,
        None => suits_kernel && loads_module(choice, args, false),
        // `wappa mount` says why a request does not suit.
        Some(Host::Kernel) => !suits_kernel || loads_module(choice, args, true),
        Some(_) => false,
    };
    let program = env::current_exe()?;
    let mut mount = if is_for_kernel { Command::new(program) } else { in_own_scope(&program) };
    mount.args(["mount", if is_for_kernel { "--host=kernel" } else { "--host=fuse" }, "--fs"]);
    mount.arg(&choice.fs).arg(format!("--options={}", options.join(",")));
    let status = mount.arg("--").args([&args.source, &args.dir]).status();
    Ok(status.context("cannot run `wappa mount`")?.success())
}

#[derive(Debug, PartialEq)]
struct Request {
    host: Option<Host>,
    is_remount: bool,
    /// For `wappa mount`.
    options: Vec<String>,
}

impl Request {
    fn parse(lists: &[String]) -> Result<Request> {
        let (mut host, mut is_remount, mut options) = (None, false, Vec::new());
        for option in split_options(lists) {
            match option.split_once('=').unwrap_or((option, "")) {
                ("remount", "") => is_remount = true,
                ("host", name) => {
                    let bad =
                        |_| anyhow!("bad mount option {option:?}: give kernel, fuse or direct");
                    host = Some(Host::from_str(name, false).map_err(bad)?);
                }
                (name, _) if NOT_OURS.contains(&name) => {}
                (name, _) if name.starts_with("x-") || name.starts_with("X-") => {}
                _ => options.push(option.to_owned()),
            }
        }
        options.extend((host == Some(Host::Direct)).then(|| "host=direct".to_owned()));
        Ok(Request { host, is_remount, options })
    }
}

/// A machine whose new kernel lacks the module should still come up with its volumes.
fn loads_module(choice: &Choice, args: &Args, is_asked_for: bool) -> bool {
    let Err(error) = kernel::load(choice) else { return true };
    if is_asked_for || choice.module_name().ok().and_then(modules::installed).is_some() {
        let notice = format!("mounting {} through FUSE: {error:#}", args.dir.display());
        report::say(&notice);
        // Early in a boot, nobody may keep standard error. The kernel refuses a long line.
        let line = format!("<4>wappa: {:.240}\n", report::one_line(&notice));
        let log = fs::File::options().write(true).open("/dev/kmsg");
        let _ = log.and_then(|mut log| log.write_all(line.as_bytes()));
    }
    false
}

/// A command that runs `program` in a systemd scope, where it outlives the caller's service or session.
/// Nothing stops such a scope at shutdown, so the server lasts until its volume is unmounted. A mount
/// unit's own control group has those properties already.
fn in_own_scope(program: &Path) -> Command {
    let in_scope = |program: &Path| {
        let mut command = Command::new("systemd-run");
        command.args(["--scope", "--quiet", "--collect", "--expand-environment=no"]);
        command.args(["--description=Wappa file system", "--property=DefaultDependencies=no"]);
        // By default systemd stops a scope when the OOM killer takes one of its processes.
        command.arg("--property=OOMPolicy=continue").arg(program);
        command
    };
    let groups = Process::myself().and_then(|it| it.cgroups());
    let wants_scope = rustix::process::geteuid().is_root()
        && Path::new("/run/systemd/system").exists()
        && !groups.is_ok_and(|all| all.into_iter().any(|it| it.pathname.ends_with(".mount")));
    let works = || in_scope("true".as_ref()).stderr(Stdio::null()).status();
    if wants_scope && works().is_ok_and(|status| status.success()) {
        in_scope(program)
    } else {
        Command::new(program)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_options_of_the_mount_are_passed_on() {
        let lists = ["rw,nofail,host=kernel,x-systemd.after=a,user=ü", "host=direct,remount,pin=1"];
        let options = ["rw", "pin=1", "host=direct"].map(String::from).into();
        let expected = Request { host: Some(Host::Direct), is_remount: true, options };
        assert_eq!(Request::parse(&lists.map(String::from)).unwrap(), expected);
    }
}
