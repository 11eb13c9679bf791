//! `wappa try`.
//!
//! The command runs in a mount namespace of its own, in which a fork lies over the directory. A
//! snapshot from the same instant tells what the command has changed, and what others have.

use std::ffi::{CString, OsString};
use std::io::{self, IsTerminal};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::sync::Arc;
use std::{env, fs};

use anyhow::{Context, Result, bail};
use rustix::fs::{Mode, OFlags};
use rustix::mount::MountPropagationFlags;
use rustix::process::{getegid, geteuid};
use rustix::thread::UnshareFlags;
use signal_hook::consts::{SIGINT, SIGQUIT};
use wappa::{Ino, Subvolume};
use wappa_os::exit_status::{OWN_FAILURE, not_started};
use wappa_os::{mount_table, report};

use crate::calls::{self, Dir};
use crate::comparison::Comparison;
use crate::temporary::Temporary;

/// The arguments of `wappa try`.
#[derive(clap::Args)]
pub struct TryArgs {
    /// The directory to fork. The default is the subvolume that holds the working directory.
    dir: Option<PathBuf>,

    /// Keep the changes, without asking.
    #[arg(long, conflicts_with = "discard")]
    keep: bool,

    /// Discard the changes, without asking.
    #[arg(long)]
    discard: bool,

    /// The program and its arguments.
    #[arg(required = true, last = true, value_name = "CMD")]
    command: Vec<OsString>,
}

/// Runs `wappa try`.
pub fn try_command(args: &TryArgs) -> ExitCode {
    ExitCode::from(run(args).inspect_err(report::error).unwrap_or(OWN_FAILURE))
}

fn run(args: &TryArgs) -> Result<u8> {
    let dir = Dir::open(&args.dir.clone().map_or_else(enclosing_subvolume, Ok)?)?.path;
    let copy = |source: &Path, read_only| {
        let copy = Temporary::new(&dir, |path| calls::copy(source, path, read_only, None));
        copy.with_context(|| format!("cannot fork {}", dir.display()))
    };
    let before = copy(&dir, true)?;
    let fork = copy(&before.path, false)?;
    let status = run_on(&fork.path, &dir, &args.command)?;

    match review(args, &before.path, &fork.path, &dir) {
        Ok(false) => return Ok(status),
        Err(error) if args.discard => return Err(error),
        // From here on the fork outlasts any failure, and a kill.
        verdict => {
            let fork = fork.keep(".wappa-try-")?;
            let outcome = verdict.and_then(|_| keep(&before.path, &fork, &dir));
            outcome.with_context(|| {
                format!("cannot keep the changes, which stay in {}", fork.display())
            })?;
            calls::delete(&fork).with_context(|| format!("cannot delete {}", fork.display()))?;
        }
    }
    report::say("the changes are kept");
    Ok(status)
}

/// Shows the changes, and returns whether they are to be kept.
fn review(args: &TryArgs, before: &Path, fork: &Path, dir: &Path) -> Result<bool> {
    let comparison = Comparison::new(Some(before), fork)?;
    let changes = comparison.changes();
    if changes.is_empty() {
        report::say(format!("nothing has changed in {}", dir.display()));
        return Ok(false);
    }
    changes.iter().for_each(report::say);
    let keeps = args.keep || !args.discard && ask()?;
    if !keeps {
        report::say("the changes are discarded");
    }
    Ok(keeps)
}

/// The root of the working directory's subvolume, or else the highest directory below that which the
/// user may fork.
fn enclosing_subvolume() -> Result<PathBuf> {
    let (mount, current) = mount_table::holding(Path::new("."))?;
    let number = |it: &fs::Metadata| Subvolume::number_of(Ino(it.ino()));
    let (own, user) = (number(&fs::metadata(&current)?), geteuid());
    let may_fork = |dir: &&Path| {
        let fits =
            |it: fs::Metadata| number(&it) == own && (user.is_root() || it.uid() == user.as_raw());
        dir.starts_with(&mount.dir) && fs::metadata(dir).is_ok_and(fits)
    };
    Ok(current.ancestors().take_while(may_fork).last().unwrap_or(&current).into())
}

/// Runs the command with `fork` in the place of `dir`, and returns its status.
fn run_on(fork: &Path, dir: &Path, command: &[OsString]) -> Result<u8> {
    let c_string = |path: &Path| CString::new(path.as_os_str().as_bytes());
    let (fork, dir, current) = (c_string(fork)?, c_string(dir)?, c_string(&env::current_dir()?)?);
    let (user, group) = (geteuid().as_raw(), getegid().as_raw());
    let identity = [
        (c"/proc/self/setgroups", "deny".into()),
        (c"/proc/self/uid_map", format!("{user} {user} 1")),
        (c"/proc/self/gid_map", format!("{group} {group} 1")),
    ];
    let enter = move || {
        let namespaces = if user == 0 {
            UnshareFlags::NEWNS
        } else {
            UnshareFlags::NEWNS | UnshareFlags::NEWUSER
        };
        // SAFETY: These flags leave the table of descriptors alone.
        unsafe { rustix::thread::unshare_unsafe(namespaces) }?;
        for (path, text) in identity.iter().filter(|_| user != 0) {
            rustix::io::write(
                rustix::fs::open(*path, OFlags::WRONLY, Mode::empty())?,
                text.as_bytes(),
            )?;
        }
        rustix::mount::mount_change(
            c"/",
            MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC,
        )?;
        rustix::mount::mount_bind(&*fork, &*dir)?;
        // The working directory still lies under the new mount.
        Ok(rustix::process::chdir(&*current)?)
    };
    let (program, mut child) = (&command[0], Command::new(&command[0]));
    // SAFETY: The closure makes system calls, and allocates nothing.
    unsafe { child.args(&command[1..]).pre_exec(enter) };
    // These are meant for the command, whose changes can then still be kept.
    for signal in [SIGINT, SIGQUIT] {
        signal_hook::flag::register(signal, Arc::default())?;
    }
    match child.status() {
        Ok(status) => Ok(status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)) as u8),
        Err(error) if error.raw_os_error() == Some(rustix::io::Errno::PERM.raw_os_error()) => {
            bail!(
                "cannot make a mount namespace: {error}; this machine may allow that only to root"
            )
        }
        Err(error) => {
            report::say(format!("cannot run {}: {error}", program.display()));
            Ok(not_started(&error))
        }
    }
}

fn ask() -> Result<bool> {
    if !io::stdin().is_terminal() {
        report::say("there is no terminal to ask on; --keep would keep these");
        return Ok(false);
    }
    eprint!("Keep these changes? [y/N] ");
    let answer = io::stdin().lines().next().transpose()?.unwrap_or_default();
    Ok(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"))
}

/// Makes the fork's changes in `dir` itself, so that working directories stay valid.
fn keep(before: &Path, fork: &Path, dir: &Path) -> Result<()> {
    Comparison::new(Some(before), fork)?.apply_to(dir, Some(before))
}
